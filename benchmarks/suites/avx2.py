"""Compares orchestrator with transformers, with both restricted to AVX2 instructions."""

from functools import partial

from benchmarks.result import CaseRecord
from benchmarks.runner import BenchmarkRunner, Suite
from benchmarks.tables import build_comparison_table
from benchmarks.workloads import CHAT, TRANSLATE, BenchmarkWorkload

AVX2_ENVIRONMENT = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx2,+fma,+bmi,+bmi2,+f16c",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}
WORKLOADS = {
    "translate": TRANSLATE.replace_size(row_count=64, max_new_tokens=64),
    "chat": CHAT.replace_size(row_count=16, max_new_tokens=64),
}


def measure_case(workload: BenchmarkWorkload, runner: BenchmarkRunner) -> CaseRecord:
    baseline = runner.create_baseline("transformers", workload, environment=AVX2_ENVIRONMENT)
    return runner.compare_engines(workload, [baseline, runner.create_command_engine(environment=AVX2_ENVIRONMENT)])


SUITE = Suite(
    title="Tokens per second, restricted to AVX2",
    cases={name: partial(measure_case, workload) for name, workload in WORKLOADS.items()},
    build_table=build_comparison_table,
)
