"""Serializes messages that cross the network. Decoding never runs code that the sender chooses.

A message is the length of a JSON document, the document, and then the raw data of its NumPy arrays. msgspec converts
and validates values by their type annotations. The JSON encoder is the standard library's, because seeds, input
fields and file names may hold integers beyond 64 bits and lone surrogates, which msgspec's encoders reject.
"""

from __future__ import annotations

import json
import math
from typing import Any, get_origin

import msgspec
import numpy as np

_HEADER_BYTES = 8
_NUMERIC_DTYPE_KINDS = "biuf"
_MAX_RANGE_LENGTH = 1 << 24
# Input rows are validated as Unicode, so none of their keys can equal these.
_ARRAY_KEY = "\ud800array"
_RANGE_KEY = "\ud800range"


class MessageCodec:
    """Encodes and decodes values of `message_type`: any annotation that msgspec supports, with arrays and ranges."""

    def __init__(self, message_type: Any) -> None:
        self._message_type = message_type

    def dumps(self, message: Any) -> bytes:
        array_buffers: list[bytes] = []

        def encode_custom_type(value: Any) -> Any:
            if isinstance(value, np.ndarray):
                array_buffers.append(value.tobytes())
                return {_ARRAY_KEY: [value.dtype.str, *value.shape]}
            if isinstance(value, np.generic):
                return value.item()
            if isinstance(value, range):
                return {_RANGE_KEY: [value.start, value.stop, value.step]}
            raise TypeError(f"a value of type {type(value).__name__} cannot be sent to another rank")

        builtin_value = msgspec.to_builtins(message, enc_hook=encode_custom_type)
        document = json.dumps(builtin_value, separators=(",", ":")).encode()
        return b"".join([len(document).to_bytes(_HEADER_BYTES), document, *array_buffers])

    def loads(self, data: bytes) -> Any:
        """Raise ValueError unless `data` encodes a value of `message_type`."""
        offset = _HEADER_BYTES + int.from_bytes(data[:_HEADER_BYTES])
        document = data[_HEADER_BYTES:offset]

        def decode_object(fields: dict[str, Any]) -> Any:
            nonlocal offset
            if _RANGE_KEY in fields:
                return _DecodedRange(range(*fields[_RANGE_KEY]))
            if _ARRAY_KEY not in fields:
                return fields
            dtype_name, *shape = fields[_ARRAY_KEY]
            dtype = np.dtype(dtype_name)
            if dtype.kind not in _NUMERIC_DTYPE_KINDS:
                raise ValueError(f"array dtype {dtype} is not numeric")
            array = np.frombuffer(data, dtype, math.prod(shape), offset).reshape(shape)
            offset += array.nbytes
            return array.copy()  # the kernels require aligned, writable arrays

        try:
            builtin_value = json.loads(document, object_hook=decode_object)
            return msgspec.convert(builtin_value, self._message_type, dec_hook=_convert_custom_type)
        except (msgspec.ValidationError, TypeError, OverflowError, RecursionError) as error:
            raise ValueError(f"{type(error).__name__}: {error}") from error


class _DecodedRange(list):
    """A range as a list, which msgspec requires for a `Sequence[int]` field. A `range` field takes `bounds`."""

    def __init__(self, bounds: range) -> None:
        if len(bounds) > _MAX_RANGE_LENGTH:
            raise ValueError(f"{bounds} has more than {_MAX_RANGE_LENGTH} elements")
        super().__init__(bounds)
        self.bounds = bounds


def _convert_custom_type(annotation: Any, value: Any) -> Any:
    if annotation is range and isinstance(value, _DecodedRange):
        return value.bounds
    if (get_origin(annotation) or annotation) is np.ndarray and isinstance(value, np.ndarray):
        return value
    raise TypeError(f"expected {annotation}, got {type(value).__name__}")
