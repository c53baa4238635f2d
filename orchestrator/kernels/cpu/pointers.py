"""Raw pointers for numba kernels.

A dtype tag is a NumPy scalar whose type selects a kernel's specialization; its value is unused. numba has no 16-bit
floats, so integer tags stand for them: see `DTYPE_TAGS`.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

CACHE_LINE_BYTES = 64
CACHE_LINE_FLOATS = CACHE_LINE_BYTES // 4

# For annotations only; numba infers the real types.
Pointer = Any
DtypeTag = Any

FLOAT32_TAG = np.float32(0)
FLOAT16_TAG = np.int16(0)
BFLOAT16_TAG = np.uint16(0)
BFLOAT16_PAIR_TAG = np.uint32(0)
INT8_QUAD_TAG = np.int32(0)
INT64_TAG = np.int64(0)


class DtypeTags(NamedTuple):
    scalar: DtypeTag  # of one value per element
    packed: DtypeTag  # of the element that one lane of a dot-product instruction reads


DTYPE_TAGS = {
    torch.float32: DtypeTags(FLOAT32_TAG, FLOAT32_TAG),
    torch.float16: DtypeTags(FLOAT16_TAG, FLOAT16_TAG),
    torch.bfloat16: DtypeTags(BFLOAT16_TAG, BFLOAT16_PAIR_TAG),
    torch.int8: DtypeTags(np.int8(0), INT8_QUAD_TAG),
}


def get_address(tensor: torch.Tensor | None) -> int:
    """Return the address of an optional kernel argument: 0 for None."""
    return 0 if tensor is None else tensor.data_ptr()


class _Float16Type(types.Type):
    def __init__(self) -> None:
        super().__init__(name="Float16")


register_model(_Float16Type)(lambda manager, numba_type: models.PrimitiveModel(manager, numba_type, ir.HalfType()))


@intrinsic
def make_pointer(_: Any, address: Any, dtype_tag: Any) -> Any:
    """Return a pointer to the elements of `dtype_tag`'s type at the integer `address`."""
    pointer_type = types.CPointer(_Float16Type() if dtype_tag == types.int16 else dtype_tag)

    def emit_code(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(pointer_type))

    return pointer_type(types.int64, dtype_tag), emit_code


@intrinsic
def offset_pointer(_: Any, pointer: Any, element_count: Any) -> Any:
    """Return `pointer` advanced by `element_count` elements."""

    def emit_code(context: Any, builder: Any, _: Any, args: Any) -> Any:
        base, offset = args
        return builder.gep(base, [offset])

    return pointer(pointer, types.int64), emit_code


@intrinsic
def cast_pointer(_: Any, pointer: Any, dtype_tag: Any) -> Any:
    """Return `pointer` reinterpreted as a pointer to `dtype_tag`'s type."""
    pointer_type = types.CPointer(dtype_tag)

    def emit_code(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.bitcast(args[0], context.get_value_type(pointer_type))

    return pointer_type(pointer, dtype_tag), emit_code


@intrinsic
def get_pack_factor(_: Any, pointer: Any) -> Any:
    """Return the number of values in each element of `pointer`, as a compile-time constant."""
    pack_factor = {types.uint32: 2, types.int32: 4}.get(pointer.dtype, 1)
    return types.int64(pointer), lambda *_: ir.IntType(64)(pack_factor)


@intrinsic(prefer_literal=True)
def allocate_on_stack(_: Any, element_count: Any, dtype_tag: Any) -> Any:
    """Return a pointer to uninitialized, cache-line-aligned stack memory. `element_count` must be a constant."""
    element_type = types.unliteral(dtype_tag)

    def emit_code(context: Any, builder: Any, _: Any, args: Any) -> Any:
        buffer = cgutils.alloca_once(builder, context.get_value_type(element_type), size=element_count.literal_value)
        buffer.align = CACHE_LINE_BYTES
        return buffer

    return types.CPointer(element_type)(element_count, dtype_tag), emit_code


@intrinsic
def load_struct(_: Any, pointer: Any, tuple_class: Any) -> Any:
    """Return the NamedTuple of `tuple_class` whose fields are the consecutive elements at `pointer`."""
    python_class = tuple_class.instance_class
    tuple_type = types.NamedUniTuple(pointer.dtype, len(python_class._fields), python_class)

    def emit_code(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.load(builder.bitcast(args[0], context.get_value_type(tuple_type).as_pointer()))

    return tuple_type(pointer, tuple_class), emit_code
