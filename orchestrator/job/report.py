"""report.json: counts and metrics over all of a job's rows, and the statistics of the run that finished it."""

from __future__ import annotations

import platform
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from orchestrator.config.schema import JobConfig
from orchestrator.data.rows import InputRow
from orchestrator.data.template import get_field
from orchestrator.errors import JobError, RowError
from orchestrator.executor.messages import WorkerUsage
from orchestrator.job.metrics import create_metric

_FORMAT_VERSION = 1
_COUNT_KEYS = ("rows", "errors", "cut_by_length", "truncated_rows", "prompt_tokens", "generated_tokens")
RUN_STATISTICS_KEYS = ("engine", "seconds", "tokens_per_second", "reused_ranks", "versions", "ranks")


@dataclass
class RunStatistics:
    load_seconds: float = 0.0
    generate_seconds: float = 0.0
    total_seconds: float = 0.0
    token_count: int = 0  # generated tokens, or prompt tokens for a prefill-only task
    reused_workers: bool = False
    # Of the last plan that was loaded, over the time for which it ran.
    worker_usage: list[WorkerUsage] = field(default_factory=list)
    usage_seconds: float = 0.0


def count_generated_tokens(record: dict[str, Any]) -> int:
    return sum(len(completion.get("token_ids", ())) for completion in (record, *record.get("alternatives", ())))


def get_output_text(record: dict[str, Any]) -> str:
    """Return the text that a metric compares with the reference."""
    return (
        record.get("output")
        or record.get("label")
        or " ".join(mask_predictions[0]["token"].strip() for mask_predictions in record.get("predictions", ()))
    )


class ReportAccumulator:
    def __init__(self, config: JobConfig, task: str, label_names: Sequence[str] = ()) -> None:
        """`label_names` are a classifier's labels, by id."""
        if config.metric and task in ("score", "embed", "forward"):
            raise JobError(
                f"task={task} gives no text or label for metric={config.metric} to compare; remove the metric"
            )
        self._task = task
        self._reference_field = config.input.reference
        self._metric = create_metric(config.metric, label_names) if config.metric else None
        self._first_error: str | None = None
        self.scoring_settings = {"metric": config.metric, "reference": self._reference_field}
        self.counts = dict.fromkeys(_COUNT_KEYS, 0)

    def add_record(self, record: dict[str, Any]) -> None:
        counts = self.counts
        counts["rows"] += 1
        if "error" in record:
            counts["errors"] += 1
        if record.get("finish_reason") == "length":
            counts["cut_by_length"] += 1
        if record.get("truncated"):
            counts["truncated_rows"] += 1
        counts["prompt_tokens"] += record.get("prompt_tokens", 0)
        counts["generated_tokens"] += count_generated_tokens(record)
        self._first_error = self._first_error or record.get("error")
        if self._metric and self._reference_field:
            reference = None
            with suppress(RowError):
                reference = get_field(InputRow(record["index"], record["line"], record["input"]), self._reference_field)
            self._metric.add_row(get_output_text(record), reference)

    def build_metric_fields(self) -> dict[str, Any]:
        return {"metrics": self._metric.compute_scores() if self._metric else {}, "scoring": self.scoring_settings}

    def build_report(self, engine: str, resumed_row_count: int, statistics: RunStatistics) -> dict[str, Any]:
        generate_seconds = statistics.generate_seconds
        return {
            "format": _FORMAT_VERSION,
            "engine": engine,
            "task": self._task,
            **self.counts,
            "resumed": resumed_row_count,
            "first_error": self._first_error,
            "seconds": {
                "load": statistics.load_seconds,
                "generate": generate_seconds,
                "total": statistics.total_seconds,
            },
            "tokens_per_second": statistics.token_count / generate_seconds if generate_seconds else 0.0,
            "reused_ranks": statistics.reused_workers,
            **self.build_metric_fields(),
            "versions": _get_package_versions(),
            "ranks": [
                {
                    "rank": rank,
                    "peak_bytes": usage.peak_bytes,
                    # A worker's interval starts slightly before the driver's.
                    "busy": min(usage.busy_seconds / statistics.usage_seconds, 1.0),
                }
                for rank, usage in enumerate(statistics.worker_usage)
            ],
        }


def _get_package_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in ("orchestrator", "torch", "transformers", "numba"):
        with suppress(PackageNotFoundError):  # a checkout runs without being installed
            versions[package] = version(package)
    return versions
