"""Finds the fastest configuration of accelerate's disk offload within a peak memory limit."""

from dataclasses import replace

from benchmarks.engines import LibraryEngine
from benchmarks.job import BenchmarkJob
from benchmarks.runner import BenchmarkRunner

# accelerate's throughput depends on the batch size and barely on resident layers, so all memory goes to the batch.
DEVICE_MAP = {"": "disk"}
BATCH_SIZES = (24, 12, 8, 6, 4, 2, 1)
# Its growing KV cache fragments glibc's default heap, which would force a smaller batch at the same peak memory.
ALLOCATOR_ENVIRONMENT = {"MALLOC_MMAP_THRESHOLD_": str(2**20)}


def create_accelerate_baseline(runner: BenchmarkRunner, job: BenchmarkJob, max_peak_bytes: int) -> LibraryEngine:
    """Return the baseline with the largest batch size that stays within `max_peak_bytes`, or else batch size 1."""
    prompts_by_length = sorted(job.prompts, key=len)
    process = runner.get_process("accelerate", environment=ALLOCATOR_ENVIRONMENT)
    for batch_size in BATCH_SIZES:
        baseline = LibraryEngine(
            name=f"accelerate in batches of {batch_size}",
            process=process,
            module="transformers",
            settings={"batch_size": batch_size, "device_map": DEVICE_MAP},
            measure_peak_memory=True,
        )
        # The batch of the longest prompts determines the peak, so only that batch is run.
        result = baseline.run_job(replace(job, prompts=prompts_by_length[-batch_size:]))
        if (result.peak_bytes or 0) <= max_peak_bytes:
            break
    return baseline
