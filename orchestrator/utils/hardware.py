"""Detects the CPU cores, host memory and GPUs that this process may use."""

from __future__ import annotations

import importlib.util
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

import psutil

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_DEVICE_DIRECTORY = Path("/dev")
_GPU_DRIVER_FILES = ("nvidiactl", "dxg")  # dxg is WSL's


def count_usable_cores() -> int:
    """Count the physical cores in the CPU affinity mask, capped by the cgroup quota. SMT siblings count once."""
    core_ids = set()
    for cpu in os.sched_getaffinity(0):
        siblings = _read_fields(Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"))
        core_ids.add(tuple(siblings) or cpu)
    core_count = len(core_ids)
    for directory in _iterate_cgroup_directories("cpu"):
        fields = _read_fields(directory / "cpu.max")
        if not fields:  # cgroup v1
            fields = _read_fields(directory / "cpu.cfs_quota_us") + _read_fields(directory / "cpu.cfs_period_us")
        if fields and fields[0].isdigit():
            quota, period = map(int, fields)
            core_count = min(core_count, math.ceil(quota / period))
    return core_count


def get_free_host_bytes() -> int:
    """Return the available host memory, capped by the cgroup limit. Reclaimable page cache counts as free."""
    free_bytes = psutil.virtual_memory().available
    for directory in _iterate_cgroup_directories("memory"):
        limit = _read_fields(directory / "memory.max") or _read_fields(directory / "memory.limit_in_bytes")
        usage = _read_fields(directory / "memory.current") or _read_fields(directory / "memory.usage_in_bytes")
        if limit and usage and limit[0].isdigit():
            free_bytes = min(free_bytes, int(limit[0]) - int(usage[0]) + _read_page_cache_bytes(directory))
    return max(free_bytes, 0)


def list_gpu_device_files() -> list[str]:
    """List the /dev/nvidiaN files that this process may open. A device cgroup restricts them."""
    return sorted(path.name for path in _DEVICE_DIRECTORY.glob("nvidia[0-9]*") if os.access(path, os.R_OK | os.W_OK))


def has_gpu() -> bool:
    """Return whether PyTorch can use a GPU, without initializing CUDA."""
    if not any((_DEVICE_DIRECTORY / name).exists() for name in _GPU_DRIVER_FILES):
        return False
    if _is_gpu_device_file_visible() and _is_torch_cuda_build():
        return True
    import torch  # takes seconds, which would delay the fork server's start in the common case above

    return torch.cuda.device_count() > 0


def _is_gpu_device_file_visible() -> bool:
    """Return whether the first entry of CUDA_VISIBLE_DEVICES, by default 0, selects an accessible GPU."""
    device_count = len(list_gpu_device_files())
    first_entry = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    if first_entry.isdecimal():
        return int(first_entry) < device_count
    return first_entry.startswith(("GPU-", "MIG-")) and device_count > 0


def _is_torch_cuda_build() -> bool:
    """Read `torch.version.cuda` from its source file, without importing torch."""
    module_spec = importlib.util.find_spec("torch")
    if module_spec is None or module_spec.origin is None:
        return False
    source = Path(module_spec.origin).with_name("version.py").read_text()
    return re.search(r"^cuda\b.*= ['\"]\d", source, re.MULTILINE) is not None


def _read_page_cache_bytes(cgroup_directory: Path) -> int:
    fields = _read_fields(cgroup_directory / "memory.stat")
    counters = dict(zip(fields[::2], fields[1::2], strict=True))
    return sum(int(counters.get(f"total_{key}", counters.get(key, 0))) for key in ("active_file", "inactive_file"))


def _iterate_cgroup_directories(controller: str) -> Iterator[Path]:
    """Yield this process's cgroup (v1 or v2) for `controller`, and its ancestors."""
    for line in _read_fields(Path("/proc/self/cgroup")):
        controllers, _, cgroup_path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            relative_path = Path(cgroup_path.lstrip("/"))
            yield from (_CGROUP_ROOT / controllers / path for path in (relative_path, *relative_path.parents))


def _read_fields(path: Path) -> list[str]:
    """Return the file's whitespace-separated fields, or an empty list if it cannot be read."""
    try:
        return path.read_text().split()
    except OSError:
        return []
