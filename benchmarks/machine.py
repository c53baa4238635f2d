"""Measures the machine's peak GEMM throughput and memory bandwidth, with torch only."""

import time
from collections.abc import Callable
from functools import cache
from itertools import pairwise

import torch

# (tokens, in_features, out_features). The highest throughput over the shapes is reported.
_GEMM_SHAPES = {
    "cpu": [(256, 512, 2048), (512, 1024, 1024), (1024, 1024, 4096)],
    "cuda": [(4096, 4096, 14336), (8192, 8192, 8192)],
}
_BANDWIDTH_BUFFER_BYTES = {"cpu": 1 << 30, "cuda": 1 << 32}  # much larger than any hardware cache
_MEASUREMENT_SECONDS = 0.4


def read_synchronized_clock(device: str) -> float:
    """Return `time.perf_counter()` once the work queued on `device` has finished."""
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def _measure_min_seconds(function: Callable[[], object], device: str) -> float:
    function()  # warm-up
    calls_per_sample = 10 if device == "cuda" else 1  # amortizes the kernel launch overhead
    timestamps = [read_synchronized_clock(device)]
    while timestamps[-1] - timestamps[0] < _MEASUREMENT_SECONDS:
        for _ in range(calls_per_sample):
            function()
        timestamps.append(read_synchronized_clock(device))
    return min(end - start for start, end in pairwise(timestamps)) / calls_per_sample


def _prepare_gemm(
    dtype: str, device: str, token_count: int, in_features: int, out_features: int
) -> Callable[[], object]:
    inputs = torch.randn(token_count, in_features, device=device).to(getattr(torch, dtype))
    weight = torch.randn(out_features, in_features, device=device).to(getattr(torch, dtype))
    if dtype == "int8":
        return lambda: torch._int_mm(inputs, weight.T)
    can_pack = torch.backends.mkldnn.is_available() and (
        dtype == "float32" or torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )
    if device == "cuda" or not can_pack:
        return lambda: inputs @ weight.T
    packed_weight = torch.ops.mkldnn._reorder_linear_weight(weight, token_count)
    return lambda: torch.ops.mkldnn._linear_pointwise(inputs, packed_weight, None, "none", [], "")


@cache
def measure_peak_flops(dtype: str, device: str = "cpu") -> float:
    """Return the highest GEMM throughput, in operations per second."""
    throughputs = []
    for token_count, in_features, out_features in _GEMM_SHAPES[device]:
        gemm = _prepare_gemm(dtype, device, token_count, in_features, out_features)
        throughputs.append(2 * token_count * in_features * out_features / _measure_min_seconds(gemm, device))
    return max(throughputs)


@cache
def measure_memory_bandwidth(device: str = "cpu") -> float:
    """Return the bytes read per second by the faster of a sum and a matrix-vector product."""
    matrix = torch.ones(_BANDWIDTH_BUFFER_BYTES[device] // 4, device=device).view(-1, 4096)
    sum_seconds = _measure_min_seconds(matrix.sum, device)
    gemv_seconds = _measure_min_seconds(lambda: matrix @ matrix[0], device)
    return matrix.nbytes / min(sum_seconds, gemv_seconds)
