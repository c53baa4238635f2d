"""The safetensors files in which `task=forward` stores logits."""

__lazy_modules__ = ["safetensors", "safetensors.numpy"]

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError
from safetensors.numpy import save_file

from orchestrator.utils.atomic_file import rename_durably, sync_path

_LOGITS_DIRECTORY_NAME = "logits"
_FILENAME_PATTERN = re.compile(r"\d+\.safetensors(\.tmp)?")


def store_logits(output_directory: Path, records: Sequence[dict]) -> None:
    """Write the records' `logits` arrays to one durable file, and replace that field with `file` and `key`."""
    logits_records = [record for record in records if "logits" in record]
    if not logits_records:
        return
    # The file is named after its first row, which is journaled first, so a name is reused only if no row refers to it.
    relative_path = f"{_LOGITS_DIRECTORY_NAME}/{logits_records[0]['index']}.safetensors"
    (output_directory / _LOGITS_DIRECTORY_NAME).mkdir(exist_ok=True)
    arrays = {str(record["index"]): record.pop("logits") for record in logits_records}
    temporary_path = output_directory / f"{relative_path}.tmp"
    try:
        save_file(arrays, temporary_path)
    except SafetensorError as error:  # it wraps the operating system's errors
        raise OSError(str(error)) from error
    sync_path(temporary_path)
    rename_durably(temporary_path, output_directory / relative_path)
    for record in logits_records:
        record |= {"file": relative_path, "key": str(record["index"])}


def list_logits_files(output_directory: Path) -> list[Path]:
    paths = (output_directory / _LOGITS_DIRECTORY_NAME).glob("*")
    return [path for path in paths if _FILENAME_PATTERN.fullmatch(path.name)]


def remove_logits(output_directory: Path) -> None:
    for path in list_logits_files(output_directory):
        path.unlink()
    with suppress(OSError):  # the directory is absent, or holds other files
        (output_directory / _LOGITS_DIRECTORY_NAME).rmdir()
