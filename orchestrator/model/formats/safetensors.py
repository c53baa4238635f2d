"""The safetensors format: header parsing without torch, and a streaming writer, which its library lacks."""

from __future__ import annotations

__lazy_modules__ = ["huggingface_hub", "huggingface_hub.errors", "torch"]

import json
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import torch
from huggingface_hub.errors import SafetensorsParsingError

from orchestrator.model.formats.lazy_tensors import (
    ITEM_SIZES,
    FileTensor,
    Shape,
    compute_contiguous_strides,
    make_corrupt_file_error,
)
from orchestrator.model.formats.weight_file import WeightFile

_DTYPE_BY_CODE = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "I64": "int64",
    "I32": "int32",
    "I16": "int16",
    "I8": "int8",
    "U8": "uint8",
    "BOOL": "bool",
}
_CODE_BY_DTYPE = {dtype: code for code, dtype in _DTYPE_BY_CODE.items()}
_LENGTH_PREFIX_BYTES = 8
_ALIGNMENT_BYTES = 8


def read_safetensors_header(path: Path) -> dict[str, FileTensor]:
    """Return the file's tensors. Raises JobError if the header is invalid or the data is truncated."""
    weight_file = WeightFile.from_path(path)
    with path.open("rb") as file:
        data_offset = _LENGTH_PREFIX_BYTES + int.from_bytes(file.read(_LENGTH_PREFIX_BYTES), "little")
    tensors = {}
    try:
        for name, tensor_info in huggingface_hub.parse_local_safetensors_file_metadata(path).tensors.items():
            start, stop = tensor_info.data_offsets
            shape = tuple(tensor_info.shape)
            dtype = _DTYPE_BY_CODE.get(tensor_info.dtype, tensor_info.dtype)
            tensor = FileTensor(dtype, shape, weight_file, data_offset + start, compute_contiguous_strides(shape))
            is_out_of_bounds = start < 0 or data_offset + stop > weight_file.size_bytes
            if is_out_of_bounds or (dtype in ITEM_SIZES and tensor.span_bytes != stop - start):
                raise make_corrupt_file_error(path, "safetensors")
            tensors[name] = tensor
    except (SafetensorsParsingError, ValueError, TypeError, AttributeError) as error:
        raise make_corrupt_file_error(path, "safetensors") from error
    return tensors


class StreamedTensor(NamedTuple):
    """A tensor to write. `chunks` yields its elements in row-major order and is consumed only when it is written."""

    name: str
    dtype: str
    shape: Shape
    chunks: Iterable[torch.Tensor]

    @property
    def byte_count(self) -> int:
        return math.prod(self.shape) * ITEM_SIZES[self.dtype]


def serialize_safetensors(tensors: Iterable[StreamedTensor]) -> Iterator[Any]:
    """Yield the file's content as buffers.

    Tensors are stably sorted by the alignment of their byte count, so every data offset is aligned to its item size.
    """
    sorted_tensors = sorted(tensors, key=lambda tensor: -math.gcd(tensor.byte_count, _ALIGNMENT_BYTES))
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for tensor in sorted_tensors:
        header[tensor.name] = {
            "dtype": _CODE_BY_DTYPE[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": [offset, offset + tensor.byte_count],
        }
        offset += tensor.byte_count
    header_bytes = json.dumps(header).encode()
    header_bytes += b" " * (-len(header_bytes) % _ALIGNMENT_BYTES)
    yield len(header_bytes).to_bytes(_LENGTH_PREFIX_BYTES, "little") + header_bytes
    for tensor in sorted_tensors:
        for chunk in tensor.chunks:
            contiguous_chunk = torch.empty(chunk.shape, dtype=getattr(torch, tensor.dtype)).copy_(chunk)
            yield contiguous_chunk.view(-1).view(torch.uint8).numpy().data
