"""Adapters that run a job through orchestrator's command line, its Python API, or a baseline library."""

import json
import shlex
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.job import BenchmarkJob, RunResult
from benchmarks.output_comparison import extract_outputs
from benchmarks.process import PYTHON, EnvironmentOverrides, LibraryProcess, run_python_module

ORCHESTRATOR = "orchestrator"


def run_command(
    rows: list[dict[str, Any]], overrides: list[str], environment: EnvironmentOverrides = None
) -> RunResult:
    """Run `python -m orchestrator` on `rows`. New processes start with an empty prefix cache and n-gram history."""
    with TemporaryDirectory() as directory_name:
        working_directory = Path(directory_name)
        output_directory = working_directory / "output"
        (working_directory / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        arguments = ["orchestrator", "input.path=rows.jsonl", "output.dir=output", *overrides]
        run_python_module(PYTHON, arguments, working_directory, environment)
        report = json.loads((output_directory / "report.json").read_bytes())
        plan = json.loads((output_directory / "plan.json").read_bytes())
        records = [json.loads(line) for line in (output_directory / "results.jsonl").read_bytes().splitlines()]
        for rank_plan, rank_usage in zip(plan["ranks"], report["ranks"], strict=True):
            rank_plan.update(rank_usage)
        return RunResult(
            tokens_per_second=report["tokens_per_second"],
            prompt_tokens=report["prompt_tokens"],
            peak_bytes=max(rank["peak_bytes"] for rank in report["ranks"]),
            plan=plan,
            **extract_outputs(report["task"], records, output_directory),
        )


@dataclass(frozen=True)
class CommandLineEngine:
    """orchestrator's command line."""

    name: str = ORCHESTRATOR
    overrides: str = ""
    environment: EnvironmentOverrides = None
    is_baseline: bool = False  # the DeepSpeed baseline also runs through the command line

    def run_job(self, job: BenchmarkJob) -> RunResult:
        rows = [{"prompt": prompt} for prompt in job.prompts]
        return run_command(rows, job.build_overrides() + shlex.split(self.overrides), self.environment)


@dataclass(frozen=True)
class LibraryEngine:
    """A baseline library, or orchestrator's Python API."""

    name: str
    process: LibraryProcess
    module: str  # a module of benchmarks.baselines, or ORCHESTRATOR
    settings: dict[str, Any]  # keyword arguments of that module's `load_model`
    dtype: str | None = None  # replaces a job dtype that the library does not support
    measure_peak_memory: bool = False  # restarts the process after each run, so that its peak RSS covers one run

    @property
    def is_baseline(self) -> bool:
        return self.module != ORCHESTRATOR

    def run_job(self, job: BenchmarkJob) -> RunResult:
        job = replace(job, dtype=self.dtype or job.dtype)
        with TemporaryDirectory() as directory:
            request = {"module": self.module, "job": asdict(job), "settings": self.settings, "directory": directory}
            result = RunResult(**self.process.send_request(request))
        if not self.measure_peak_memory:
            return replace(result, peak_bytes=None)
        self.process.close()
        return result


BenchmarkEngine = CommandLineEngine | LibraryEngine
