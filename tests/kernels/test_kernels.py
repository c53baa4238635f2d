"""The compiled CPU kernels against the PyTorch reference kernels."""

import os
import subprocess
import sys

import pytest
import torch
from support import kernel_cases as cases

from orchestrator.forward_batch import ACTIVATIONS
from orchestrator.kernels.cpu.backend import CpuKernels
from orchestrator.kernels.cpu.simd import HAS_BFLOAT16_DOT, LANES
from orchestrator.kernels.interface import ChannelStats, LinearShape
from orchestrator.kernels.quantize import SmoothedInt8Linear, dequantize_matrix, quantize_matrix
from orchestrator.kernels.registry import create_kernels


@pytest.fixture(autouse=True)
def seed_rng():
    torch.manual_seed(0)


def create_cpu_kernels(dtype="float32"):
    kernels = create_kernels(3, dtype, 400)
    assert isinstance(kernels, CpuKernels)
    return kernels


def assert_argmax_matches_logits(layer, x, vocab_size):
    """Also set the first token's input to NaN, for which the argmax must be -1."""
    x[0, 0] = torch.nan
    logits = torch.empty(len(x), vocab_size)
    layer(x, logits)
    result = layer.compute_argmax(x)
    assert result.indices.tolist() == [-1, *logits[1:].argmax(1).tolist()]
    assert torch.equal(result.values[1:], logits[1:].amax(1))


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("weight_dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_linear_matches_reference(activation, gated, weight_dtype):
    for token_count, out_features, in_features in [(1, 1, 2), (5, 70, 33), (13, 129, 1700), (300, 64, 40)]:
        shape = LinearShape(out_features, in_features, weight_dtype, activation, gated)
        cases.check_linear(create_cpu_kernels(), shape, token_count)


@pytest.mark.parametrize("group_size", [None, 32, 128])
@pytest.mark.parametrize("gated", [False, True])
def test_int8_linear_matches_reference(group_size, gated):
    for token_count, out_features, in_features in [(1, 1, 2), (5, 70, 33), (13, 129, 3300), (300, 64, 192)]:
        cases.check_int8_linear(create_cpu_kernels("int8"), token_count, out_features, in_features, gated, group_size)


def test_int8_linear_propagates_nan():
    cases.check_int8_propagates_nan(create_cpu_kernels("int8"))


def test_nan_logits_return_invalid_token():
    cases.check_nan_logits_return_invalid_token(create_cpu_kernels())


def test_bfloat16_linear_and_embedding_gather():
    weight = torch.randn(150, 96).bfloat16()
    x = torch.randn(20, 96).bfloat16().float()
    out = torch.empty(20, 150)
    layer = create_cpu_kernels("bfloat16").create_linear(LinearShape(150, 96, torch.bfloat16))
    layer.load_weight(0, weight, None)
    layer(x, out)
    torch.testing.assert_close(out, x @ weight.float().T, rtol=0, atol=1e-4)
    token_ids = torch.tensor([149, 0, 64])
    assert torch.equal(layer.gather_embeddings(token_ids), weight[token_ids])


def test_requantization_is_idempotent():
    qweight, scales = quantize_matrix(torch.randn(50, 192), 128)
    requantized, _ = quantize_matrix(dequantize_matrix(qweight, scales, 128), 128)
    assert torch.equal(requantized, qweight)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_pruned_argmax_is_exact(dtype):
    weight = torch.randn(5000, 80) + 3
    bias = torch.randn(5000)
    x = torch.randn(60, 80) + 1
    weight[2500:] = weight[:2500] + 1e-2 * torch.randn(2500, 80)  # pairs of rows that differ by less than an int8 step
    bias[2500:] = bias[:2500]
    shape = LinearShape(5000, 80, getattr(torch, dtype))
    layer = create_cpu_kernels(dtype).create_pruned_argmax_head(shape, ChannelStats(weight.mean(0), weight.std(0)))
    layer.load_weight(0, weight, bias)
    assert_argmax_matches_logits(layer, x, 5000)
    assert layer.rescored_panel_count < 0.1 * 60 * 5000 / LANES


def test_int8_head_argmax_matches_logits():
    weight = torch.randn(1000, 80) - 3
    weight[700] = weight[20]  # a tie must return the lower index
    quantized = create_cpu_kernels("int8").create_linear(LinearShape(1000, 80, torch.int8))
    layer = SmoothedInt8Linear(quantized, ChannelStats(weight.mean(0), weight.std(0)))
    layer.load_weight(0, weight, None)
    assert_argmax_matches_logits(layer, torch.cat([torch.randn(30, 80) + 1, weight[20:21] + 3]), 1000)


def test_gemm_is_batch_invariant():
    layer = create_cpu_kernels().create_linear(LinearShape(100, 1000, torch.float32))
    layer.load_weight(0, torch.randn(100, 1000), None)
    x = torch.randn(77, 1000)
    batched_output = torch.empty(77, 100)
    single_output = torch.empty(1, 100)
    layer(x, batched_output)
    layer(x[40:41], single_output)
    assert torch.equal(batched_output[40:41], single_output)


@pytest.mark.parametrize("half_head_dim", [3, 64, 100])
@pytest.mark.parametrize("is_layer_norm", [False, True])
def test_norm_and_rope_match_reference(half_head_dim, is_layer_norm):
    cases.check_norm_and_rope(create_cpu_kernels(), half_head_dim, is_layer_norm)


@pytest.mark.parametrize("config", cases.ATTENTION_CONFIGS)
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_attention_matches_reference(config, causal, dtype):
    # With the bfloat16 dot product, queries and probabilities are rounded to bfloat16 too.
    tolerance = 4e-2 if dtype == "bfloat16" and HAS_BFLOAT16_DOT else 1e-5
    cases.check_attention(create_cpu_kernels(), config, causal, getattr(torch, dtype), tolerance)


@pytest.mark.parametrize("vocab_size", [5, 128, 3001])
def test_sampling_matches_reference(vocab_size):
    cases.check_sampling(create_cpu_kernels(), vocab_size)


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() != "AVX512", reason="needs a CPU with AVX-512")
def test_kernels_compiled_for_avx2():
    target = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+bmi,+bmi2"}
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "not avx2", "-p", "no:cacheprovider"]
    result = subprocess.run(command, env=os.environ | target, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
