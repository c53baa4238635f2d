"""The `peers` suite: throughput of each workload and dtype, against the fastest baseline and the roofline."""

from functools import partial

import torch
from transformers import AutoConfig, AutoTokenizer

from benchmarks import machine
from benchmarks.engines import ORCHESTRATOR
from benchmarks.flop_count import FlopCounter
from benchmarks.result import CaseRecord, compute_speedup, get_throughput
from benchmarks.runner import BenchmarkRunner, Suite
from benchmarks.tables import (
    TableRow,
    build_matching_rows_column,
    build_throughput_columns,
    format_ratio,
    format_target,
)
from benchmarks.workloads import WORKLOADS, BenchmarkWorkload

DTYPES = ("float32", "bfloat16", "int8")
TARGET_SPEEDUPS: dict[str, dict[str, float]] = {  # over the fastest baseline
    "translate": {"float32": 2, "bfloat16": 3, "int8": 2},
    "complete": {"float32": 1.6, "bfloat16": 1.5, "int8": 2},
    "chat": {"float32": 1.5, "bfloat16": 1.6, "int8": 2},
    "single": {"float32": 2.5, "bfloat16": 2, "int8": 2},
    "fewshot": {"float32": 1.7, "bfloat16": 1.5, "int8": 2},
}


def measure_roofline(runner: BenchmarkRunner, workload: BenchmarkWorkload, dtype: str) -> CaseRecord:
    """Return the tokens per second at peak GEMM throughput, or at memory bandwidth for batch size 1."""
    flop_counter = FlopCounter.from_config(AutoConfig.from_pretrained(workload.model))
    if workload.max_rows == 1:
        bandwidth = machine.measure_memory_bandwidth()
        step_bytes = flop_counter.decode_weight_count * getattr(torch, dtype).itemsize
        return {"tokens_per_second": bandwidth / step_bytes, "rate": bandwidth, "unit": "GB/s"}
    prompts = runner.create_job(workload).tokenize_prompts(AutoTokenizer.from_pretrained(workload.model))
    output_lengths = list(map(len, runner.get_reference_result(workload).token_ids))
    peak_flops = machine.measure_peak_flops(dtype)
    seconds = flop_counter.count_flops(prompts, output_lengths) / peak_flops
    return {"tokens_per_second": sum(output_lengths) / seconds, "rate": peak_flops, "unit": "GOP/s"}


def measure_case(workload: BenchmarkWorkload, dtype: str, runner: BenchmarkRunner) -> CaseRecord:
    roofline = measure_roofline(runner, workload, dtype)
    baseline = runner.create_baseline(workload.fastest_baseline, workload, dtype)
    return runner.compare_engines(workload, [baseline, runner.create_command_engine()], dtype) | {"limit": roofline}


def _build_row(case_name: str, record: CaseRecord) -> TableRow:
    workload_name, dtype = case_name.split("/")
    target_speedup = TARGET_SPEEDUPS[workload_name][dtype]
    roofline = record["limit"]
    return {
        **build_throughput_columns(case_name, record),
        "Target": format_target(format_ratio(target_speedup), compute_speedup(record, ORCHESTRATOR) >= target_speedup),
        "Roofline": f"{roofline['tokens_per_second']:,.0f} at {roofline['rate'] / 1e9:,.0f} {roofline['unit']}",
        "Fraction of roofline": f"{get_throughput(record, ORCHESTRATOR) / roofline['tokens_per_second']:.0%}",
        **build_matching_rows_column(record),
    }


SUITE = Suite(
    title="Generated tokens per second, against the fastest baseline",
    cases={
        f"{name}/{dtype}": partial(measure_case, workload, dtype)
        for name, workload in WORKLOADS.items()
        for dtype in DTYPES
    },
    build_table=lambda records: [_build_row(case_name, record) for case_name, record in records.items()],
)
