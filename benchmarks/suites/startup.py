"""Measures the end-to-end latency of short commands."""

import statistics
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from huggingface_hub.constants import HF_HOME
from omegaconf import OmegaConf

from benchmarks.process import PYTHON, REPOSITORY_ROOT, run_python_module
from benchmarks.result import CaseRecord
from benchmarks.runner import BenchmarkRunner, Suite
from benchmarks.tables import TableRow, format_ratio, format_target

BASELINE_SCRIPT = "a plain transformers script"
SAMPLE_COMMAND = "model=t5"  # runs the preset's three sample prompts
INVALID_COMMAND = "wrold=2"
MAX_RATIO_TO_SCRIPT = {SAMPLE_COMMAND: 1.0, "strategy=pipeline model=t5 world=4": 1.5}
MAX_SECONDS = {"--help": 1.0, INVALID_COMMAND: 1.0}


def _time_command(command: str, use_empty_cache: bool = False) -> float:
    arguments = ["orchestrator", *command.split()]
    if command == BASELINE_SCRIPT:
        preset = OmegaConf.load(REPOSITORY_ROOT / "conf" / "model" / "t5.yaml")
        arguments = ["benchmarks.baselines.plain_script", preset.name, *preset.samples]
    with TemporaryDirectory() as directory:
        environment = {"XDG_CACHE_HOME": directory, "HF_HOME": HF_HOME} if use_empty_cache else None
        start_time = time.perf_counter()
        run_python_module(PYTHON, arguments, Path(directory), environment, expect_failure=command == INVALID_COMMAND)
        return time.perf_counter() - start_time


def measure_warm_start(runner: BenchmarkRunner) -> CaseRecord:
    for command in (BASELINE_SCRIPT, SAMPLE_COMMAND):  # fills the page cache and the kernel cache
        _time_command(command)
    commands = (BASELINE_SCRIPT, *MAX_RATIO_TO_SCRIPT, *MAX_SECONDS)
    durations: dict[str, list[float]] = {command: [] for command in commands}
    for _ in range(runner.repeat_count):
        for command in commands:
            durations[command].append(_time_command(command))
    return {"seconds": durations}


def measure_cold_start(runner: BenchmarkRunner) -> CaseRecord:
    seconds = _time_command(SAMPLE_COMMAND, use_empty_cache=True)
    return {"seconds": {f"`{SAMPLE_COMMAND}` with an empty kernel cache": [seconds]}}


def build_table(records: dict[str, CaseRecord]) -> list[TableRow]:
    median_seconds = {
        command: statistics.median(durations)
        for record in records.values()
        for command, durations in record["seconds"].items()
    }
    rows = []
    for command, seconds in median_seconds.items():
        row = {"Command": command, "Seconds": f"{seconds:.2f}", "Ratio to the script": ""}
        if command in MAX_RATIO_TO_SCRIPT:
            ratio = seconds / median_seconds[BASELINE_SCRIPT]
            max_ratio = MAX_RATIO_TO_SCRIPT[command]
            row["Command"] = f"`{command}`"
            row["Ratio to the script"] = format_ratio(ratio)
            row["Target"] = format_target(f"under {format_ratio(max_ratio)}", ratio < max_ratio)
        elif command in MAX_SECONDS:
            row["Command"] = f"`{command}`"
            row["Target"] = format_target(f"under {MAX_SECONDS[command]:g} s", seconds < MAX_SECONDS[command])
        rows.append(row)
    return rows


SUITE = Suite(
    title="Start-up, with three prompts on t5-small",
    cases={"commands": measure_warm_start, "first_run": measure_cold_start},
    build_table=build_table,
)
