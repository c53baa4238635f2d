"""The register tile of GEMM and attention: MR accumulators of LANES columns, and its rank-1 update."""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import types
from numba.extending import overload

from orchestrator.kernels.cpu.compiler import jit_function, jit_inline
from orchestrator.kernels.cpu.pointers import Pointer
from orchestrator.kernels.cpu.simd import (
    LANES,
    Vector,
    broadcast_scalar,
    dot_bfloat16,
    insert_compiler_barrier,
    multiply_add,
    store_vector,
)
from orchestrator.kernels.cpu.simd_int8 import dot_u8s8

MR = 6
"""Rows in a register tile. The functions over a tile are unrolled for this value."""

TILE_FLOATS = MR * LANES

Tile = Any  # a tuple of MR vectors


@jit_inline
def make_zero_tile() -> Tile:
    zero = broadcast_scalar(0.0)
    return zero, zero, zero, zero, zero, zero


def _build_tile_update(dot_operation: Any) -> Any:
    """Return the implementation of `update_tile` that multiplies with `dot_operation`."""

    @jit_inline
    def update_row(a: Pointer, offset: int, b: Vector, accumulator: Vector) -> Vector:
        return insert_compiler_barrier(dot_operation(a[offset], b, accumulator))

    @jit_inline
    def update_rows(tile: Tile, row_count: int, a: Pointer, a_stride: int, b: Vector) -> Tile:
        return (
            update_row(a, 0, b, tile[0]),
            update_row(a, a_stride, b, tile[1]) if row_count > 1 else tile[1],
            update_row(a, 2 * a_stride, b, tile[2]) if row_count > 2 else tile[2],
            update_row(a, 3 * a_stride, b, tile[3]) if row_count > 3 else tile[3],
            update_row(a, 4 * a_stride, b, tile[4]) if row_count > 4 else tile[4],
            update_row(a, 5 * a_stride, b, tile[5]) if row_count > 5 else tile[5],
        )

    return update_rows


_TILE_UPDATES = {
    types.float32: _build_tile_update(multiply_add),
    types.uint32: _build_tile_update(dot_bfloat16),
    types.int32: _build_tile_update(dot_u8s8),
}


def update_tile(tile: Tile, row_count: int, a: Pointer, a_stride: int, b: Vector) -> Tile:
    """Add `a[row * a_stride] * b` to each of the first `row_count` accumulators.

    The element type of `a` selects the instruction: float32, bfloat16 pairs or int8 quads.
    """


@overload(update_tile, jit_options={"forceinline": True}, strict=False)
def _overload_update_tile(tile: Any, row_count: Any, a: Any, a_stride: Any, b: Any) -> Any:
    update_rows = _TILE_UPDATES[a.dtype]
    return lambda tile, row_count, a, a_stride, b: update_rows(tile, row_count, a, a_stride, b)


@jit_inline
def store_tile(output: Pointer, output_stride: int, row_count: int, tile: Tile) -> None:
    store_vector(output, 0, tile[0])
    if row_count > 1:
        store_vector(output, output_stride, tile[1])
    if row_count > 2:
        store_vector(output, 2 * output_stride, tile[2])
    if row_count > 3:
        store_vector(output, 3 * output_stride, tile[3])
    if row_count > 4:
        store_vector(output, 4 * output_stride, tile[4])
    if row_count > 5:
        store_vector(output, 5 * output_stride, tile[5])


def specialize_row_count(microkernel: Any) -> Any:
    """Compile `microkernel(row_count, *args)` once per `row_count` up to MR, so that its tile stays in registers.

    The result is called as `function(row_count, args)`.
    """

    @jit_function
    def dispatch_row_count(row_count: int, args: Any) -> None:
        if row_count == 6:
            microkernel(np.int64(6), *args)
        elif row_count == 5:
            microkernel(np.int64(5), *args)
        elif row_count == 4:
            microkernel(np.int64(4), *args)
        elif row_count == 3:
            microkernel(np.int64(3), *args)
        elif row_count == 2:
            microkernel(np.int64(2), *args)
        else:
            microkernel(np.int64(1), *args)

    return dispatch_row_count
