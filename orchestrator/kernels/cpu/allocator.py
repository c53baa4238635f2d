"""A rank's memory, allocated with mmap. The heap would fragment and retain freed pages, exceeding the memory plan."""

from __future__ import annotations

import math
import mmap
from collections.abc import Callable, Sequence
from contextlib import suppress

import torch
from torch import Tensor

_ARENA_BYTES = 256 << 20
_ALIGNMENT_BYTES = 64
_PADDING_BYTES = 4096  # kernels load whole vectors, which may extend past a tensor's end


def allocate_mmap(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Return zeros whose pages become resident on first access, in huge pages if the system supports them."""
    element_count = math.prod(shape)
    mapping = mmap.mmap(-1, element_count * dtype.itemsize + _PADDING_BYTES, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(mapping, dtype=dtype, count=max(element_count, 1))[:element_count].view(*shape)


class ArenaAllocator:
    def __init__(self, on_scratch_reallocation: Callable[[], None]) -> None:
        """`on_scratch_reallocation` is called before the scratch buffer's address changes."""
        self._on_scratch_reallocation = on_scratch_reallocation
        self._free_arena = torch.empty(0, dtype=torch.uint8)
        self._staging_buffer = torch.empty(0, dtype=torch.uint8)
        self._scratch_buffer = torch.empty(0)
        # Copies of the buffer's size and address, which are slow to read from a tensor on every kernel call.
        self._scratch_float_count = 0
        self._scratch_address = 0

    def allocate_persistent(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Return a tensor that lives as long as the rank."""
        byte_count = math.prod(shape) * dtype.itemsize
        if byte_count >= len(self._free_arena):
            self._free_arena = allocate_mmap([max(byte_count + _ALIGNMENT_BYTES, _ARENA_BYTES)], torch.uint8)
        allocation = self._free_arena[:byte_count]
        aligned_byte_count = -(-byte_count // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES
        self._free_arena = self._free_arena[aligned_byte_count:]
        return allocation.view(dtype).view(*shape)

    def allocate_staging(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Return a view of the single buffer that all transient layers reuse."""
        byte_count = math.prod(shape) * dtype.itemsize
        if byte_count > len(self._staging_buffer):
            self._staging_buffer = allocate_mmap([byte_count], torch.uint8)
        return self._staging_buffer[:byte_count].view(dtype).view(*shape)

    def reserve_scratch(self, float_count: int) -> int:
        """Return the address of at least `float_count` floats, which the next kernel may overwrite."""
        if float_count > self._scratch_float_count:
            self._on_scratch_reallocation()
            self._scratch_float_count = 2 * float_count
            self._scratch_buffer = allocate_mmap([self._scratch_float_count], torch.float32)
            self._scratch_address = self._scratch_buffer.data_ptr()
        return self._scratch_address
