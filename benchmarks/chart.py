"""The README's chart: orchestrator's speedup over the fastest baseline, for each workload and dtype."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.engines import ORCHESTRATOR
from benchmarks.result import CaseRecord, compute_speedup
from benchmarks.tables import format_ratio
from benchmarks.workloads import WORKLOADS

_DTYPE_COLORS = {"float32": "#9ecae1", "bfloat16": "#4292c6", "int8": "#08519c"}
_BASELINE_LABELS = {"ctranslate2": "CTranslate2", "openvino": "OpenVINO GenAI"}
_BAR_WIDTH = 0.29


def draw_speedup_chart(records: dict[str, CaseRecord], path: Path) -> None:
    if not records:
        raise SystemExit("--chart found no saved results of the peers suite; run that suite first")
    figure = Figure(figsize=(8, 2.9), layout="constrained")
    axes = figure.subplots()
    for bar_offset, (dtype, color) in enumerate(_DTYPE_COLORS.items(), -1):
        speedup_by_position = {
            index + bar_offset * _BAR_WIDTH: compute_speedup(records[f"{name}/{dtype}"], ORCHESTRATOR)
            for index, name in enumerate(WORKLOADS)
            if f"{name}/{dtype}" in records
        }
        bars = axes.bar(
            list(speedup_by_position), list(speedup_by_position.values()), _BAR_WIDTH, color=color, label=dtype
        )
        axes.bar_label(bars, fmt=format_ratio, fontsize=8, padding=1)
    axes.axhline(1, color="black", linewidth=0.8, linestyle="--", label="baseline")
    labels = [f"{name}\nvs {_BASELINE_LABELS[workload.fastest_baseline]}" for name, workload in WORKLOADS.items()]
    axes.set_xticks(range(len(labels)), labels, fontsize=9)
    axes.set_title("Speedup over the fastest baseline", loc="left", fontsize=11)
    axes.margins(x=0.02, y=0.12)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=4, frameon=False, fontsize=9)
    figure.supxlabel("CTranslate2 has no bfloat16 on a CPU, so that bar is over its float32.", fontsize=8)
    # Text is not converted to paths, which keeps the file small. The fixed salt makes the output reproducible.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ORCHESTRATOR}):
        figure.savefig(path, metadata={"Date": None})
