"""The lock that excludes other jobs from an output directory."""

import errno
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from orchestrator.errors import JobError

logger = logging.getLogger(__name__)

# Lustre mounted without flock, NFS without a lock daemon and some FUSE mounts return these.
_LOCK_UNSUPPORTED_ERRNOS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EINVAL)


@contextmanager
def hold_lock(path: Path) -> Iterator[None]:
    """Hold an exclusive lock on `path`. It is released when the process dies, and a forked child does not keep it."""
    # A soft lock is a PID file. It would outlive a killed job, and block that job's restart on another host.
    lock = filelock.FileLock(path, timeout=0, thread_local=False, fallback_to_soft=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise JobError(
            f"Another job is running in {path.parent}. Wait for it, stop it, or choose another output.dir."
        ) from None
    except OSError as error:
        if error.errno not in _LOCK_UNSUPPORTED_ERRNOS:
            raise
        logger.warning("cannot lock %s (%s); do not run two jobs in %s concurrently", path, error.strerror, path.parent)
    try:
        yield
    finally:
        lock.release()
