"""The `torch.save` format from before PyTorch 1.6, which current `torch.load(weights_only=True)` does not open.

The file is five pickles (magic number, protocol version, system information, content, storage keys), followed by
the storages in the order of their keys, each prefixed with its element count. The unpickler imports nothing: it
maps an allowlist of globals to plain records.
"""

from __future__ import annotations

import pickle
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, BinaryIO, NamedTuple

from orchestrator.model.formats.lazy_tensors import ITEM_SIZES, FileTensor, Shape, make_corrupt_file_error
from orchestrator.model.formats.weight_file import WeightFile

_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
_LENGTH_PREFIX_BYTES = 8


class _StorageRecord(NamedTuple):
    key: str
    dtype: str
    element_offset: int  # nonzero for a view of the storage `key`


class TensorPlaceholder(NamedTuple):
    """The arguments of `torch._utils._rebuild_tensor`."""

    storage: _StorageRecord
    storage_offset: int
    shape: Shape
    strides: Shape


class ObjectPlaceholder:
    """Replaces an object of the training state, so that its class is neither imported nor executed."""

    def __init__(self, *args: Any) -> None: ...

    def __setstate__(self, state: Any) -> None: ...


def _rebuild_tensor(storage: Any, offset: int, shape: Shape, strides: Shape, *autograd_state: Any) -> TensorPlaceholder:
    return TensorPlaceholder(storage, offset, tuple(shape), tuple(strides))


def _rebuild_parameter(tensor: TensorPlaceholder, *autograd_state: Any) -> TensorPlaceholder:
    return tensor


_ALLOWED_GLOBALS: Mapping[str, Any] = {
    "collections.OrderedDict": OrderedDict,
    "torch._utils._rebuild_parameter": _rebuild_parameter,
    "torch._utils._rebuild_parameter_with_state": _rebuild_parameter,
    "torch._utils._rebuild_tensor": _rebuild_tensor,
    "torch._utils._rebuild_tensor_v2": _rebuild_tensor,
    "torch.Size": tuple,
    # Storage classes, as their dtypes.
    "torch.BFloat16Storage": "bfloat16",
    "torch.BoolStorage": "bool",
    "torch.ByteStorage": "uint8",
    "torch.CharStorage": "int8",
    "torch.DoubleStorage": "float64",
    "torch.FloatStorage": "float32",
    "torch.HalfStorage": "float16",
    "torch.IntStorage": "int32",
    "torch.LongStorage": "int64",
    "torch.ShortStorage": "int16",
    # Values that no tensor depends on. Protocol 2 stores bytes as a call of _codecs.encode.
    "__builtin__.set": ObjectPlaceholder,
    "_codecs.encode": ObjectPlaceholder,
    "torch.bfloat16": None,
    "torch.device": ObjectPlaceholder,
    "torch.float16": None,
    "torch.float32": None,
}


class _RestrictedUnpickler(pickle.Unpickler):
    def __init__(self, file: BinaryIO, skipped_packages: tuple[str, ...] = ()) -> None:
        super().__init__(file, encoding="utf-8")
        self._skipped_packages = skipped_packages
        self.storage_byte_counts: dict[str, int] = {}

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] in self._skipped_packages:
            return ObjectPlaceholder
        if f"{module}.{name}" not in _ALLOWED_GLOBALS:
            raise pickle.UnpicklingError(f"Unsupported global: GLOBAL {module}.{name}")
        return _ALLOWED_GLOBALS[f"{module}.{name}"]

    def persistent_load(self, persistent_id: Any) -> _StorageRecord:
        _, dtype, key, _device, element_count, view_metadata = persistent_id
        self.storage_byte_counts[key] = element_count * ITEM_SIZES[dtype]
        if view_metadata is None:
            return _StorageRecord(key, dtype, element_offset=0)
        _view_key, element_offset, _view_size = view_metadata
        return _StorageRecord(key, dtype, element_offset)


def unpickle_legacy_format(
    weight_file: WeightFile, file: BinaryIO, skipped_packages: tuple[str, ...]
) -> tuple[Any, Callable[[TensorPlaceholder], FileTensor]]:
    """Return the content, with a `TensorPlaceholder` for each tensor, and the function that locates one."""
    corrupt_file_error = make_corrupt_file_error(weight_file.path, "PyTorch")
    if _RestrictedUnpickler(file).load() != _MAGIC_NUMBER:
        raise corrupt_file_error
    _protocol_version = _RestrictedUnpickler(file).load()
    _system_information = _RestrictedUnpickler(file).load()
    unpickler = _RestrictedUnpickler(file, skipped_packages)
    content = unpickler.load()
    storage_keys = _RestrictedUnpickler(file).load()

    byte_ranges = {}
    end_offset = file.tell()
    for key in storage_keys:
        start_offset = end_offset + _LENGTH_PREFIX_BYTES
        end_offset = start_offset + unpickler.storage_byte_counts[key]
        byte_ranges[key] = range(start_offset, end_offset)
    if end_offset > weight_file.size_bytes:
        raise corrupt_file_error

    def locate_tensor(placeholder: TensorPlaceholder) -> FileTensor:
        storage = placeholder.storage
        byte_range = byte_ranges[storage.key]
        relative_offset = (storage.element_offset + placeholder.storage_offset) * ITEM_SIZES[storage.dtype]
        byte_offset = byte_range.start + relative_offset
        tensor = FileTensor(storage.dtype, placeholder.shape, weight_file, byte_offset, placeholder.strides)
        if relative_offset < 0 or relative_offset + tensor.span_bytes > len(byte_range):
            raise corrupt_file_error
        return tensor

    return content, locate_tensor
