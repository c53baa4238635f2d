"""Measures scaling with one thread per rank, and compares tensor parallelism with DeepSpeed's."""

from functools import partial

from benchmarks.engines import BenchmarkEngine, CommandLineEngine
from benchmarks.result import CaseRecord, get_throughput
from benchmarks.runner import BenchmarkRunner, Suite
from benchmarks.tables import TableRow, build_comparison_table, build_matching_rows_column, format_ratio, format_target
from benchmarks.workloads import CHAT, TRANSLATE, BenchmarkWorkload

WORKLOADS = {"translate": TRANSLATE, "chat": CHAT}
PARALLELISM_OVERRIDES = {"pipeline": "strategy=pipeline", "tensor": "strategy=tensor", "replicas": "replicas={world}"}
TWO_RANK_TARGET_SPEEDUPS = {"pipeline": 1.8, "tensor": 1.6, "replicas": 1.9}  # over one rank
FOUR_RANK_TARGET_SPEEDUP = 0.75  # over two ranks, on two cores


def measure_scaling(workload: BenchmarkWorkload, runner: BenchmarkRunner) -> CaseRecord:
    engines: list[BenchmarkEngine] = [runner.create_command_engine("one rank", "world=1 threads=1")]
    for parallelism, template in PARALLELISM_OVERRIDES.items():
        for world_size in (2, 4):
            overrides = f"{template.format(world=world_size)} world={world_size} threads=1"
            engines.append(runner.create_command_engine(f"{parallelism} {world_size}", overrides))
    return runner.compare_engines(workload, engines)


def _build_scaling_row(case_name: str, record: CaseRecord, parallelism: str) -> TableRow:
    one_rank_throughput = get_throughput(record, "one rank")
    two_rank_throughput = get_throughput(record, f"{parallelism} 2")
    four_rank_throughput = get_throughput(record, f"{parallelism} 4")
    two_rank_speedup = two_rank_throughput / one_rank_throughput
    four_rank_speedup = four_rank_throughput / two_rank_throughput
    two_rank_target = TWO_RANK_TARGET_SPEEDUPS[parallelism]
    return {
        "Case": f"`{case_name}`, {parallelism}",
        "1 rank": f"{one_rank_throughput:,.0f}",
        "2 ranks": f"{two_rank_throughput:,.0f} ({format_ratio(two_rank_speedup)})",
        "Target over 1": format_target(format_ratio(two_rank_target), two_rank_speedup >= two_rank_target),
        "4 ranks": f"{four_rank_throughput:,.0f} ({format_ratio(four_rank_speedup)})",
        "Target over 2": format_target(
            format_ratio(FOUR_RANK_TARGET_SPEEDUP), four_rank_speedup >= FOUR_RANK_TARGET_SPEEDUP
        ),
        **build_matching_rows_column(record),
    }


def _build_scaling_table(records: dict[str, CaseRecord]) -> list[TableRow]:
    return [
        _build_scaling_row(case_name, record, parallelism)
        for case_name, record in records.items()
        for parallelism in PARALLELISM_OVERRIDES
    ]


def compare_with_deepspeed(workload: BenchmarkWorkload, runner: BenchmarkRunner) -> CaseRecord:
    overrides = "strategy=tensor world=2"
    batch_size = workload.baselines["transformers"]["batch_size"]  # DeepSpeed runs transformers' model
    baseline = CommandLineEngine(
        "deepspeed", f"{overrides} engine=deepspeed batch.max_rows={batch_size}", is_baseline=True
    )
    return runner.compare_engines(workload, [baseline, runner.create_command_engine(overrides=overrides)])


SUITE = Suite(
    title="Tokens per second, with one thread per rank",
    cases={name: partial(measure_scaling, workload) for name, workload in WORKLOADS.items()},
    build_table=_build_scaling_table,
)
DEEPSPEED_SUITE = Suite(
    title="Tokens per second on two tensor-parallel ranks",
    cases={name: partial(compare_with_deepspeed, workload) for name, workload in WORKLOADS.items()},
    build_table=build_comparison_table,
    repeat_count=1,
)
