"""A sweep's summary: a printed table, summary.csv and summary.png."""

from __future__ import annotations

import csv
import io
import math
import os
import re
from pathlib import Path
from typing import Any

from orchestrator.errors import JobError
from orchestrator.sweep.chart import Series, format_number, is_managed_chart, render_chart
from orchestrator.sweep.job_result import JobResult
from orchestrator.utils.atomic_file import write_atomically
from orchestrator.utils.formatting import escape_control_characters, format_table

_CSV_FILENAME = "summary.csv"
_CHART_FILENAME = "summary.png"
_JOB_COLUMN = "job"
_REPORT_COLUMNS = ("rows", "errors", "tokens_per_second", "generate_seconds", "peak_bytes")
_TRAILING_COLUMNS = ("folder", "error")
_NUMBER_PATTERN = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)
_MAX_CELL_WIDTH = 40
_MAX_LABEL_WIDTH = 160
_MAX_ERROR_WIDTH = 300


def write_summary(results: list[JobResult], hydra_sweep_directory: Path) -> None:
    """Print the summary, and save it in the jobs' common output.dir, or else in `hydra_sweep_directory`."""
    sweep_directories = {result.sweep_directory for result in results if result.sweep_directory}
    directory = Path(sweep_directories.pop()) if len(sweep_directories) == 1 else hydra_sweep_directory
    swept_keys = list(dict.fromkeys(key for result in results for key in result.swept_keys))
    metric_names = list(dict.fromkeys(name for result in results for name in result.report.get("metrics", ())))
    series = [
        Series("tokens/s", [result.report.get("tokens_per_second") for result in results]),
        Series("peak MiB", [_get_peak_mebibytes(result) for result in results]),
        *(Series(name, [_get_metric_score(result, name) for result in results]) for name in metric_names),
    ]
    print("", _format_terminal_table(results, swept_keys, series), sep="\n", flush=True)

    directory.mkdir(parents=True, exist_ok=True)
    _check_files_managed(directory)
    csv_text = _format_csv(results, swept_keys, metric_names, directory)
    write_atomically(directory / _CSV_FILENAME, [csv_text.encode(errors="backslashreplace")])
    varying_keys = [key for key in swept_keys if len({result.swept_values.get(key) for result in results}) > 1]
    labels = [_format_job_label(result, varying_keys or swept_keys) for result in results]
    statuses = [result.status for result in results]
    write_atomically(directory / _CHART_FILENAME, [render_chart(labels, statuses, series)])
    print(f"\nSaved to {directory / _CSV_FILENAME} and {_CHART_FILENAME}", flush=True)


def _get_peak_bytes(result: JobResult) -> int | None:
    return max((rank["peak_bytes"] for rank in result.report.get("ranks", ())), default=None)


def _get_peak_mebibytes(result: JobResult) -> float | None:
    peak_bytes = _get_peak_bytes(result)
    return None if peak_bytes is None else peak_bytes / 2**20


def _get_metric_score(result: JobResult, name: str) -> float | None:
    score = result.report.get("metrics", {}).get(name)
    return score if score is not None and math.isfinite(score) else None


def _format_terminal_table(results: list[JobResult], swept_keys: list[str], series: list[Series]) -> str:
    rows = [[_JOB_COLUMN, *swept_keys, "status", *(column.title for column in series)]]
    for index, result in enumerate(results):
        swept_cells = [result.swept_values.get(key, "") for key in swept_keys]
        series_cells = [format_number(column.values[index]) for column in series]
        rows.append([str(result.job_number), *swept_cells, result.status, *series_cells])
    lines = format_table([[_truncate_text(cell, _MAX_CELL_WIDTH) for cell in row] for row in rows])
    error_lines = [
        f"Job {result.job_number}: {_truncate_text(result.error, _MAX_ERROR_WIDTH)}"
        for result in results
        if result.error
    ]
    if error_lines:
        lines += ["", *error_lines]
    return "\n".join(lines)


def _format_job_label(result: JobResult, keys: list[str]) -> str:
    overrides = [
        f"{key.removeprefix('generation.')}={_truncate_text(result.swept_values.get(key, ''), _MAX_CELL_WIDTH)}"
        for key in keys
    ]
    return _truncate_text(" ".join(overrides), _MAX_LABEL_WIDTH) or f"job {result.job_number}"


def _truncate_text(text: str, width: int) -> str:
    """Return `text` as one line of at most `width` characters. Both ends are kept, since paths often differ there."""
    line = escape_control_characters(" ".join(text.split())).encode(errors="replace").decode()
    return line if len(line) <= width else f"{line[: width // 2]}…{line[1 - width // 2 :]}"


def _format_csv(results: list[JobResult], swept_keys: list[str], metric_names: list[str], directory: Path) -> str:
    leading_columns = [_JOB_COLUMN, *swept_keys, "status", *_REPORT_COLUMNS]
    reserved_names = {*leading_columns, *_TRAILING_COLUMNS}
    metric_columns = [f"metrics.{name}" if name in reserved_names else name for name in metric_names]
    rows: list[list[Any]] = [[*leading_columns, *metric_columns, *_TRAILING_COLUMNS]]
    for result in results:
        report_values = result.report | {
            "generate_seconds": result.report.get("seconds", {}).get("generate"),
            "peak_bytes": _get_peak_bytes(result),
        }
        rows.append(
            [
                result.job_number,
                *map(result.swept_values.get, swept_keys),
                result.status,
                *map(report_values.get, _REPORT_COLUMNS),
                *(_get_metric_score(result, name) for name in metric_names),
                result.output_directory and os.path.relpath(result.output_directory, directory),
                result.error or result.report.get("first_error"),
            ]
        )
    buffer = io.StringIO()
    csv.writer(buffer).writerows(map(_escape_formula, row) for row in rows)
    return buffer.getvalue()


def _escape_formula(cell: Any) -> Any:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    if not isinstance(cell, str) or _NUMBER_PATTERN.fullmatch(cell):
        return cell
    # In locales whose list separator is `;`, a spreadsheet starts a cell after each `;` and each line break.
    return re.sub(r"""(^|[;\t\r\n])(?=[\s"]*[=+\-@])""", r"\1'", cell)


def _check_files_managed(directory: Path) -> None:
    for filename, is_managed in ((_CSV_FILENAME, _is_managed_csv), (_CHART_FILENAME, is_managed_chart)):
        path = directory / filename
        if os.path.lexists(path) and not (path.is_file() and is_managed(path)):
            raise JobError(
                f"{path} was not written by orchestrator, and such a file is never replaced. The jobs' results "
                "are kept: move it away, and run the same command again"
            )


def _is_managed_csv(path: Path) -> bool:
    with path.open(errors="replace") as file:
        header = file.readline(1 << 16).rstrip()
    return (
        header.startswith(f"{_JOB_COLUMN},")
        and ",".join(_REPORT_COLUMNS) in header
        and header.endswith(",".join(_TRAILING_COLUMNS))
    )
