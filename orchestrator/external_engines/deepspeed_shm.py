"""The shared-memory segments of DeepSpeed's CPU all-reduce. This module does not import DeepSpeed."""

from __future__ import annotations

import shutil
from pathlib import Path

SHM_DIRECTORY = Path("/dev/shm")
_SEGMENT_BYTES = 67 << 20  # `sizeof(allreduce_workspace)`, rounded up; each rank creates one segment


def has_space_for_segments(segment_count: int) -> bool:
    """DeepSpeed does not check this, and crashes with SIGSEGV on a truncated segment."""
    return SHM_DIRECTORY.is_dir() and shutil.disk_usage(SHM_DIRECTORY).free >= segment_count * _SEGMENT_BYTES


def unlink_segments(suffix_pattern: str) -> None:
    """DeepSpeed never removes its segments. Their names end in `{MASTER_ADDR}_{MASTER_PORT}_{rank}`."""
    for path in SHM_DIRECTORY.glob(f"deepspeed_*_{suffix_pattern}"):
        path.unlink(missing_ok=True)
