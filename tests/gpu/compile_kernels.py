"""Compiles, with no GPU, the default kernels at a large model's sizes. Usage: compile_kernels.py 80

It prints each kernel's name, registers, stack bytes and shared memory, and fails on a register spill.
"""

import re
import subprocess
import sys
from tempfile import NamedTemporaryFile
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from orchestrator.forward_batch import KV_BLOCK_SIZE, AttentionMetadata, SamplingRow
from orchestrator.kernels.cuda import gemm_candidates
from orchestrator.kernels.cuda.backend import CudaKernels
from orchestrator.kernels.interface import FLOAT8, AttentionConfig, LinearShape, RopeInputs
from orchestrator.kernels.selection import KernelSelector

MAX_SHARED_MEMORY_BYTES = 99 << 10  # the least that a GPU from sm_80 on gives a program
HIDDEN_SIZE = 4096
VOCAB_SIZE = 128256
original_run = triton.JITFunction.run
failures = []


def compile_only(kernel, *arguments, grid, warmup, **options):
    compiled = original_run(kernel, *arguments, grid=grid, warmup=True, **options)
    with NamedTemporaryFile() as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    register_count, stack_bytes = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    print(compiled.name, register_count, stack_bytes, compiled.metadata.shared, flush=True)
    if stack_bytes or compiled.metadata.shared > MAX_SHARED_MEMORY_BYTES:
        failures.append(compiled.name)


def create_backend(dtype):
    return CudaKernels(KernelSelector(torch.device("cpu"), None), dtype)


def compile_linear(dtype, token_count, activation="none", gated=False, **shape_fields):
    kernels = create_backend(dtype)
    layer = kernels.create_linear(LinearShape(HIDDEN_SIZE, HIDDEN_SIZE, dtype, activation, gated, **shape_fields))
    layer.has_bias = not gated
    x = torch.empty(token_count, HIDDEN_SIZE, dtype=kernels.gemm_input_dtype)
    out = torch.empty_like(x, dtype=x.dtype if gated else torch.float32)
    layer(x, out, not gated, torch.empty(token_count) if dtype == torch.int8 and not gated else None)
    if gated and dtype != torch.int8:
        gemm_candidates.launch_epilogue(torch.empty(token_count, 2 * HIDDEN_SIZE, dtype=torch.bfloat16), out, layer)


def compile_attention(dtype, kv_cache_dtype, config, has_bias, rope):
    kernels = create_backend(dtype)
    qkv = torch.empty(
        80, (config.num_heads + 2 * config.num_kv_heads) * config.head_dim, dtype=kernels.activation_dtype
    )
    element_count = KV_BLOCK_SIZE * (config.head_dim + 4 if kv_cache_dtype.itemsize == 1 else config.head_dim)
    kv_cache = kernels.allocate_kv_cache((8, 2, config.num_kv_heads, 2, element_count), kv_cache_dtype)
    segments = np.array([[0, 1], [1, 79], [300, 79], [0, 19], [0, 0]])
    tiles = kernels.prepare_attention(AttentionMetadata(*segments, np.zeros(24, np.int32)), config, kv_cache[:, 0])
    states = torch.empty(80, HIDDEN_SIZE)
    position_bias = torch.empty(config.num_heads, 601) if has_bias else None
    out = torch.empty_like(states, dtype=qkv.dtype)
    kernels.apply_norm(states, states[0], states[1] if has_bias else None, 1e-5, out.to(kernels.gemm_input_dtype))
    kernels.write_kv_cache(qkv, config, torch.arange(80), kv_cache[:, 0], rope)
    kernels.compute_paged_attention(
        qkv, config, tiles._replace(split_count=2), kv_cache[:, 0], True, position_bias, out
    )
    kernels.copy_blocks(kv_cache, np.array([[0, 1]]))


def compile_sampling():
    kernels = create_backend(torch.float32)
    logits = torch.empty(2, VOCAB_SIZE)
    kernels.sample_top_k(logits, None, 1)
    kernels.sample_top_k(logits, np.array([SamplingRow(), SamplingRow(1.0)], np.float64), 1)
    kernels.sample_top_k(logits, np.array([SamplingRow(), SamplingRow(1.0, top_p=0.9)], np.float64), 1)
    kernels.select_top_columns(logits, 64)
    kernels.compute_logsumexp(logits)


def main(architecture):
    target = GPUTarget("cuda", architecture, 32)
    driver = SimpleNamespace(
        get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0
    )
    triton.runtime.driver.set_active(driver)
    triton.JITFunction.run = compile_only
    compile_linear(torch.bfloat16, 1, "gelu")
    compile_linear(torch.float16, 64, "gelu_tanh")
    compile_linear(torch.bfloat16, 2048, "silu", gated=True)
    compile_linear(torch.float32, 1, "tanh")
    compile_linear(torch.int8, 1, "silu", gated=True, group_size=32)
    compile_linear(torch.int8, 2048, "relu", outlier_columns=tuple(range(16)))
    rope = RopeInputs(torch.empty(80, 128), torch.empty(2, 128), 1e-6)
    llama_config = AttentionConfig(32, 8, 128, 4, 0, 0.1)
    compile_attention(torch.bfloat16, torch.bfloat16, llama_config, False, rope)
    compile_attention(torch.float16, torch.int8, AttentionConfig(16, 16, 64, 1, 0, 1.0, 4096), True, None)
    compile_attention(torch.float32, torch.float32, AttentionConfig(9, 3, 64, 3, 0, 0.1), False, None)
    if architecture >= 89:
        compile_linear(FLOAT8, 1, "silu", gated=True)
        compile_attention(FLOAT8, FLOAT8, llama_config, False, rope)
    compile_sampling()
    sys.exit(f"these kernels spill registers or exceed the shared memory: {failures}" if failures else 0)


if __name__ == "__main__":
    main(int(sys.argv[1]))
