"""error.log: the worker tracebacks of a job's last failure."""

import os
from pathlib import Path

from orchestrator.utils.atomic_file import write_atomically

_ERROR_LOG_FILENAME = "error.log"
# Identifies the file as managed, also in a directory that has no manifest.
_HEADER = b"# orchestrator error log\n"


def write_error_log(output_directory: Path, text: str) -> Path | None:
    """Write `text` to error.log and return its path. Return None if that fails, or if the user has such a file."""
    path = output_directory / _ERROR_LOG_FILENAME
    try:
        if os.path.lexists(path) and not _is_managed(path):
            return None
        output_directory.mkdir(parents=True, exist_ok=True)
        write_atomically(path, [_HEADER, text.encode(errors="backslashreplace")])
    except OSError:
        return None
    return path


def remove_error_log(output_directory: Path) -> None:
    path = output_directory / _ERROR_LOG_FILENAME
    if _is_managed(path):
        path.unlink()


def _is_managed(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_HEADER)) == _HEADER
