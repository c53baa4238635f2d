"""SIMD operations of the int8 kernels. An accumulator holds int32 bits until `convert_int32_to_float`."""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import types

from orchestrator.kernels.cpu.compiler import CPU_FEATURES, INT32, emit_call
from orchestrator.kernels.cpu.simd import (
    FLOAT_VECTOR,
    INT16,
    INT_VECTOR,
    LANES,
    VECTOR,
    define_operation,
    emit_broadcast,
    emit_concat,
    emit_prefix_mask,
    emit_shuffle,
    emit_slice,
)
from orchestrator.kernels.quantization_layout import HADAMARD_BLOCK_SIZE

_INT8 = ir.IntType(8)
_VNNI_LANES = 16 if "+avx512vnni" in CPU_FEATURES else 8 if "+avxvnni" in CPU_FEATURES else 0


@define_operation(VECTOR, types.int32, VECTOR, VECTOR)
def dot_u8s8(builder: Any, a_quad: Any, b_quads: Any, accumulator: Any) -> Any:
    """Add the dot product of the four uint8 in `a_quad` with the four int8 in each lane of `b_quads`."""
    b_quads = builder.bitcast(b_quads, INT_VECTOR)
    accumulator = builder.bitcast(accumulator, INT_VECTOR)
    if not _VNNI_LANES:
        products = _emit_dot_without_vnni(builder, emit_broadcast(builder, a_quad), b_quads)
        return builder.bitcast(builder.add(accumulator, products), FLOAT_VECTOR)
    a = emit_broadcast(builder, a_quad, _VNNI_LANES)
    results = []
    for start in range(0, LANES, _VNNI_LANES):
        b = emit_slice(builder, b_quads, start, _VNNI_LANES)
        addend = emit_slice(builder, accumulator, start, _VNNI_LANES)
        results.append(emit_call(builder, f"llvm.x86.avx512.vpdpbusd.{32 * _VNNI_LANES}", addend.type, addend, a, b))
    return builder.bitcast(emit_concat(builder, results), FLOAT_VECTOR)


def _emit_dot_without_vnni(builder: Any, a_quads: Any, b_quads: Any) -> Any:
    """Multiply the odd bytes and the even bytes as 16-bit words, in the pattern that LLVM lowers to `vpmaddwd`."""
    word_count = 2 * LANES
    word_vector = ir.VectorType(INT16, word_count)
    product_vector = ir.VectorType(INT32, word_count)
    byte_shift = emit_broadcast(builder, INT16(8), word_count)
    odd_bytes = [builder.bitcast(quads, word_vector) for quads in (a_quads, b_quads)]  # in each word's high byte
    even_bytes = [builder.shl(words, byte_shift) for words in odd_bytes]
    partial_sums = []
    for a_words, b_words in (odd_bytes, even_bytes):
        a = builder.sext(builder.lshr(a_words, byte_shift), product_vector)
        b = builder.sext(builder.ashr(b_words, byte_shift), product_vector)
        products = builder.mul(a, b)
        even_products = emit_shuffle(builder, products, products, range(0, word_count, 2))
        odd_products = emit_shuffle(builder, products, products, range(1, word_count, 2))
        partial_sums.append(builder.add(even_products, odd_products))
    return builder.add(*partial_sums)


@define_operation(VECTOR, VECTOR, VECTOR)
def update_max_abs(builder: Any, max_abs: Any, vector: Any) -> Any:
    """Return max(max_abs, abs(vector)), by comparing the bits of the non-negative floats as integers."""
    abs_bits = builder.and_(builder.bitcast(vector, INT_VECTOR), emit_broadcast(builder, INT32(0x7FFFFFFF)))
    max_bits = emit_call(builder, f"llvm.umax.v{LANES}i32", INT_VECTOR, builder.bitcast(max_abs, INT_VECTOR), abs_bits)
    return builder.bitcast(max_bits, FLOAT_VECTOR)


@define_operation(VECTOR, VECTOR)
def convert_int32_to_float(builder: Any, accumulator: Any) -> Any:
    return builder.sitofp(builder.bitcast(accumulator, INT_VECTOR), FLOAT_VECTOR)


@define_operation(types.none, None, types.int64, VECTOR)
def store_low_bytes(builder: Any, pointer: Any, byte_offset: Any, vector: Any) -> None:
    """Store the least significant byte of each lane."""
    low_bytes = builder.trunc(builder.bitcast(vector, INT_VECTOR), ir.VectorType(_INT8, LANES))
    address = builder.gep(builder.bitcast(pointer, _INT8.as_pointer()), [byte_offset])
    builder.store(low_bytes, builder.bitcast(address, low_bytes.type.as_pointer()), align=1)


@define_operation(types.none, None, types.int64, None)
def apply_hadamard_block(builder: Any, source: Any, count: Any, destination: Any) -> None:
    """Write the Hadamard transform of HADAMARD_BLOCK_SIZE floats, reading those past `count` as zeros."""
    size = HADAMARD_BLOCK_SIZE
    block_type = ir.VectorType(ir.FloatType(), size)
    address = builder.bitcast(source, block_type.as_pointer())
    mask = emit_prefix_mask(builder, count, size)
    values = emit_call(
        builder, f"llvm.masked.load.v{size}f32.p0", block_type, address, INT32(4), mask, block_type(None)
    )
    for stage in range(size.bit_length() - 1):
        distance = 1 << stage
        partners = emit_shuffle(builder, values, values, (lane ^ distance for lane in range(size)))
        signs = block_type([-1.0 if lane & distance else 1.0 for lane in range(size)])
        values = emit_call(builder, f"llvm.fmuladd.v{size}f32", block_type, values, signs, partners)
    values = builder.fmul(values, block_type([size**-0.5] * size))
    builder.store(values, builder.bitcast(destination, block_type.as_pointer()), align=1)
