"""GEMM with a fused epilogue: C [tokens, N] = activation(A [tokens, K] @ B [K, N] + bias).

B is packed in panels, [panels, k_steps, LANES], so each panel streams sequentially from memory. One K step is one
float, two bfloat16 or four int8. The loops block by MC rows and KC steps, as in BLIS. Each output sums its terms in
a fixed order, so a token's result does not depend on the rest of the batch.
"""

from __future__ import annotations

from typing import NamedTuple

from orchestrator.kernels.cpu.activation_quantization import (
    QUANT_PARAM_COUNT,
    TOKEN_BIAS,
    TOKEN_HAS_OUTLIERS,
    TOKEN_OUTLIERS,
    TOKEN_SCALE,
    AOperand,
    FloatActivations,
    convert_activations,
)
from orchestrator.kernels.cpu.compiler import (
    MIN_PARALLEL_TOKENS,
    get_thread_range,
    jit_entry_point,
    jit_function,
    jit_inline,
    parallel_for,
)
from orchestrator.kernels.cpu.microkernel import (
    MR,
    TILE_FLOATS,
    Tile,
    make_zero_tile,
    specialize_row_count,
    update_tile,
)
from orchestrator.kernels.cpu.pointers import (
    BFLOAT16_TAG,
    CACHE_LINE_FLOATS,
    FLOAT32_TAG,
    INT64_TAG,
    DtypeTag,
    Pointer,
    allocate_on_stack,
    get_pack_factor,
    load_struct,
    make_pointer,
    offset_pointer,
)
from orchestrator.kernels.cpu.simd import (
    HALF_LANES,
    LANES,
    Vector,
    extract_lower_half,
    extract_upper_half,
    load_masked,
    load_vector,
    multiply_add,
    prefetch_line,
    reduce_max_masked,
    store_masked,
    store_vector,
    unpack_even_bfloat16,
    unpack_odd_bfloat16,
)
from orchestrator.kernels.cpu.simd_int8 import convert_int32_to_float
from orchestrator.kernels.cpu.vector_math import apply_activation
from orchestrator.kernels.quantization_layout import OUTLIER_COLUMN_COUNT

# Output modes.
STORE_OUTPUT = 0
ADD_TO_OUTPUT = 1
STORE_PANEL_MAXIMA = 2  # C is [tokens, panels]

# Indices into a panel's epilogue vectors, [vectors, LANES]. Float weights have only the bias.
BIAS_VECTOR = 0
ZERO_POINT_VECTOR = 1  # cancels the activations' zero point
FIRST_SCALE_VECTOR = 2  # one per scale group

# An MC block of A, a KC block of a panel and the next KC block fit in L2 together.
_MC = 44 * MR
_KC = 768
_ACCUMULATOR_FLOATS = _MC * LANES
_CACHE_LINES_PER_STEP = LANES // CACHE_LINE_FLOATS
_MIN_PREFETCH_STEPS = 96
# From this many rows per thread on, threads split A's rows, and each reads all of B. Below it they split B's panels.
_MIN_ROWS_PER_THREAD = 96


class GemmDescriptor(NamedTuple):
    """A layer's constant arguments. They are stored as an int64 array, so that a launch passes one address."""

    in_features: int
    out_features: int
    panels_address: int
    k_steps: int
    epilogue_vectors_address: int
    epilogue_vectors_per_panel: int
    steps_per_scale_group: int  # 0 if each output feature has at most one scale
    activation: int  # an index into ACTIVATIONS
    is_gated: int  # if so, a panel's lower lanes are the gate projection and its upper lanes the up projection
    outlier_columns_address: int  # of [OUTLIER_COLUMN_COUNT] int64 indices, or 0
    outlier_panels_address: int  # of those columns in bfloat16, [panels, OUTLIER_COLUMN_COUNT, LANES]


class BOperand(NamedTuple):
    panels: Pointer  # [panels, k_steps, LANES]
    descriptor: GemmDescriptor


class COperand(NamedTuple):
    data: Pointer
    stride: int
    output_mode: int


class RowBlock(NamedTuple):
    """An MC block, divided into register tiles whose row counts differ by at most 1."""

    first_row: int
    row_count: int
    tile_count: int


@jit_inline
def _is_quantized(a: Pointer) -> bool:
    return get_pack_factor(a) == 4


@jit_inline
def _accumulate_step(tile: Tile, row_count: int, a: Pointer, a_stride: int, b: Pointer, k: int) -> Tile:
    """Add the products of step `k` to `tile`. A float32 A takes two updates per step of bfloat16 pairs."""
    if get_pack_factor(a) == get_pack_factor(b):
        return update_tile(tile, row_count, offset_pointer(a, k), a_stride, load_vector(b, k * LANES))
    even_weights = unpack_even_bfloat16(load_vector(b, k * LANES))
    tile = update_tile(tile, row_count, offset_pointer(a, 2 * k), a_stride, even_weights)
    odd_weights = unpack_odd_bfloat16(load_vector(b, k * LANES))
    return update_tile(tile, row_count, offset_pointer(a, 2 * k + 1), a_stride, odd_weights)


@jit_inline
def _store_accumulator(accumulator: Vector, a: Pointer, scales: Pointer, output: Pointer, accumulate: bool) -> None:
    if _is_quantized(a):
        accumulator = convert_int32_to_float(accumulator) * load_vector(scales, 0)
    store_vector(output, 0, accumulator + load_vector(output, 0) if accumulate else accumulator)


@specialize_row_count
@jit_inline
def _run_microkernel(
    row_count: int,
    a: Pointer,
    a_stride: int,
    b: Pointer,
    step_count: int,
    prefetch_pointer: Pointer,
    prefetch_stride: int,
    scales: Pointer,
    partial_sums: Pointer,
    accumulate: bool,
) -> None:
    """Multiply `row_count` rows of A by a KC block of a panel into `partial_sums` [MR, LANES]."""
    tile = make_zero_tile()
    for k in range(step_count):
        prefetch_line(prefetch_pointer, k * prefetch_stride)
        if _CACHE_LINES_PER_STEP > 1:
            prefetch_line(prefetch_pointer, k * prefetch_stride + prefetch_stride // 2)
        tile = _accumulate_step(tile, row_count, a, a_stride, b, k)
    _store_accumulator(tile[0], a, scales, partial_sums, accumulate)
    if row_count > 1:
        _store_accumulator(tile[1], a, scales, offset_pointer(partial_sums, LANES), accumulate)
    if row_count > 2:
        _store_accumulator(tile[2], a, scales, offset_pointer(partial_sums, 2 * LANES), accumulate)
    if row_count > 3:
        _store_accumulator(tile[3], a, scales, offset_pointer(partial_sums, 3 * LANES), accumulate)
    if row_count > 4:
        _store_accumulator(tile[4], a, scales, offset_pointer(partial_sums, 4 * LANES), accumulate)
    if row_count > 5:
        _store_accumulator(tile[5], a, scales, offset_pointer(partial_sums, 5 * LANES), accumulate)


@jit_inline
def _get_epilogue_vectors(descriptor: GemmDescriptor, panel_index: int) -> Pointer:
    vectors = make_pointer(descriptor.epilogue_vectors_address, FLOAT32_TAG)
    return offset_pointer(vectors, panel_index * descriptor.epilogue_vectors_per_panel * LANES)


@jit_inline
def _add_outlier_products(vector: Vector, outliers: Pointer, descriptor: GemmDescriptor, panel_index: int) -> Vector:
    """Add the product of one token's unquantized `outliers` [OUTLIER_COLUMN_COUNT] and their bfloat16 weights."""
    outlier_panels = make_pointer(descriptor.outlier_panels_address, BFLOAT16_TAG)
    weights = offset_pointer(outlier_panels, panel_index * OUTLIER_COLUMN_COUNT * LANES)
    for index in range(OUTLIER_COLUMN_COUNT):
        vector = multiply_add(outliers[index], load_vector(weights, index * LANES), vector)
    return vector


@jit_inline
def _apply_epilogue(
    sums: Pointer, first_row: int, row_count: int, panel_index: int, a: AOperand, b: BOperand, c: COperand
) -> None:
    """Dequantize a tile's `sums` [row_count, LANES], apply the bias, activation and gate, and write them to C."""
    descriptor = b.descriptor
    vectors = _get_epilogue_vectors(descriptor, panel_index)
    panel_width = HALF_LANES if descriptor.is_gated else LANES
    first_column = panel_index * panel_width
    column_count = min(panel_width, descriptor.out_features - first_column)
    low_precision = get_pack_factor(a.data) > 1
    for row in range(first_row, first_row + row_count):
        vector = load_vector(sums, (row - first_row) * LANES)
        if _is_quantized(a.data):
            params = offset_pointer(a.quant_params, row * QUANT_PARAM_COUNT)
            vector = vector + load_vector(vectors, ZERO_POINT_VECTOR * LANES)
            vector = multiply_add(vector, params[TOKEN_SCALE], params[TOKEN_BIAS])
            if params[TOKEN_HAS_OUTLIERS]:
                vector = _add_outlier_products(vector, offset_pointer(params, TOKEN_OUTLIERS), descriptor, panel_index)
        vector = vector + load_vector(vectors, BIAS_VECTOR * LANES)
        if descriptor.is_gated:
            gate = apply_activation(vector, descriptor.activation, low_precision)
            vector = extract_lower_half(gate * extract_upper_half(vector))
        else:
            vector = apply_activation(vector, descriptor.activation, low_precision)
        if c.output_mode == STORE_PANEL_MAXIMA:
            c.data[row * c.stride + panel_index] = reduce_max_masked(vector, column_count)
            continue
        if c.output_mode == ADD_TO_OUTPUT:
            vector = vector + load_masked(c.data, row * c.stride + first_column, column_count, 0.0)
        store_masked(c.data, row * c.stride + first_column, column_count, vector)


@jit_function
def run_macrokernel(
    a: AOperand,
    b: BOperand,
    c: COperand,
    panel_index: int,
    block: RowBlock,
    tile_start: int,
    tile_stop: int,
    accumulators: Pointer,
) -> None:
    """Compute one panel's outputs for the tiles `tile_start:tile_stop` of `block`.

    `accumulators` [block.tile_count, MR, LANES] holds the partial sums between KC blocks.
    """
    k_steps = b.descriptor.k_steps
    k_block_count = -(-k_steps // _KC)
    k_block_steps = b.descriptor.steps_per_scale_group or -(-k_steps // k_block_count)
    # Each tile prefetches its fraction of the next KC block, so that memory traffic overlaps arithmetic.
    prefetch_stride = -(-LANES // max(tile_stop - tile_start, 1))
    scales = offset_pointer(_get_epilogue_vectors(b.descriptor, panel_index), FIRST_SCALE_VECTOR * LANES)
    min_tile_rows = block.row_count // block.tile_count
    extra_rows = block.row_count % block.tile_count
    for k_start in range(0, k_steps, k_block_steps):
        step_count = min(k_block_steps, k_steps - k_start)
        b_block = offset_pointer(b.panels, (panel_index * k_steps + k_start) * LANES)
        next_block = offset_pointer(b_block, max(step_count, _MIN_PREFETCH_STEPS) * LANES)
        a_block = offset_pointer(a.data, k_start * (get_pack_factor(b.panels) // get_pack_factor(a.data)))
        for tile_index in range(tile_start, tile_stop):
            row_count = min_tile_rows + 1 if tile_index < extra_rows else min_tile_rows
            first_row = block.first_row + tile_index * min_tile_rows + min(tile_index, extra_rows)
            a_tile = offset_pointer(a_block, first_row * a.stride)
            prefetch_pointer = offset_pointer(next_block, step_count * (tile_index - tile_start) * prefetch_stride)
            sums = offset_pointer(accumulators, tile_index * TILE_FLOATS if k_block_steps < k_steps else 0)
            _run_microkernel(
                row_count,
                (a_tile, a.stride, b_block, step_count, prefetch_pointer, prefetch_stride, scales, sums, k_start > 0),
            )
            if k_start + step_count == k_steps:
                _apply_epilogue(sums, first_row, row_count, panel_index, a, b, c)
        if b.descriptor.steps_per_scale_group:
            scales = offset_pointer(scales, LANES)


@jit_function
def _gemm_thread_main(
    thread_index: int, thread_count: int, a: AOperand, b: BOperand, c: COperand, row_count: int
) -> None:
    accumulators = allocate_on_stack(_ACCUMULATOR_FLOATS, FLOAT32_TAG)
    panel_count = -(-b.descriptor.out_features // (HALF_LANES if b.descriptor.is_gated else LANES))
    row_start = 0
    if row_count >= thread_count * _MIN_ROWS_PER_THREAD:
        row_start, row_stop = get_thread_range(thread_index, thread_count, row_count)
        # This thread now runs a single-threaded GEMM on its own rows.
        row_count = row_stop - row_start
        thread_index = 0
        thread_count = 1
    block_count = -(-row_count // _MC)
    for block_index in range(block_count):
        block_start, block_stop = get_thread_range(block_index, block_count, row_count)
        tile_count = -(-(block_stop - block_start) // MR)
        block = RowBlock(row_start + block_start, block_stop - block_start, tile_count)
        # A task is one (panel, tile) pair, numbered in panel-major order.
        task_start, task_stop = get_thread_range(thread_index, thread_count, panel_count * tile_count)
        for panel_index in range(task_start // tile_count, -(-task_stop // tile_count)):
            tile_start = max(task_start - panel_index * tile_count, 0)
            tile_stop = min(task_stop - panel_index * tile_count, tile_count)
            run_macrokernel(a, b, c, panel_index, block, tile_start, tile_stop, accumulators)


@jit_inline
def prepare_operands(
    thread_count: int,
    x_address: int,
    x_stride: int,
    token_count: int,
    token_bias_address: int,
    scratch_address: int,
    a_tag: DtypeTag,
    b_tag: DtypeTag,
    descriptor_address: int,
) -> tuple[AOperand, BOperand]:
    """Load the layer's `GemmDescriptor`, and convert the float32 activations to `a_tag`'s type."""
    descriptor = load_struct(make_pointer(descriptor_address, INT64_TAG), GemmDescriptor)
    x_data = make_pointer(x_address, FLOAT32_TAG)
    x = FloatActivations(
        x_data, x_stride, token_count, descriptor.in_features, token_bias_address, descriptor.outlier_columns_address
    )
    conversion_threads = thread_count if token_count >= MIN_PARALLEL_TOKENS else 1
    a = convert_activations(conversion_threads, x, a_tag, descriptor.k_steps, scratch_address)
    return a, BOperand(make_pointer(descriptor.panels_address, b_tag), descriptor)


@jit_entry_point
def run_gemm(
    thread_count: int,
    x_address: int,
    x_stride: int,
    token_count: int,
    token_bias_address: int,
    scratch_address: int,
    a_tag: DtypeTag,
    b_tag: DtypeTag,
    descriptor_address: int,
    output_address: int,
    output_stride: int,
    output_mode: int,
) -> None:
    """Apply a packed layer to x [token_count, in_features]. A `token_bias_address` of 0 means no token bias."""
    a, b = prepare_operands(
        thread_count,
        x_address,
        x_stride,
        token_count,
        token_bias_address,
        scratch_address,
        a_tag,
        b_tag,
        descriptor_address,
    )
    c = COperand(make_pointer(output_address, FLOAT32_TAG), output_stride, output_mode)
    parallel_for(_gemm_thread_main, thread_count, (a, b, c, token_count))
