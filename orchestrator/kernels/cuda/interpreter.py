"""Runs the kernels in Triton's interpreter. Import this module before anything else imports Triton."""

import os
from typing import Any

os.environ["TRITON_INTERPRET"] = "1"

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

# The interpreter holds these types as raw bits. Its own conversions truncate, and its dot multiplies the bits.
_TORCH_DTYPES = {"bf16": torch.bfloat16, "fp8e4nv": torch.float8_e4m3fn, "fp16": torch.float16, "fp32": torch.float32}
_SIGNED_BITS = {8: torch.int8, 16: torch.int16, 32: torch.int32}
_original_dot = interpreter.InterpreterBuilder.create_dot
_original_binary_op = interpreter.InterpreterBuilder.binary_op


def _convert_float(data: np.ndarray, source: Any, target: Any, rounding_mode: Any) -> np.ndarray:
    bits = np.frombuffer(data.tobytes(), f"i{data.itemsize}").copy()
    values = torch.from_numpy(bits).view(_TORCH_DTYPES[source.name]).float()
    converted = values.to(_TORCH_DTYPES[target.name]).view(_SIGNED_BITS[target.primitive_bitwidth])
    return converted.numpy().reshape(data.shape)


def _create_widening_dot(builder: Any, a: Any, b: Any, *arguments: Any) -> Any:
    operands = (builder.cast_impl(operand, tl.float32) if operand.dtype.is_bf16() else operand for operand in (a, b))
    return _original_dot(builder, *operands, *arguments)


def _apply_binary_op(builder: Any, *arguments: Any) -> Any:
    """The interpreter gives a comparison its operands' dtype, so a broadcast of it would not be a mask."""
    result = _original_binary_op(builder, *arguments)
    return interpreter.TensorHandle(result.data, tl.int1) if result.data.dtype == np.bool_ else result


interpreter.InterpreterBuilder.binary_op = _apply_binary_op
interpreter._convert_float = _convert_float
interpreter.InterpreterBuilder.create_dot = _create_widening_dot
