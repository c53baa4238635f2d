"""Selects the kernel back end for a device. Each back end is imported on demand: numba and Triton are slow to load."""

from __future__ import annotations

import os
from functools import cache
from importlib import import_module

import torch

from orchestrator.errors import JobError
from orchestrator.forward_batch import get_float_dtype
from orchestrator.kernels.interface import Kernels, get_torch_dtype
from orchestrator.kernels.reference import ReferenceKernels
from orchestrator.kernels.selection import KernelSelector

_CPU_BACKENDS = ("compiled", "plain", "triton")
_MIN_CAPABILITY = 8, 0
_MIN_FLOAT8_CAPABILITY = 8, 9


@cache
def _has_openmp() -> bool:
    from orchestrator.kernels.cpu.compiler import bind_openmp

    return bind_openmp()


def get_cpu_backend() -> str:
    """ORCHESTRATOR_KERNELS=plain selects the PyTorch reference, and =triton the GPU's kernels in the interpreter."""
    backend = os.environ.get("ORCHESTRATOR_KERNELS") or "compiled"
    if backend not in _CPU_BACKENDS:
        raise JobError(f"ORCHESTRATOR_KERNELS={backend} is not one of: {', '.join(_CPU_BACKENDS)}; unset it")
    return "plain" if backend == "compiled" and not _has_openmp() else backend


def prepare_kernels(dtype: str, weight_dtype: str) -> None:
    """Compile or load the CPU kernels. This starts no thread, so the process can still fork."""
    if get_cpu_backend() == "compiled" and dtype != "float8":
        from orchestrator.kernels.cpu.backend import warm_up_kernels

        warm_up_kernels(*map(get_torch_dtype, (dtype, weight_dtype, get_float_dtype(dtype))))


def uses_triton(device: str) -> bool:
    return device != "cpu" or get_cpu_backend() == "triton"


def create_kernels(
    thread_count: int, dtype: str, max_model_len: int, device: str = "cpu", kv_cache_dtype: str | None = None
) -> Kernels:
    """A CPU emulates float8, and a quantized KV cache, with the reference kernels."""
    if uses_triton(device):
        return _create_gpu_kernels(torch.device(device), dtype, kv_cache_dtype)
    if get_cpu_backend() == "plain" or dtype == "float8" or kv_cache_dtype in ("float8", "int8"):
        return ReferenceKernels()
    from orchestrator.kernels.cpu.backend import CpuKernels

    return CpuKernels(thread_count, get_torch_dtype(dtype), max_model_len)


def _check_gpu_capability(device: torch.device, dtype: str, kv_cache_dtype: str | None) -> None:
    name = torch.cuda.get_device_name(device)
    capability = torch.cuda.get_device_capability(device)
    if capability < _MIN_CAPABILITY:
        raise JobError(f"{name} is older than sm_80 (Ampere); use device=cpu")
    for key, value in (("dtype", dtype), ("quantize.kv_cache", kv_cache_dtype)):
        if value == "float8" and capability < _MIN_FLOAT8_CAPABILITY:
            raise JobError(f"{key}=float8 needs sm_89 (Ada) or newer, which {name} is not; use {key}=int8")


def _create_gpu_kernels(device: torch.device, dtype: str, kv_cache_dtype: str | None) -> Kernels:
    if device.type == "cpu":
        import_module("orchestrator.kernels.cuda.interpreter")
    else:
        _check_gpu_capability(device, dtype, kv_cache_dtype)
    from orchestrator.kernels.cuda.backend import CudaKernels
    from orchestrator.kernels.cuda.device import get_selection_cache_directory

    cache_directory = None if device.type == "cpu" else get_selection_cache_directory(device)
    return CudaKernels(KernelSelector(device, cache_directory), get_torch_dtype(dtype))
