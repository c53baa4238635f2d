"""Atomic and durable file replacement."""

import errno
import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

# FUSE, CIFS and 9p mounts return these where they do not implement fsync, most often for directories.
_FSYNC_UNSUPPORTED_ERRNOS = (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP)


def write_atomically(path: Path, chunks: Iterable[bytes]) -> None:
    """Replace `path` with `chunks`. Readers see the old or the new content, and concurrent writers are safe."""
    with stage_file(path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp"), chunks) as temporary_path:
        rename_durably(temporary_path, path)


@contextmanager
def stage_file(temporary_path: Path, chunks: Iterable[bytes]) -> Iterator[Path]:
    """Write and sync `chunks` to `temporary_path`, and remove that file on exit unless it was renamed."""
    try:
        with temporary_path.open("wb") as file:
            file.writelines(chunks)
            file.flush()
            sync_descriptor(file.fileno())
        yield temporary_path
    finally:
        temporary_path.unlink(missing_ok=True)


def rename_durably(source: Path, target: Path) -> None:
    """Rename `source` to `target`, and sync the directory so that its entries survive a power failure."""
    os.replace(source, target)
    sync_path(target.parent)


def sync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        sync_descriptor(descriptor)
    finally:
        os.close(descriptor)


def sync_descriptor(descriptor: int) -> None:
    """Call fsync, unless the file system does not implement it."""
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _FSYNC_UNSUPPORTED_ERRNOS:
            raise
