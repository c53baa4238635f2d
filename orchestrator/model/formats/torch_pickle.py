"""Finds the byte offsets of tensors in a `torch.save` file, without reading their data or executing its code."""

from __future__ import annotations

import pickle
import pickletools
import re
import struct
import warnings
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import torch

from orchestrator.errors import JobError
from orchestrator.model.formats.lazy_tensors import FileTensor, make_corrupt_file_error
from orchestrator.model.formats.legacy_pickle import ObjectPlaceholder, TensorPlaceholder, unpickle_legacy_format
from orchestrator.model.formats.weight_file import WeightFile

_ZIP_MAGIC = b"PK\x03\x04"
_ZIP_LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the filename and the extra field
_TRAINING_STATE_PACKAGES = ("argparse", "numpy", "megatron", "deepspeed")


def read_torch_pickle(path: Path, skip_training_state: bool = False) -> dict[str, Any]:
    """Return the file's dictionary, with a `FileTensor` for each tensor.

    With `skip_training_state`, objects from `_TRAINING_STATE_PACKAGES` become placeholders instead of being rejected.
    """
    weight_file = WeightFile.from_path(path)
    skipped_packages = _TRAINING_STATE_PACKAGES if skip_training_state else ()
    try:
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            is_zip = file.read(len(_ZIP_MAGIC)) == _ZIP_MAGIC
            file.seek(0)
            unpickle_file = _unpickle_zip_format if is_zip else unpickle_legacy_format
            raw_content, locate_tensor = unpickle_file(weight_file, file, skipped_packages)
            content = _convert_tensors(raw_content, locate_tensor)
    except (JobError, PermissionError):
        raise
    except Exception as error:  # a corrupt pickle can raise any exception
        global_match = re.search(r"GLOBAL (\S+)", str(error))
        if isinstance(error, pickle.UnpicklingError) and global_match:
            raise JobError(
                f"{path} contains objects other than tensors ({global_match[1]}), and unpickling them could "
                "execute code; save only its state_dict"
            ) from error
        raise make_corrupt_file_error(path, "PyTorch state_dict") from error
    if not isinstance(content, dict):
        raise JobError(f"{path} does not contain a dictionary of tensors; save the model's state_dict")
    return content


def _unpickle_zip_format(
    weight_file: WeightFile, file: BinaryIO, skipped_packages: tuple[str, ...]
) -> tuple[Any, Callable[[torch.Tensor], FileTensor]]:
    """Return the content, with a fake tensor for each tensor, and the function that locates one."""
    with zipfile.ZipFile(file) as archive:
        records = {record.filename.partition("/")[2]: record for record in archive.infolist()}
        global_names = _list_globals(archive.read(records["data.pkl"]))
        is_big_endian = "byteorder" in records and archive.read(records["byteorder"]) != b"little"
    uncompressed_extents = set()  # (byte offset, byte count)
    for record in records.values():
        if record.compress_type == zipfile.ZIP_STORED:
            file.seek(record.header_offset)
            filename_length, extra_length = _ZIP_LOCAL_HEADER.unpack(file.read(_ZIP_LOCAL_HEADER.size))
            uncompressed_extents.add((file.tell() + filename_length + extra_length, record.file_size))

    def locate_tensor(tensor: torch.Tensor) -> FileTensor:
        byte_offset = 0
        if tensor.numel():
            storage: Any = tensor.untyped_storage()
            if is_big_endian or (storage._checkpoint_offset, storage.nbytes()) not in uncompressed_extents:
                raise JobError(
                    f"{weight_file.path} was repacked or is big-endian; load it with torch and save it again"
                )
            byte_offset = storage._checkpoint_offset + int(tensor.storage_offset()) * tensor.itemsize
        dtype = str(tensor.dtype).removeprefix("torch.")
        return FileTensor(dtype, tuple(tensor.shape), weight_file, byte_offset, tensor.stride())

    skipped_names = [name for name in global_names if name.partition(".")[0] in skipped_packages]
    # In fake mode, torch reads no data and records each storage's offset.
    with (
        torch._subclasses.FakeTensorMode(),
        torch.serialization.safe_globals([(ObjectPlaceholder, name) for name in skipped_names]),
    ):
        return torch.load(weight_file.path, map_location="cpu", weights_only=True), locate_tensor


def _list_globals(pickle_bytes: bytes) -> set[str]:
    """Return the qualified names of the pickle's classes and functions, without constructing any object."""
    operations = pickletools.genops(pickle_bytes)
    return {str(argument).replace(" ", ".") for opcode, argument, _ in operations if opcode.name == "GLOBAL"}


def _convert_tensors(value: Any, locate_tensor: Callable[[Any], FileTensor]) -> Any:
    """Replace each tensor in nested dictionaries and lists with a `FileTensor`."""
    if isinstance(value, dict):
        return {key: _convert_tensors(item, locate_tensor) for key, item in value.items()}
    if isinstance(value, list):
        return [_convert_tensors(item, locate_tensor) for item in value]
    return locate_tensor(value) if isinstance(value, torch.Tensor | TensorPlaceholder) else value
