"""Runs engines repeatedly on one job, and reduces the results to the record that is saved."""

import statistics
import sys
from typing import Any

import sacrebleu

from benchmarks.engines import BenchmarkEngine
from benchmarks.job import BenchmarkJob, RunResult
from benchmarks.output_comparison import is_output_close

CaseRecord = dict[str, Any]
"""One case in the results file. `ours` and `peers` map orchestrator's and the baselines' names to run summaries."""


def run_interleaved(engines: list[BenchmarkEngine], job: BenchmarkJob, repeat_count: int) -> dict[str, list[RunResult]]:
    """Run the engines round-robin, so that drift in the machine's speed affects all of them equally."""
    runs: dict[str, list[RunResult]] = {engine.name: [] for engine in engines}
    for repeat in range(1, repeat_count + 1):
        for engine in engines:
            run = engine.run_job(job)
            runs[engine.name].append(run)
            print(f"  {repeat}/{repeat_count} {engine.name}: {run.tokens_per_second:,.1f} tokens/s", file=sys.stderr)
    return runs


def _is_row_matching(actual: RunResult, expected: RunResult, row_index: int) -> bool:
    if expected.prefill_outputs:
        return is_output_close(actual.prefill_outputs[row_index], expected.prefill_outputs[row_index])
    return actual.token_ids[row_index] == expected.token_ids[row_index]


def _count_matching_rows(runs: list[RunResult], expected: RunResult) -> int:
    """Count the rows whose output matches `expected` in every run."""
    row_count = len(runs[0].prefill_outputs or runs[0].token_ids)
    return sum(all(_is_row_matching(run, expected, index) for run in runs) for index in range(row_count))


def compute_bleu(run: RunResult, translations: list[str]) -> float:
    return sacrebleu.corpus_bleu(run.texts, [translations[: len(run.texts)]]).score


def summarize_runs(runs: list[RunResult], expected: RunResult | None, translations: list[str] | None) -> CaseRecord:
    first_run = runs[0]
    throughputs = [run.tokens_per_second for run in runs]
    return {
        "tokens_per_second": statistics.median(throughputs),
        "repeats": throughputs,
        "peak_bytes": max(run.peak_bytes or 0 for run in runs) or None,
        "prompt_tokens": first_run.prompt_tokens,
        "generated_tokens": sum(map(len, first_run.token_ids)),
        "equal_rows": _count_matching_rows(runs, expected) if expected else None,
        "bleu": compute_bleu(first_run, translations) if translations else None,
        "plan": {key: first_run.plan[key] for key in ("strategy", "world", "replicas") if first_run.plan},
    }


def get_throughput(record: CaseRecord, engine_name: str) -> float:
    return (record["ours"] | record["peers"])[engine_name]["tokens_per_second"]


def get_fastest_baseline(record: CaseRecord) -> str:
    return max(record["peers"], key=lambda name: get_throughput(record, name))


def compute_speedup(record: CaseRecord, engine_name: str) -> float:
    return get_throughput(record, engine_name) / get_throughput(record, get_fastest_baseline(record))


def get_min_matching_rows(record: CaseRecord) -> int | None:
    """Return the lowest count of matching rows among orchestrator's engines, or None if no output was compared."""
    counts = [summary["equal_rows"] for summary in record.get("ours", {}).values()]
    return min((count for count in counts if count is not None), default=None)
