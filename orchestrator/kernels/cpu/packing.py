"""Copies weights between a [out_features, k_steps] matrix and panels, [panels, k_steps, LANES].

Elements are copied as integers of the size of `bits_tag`, whatever they encode.
"""

from __future__ import annotations

from typing import NamedTuple

from orchestrator.kernels.cpu.compiler import get_thread_range, jit_entry_point, jit_function, parallel_for
from orchestrator.kernels.cpu.pointers import (
    CACHE_LINE_FLOATS,
    INT64_TAG,
    DtypeTag,
    Pointer,
    make_pointer,
    offset_pointer,
)
from orchestrator.kernels.cpu.simd import LANES


class _SourceMatrix(NamedTuple):
    data: Pointer
    row_stride: int
    k_stride: int
    row_count: int
    k_steps: int


@jit_function
def _pack_thread_main(
    thread_index: int, thread_count: int, source: _SourceMatrix, first_row: int, panel_width: int, panels: Pointer
) -> None:
    start, stop = get_thread_range(thread_index, thread_count, source.row_count)
    while start < stop:
        panel_index, lane = divmod(first_row + start, panel_width)
        row_count = min(stop - start, panel_width - lane)
        destination = offset_pointer(panels, panel_index * source.k_steps * LANES + lane)
        if source.row_stride == 1:
            for k in range(source.k_steps):
                source_column = offset_pointer(source.data, start + k * source.k_stride)
                destination_step = offset_pointer(destination, k * LANES)
                for row in range(row_count):
                    destination_step[row] = source_column[row]
        else:
            row_count = min(row_count, CACHE_LINE_FLOATS)
            for k in range(source.k_steps):
                for row in range(row_count):
                    destination[k * LANES + row] = source.data[(start + row) * source.row_stride + k * source.k_stride]
        start += row_count


@jit_entry_point
def pack_rows(
    thread_count: int,
    source_address: int,
    bits_tag: DtypeTag,
    row_stride: int,
    k_stride: int,
    row_count: int,
    k_steps: int,
    first_row: int,
    panel_width: int,
    panels_address: int,
) -> None:
    """Copy a [row_count, k_steps] matrix to the packed rows from `first_row` on, `panel_width` rows per panel."""
    source = _SourceMatrix(make_pointer(source_address, bits_tag), row_stride, k_stride, row_count, k_steps)
    panels = make_pointer(panels_address, bits_tag)
    parallel_for(_pack_thread_main, thread_count, (source, first_row, panel_width, panels))


@jit_entry_point
def gather_rows(
    panels_address: int, bits_tag: DtypeTag, k_steps: int, row_ids_address: int, row_count: int, output_address: int
) -> None:
    """Copy the packed rows with the given int64 ids to a contiguous [row_count, k_steps] output."""
    panels = make_pointer(panels_address, bits_tag)
    row_ids = make_pointer(row_ids_address, INT64_TAG)
    output = make_pointer(output_address, bits_tag)
    for index in range(row_count):
        panel_index, lane = divmod(row_ids[index], LANES)
        source = offset_pointer(panels, panel_index * k_steps * LANES + lane)
        destination = offset_pointer(output, index * k_steps)
        for k in range(k_steps):
            destination[k] = source[k * LANES]
