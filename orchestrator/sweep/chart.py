"""A sweep's bar chart: one panel for each series, and one bar for each job."""

from __future__ import annotations

__lazy_modules__ = ["matplotlib", "matplotlib.figure"]

import io
import warnings
from pathlib import Path
from typing import NamedTuple

from matplotlib import rc_context
from matplotlib.figure import Figure

_SOFTWARE_NAME = "orchestrator"  # in the PNG's metadata
_MAX_JOBS = 200
_MAX_PANELS = 8
_STATUS_COLORS = {"ok": "#3b78b5", "error_rows": "#e09c2f"}
_PANEL_WIDTH_INCHES = 2.6
_BAR_PITCH_INCHES = 0.3
_TOP_MARGIN_INCHES = 0.45
_CHARACTER_WIDTH_INCHES = 0.08
_MAX_TITLE_LENGTH = 36


class Series(NamedTuple):
    title: str
    values: list[float | None]  # one for each job


def format_number(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.4g}"


def render_chart(labels: list[str], statuses: list[str], series: list[Series]) -> bytes:
    """Return the chart as a PNG. `labels` and `statuses` have one entry for each job."""
    job_indices = range(min(len(labels), _MAX_JOBS))
    omits_jobs = len(labels) > len(job_indices)
    series = series[:_MAX_PANELS]
    tick_labels = [
        labels[index] if statuses[index] == "ok" else f"{labels[index]}  ({statuses[index]})" for index in job_indices
    ]
    colors = [_STATUS_COLORS.get(statuses[index], "none") for index in job_indices]

    # Sizes are in inches. Margins are estimated from the text length, because a layout engine would render twice.
    left_margin = 0.3 + _CHARACTER_WIDTH_INCHES * max(map(len, tick_labels))
    bottom_margin = 0.45 if omits_jobs else 0.15
    width = left_margin + _PANEL_WIDTH_INCHES * len(series)
    height = _TOP_MARGIN_INCHES + bottom_margin + _BAR_PITCH_INCHES * len(job_indices)
    grid_options = {
        "left": left_margin / width,
        "right": 0.99,
        "top": 1 - _TOP_MARGIN_INCHES / height,
        "bottom": bottom_margin / height,
        "wspace": 0.08,
    }

    # Labels are user text: `$` does not start a formula, and the font may lack some glyphs.
    with rc_context({"text.parse_math": False, "text.usetex": False, "font.size": 9}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        figure = Figure((width, height))
        panels = figure.subplots(1, len(series), squeeze=False, gridspec_kw=grid_options)[0]
        for axes, (title, values) in zip(panels, series, strict=True):
            bars = axes.barh(job_indices, [values[index] or 0 for index in job_indices], height=0.7, color=colors)
            axes.bar_label(bars, [format_number(values[index]) for index in job_indices], padding=3)
            axes.set_title(title[-_MAX_TITLE_LENGTH:], loc="left", fontweight="bold", fontsize=10)
            axes.set(xticks=[], yticks=[], ylim=(len(job_indices) - 0.5, -0.5), xmargin=0.3)
            axes.spines[["top", "right", "bottom"]].set_visible(False)
        panels[0].set_yticks(job_indices, tick_labels)
        if omits_jobs:
            figure.supxlabel(f"The first {len(job_indices)} of {len(labels):,} jobs", y=0.1 / height)
        buffer = io.BytesIO()
        figure.savefig(buffer, format="png", dpi=110, metadata={"Software": _SOFTWARE_NAME})
    return buffer.getvalue()


def is_managed_chart(path: Path) -> bool:
    """Return whether `render_chart` produced the PNG at `path`."""
    with path.open("rb") as file:
        return f"Software\0{_SOFTWARE_NAME}".encode() in file.read(256)
