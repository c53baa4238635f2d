"""Measures a GPU's GEMM rate and memory bandwidth for the cost model, once for each GPU model and dtype."""

from __future__ import annotations

import hashlib
import json
from typing import NamedTuple

import torch

from orchestrator.kernels.interface import FLOAT8, get_torch_dtype
from orchestrator.kernels.selection import measure_cuda_seconds
from orchestrator.utils.cache_directory import get_cache_directory, read_or_compute

_GEMM_SIZE = 4096
_COPY_BYTES = 256 << 20


class GpuThroughput(NamedTuple):
    flops: float
    memory_bandwidth: float  # bytes per second


def get_gpu_throughput(device: torch.device, dtype: str) -> GpuThroughput:
    properties = torch.cuda.get_device_properties(device)
    identity = repr((properties.name, properties.multi_processor_count, torch.__version__))
    path = get_cache_directory() / f"gpu-rates-{hashlib.sha256(identity.encode()).hexdigest()[:16]}-{dtype}.json"
    return GpuThroughput(*json.loads(read_or_compute(path, lambda: json.dumps(measure_gpu_throughput(device, dtype)))))


def measure_gpu_throughput(device: torch.device, dtype: str, gemm_size: int = _GEMM_SIZE) -> GpuThroughput:
    with torch.cuda.device(device):
        gemm_seconds = _measure_gemm_seconds(device, get_torch_dtype(dtype), gemm_size)
        source, target = torch.ones(2, _COPY_BYTES // 4, device=device)
        copy_seconds = measure_cuda_seconds(lambda: target.copy_(source), device)
    return GpuThroughput(2 * gemm_size**3 / gemm_seconds, 2 * _COPY_BYTES / copy_seconds)


def _measure_gemm_seconds(device: torch.device, dtype: torch.dtype, size: int) -> float:
    """The operands are random, since zeros draw less power and so run faster."""
    if dtype == FLOAT8 and torch.cuda.get_device_capability(device) < (8, 9):  # the job is refused when it loads
        dtype = torch.bfloat16
    x, weight = torch.randn(2, size, size, dtype=torch.bfloat16, device=device).mul_(16).to(dtype)
    if dtype == torch.int8:
        return measure_cuda_seconds(lambda: torch._int_mm(x, weight.T), device)
    if dtype != FLOAT8:
        return measure_cuda_seconds(lambda: x @ weight.T, device)
    one = torch.ones((), device=device)
    return measure_cuda_seconds(
        lambda: torch._scaled_mm(x, weight.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=True), device
    )
