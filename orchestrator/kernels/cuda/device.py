"""What the back end needs to know of its device. Under Triton's interpreter, the device is the CPU."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import torch
import triton
from numpy.typing import NDArray
from torch import Tensor

from orchestrator.kernels.selection import UnsupportedKernelError
from orchestrator.utils.cache_directory import get_cache_directory

os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")  # Triton 3.9 warns unless fused multiply-adds are chosen

MAX_REGISTERS = 255
"""Without an explicit limit, ptxas may spill a few registers to fit more programs on a multiprocessor."""

_INTERPRETER_MULTIPROCESSORS = 3  # the interpreter is fastest with few programs


@cache
def count_multiprocessors(device: torch.device) -> int:
    if device.type != "cuda":
        return _INTERPRETER_MULTIPROCESSORS
    return torch.cuda.get_device_properties(device).multi_processor_count


def get_selection_cache_directory(device: torch.device) -> Path:
    """Return the directory for kernel choices, which hold for one GPU model, library versions and kernel source."""
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
    environment = (
        torch.cuda.get_device_name(device),
        count_multiprocessors(device),
        torch.__version__,
        triton.__version__,
    )
    digest = hashlib.sha256(b"".join(sources) + repr(environment).encode()).hexdigest()[:16]
    return get_cache_directory() / f"cuda-{digest}"


def stage_array(array: NDArray[Any], device: torch.device) -> Tensor:
    """Return `array` in pinned memory, which PyTorch does not reuse until the copies from it have finished."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def copy_array_to_device(array: NDArray[Any], device: torch.device) -> Tensor:
    return stage_array(array, device).to(device, non_blocking=True)


@contextmanager
def translate_resource_errors() -> Iterator[None]:
    try:
        yield
    except triton.OutOfResources as error:
        raise UnsupportedKernelError(str(error)) from error
