"""Formats case records as Markdown tables."""

from benchmarks.result import CaseRecord, compute_speedup, get_fastest_baseline, get_min_matching_rows, get_throughput

TableRow = dict[str, str]  # column title -> text


def format_markdown_table(title: str, rows: list[TableRow]) -> str:
    columns = list(dict.fromkeys(column for row in rows for column in row))
    alignments = ["---", *["---:"] * (len(columns) - 1)]
    lines = [columns, alignments]
    lines += [[row.get(column, "") for column in columns] for row in rows]
    return f"## {title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)


def format_ratio(ratio: float) -> str:
    return f"{ratio:.2f}\N{MULTIPLICATION SIGN}"


def format_target(target: str, is_met: bool) -> str:
    return f"{target}, {'met' if is_met else 'missed'}"


def build_matching_rows_column(record: CaseRecord) -> TableRow:
    """Return no column if the outputs were not compared."""
    matching_rows = get_min_matching_rows(record)
    if matching_rows is None:
        return {}
    return {"Rows matching transformers": f"{matching_rows:,} of {record['rows']:,}"}


def build_throughput_columns(case_name: str, record: CaseRecord) -> TableRow:
    """Return the fastest baseline's tokens per second, and each orchestrator engine's with its speedup."""
    baseline = get_fastest_baseline(record)
    columns = {
        "Case": f"`{case_name}`",
        "Rows": f"{record['rows']:,}",
        "Fastest baseline": f"{baseline}, {get_throughput(record, baseline):,.0f}",
    }
    for name in record["ours"]:
        columns[name] = f"{get_throughput(record, name):,.0f} ({format_ratio(compute_speedup(record, name))})"
    return columns


def _build_peak_memory_column(record: CaseRecord) -> TableRow:
    """Return no column if the baseline's peak memory was not measured."""
    baseline_bytes = record["peers"][get_fastest_baseline(record)]["peak_bytes"]
    if not baseline_bytes:
        return {}
    peak_bytes = max(summary["peak_bytes"] or 0 for summary in record["ours"].values())
    return {"Peak MiB, baseline and orchestrator": f"{baseline_bytes / 2**20:,.0f} and {peak_bytes / 2**20:,.0f}"}


def build_comparison_table(records: dict[str, CaseRecord]) -> list[TableRow]:
    return [
        build_throughput_columns(name, record) | build_matching_rows_column(record) | _build_peak_memory_column(record)
        for name, record in records.items()
    ]
