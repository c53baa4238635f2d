"""The result of one job, and its transfer from the job's process to the sweep's."""

from __future__ import annotations

import json
import math
import shutil
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from orchestrator.utils.atomic_file import write_atomically


@dataclass
class JobResult:
    job_number: int
    swept_overrides: list[str]  # the overrides that distinguish this job from the others
    sweep_directory: str | None = None  # the configured output.dir
    output_directory: str | None = None
    is_finished: bool = False
    error: str | None = None
    report: dict[str, Any] = field(default_factory=dict)  # empty unless mode=run

    def mark_finished(self, report: dict[str, Any], has_metric: bool) -> None:
        """Store `report`. It may hold an earlier run's metrics, which are dropped unless `has_metric`."""
        self.is_finished = True
        self.report = report if has_metric else report | {"metrics": {}}

    @property
    def status(self) -> str:
        if self.is_finished:
            return "error_rows" if self.report.get("errors") else "ok"
        return "unfinished" if self.error is None else "failed"

    @property
    def swept_values(self) -> dict[str, str]:
        values = {}
        for override in self.swept_overrides:
            key, _, value = override.partition("=")
            values[key.lstrip("+")] = value
        return values

    @property
    def swept_keys(self) -> list[str]:
        return list(self.swept_values)

    @property
    def score(self) -> float:
        """The sweeper's objective: the first metric, or tokens per second if there is no metric."""
        score = next(iter(self.report.get("metrics", {}).values()), self.report.get("tokens_per_second"))
        return math.nan if score is None else score


class ResultStore:
    """Job results as files in Hydra's sweep directory, to which the jobs of every launcher can write."""

    def __init__(self, sweep_directory: Path, sweep_id: str) -> None:
        self._directory = sweep_directory / f".job-results-{sweep_id}"

    def save_result(self, result: JobResult) -> None:
        self._directory.mkdir(parents=True, exist_ok=True)
        write_atomically(self._directory / f"{result.job_number}.json", [json.dumps(asdict(result)).encode()])

    def collect_results(self) -> list[JobResult]:
        """Return the results, sorted by job number, and delete their files."""
        results = [JobResult(**json.loads(path.read_text())) for path in self._directory.glob("*.json")]
        shutil.rmtree(self._directory, ignore_errors=True)
        return sorted(results, key=lambda result: result.job_number)
