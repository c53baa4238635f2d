"""The cached throughput measurements."""

import json
import os
import subprocess
from contextlib import ExitStack, contextmanager

import pytest

from orchestrator.kernels import calibration


@pytest.fixture
def record_path(tmp_path, monkeypatch):
    monkeypatch.setattr(calibration, "KERNEL_CACHE_DIRECTORY", tmp_path)
    monkeypatch.setattr(calibration, "_COMPUTE_BOUND_REPEATS", 3)
    return tmp_path / "rates-float32.json"


@contextmanager
def share_core_with_busy_loops(process_count):
    """The loops inherit this thread's affinity."""
    with ExitStack() as stack:
        affinity = os.sched_getaffinity(0)
        os.sched_setaffinity(0, {min(affinity)})
        stack.callback(os.sched_setaffinity, 0, affinity)
        for _ in range(process_count):
            process = stack.enter_context(subprocess.Popen(["sh", "-c", "while :; do :; done"]))
            stack.callback(process.kill)
        yield


def test_preemption_does_not_lower_bandwidth(record_path):
    _, bandwidth = calibration.measure_core_throughput("float32")
    record_path.write_text('{"flops": 1')  # a corrupt record is measured again
    with share_core_with_busy_loops(4):
        _, loaded_bandwidth = calibration.measure_core_throughput("float32")
    assert json.loads(record_path.read_text())["competing_task_count"] >= 4
    assert loaded_bandwidth > 0.4 * bandwidth  # the measurement had 0.2 of the core


@pytest.mark.parametrize(("competing_task_count", "is_remeasured"), [(1, False), (10_000, True)])
def test_record_taken_under_load_is_remeasured(record_path, competing_task_count, is_remeasured):
    record_path.write_text(json.dumps({"flops": 1e18, "bandwidth": 1, "competing_task_count": competing_task_count}))
    flops, bandwidth = calibration.measure_core_throughput("float32")
    assert flops == 1e18
    assert (bandwidth > 1e8) == is_remeasured
    assert json.loads(record_path.read_text())["bandwidth"] == bandwidth
