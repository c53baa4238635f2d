"""Each GPU kernel against the PyTorch reference: on a GPU if there is one, else in Triton's interpreter."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support import kernel_cases as cases

from orchestrator.forward_batch import ACTIVATIONS
from orchestrator.kernels.interface import FLOAT8, LinearShape, get_torch_dtype
from orchestrator.kernels.reference import ReferenceKernels
from orchestrator.kernels.registry import create_kernels

ON_GPU = torch.cuda.is_available()
FLOAT_DTYPES = ["float32", "float16", "bfloat16"]
ATTENTION_TOLERANCES = {"float32": 1e-5, "float16": 5e-3, "bfloat16": 4e-2, "int8": 4e-2, "float8": 4e-2}
needs_float8 = pytest.mark.skipif(ON_GPU and torch.cuda.get_device_capability() < (8, 9), reason="float8 needs sm_89")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's NumPy meets masked NaNs


@pytest.fixture
def create_backend(monkeypatch, caplog):
    """A kernel that fails its self-check is replaced by the reference, so the warning must fail the test."""
    torch.manual_seed(0)
    monkeypatch.setenv("ORCHESTRATOR_KERNELS", "triton")
    yield lambda dtype="float32": create_kernels(1, dtype, 400, "cuda:0" if ON_GPU else "cpu")
    assert [record.getMessage() for record in caplog.get_records("call")] == []


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
@pytest.mark.parametrize("index", range(len(ACTIVATIONS)))
def test_linear(create_backend, dtype, index):
    sizes = [(1, 1, 2), (5, 70, 33), (13, 129, 700), (150, 64, 40), (60, 200, 32), (1100, 2000 if ON_GPU else 40, 20)]
    token_count, out_features, in_features = sizes[index]
    shape = LinearShape(out_features, in_features, get_torch_dtype(dtype), ACTIVATIONS[index], gated=index % 2 == 1)
    kernels = create_backend(dtype)
    if ON_GPU and dtype != "float32":  # cuBLAS may round the product to 16 bits before the epilogue
        cases.check_linear(kernels, shape, token_count, tolerance=1e-2)
    else:
        cases.check_linear(kernels, shape, token_count)


@pytest.mark.parametrize(("gated", "group_size"), [(False, None), (True, None), (False, 32), (True, 128)])
def test_int8_linear(create_backend, gated, group_size):
    for sizes in [(5, 70, 33), (19, 40, 2100)]:
        # A GPU rotates the inputs with 10 bits of precision, which changes the rounding of a few values.
        cases.check_int8_linear(create_backend("int8"), *sizes, gated, group_size, 1e-2 if ON_GPU else 1e-3)


@pytest.mark.parametrize("gated", [False, True])
def test_int8_outlier_columns(create_backend, gated):
    shape = LinearShape(48, 128, torch.int8, "silu", gated, outlier_columns=tuple(range(3, 128, 8)))
    weight = torch.randn(2, 48, 128)
    x = torch.randn(4, 128).bfloat16().float()
    x[1, 11] = 4096

    def compute_linear(backend, x, out):
        layer = backend.create_linear(shape)
        for index in range(2 if gated else 1):
            layer.load_weight(0, weight[index], None, index)
        layer(x, out)
        return out

    actual, expected = cases.run_with_reference(create_backend("int8"), compute_linear, x, torch.empty(4, 48))
    errors = (actual - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors[1] < 1e-4 and errors.max() < 1e-2


@needs_float8
@pytest.mark.parametrize(("token_count", "hidden_size"), [(3, 64), (70, 40), (300, 128)])
def test_float8_mlp(create_backend, token_count, hidden_size):
    """The norm and the gated layer write float8 activations, whose scales the next GEMM reads."""
    weights = torch.randn(3, 96, hidden_size) / hidden_size**0.5

    def compute_mlp(backend, hidden_states):
        up = backend.create_linear(LinearShape(96, hidden_size, FLOAT8, "silu", gated=True))
        down = backend.create_linear(LinearShape(hidden_size, 96, FLOAT8))
        up.load_weight(0, weights[0], None, 0)
        up.load_weight(0, weights[1], None, 1)
        down.load_weight(0, weights[2].T, torch.ones(hidden_size))
        normalized = backend.allocate_tensor((token_count + 5, hidden_size), backend.gemm_input_dtype)[:token_count]
        intermediate = backend.allocate_tensor((token_count + 5, 96), backend.gemm_input_dtype)[:token_count]
        backend.apply_norm(hidden_states, torch.ones(hidden_size, device=backend.device), None, 1e-5, normalized)
        up(normalized, intermediate)
        down(intermediate, hidden_states, add=True)
        return hidden_states

    hidden_states = torch.randn(token_count, hidden_size)
    hidden_states[1, 0] = torch.nan
    actual, expected = cases.run_with_reference(create_backend("float8"), compute_mlp, hidden_states)
    assert not actual[1].isfinite().any()
    actual[1] = expected[1] = 0
    assert (actual - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_streamed_linear_matches_resident_linear(create_backend, dtype, monkeypatch):
    kernels = create_backend(dtype)
    monkeypatch.setattr("orchestrator.kernels.cuda.streaming.PREFETCH_BUFFER_BYTES", 64 * 64 * 4)  # forces parts
    shape = LinearShape(300, 64, get_torch_dtype(dtype))
    x = torch.randn(3, 64, device=kernels.device)
    token_ids = torch.tensor([299, 0, 70], device=kernels.device)
    pairs = [(kernels.create_linear(shape), kernels.create_streamed_linear(shape)) for _ in range(2)]
    for pair in pairs:
        weight = torch.randn(300, 64)
        bias = torch.randn(300)
        for layer in pair:
            layer.load_weight(0, weight[:100], bias[:100])
            layer.load_weight(100, weight[100:], bias[100:])
    for pair in (*pairs, pairs[1]):  # in the order that the prefetcher expects, and out of it
        outputs = torch.empty(2, 3, 300, device=kernels.device)
        for layer, out in zip(pair, outputs, strict=True):
            layer(x, out)
        torch.testing.assert_close(*outputs, rtol=0, atol=1e-5 if ON_GPU else 0)  # a part may select another kernel
        torch.testing.assert_close(*(layer.gather_embeddings(token_ids) for layer in pair))


def test_nan_logits_return_invalid_token(create_backend):
    cases.check_int8_propagates_nan(create_backend("int8"))
    cases.check_nan_logits_return_invalid_token(create_backend())


@pytest.mark.parametrize(("half_head_dim", "is_layer_norm"), [(3, False), (3, True), (50, False), (64, True)])
def test_norm_and_rope(create_backend, half_head_dim, is_layer_norm):
    cases.check_norm_and_rope(create_backend(), half_head_dim, is_layer_norm)


@pytest.mark.parametrize("index", range(len(cases.ATTENTION_CONFIGS)))
@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_attention(create_backend, index, dtype):
    causal = index > 1 or (index == 1) == (dtype == "float32")
    config = cases.ATTENTION_CONFIGS[index]
    tolerance = ATTENTION_TOLERANCES[dtype]
    cases.check_attention(create_backend(dtype), config, causal, get_torch_dtype(dtype), tolerance, 13 if ON_GPU else 5)


@pytest.mark.parametrize("kv_cache_dtype", ["int8", pytest.param("float8", marks=needs_float8)])
def test_attention_with_quantized_kv_cache(create_backend, kv_cache_dtype):
    arguments = get_torch_dtype(kv_cache_dtype), ATTENTION_TOLERANCES[kv_cache_dtype], 13 if ON_GPU else 4
    cases.check_attention(create_backend("bfloat16"), cases.ATTENTION_CONFIGS[1], True, *arguments)


@pytest.mark.parametrize(("dtype", "kv_cache_dtype"), [("float32", "float32"), ("bfloat16", "int8")])
def test_shared_prefix_attention(create_backend, dtype, kv_cache_dtype):
    arguments = get_torch_dtype(kv_cache_dtype), ATTENTION_TOLERANCES[kv_cache_dtype], 300 if ON_GPU else 11
    outputs = cases.check_shared_prefix_attention(create_backend(dtype), cases.ATTENTION_CONFIGS[1], *arguments)
    assert not torch.equal(*outputs), "the shared prefix must take its own path, which sums in another order"


def test_copy_blocks(create_backend):
    kernels = create_backend()
    kv_cache = kernels.allocate_kv_cache((6, 3, 2, 2, 1200), torch.float32).normal_()
    expected = kv_cache.cpu()[[0, 4, 2, 4, 4, 0]]
    kernels.copy_blocks(kv_cache, np.array([[4, 1], [0, 5], [4, 3]]))
    assert torch.equal(kv_cache.cpu(), expected)


@pytest.mark.parametrize("vocab_size", [5, 5003])
def test_sampling(create_backend, vocab_size):
    cases.check_sampling(create_backend(), vocab_size, row_stride=1 if ON_GPU else 13)


def test_select_top_columns(create_backend):
    kernels = create_backend()
    logits = torch.randn(4, 9001)
    logits[1, -1] = 10
    logits[2, 77] = torch.nan
    logits[3, :-3] = -torch.inf
    columns = kernels.select_top_columns(logits.to(kernels.device), 16).cpu()
    assert torch.equal(columns[:3], ReferenceKernels().select_top_columns(logits[:3], 16))
    assert len(set(columns[3].tolist())) == 16 and columns[3, -3:].tolist() == [8998, 8999, 9000]


@pytest.mark.skipif(ON_GPU, reason="the other tests compile the kernels for this GPU")
@pytest.mark.parametrize("architecture", ["80", "89", "90"])
def test_every_kernel_compiles_without_spills(architecture):
    command = [sys.executable, str(Path(__file__).with_name("compile_kernels.py")), architecture]
    result = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr[-4000:]
    assert {line.split()[0] for line in result.stdout.splitlines()} == {
        *("compute_gemm", "apply_epilogue", "quantize_int8", "apply_norm", "write_kv_cache", "copy_blocks"),
        *("compute_attention", "merge_kv_splits", "sample_top_k", "compute_logsumexp", "compute_chunk_maxima"),
    }
