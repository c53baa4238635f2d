"""Converts a GEMM's float32 activations to the weights' precision: bfloat16 pairs, or int8 with a scale per token."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.extending import overload

from orchestrator.kernels.cpu.compiler import get_thread_range, jit_function, jit_inline, parallel_for
from orchestrator.kernels.cpu.pointers import (
    BFLOAT16_TAG,
    CACHE_LINE_BYTES,
    FLOAT32_TAG,
    INT64_TAG,
    DtypeTag,
    Pointer,
    make_pointer,
    offset_pointer,
)
from orchestrator.kernels.cpu.simd import (
    LANES,
    broadcast_scalar,
    load_vector,
    multiply_add,
    reduce_max,
    reduce_sum,
    store_scalar,
)
from orchestrator.kernels.cpu.simd_int8 import apply_hadamard_block, store_low_bytes, update_max_abs
from orchestrator.kernels.quantization_layout import (
    HADAMARD_BLOCK_SIZE,
    INT8_MAX,
    OUTLIER_COLUMN_COUNT,
    OUTLIER_ENERGY_FRACTION,
)

ZERO_POINT = 128  # `dot_u8s8` takes unsigned activations

# Indices into a token's float32 quantization parameters. The norms are written only if there is a token bias.
TOKEN_SCALE = 0
TOKEN_NORM = 1  # L2 norm of the activations
TOKEN_ERROR_NORM = 2  # L2 norm of their rounding error
TOKEN_BIAS = 3
TOKEN_HAS_OUTLIERS = 4
TOKEN_OUTLIERS = 5  # the first of OUTLIER_COLUMN_COUNT unquantized features
QUANT_PARAM_COUNT = TOKEN_OUTLIERS + OUTLIER_COLUMN_COUNT

# Adding this rounds a float32 to an integer, and leaves that integer plus ZERO_POINT in the low byte.
_ROUNDING_BIAS = 1.5 * 2**23 + ZERO_POINT


class FloatActivations(NamedTuple):
    data: Pointer  # [token_count, in_features]
    stride: int
    token_count: int
    in_features: int
    token_bias_address: int  # of [token_count] floats, or 0
    outlier_columns_address: int  # of [OUTLIER_COLUMN_COUNT] int64 indices, or 0


class AOperand(NamedTuple):
    data: Pointer  # [tokens, K], in elements of the dot-product instruction
    stride: int
    quant_params: Pointer  # [tokens, QUANT_PARAM_COUNT]; int8 only


@jit_function
def _downcast_thread_main(thread_index: int, thread_count: int, x: FloatActivations, output: Pointer) -> None:
    start, stop = get_thread_range(thread_index, thread_count, x.token_count)
    for token in range(start, stop):
        source = offset_pointer(x.data, token * x.stride)
        destination = offset_pointer(output, token * x.in_features)
        for k in range(x.in_features):
            store_scalar(destination, k, source[k])


@jit_function
def _rotate_token(source: Pointer, in_features: int, padded_features: int, rotated: Pointer) -> tuple[float, float]:
    """Write the Hadamard transform of `source` to `rotated`, which may alias it. Return (max abs, squared norm)."""
    for k in range(0, in_features, HADAMARD_BLOCK_SIZE):
        apply_hadamard_block(offset_pointer(source, k), in_features - k, offset_pointer(rotated, k))
    max_abs = broadcast_scalar(1e-30)
    squares = broadcast_scalar(0.0)
    for k in range(0, padded_features, LANES):
        vector = load_vector(rotated, k)
        max_abs = update_max_abs(max_abs, vector)
        squares = multiply_add(vector, vector, squares)
    return reduce_max(max_abs), reduce_sum(squares)


@jit_inline
def _split_outliers(
    source: Pointer, x: FloatActivations, squared_norm: float, outliers: Pointer, remainder: Pointer
) -> bool:
    """`quantize.split_outliers` for one token. If this returns False, it has written nothing."""
    if not x.outlier_columns_address:
        return False
    columns = make_pointer(x.outlier_columns_address, INT64_TAG)
    outlier_energy = np.float32(0)
    for index in range(OUTLIER_COLUMN_COUNT):
        outlier_energy += source[columns[index]] * source[columns[index]]
    if not outlier_energy > OUTLIER_ENERGY_FRACTION * squared_norm:
        return False
    for k in range(x.in_features):
        remainder[k] = source[k]
    for index in range(OUTLIER_COLUMN_COUNT):
        outliers[index] = source[columns[index]]
        remainder[columns[index]] = 0
    return True


@jit_function
def _quantize_thread_main(
    thread_index: int, thread_count: int, x: FloatActivations, output: AOperand, thread_buffers: Pointer
) -> None:
    padded_features = 4 * output.stride
    rotated = offset_pointer(thread_buffers, thread_index * padded_features)
    start, stop = get_thread_range(thread_index, thread_count, x.token_count)
    for token in range(start, stop):
        source = offset_pointer(x.data, token * x.stride)
        params = offset_pointer(output.quant_params, token * QUANT_PARAM_COUNT)
        max_abs, squared_norm = _rotate_token(source, x.in_features, padded_features, rotated)
        has_outliers = _split_outliers(source, x, squared_norm, offset_pointer(params, TOKEN_OUTLIERS), rotated)
        if has_outliers:
            max_abs, squared_norm = _rotate_token(rotated, x.in_features, padded_features, rotated)
        params[TOKEN_HAS_OUTLIERS] = has_outliers
        scale = max_abs * np.float32(1 / INT8_MAX)
        inverse_scale = np.float32(1) / scale
        for k in range(0, padded_features, LANES):
            biased = multiply_add(load_vector(rotated, k), inverse_scale, _ROUNDING_BIAS)
            store_low_bytes(output.data, token * padded_features + k, biased)
        params[TOKEN_SCALE] = scale + squared_norm * np.float32(0)  # propagates NaN, which int8 cannot represent
        params[TOKEN_BIAS] = 0
        if x.token_bias_address:  # an LM head, whose pruned argmax needs the norms
            squared_errors = broadcast_scalar(0.0)
            for k in range(0, padded_features, LANES):
                vector = load_vector(rotated, k)
                rounded = multiply_add(vector, inverse_scale, _ROUNDING_BIAS) - _ROUNDING_BIAS
                error = multiply_add(rounded, -scale, vector)
                squared_errors = multiply_add(error, error, squared_errors)
            params[TOKEN_NORM] = np.sqrt(squared_norm)
            params[TOKEN_ERROR_NORM] = np.sqrt(reduce_sum(squared_errors))
            params[TOKEN_BIAS] = make_pointer(x.token_bias_address, FLOAT32_TAG)[token]


def count_scratch_floats(token_count: int, k_steps: int, thread_count: int) -> int:
    """Return the size of the scratch buffer of `convert_activations`, including alignment padding."""
    return (token_count + 4 * thread_count + 1) * (k_steps + QUANT_PARAM_COUNT)


def convert_activations(
    thread_count: int, x: FloatActivations, dtype_tag: DtypeTag, k_steps: int, scratch_address: int
) -> Any:
    """Return `x` as an `AOperand` of `dtype_tag`'s type. Except for float32, it has `k_steps` elements per token.

    For int8 the scratch buffer holds the quantization parameters, then the quantized activations, then one rotated
    float32 token per thread.
    """


@overload(convert_activations, jit_options={"forceinline": True}, strict=False)
def _overload_convert_activations(thread_count: Any, x: Any, dtype_tag: Any, k_steps: Any, scratch_address: Any) -> Any:
    def keep_float32(thread_count: int, x: Any, dtype_tag: DtypeTag, k_steps: int, scratch_address: int) -> AOperand:
        return AOperand(x.data, x.stride, make_pointer(scratch_address, FLOAT32_TAG))

    def convert_to_bfloat16(
        thread_count: int, x: Any, dtype_tag: DtypeTag, k_steps: int, scratch_address: int
    ) -> AOperand:
        parallel_for(_downcast_thread_main, thread_count, (x, make_pointer(scratch_address, BFLOAT16_TAG)))
        return AOperand(make_pointer(scratch_address, dtype_tag), k_steps, make_pointer(scratch_address, FLOAT32_TAG))

    def convert_to_int8(thread_count: int, x: Any, dtype_tag: DtypeTag, k_steps: int, scratch_address: int) -> AOperand:
        data_address = scratch_address + 4 * QUANT_PARAM_COUNT * x.token_count
        data_end = data_address + 4 * k_steps * x.token_count
        buffers_address = (data_end + CACHE_LINE_BYTES - 1) // CACHE_LINE_BYTES * CACHE_LINE_BYTES
        output = AOperand(make_pointer(data_address, dtype_tag), k_steps, make_pointer(scratch_address, FLOAT32_TAG))
        parallel_for(_quantize_thread_main, thread_count, (x, output, make_pointer(buffers_address, FLOAT32_TAG)))
        return output

    return {types.float32: keep_float32, types.uint32: convert_to_bfloat16, types.int32: convert_to_int8}[dtype_tag]
