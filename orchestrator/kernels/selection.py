"""Kernel selection: each candidate is checked against the reference, and the fastest correct one is cached."""

from __future__ import annotations

import hashlib
import json
import logging
import statistics
import timeit
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from orchestrator.utils.cache_directory import read_or_compute
from orchestrator.utils.hardware import count_usable_cores

Kernel = Callable[..., Any]
REFERENCE = "reference"

_TIMED_CALLS = 7
_QUEUE_CYCLES = 4_000_000
_L2_FLUSH_FACTOR = 1.25
_logger = logging.getLogger(__name__)


class UnsupportedKernelError(Exception):
    """The candidate does not apply to this device, for example for lack of shared memory. That is not a fault."""


class KernelTrial(NamedTuple):
    """Test data for the candidates of one operation at one shape."""

    compute: Callable[[Kernel], Tensor]  # runs a candidate on the test data
    expected: Tensor  # the reference's result
    tolerance: float  # for the largest error, relative to the largest expected magnitude
    run_benchmark: Callable[[Kernel], object] | None = None  # needed if there are several candidates


def get_tolerance(*dtypes: torch.dtype) -> float:
    """Return the relative error that rounding to the narrowest of `dtypes` may cause, with a margin."""
    return {1: 0.1, 2: 0.02, 4: 2e-4}[min(dtype.itemsize for dtype in dtypes)]


def measure_relative_error(actual: Tensor, expected: Tensor) -> float:
    """The result is NaN if either tensor has a NaN."""
    expected = expected.float()
    return float((actual.float() - expected).abs().max() / expected.abs().max().clamp(min=1e-30))


class KernelSelector:
    """With no `cache_directory`, nothing is checked or timed, and the first candidate is used."""

    def __init__(self, device: torch.device, cache_directory: Path | None) -> None:
        self.device = device
        self._cache_directory = cache_directory
        self._selected_names: dict[str, str] = {}

    def select_kernel(
        self, operation: str, candidates: Mapping[str, Kernel], create_trial: Callable[[], KernelTrial]
    ) -> Kernel | None:
        """Return the fastest correct candidate, or None if there is none and the caller must use the reference.

        `operation` names all that the choice depends on, such as shapes and dtypes.
        """
        if self._cache_directory is None:
            return next(iter(candidates.values()))
        if operation in self._selected_names:
            return candidates.get(self._selected_names[operation])

        def evaluate_candidates() -> str:
            return json.dumps({"operation": operation, **self._evaluate_candidates(candidates, create_trial())})

        digest = hashlib.sha256(repr((operation, list(candidates))).encode()).hexdigest()[:24]
        path = self._cache_directory / f"{digest}.json"
        record = json.loads(read_or_compute(path, evaluate_candidates))
        if record["has_exception"]:  # its cause, such as a missing compiler, may be gone in the next job
            path.unlink(missing_ok=True)
        for name, reason in record["rejected"].items():
            _logger.warning(
                f"the kernel {name} for {operation} failed its self-check on {self.device} ({reason}); "
                f"{record['selected']} is used in its place"
            )
        self._selected_names[operation] = record["selected"]
        return candidates.get(record["selected"])

    def _evaluate_candidates(self, candidates: Mapping[str, Kernel], trial: KernelTrial) -> dict[str, Any]:
        if self.device.type == "cuda" and len(candidates) > 1:
            self._compile_in_parallel(candidates, trial)
        rejected = {}
        seconds = {}
        has_exception = False
        for name, kernel in candidates.items():
            try:
                error = measure_relative_error(trial.compute(kernel), trial.expected)
            except UnsupportedKernelError:
                continue
            except (torch.OutOfMemoryError, torch.AcceleratorError):  # the latter leaves the device unusable
                raise
            except Exception as exception:
                rejected[name] = f"{type(exception).__name__}: {str(exception).strip().splitlines()[:1]}"
                has_exception = True
                continue
            if error <= trial.tolerance:
                seconds[name] = self._measure_seconds(trial, kernel) if len(candidates) > 1 else 0.0
            else:
                rejected[name] = f"its relative error is {error:.3g}, and the tolerance is {trial.tolerance:g}"
        selected = min(seconds, key=seconds.__getitem__, default=REFERENCE)
        return {"selected": selected, "seconds": seconds, "rejected": rejected, "has_exception": has_exception}

    def _compile_in_parallel(self, candidates: Mapping[str, Kernel], trial: KernelTrial) -> None:
        """The results are discarded: the serial pass that follows meets any failure again."""
        wait([self._compiler_threads.submit(trial.compute, kernel) for kernel in candidates.values()])

    @cached_property
    def _compiler_threads(self) -> ThreadPoolExecutor:
        thread_count = min(count_usable_cores(), 4)
        return ThreadPoolExecutor(thread_count, initializer=torch.cuda.set_device, initargs=(self.device,))

    def _measure_seconds(self, trial: KernelTrial, kernel: Kernel) -> float:
        run_benchmark = trial.run_benchmark
        assert run_benchmark is not None
        if self.device.type == "cuda":
            return measure_cuda_seconds(lambda: run_benchmark(kernel), self.device)
        return min(timeit.repeat(lambda: run_benchmark(kernel), number=1, repeat=_TIMED_CALLS))


def measure_cuda_seconds(run: Callable[[], object], device: torch.device) -> float:
    """Return the median device time of `run`, with a cold L2 cache and without the host's launch overhead."""
    l2_bytes = torch.cuda.get_device_properties(device).L2_cache_size
    flush_buffer = torch.empty(int(_L2_FLUSH_FACTOR * l2_bytes) // 4, device=device)
    run()
    events = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in range(_TIMED_CALLS)]
    torch.cuda._sleep(_QUEUE_CYCLES)  # the host enqueues all calls meanwhile
    for start, end in events:
        flush_buffer.sum()
        start.record()
        run()
        end.record()
    torch.cuda.synchronize(device)
    return statistics.median(start.elapsed_time(end) for start, end in events) / 1000
