"""SIMD operations for numba kernels.

A `Vector` is LANES floats, which LLVM splits over several registers. LANES is chosen so that a microkernel's MR
accumulators, one B vector and one broadcast A value fill the register file.

The `builder` parameter of an operation is supplied by the compiler: kernels call `load_vector(pointer, index)`.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, models, register_model

from orchestrator.forward_batch import KV_BLOCK_SIZE
from orchestrator.kernels.cpu.compiler import BYTE_POINTER, CPU_FEATURES, INT32, INT64, emit_call

LANES = 64 if "+avx512f" in CPU_FEATURES else 16
HALF_LANES = LANES // 2
HAS_BFLOAT16_DOT = "+avx512bf16" in CPU_FEATURES

_REGISTER_LANES = 16 if "+avx512f" in CPU_FEATURES else 8
_FLOAT16_MAX = 65504


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__(name="Vector")


class _BFloat16Type(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


INT16 = ir.IntType(16)
_FLOAT32 = ir.FloatType()
_FLOAT16 = ir.HalfType()
_BFLOAT16 = _BFloat16Type()
FLOAT_VECTOR = ir.VectorType(_FLOAT32, LANES)
INT_VECTOR = ir.VectorType(INT32, LANES)
_INTRINSIC_SUFFIX = f"v{LANES}f32"

Vector = Any  # for annotations only; numba infers the real type
VECTOR = _VectorType()
register_model(_VectorType)(lambda manager, numba_type: models.PrimitiveModel(manager, numba_type, FLOAT_VECTOR))


def define_operation(
    return_type: Any, *parameter_types: Any, python_operator: Any = None
) -> Callable[[Callable[..., Any]], Any]:
    """Make `emitter(builder, *values)` callable in kernels, by its name or as `python_operator`.

    A parameter type of None accepts the caller's type. A scalar passed for a VECTOR parameter is broadcast.
    """

    def register_emitter(emitter: Callable[..., Any]) -> Any:
        def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            values = []
            for value, actual_type, expected_type in zip(args, signature.args, parameter_types, strict=True):
                if expected_type is VECTOR and actual_type != VECTOR:
                    value = emit_broadcast(builder, context.cast(builder, value, actual_type, types.float32))
                elif expected_type is not None:
                    value = context.cast(builder, value, actual_type, expected_type)
                values.append(value)
            result = emitter(builder, *values)
            return context.get_dummy_value() if result is None else result

        class OperationTemplate(AbstractTemplate):
            key = staticmethod(python_operator or emitter)

            def generic(self, args: Any, kwargs: Any) -> Any:
                return return_type(*args) if python_operator is None or VECTOR in args else None

        infer_global(python_operator or emitter, types.Function(OperationTemplate))
        if python_operator is None:
            lower_builtin(emitter, types.VarArg(types.Any))(emit_code)
        else:
            for operands in ((_VectorType, _VectorType), (_VectorType, types.Number), (types.Number, _VectorType)):
                lower_builtin(python_operator, *operands)(emit_code)
        return emitter

    return register_emitter


def emit_shuffle(builder: Any, first: Any, second: Any, lane_indices: Iterable[int]) -> Any:
    """Select lanes from the concatenation of `first` and `second`."""
    indices = list(lane_indices)
    return builder.shuffle_vector(first, second, ir.VectorType(INT32, len(indices))(indices))


def emit_slice(builder: Any, vector: Any, start: int, lane_count: int) -> Any:
    return emit_shuffle(builder, vector, vector, range(start, start + lane_count))


def emit_broadcast(builder: Any, scalar: Any, lane_count: int = LANES) -> Any:
    single_lane = builder.insert_element(ir.VectorType(scalar.type, 1)(None), scalar, INT32(0))
    return emit_shuffle(builder, single_lane, single_lane, [0] * lane_count)


def emit_concat(builder: Any, parts: list[Any]) -> Any:
    """Concatenate a power-of-two number of equally long vectors."""
    while len(parts) > 1:
        lanes = range(2 * parts[0].type.count)
        parts = [emit_shuffle(builder, low, high, lanes) for low, high in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]


def emit_prefix_mask(builder: Any, count: Any, lane_count: int = LANES) -> Any:
    """Return a mask that is true in the first `count` lanes."""
    lane_indices = ir.VectorType(INT32, lane_count)(list(range(lane_count)))
    return builder.icmp_signed("<", lane_indices, emit_broadcast(builder, builder.trunc(count, INT32), lane_count))


def _emit_load(builder: Any, pointer: Any, index: Any, lane_count: int = LANES) -> Any:
    """Load `lane_count` elements. 16-bit floats are widened to float32; packed 32-bit elements keep their bits."""
    element_type = pointer.type.pointee
    address = builder.bitcast(builder.gep(pointer, [index]), ir.VectorType(element_type, lane_count).as_pointer())
    value = builder.load(address, align=1)
    if element_type == _FLOAT16:
        return builder.fpext(value, ir.VectorType(_FLOAT32, lane_count))
    if element_type == INT16:
        widened = builder.zext(value, ir.VectorType(INT32, lane_count))
        value = builder.shl(widened, emit_broadcast(builder, INT32(16), lane_count))
    return builder.bitcast(value, ir.VectorType(_FLOAT32, lane_count))


def _emit_vector_address(builder: Any, pointer: Any, index: Any) -> Any:
    return builder.bitcast(builder.gep(pointer, [index]), FLOAT_VECTOR.as_pointer())


def _emit_shift_left(builder: Any, vector: Any, bit_count: int) -> Any:
    shifted = builder.shl(builder.bitcast(vector, INT_VECTOR), emit_broadcast(builder, INT32(bit_count)))
    return builder.bitcast(shifted, FLOAT_VECTOR)


def _emit_reduction(builder: Any, vector: Any, combine: Callable[[Any, Any], Any]) -> Any:
    while vector.type.count > 1:
        half_count = vector.type.count // 2
        low = emit_slice(builder, vector, 0, half_count)
        high = emit_slice(builder, vector, half_count, half_count)
        vector = combine(low, high)
    return builder.extract_element(vector, INT32(0))


@define_operation(types.int64, None)
def increment_atomically(builder: Any, counter: Any) -> Any:
    """Add 1 to the int64 at `counter`, and return its previous value."""
    return builder.atomic_rmw("add", counter, INT64(1), "monotonic")


@define_operation(types.none, None, types.int64)
def prefetch_line(builder: Any, pointer: Any, index: Any) -> None:
    """Prefetch a cache line into L2. An invalid address does not fault."""
    address = builder.bitcast(builder.gep(pointer, [index]), BYTE_POINTER)
    emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), address, INT32(0), INT32(2), INT32(1))


@define_operation(VECTOR, VECTOR)
def broadcast_scalar(builder: Any, value: Any) -> Any:
    return value  # `define_operation` has broadcast it


@define_operation(VECTOR, None, types.int64)
def load_vector(builder: Any, pointer: Any, index: Any) -> Any:
    return _emit_load(builder, pointer, index)


@define_operation(VECTOR, VECTOR)
def insert_compiler_barrier(builder: Any, vector: Any) -> Any:
    """Force `vector` to be computed before any later load, which LLVM would hoist and so spill the accumulators."""
    if "+avx2" not in CPU_FEATURES:
        return vector
    registers = [emit_slice(builder, vector, start, _REGISTER_LANES) for start in range(0, LANES, _REGISTER_LANES)]
    signature = ir.FunctionType(registers[0].type, [registers[0].type])
    results = [builder.asm(signature, "", "=v,0,~{memory}", [register], side_effect=True) for register in registers]
    return emit_concat(builder, results)


@define_operation(VECTOR, None, None, types.int64)
def load_blocks(builder: Any, pointer: Any, block_offsets: Any, index: Any) -> Any:
    """Concatenate the KV_BLOCK_SIZE elements at `pointer + offset + index`, for each of `block_offsets`."""
    offsets = [builder.load(builder.gep(block_offsets, [INT32(block)])) for block in range(LANES // KV_BLOCK_SIZE)]
    parts = [_emit_load(builder, builder.gep(pointer, [offset]), index, KV_BLOCK_SIZE) for offset in offsets]
    return emit_concat(builder, parts)


@define_operation(VECTOR, None, types.int64, types.int64, VECTOR)
def load_masked(builder: Any, pointer: Any, index: Any, count: Any, fill_value: Any) -> Any:
    """Load the first `count` lanes from float32 memory, and take the others from `fill_value`."""
    address = _emit_vector_address(builder, pointer, index)
    mask = emit_prefix_mask(builder, count)
    name = f"llvm.masked.load.{_INTRINSIC_SUFFIX}.p0"
    return emit_call(builder, name, FLOAT_VECTOR, address, INT32(4), mask, fill_value)


@define_operation(types.none, None, types.int64, VECTOR)
def store_vector(builder: Any, pointer: Any, index: Any, vector: Any) -> None:
    builder.store(vector, _emit_vector_address(builder, pointer, index), align=1)


@define_operation(types.none, None, types.int64, types.int64, VECTOR)
def store_masked(builder: Any, pointer: Any, index: Any, count: Any, vector: Any) -> None:
    """Store the first `count` lanes."""
    address = _emit_vector_address(builder, pointer, index)
    mask = emit_prefix_mask(builder, count)
    emit_call(builder, f"llvm.masked.store.{_INTRINSIC_SUFFIX}.p0", ir.VoidType(), vector, address, INT32(4), mask)


@define_operation(types.none, None, types.int64, types.float32)
def store_scalar(builder: Any, pointer: Any, index: Any, value: Any) -> None:
    """Store one float, rounded to nearest even if the element has 16 bits. float16 saturates."""
    if pointer.type.pointee == _FLOAT16:
        for comparison, limit in ((">", _FLOAT32(_FLOAT16_MAX)), ("<", _FLOAT32(-_FLOAT16_MAX))):
            value = builder.select(builder.fcmp_ordered(comparison, value, limit), limit, value)
        value = builder.fptrunc(value, _FLOAT16)
    elif pointer.type.pointee != _FLOAT32:
        value = builder.trunc(round_to_bfloat16_bits(builder, value), INT16)
    builder.store(value, builder.gep(pointer, [index]))


@define_operation(types.none, None, types.int64, VECTOR)
def store_converted(builder: Any, pointer: Any, index: Any, vector: Any) -> None:
    """Store as float32, or as bfloat16 if `pointer` holds pairs (needs HAS_BFLOAT16_DOT). `index` counts values."""
    if pointer.type.pointee != _FLOAT32:
        rounded = builder.fptrunc(vector, ir.VectorType(_BFLOAT16, LANES))
        vector = builder.bitcast(rounded, ir.VectorType(INT16, LANES))
        pointer = builder.bitcast(pointer, INT16.as_pointer())
    builder.store(vector, builder.bitcast(builder.gep(pointer, [index]), vector.type.as_pointer()), align=1)


@define_operation(VECTOR, VECTOR, VECTOR, VECTOR)
def multiply_add(builder: Any, a: Any, b: Any, addend: Any) -> Any:
    return emit_call(builder, f"llvm.fmuladd.{_INTRINSIC_SUFFIX}", FLOAT_VECTOR, a, b, addend)


@define_operation(VECTOR, types.uint32, VECTOR, VECTOR)
def dot_bfloat16(builder: Any, a_pair: Any, b_pairs: Any, accumulator: Any) -> Any:
    """Add the dot product of `a_pair` with each lane of `b_pairs` to `accumulator`. Needs HAS_BFLOAT16_DOT."""
    register_type = ir.VectorType(_BFLOAT16, 2 * _REGISTER_LANES)
    a = builder.bitcast(emit_broadcast(builder, a_pair, _REGISTER_LANES), register_type)
    results = []
    for start in range(0, LANES, _REGISTER_LANES):
        b = builder.bitcast(emit_slice(builder, b_pairs, start, _REGISTER_LANES), register_type)
        addend = emit_slice(builder, accumulator, start, _REGISTER_LANES)
        results.append(emit_call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", addend.type, addend, a, b))
    return emit_concat(builder, results)


@define_operation(VECTOR, VECTOR)
def unpack_even_bfloat16(builder: Any, pairs: Any) -> Any:
    return _emit_shift_left(builder, pairs, 16)


@define_operation(VECTOR, VECTOR)
def unpack_odd_bfloat16(builder: Any, pairs: Any) -> Any:
    high_bits = builder.and_(builder.bitcast(pairs, INT_VECTOR), emit_broadcast(builder, INT32(-1 << 16)))
    return builder.bitcast(high_bits, FLOAT_VECTOR)


@define_operation(types.uint32, types.float32)
def round_to_bfloat16_bits(builder: Any, value: Any) -> Any:
    """Round to nearest even, and return the bfloat16 in the low 16 bits."""
    bits = builder.bitcast(value, INT32)
    is_odd = builder.and_(builder.lshr(bits, INT32(16)), INT32(1))
    return builder.lshr(builder.add(bits, builder.add(is_odd, INT32(0x7FFF))), INT32(16))


@define_operation(VECTOR, VECTOR)
def extract_lower_half(builder: Any, vector: Any) -> Any:
    """Zero the upper lanes, so that LLVM eliminates the instructions that compute them."""
    return emit_shuffle(builder, vector, FLOAT_VECTOR(None), [*range(HALF_LANES), *[LANES] * HALF_LANES])


@define_operation(VECTOR, VECTOR)
def extract_upper_half(builder: Any, vector: Any) -> Any:
    """Move the upper lanes to the lower lanes, and zero the upper lanes."""
    return emit_shuffle(builder, vector, FLOAT_VECTOR(None), range(HALF_LANES, HALF_LANES + LANES))


@define_operation(VECTOR, VECTOR, VECTOR, VECTOR, VECTOR)
def select_if_less(builder: Any, a: Any, b: Any, if_true: Any, if_false: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", a, b), if_true, if_false)


@define_operation(types.uint64, VECTOR, VECTOR)
def compare_greater(builder: Any, vector: Any, threshold: Any) -> Any:
    """Return a bit mask of the lanes that exceed `threshold` or are NaN."""
    return builder.zext(builder.bitcast(builder.fcmp_unordered(">", vector, threshold), ir.IntType(LANES)), INT64)


@define_operation(types.int64, types.uint64)
def count_trailing_zeros(builder: Any, bits: Any) -> Any:
    return builder.cttz(bits, ir.IntType(1)(1))


@define_operation(types.float32, types.int32)
def bitcast_to_float(builder: Any, bits: Any) -> Any:
    return builder.bitcast(bits, _FLOAT32)


@define_operation(VECTOR, VECTOR)
def shift_into_exponent(builder: Any, vector: Any) -> Any:
    """Move each lane's low mantissa bits into its exponent field."""
    return _emit_shift_left(builder, vector, 23)


@define_operation(types.float32, VECTOR)
def reduce_sum(builder: Any, vector: Any) -> Any:
    return _emit_reduction(builder, vector, builder.fadd)


@define_operation(types.float32, VECTOR)
def reduce_max(builder: Any, vector: Any) -> Any:
    return _emit_reduction(builder, vector, lambda a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))


@define_operation(types.float32, VECTOR, types.int64)
def reduce_max_masked(builder: Any, vector: Any, count: Any) -> Any:
    """Return the maximum of the first `count` lanes, or +inf if one of them is NaN."""
    infinity = FLOAT_VECTOR([float("inf")] * LANES)
    negative_infinity = FLOAT_VECTOR([float("-inf")] * LANES)
    vector = builder.select(builder.fcmp_ordered("<", vector, infinity), vector, infinity)
    return reduce_max(builder, builder.select(emit_prefix_mask(builder, count), vector, negative_infinity))


define_operation(VECTOR, VECTOR, VECTOR, python_operator=operator.add)(ir.IRBuilder.fadd)
define_operation(VECTOR, VECTOR, VECTOR, python_operator=operator.sub)(ir.IRBuilder.fsub)
define_operation(VECTOR, VECTOR, VECTOR, python_operator=operator.mul)(ir.IRBuilder.fmul)
define_operation(VECTOR, VECTOR, VECTOR, python_operator=operator.truediv)(ir.IRBuilder.fdiv)
