"""Detects modification of a weight file between parsing its header and the last read of its data."""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from orchestrator.errors import JobError


class WeightFile(NamedTuple):
    """A path, and the file's `stat` fields at the time the job first inspected it."""

    path: Path
    size_bytes: int
    mtime_ns: int
    ctime_ns: int
    link_count: int
    permissions: tuple[int, int, int]  # st_mode, st_uid, st_gid

    @classmethod
    def from_stat(cls, path: Path, stat: os.stat_result) -> WeightFile:
        permissions = (stat.st_mode, stat.st_uid, stat.st_gid)
        return cls(path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_nlink, permissions)

    @classmethod
    def from_path(cls, path: Path) -> WeightFile:
        try:
            return cls.from_stat(path, path.stat())
        except OSError as error:
            raise JobError(f"cannot read the weight file {path}: {error.strerror}") from error

    def is_modified(self, stat: os.stat_result) -> bool:
        """Return whether the file described by `stat` may have different content than this version.

        ctime detects a write that restored mtime. It also changes on link, unlink, chmod and chown, which leave
        the content intact, so it counts only if the link count and permissions are the same.
        """
        current_version = WeightFile.from_stat(self.path, stat)
        if current_version.size_bytes != self.size_bytes or current_version.mtime_ns != self.mtime_ns:
            return True
        has_same_metadata = (
            current_version.link_count == self.link_count and current_version.permissions == self.permissions
        )
        return has_same_metadata and current_version.ctime_ns != self.ctime_ns


class WeightFileMonitor:
    """Holds weight files open and checks the open descriptors, at the cost of one `fstat` per file.

    A file that is deleted or atomically replaced after it was opened passes: its readers still see the original.
    """

    def __init__(self, files: Iterable[WeightFile] = ()) -> None:
        self._descriptors: dict[WeightFile, int] = {}
        for file in files:
            self.open_file(file)

    def open_file(self, file: WeightFile) -> int:
        """Return a read-only descriptor of `file`, which the monitor owns."""
        if file not in self._descriptors:
            try:
                descriptor = os.open(file.path, os.O_RDONLY)
            except FileNotFoundError as error:
                raise JobError(_format_file_change_message([file])) from error
            weakref.finalize(self, os.close, descriptor)
            self._descriptors[file] = descriptor
            self.check_file(file)
        return self._descriptors[file]

    def check_file(self, file: WeightFile) -> None:
        """Raise JobError if `file` was modified."""
        try:
            stat = os.fstat(self.open_file(file))
        except OSError as error:  # ESTALE: another NFS client removed the file
            raise JobError(f"cannot read the weight file {file.path}: {error.strerror}") from error
        if file.is_modified(stat):
            raise JobError(_format_file_change_message([file]))

    def check_unchanged(self) -> None:
        """Raise JobError if any open file was modified."""
        for file in self._descriptors:
            self.check_file(file)


def describe_changed_files(files: Iterable[WeightFile]) -> str:
    """Return an error message naming each path that no longer holds the recorded version, or "" if all do."""
    changed_files = [file for file in files if _is_path_changed(file)]
    return _format_file_change_message(changed_files) if changed_files else ""


def check_files_unchanged(files: Iterable[WeightFile]) -> None:
    """Raise JobError if any path was modified, replaced or deleted."""
    message = describe_changed_files(files)
    if message:
        raise JobError(message)


def _is_path_changed(file: WeightFile) -> bool:
    try:
        return file.is_modified(file.path.stat())
    except OSError:
        return True


def _format_file_change_message(files: list[WeightFile]) -> str:
    paths = ", ".join(dict.fromkeys(str(file.path) for file in files))
    return (
        f"the weight file {paths} was modified, replaced or deleted while the job was using it. Restore it and "
        "run the job again to resume, or use another output.dir for the new weights"
    )
