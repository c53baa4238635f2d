"""Measures one core's GEMM throughput and memory bandwidth for the cost model, and caches them per CPU and dtype.

Each timed call is shorter than a scheduler time slice, so preemption does not affect the statistics. Processes on other
cores still compete for memory bandwidth, so a measurement that was taken under load is repeated once the load falls.
"""

from __future__ import annotations

import statistics
import timeit
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
from pydantic import BaseModel, PositiveFloat, ValidationError

from orchestrator.kernels.cpu.compiler import KERNEL_CACHE_DIRECTORY
from orchestrator.kernels.interface import Kernels, LinearShape
from orchestrator.kernels.registry import create_kernels, get_cpu_backend
from orchestrator.utils.atomic_file import write_atomically

# Nominal values for the back ends that are not compiled.
_NOMINAL_FLOPS = 5e10
_NOMINAL_BANDWIDTH = 1e10

_IN_FEATURES = 512
_LAYER_ROW_MULTIPLE = 1024
_COMPUTE_BOUND_TOKENS = 96
_COMPUTE_BOUND_REPEATS = 600
_STREAMED_ROWS = 1 << 17  # in all layers together: larger than any cache of one core
_STREAMED_LAYER_BYTES = 4 << 20
_STREAMED_REPEATS = 8
_IDLE_TASK_COUNT = 1  # the job's own driver runs during the measurement


class _ThroughputRecord(BaseModel):
    flops: PositiveFloat
    bandwidth: PositiveFloat  # bytes per second
    competing_task_count: int


def measure_core_throughput(dtype: str) -> tuple[float, float]:
    """Return one core's GEMM operations per second, and its memory bandwidth in bytes per second."""
    if get_cpu_backend() != "compiled":
        return _NOMINAL_FLOPS, _NOMINAL_BANDWIDTH
    path = KERNEL_CACHE_DIRECTORY / f"rates-{dtype}.json"
    record = _read_record(path)
    if record is None or _has_load_halved(record):
        record = _measure_record(dtype, record)
        with suppress(OSError):  # an unwritable cache costs only a measurement per job
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, [record.model_dump_json().encode()])
    return record.flops, record.bandwidth


def _read_record(path: Path) -> _ThroughputRecord | None:
    with suppress(OSError, ValidationError):
        return _ThroughputRecord.model_validate_json(path.read_bytes())
    return None


def _count_competing_tasks() -> int:
    """Return the number of runnable threads on the machine, excluding this one."""
    runnable_field = Path("/proc/loadavg").read_text().split()[3]  # "runnable/total"
    return max(int(runnable_field.partition("/")[0]) - 1, 0)


def _has_load_halved(record: _ThroughputRecord) -> bool:
    """Requiring a factor of 2 bounds the number of measurements on a machine that is always busy."""
    recorded_count = record.competing_task_count
    return recorded_count > _IDLE_TASK_COUNT and 2 * _count_competing_tasks() <= recorded_count


def _measure_record(dtype: str, previous: _ThroughputRecord | None) -> _ThroughputRecord:
    """Load only lowers a rate, so each rate is the maximum of the new and the `previous` measurement."""
    kernels = create_kernels(1, dtype, 1)
    initial_task_count = _count_competing_tasks()
    flops = _measure_flops(kernels, getattr(torch, dtype))
    bandwidth = _measure_bandwidth(kernels, getattr(torch, dtype))
    task_count = max(initial_task_count, _count_competing_tasks())
    if previous is not None:
        flops = max(flops, previous.flops)
        bandwidth = max(bandwidth, previous.bandwidth)
        task_count = min(task_count, previous.competing_task_count)
    return _ThroughputRecord(flops=flops, bandwidth=bandwidth, competing_task_count=task_count)


def _measure_flops(kernels: Kernels, dtype: torch.dtype) -> float:
    run_gemm = _prepare_gemm(kernels, dtype, _COMPUTE_BOUND_TOKENS, _LAYER_ROW_MULTIPLE)
    seconds = min(timeit.repeat(run_gemm, number=1, repeat=_COMPUTE_BOUND_REPEATS))
    return 2 * _COMPUTE_BOUND_TOKENS * _LAYER_ROW_MULTIPLE * _IN_FEATURES / seconds


def _measure_bandwidth(kernels: Kernels, dtype: torch.dtype) -> float:
    """Use the median time, because the minimum would be that of a layer that stayed in the cache."""
    out_features = _STREAMED_LAYER_BYTES // (_IN_FEATURES * dtype.itemsize)
    gemms = [_prepare_gemm(kernels, dtype, 1, out_features) for _ in range(_STREAMED_ROWS // out_features)]
    durations = [timeit.timeit(run_gemm, number=1) for run_gemm in gemms * _STREAMED_REPEATS]
    return _STREAMED_LAYER_BYTES / statistics.median(durations)


def _prepare_gemm(kernels: Kernels, dtype: torch.dtype, token_count: int, out_features: int) -> Callable[[], None]:
    layer = kernels.create_linear(LinearShape(out_features, _IN_FEATURES, dtype))
    weight = torch.ones(_LAYER_ROW_MULTIPLE, _IN_FEATURES)
    for start in range(0, out_features, len(weight)):
        layer.load_weight(start, weight, None)
    return partial(layer, torch.ones(token_count, _IN_FEATURES), torch.empty(token_count, out_features))
