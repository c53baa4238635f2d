"""Times orchestrator on one GPU, on random weights at real sizes. It fails if a rank exceeds its memory budget."""

import argparse
import gc
import json
import shlex
import subprocess
import sys
import time
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from benchmarks import machine
from benchmarks.engines import run_command
from benchmarks.gpu_workloads import CASES, DeviceRates, GpuCase, GpuWorkload, compute_roofline_seconds, create_rows
from benchmarks.random_models import LLAMA_1B, LLAMA_8B, T5_LARGE, ModelFields, shrink_model, write_random_model
from benchmarks.tables import TableRow, format_markdown_table, format_ratio, format_target
from orchestrator import Orchestrator
from orchestrator.kernels.gpu_calibration import measure_gpu_throughput

InputRows = list[dict[str, Any]]

FIRST_RESULT_TARGET_SECONDS = 15
BUDGET_CHECKS = {
    "t5-large": (T5_LARGE, "strategy=pipeline world=2 planner.memory=4GiB"),
    "llama-1b": (LLAMA_1B, "world=1 planner.memory=6GiB"),
}
_BUDGET_WORKLOAD = GpuWorkload("budget", 256, (100, 512), (32, 32))
_TOY_DIVISOR = 32  # of the numbers of rows and tokens
_WARM_UP_OUTPUT_TOKENS = 8
_PEAK_GEMM_SIZE = 8192


class GpuBenchmark:
    def __init__(self, directory: Path, device: str, is_toy: bool, overrides: list[str]) -> None:
        self._directory = directory
        self._device = device
        self._is_toy = is_toy
        self._overrides = overrides
        self._model_directories: dict[str, Path] = {}

    def _get_model_directory(self, fields: ModelFields) -> Path:
        key = json.dumps(fields)
        if key not in self._model_directories:
            directory = self._model_directories[key] = self._directory / f"model-{len(self._model_directories)}"
            write_random_model(fields, directory, self._device)
            gc.collect()
            torch.cuda.empty_cache()
        return self._model_directories[key]

    def _list_overrides(self, fields: ModelFields, dtype: str) -> list[str]:
        # Random weights repeat themselves, so draft tokens would be accepted as they never are on real text.
        model = self._get_model_directory(fields)
        return [f"model.name={model}", f"device={self._device}", f"dtype={dtype}", "batch.speculate=false"]

    def _scale_model(self, fields: ModelFields) -> ModelFields:
        return shrink_model(fields) if self._is_toy else fields

    def _scale_workload(self, workload: GpuWorkload) -> GpuWorkload:
        if not self._is_toy:
            return workload
        return replace(
            workload,
            row_count=max(workload.row_count // _TOY_DIVISOR**2, 2),
            input_tokens=(1, workload.input_tokens[1] // _TOY_DIVISOR),
            output_tokens=(1, workload.output_tokens[1] // _TOY_DIVISOR),
            shared_prefix_tokens=workload.shared_prefix_tokens // _TOY_DIVISOR,
        )

    def _measure_rates(self, dtype: str) -> DeviceRates:
        bfloat16_flops = machine.measure_peak_flops("bfloat16", self._device)
        layer_flops = bfloat16_flops
        if dtype == "float8" and self._device == "cuda":
            layer_flops = measure_gpu_throughput(torch.device("cuda"), dtype, _PEAK_GEMM_SIZE).flops
        memory_bandwidth = machine.measure_memory_bandwidth(self._device)
        torch.cuda.empty_cache()
        return DeviceRates(layer_flops, bfloat16_flops, memory_bandwidth)

    def time_case(self, name: str, case: GpuCase) -> list[TableRow]:
        workloads = list(map(self._scale_workload, case.workloads))
        case = case._replace(model=self._scale_model(case.model), workloads=workloads)
        rates = self._measure_rates(case.dtype)
        vocab_size = case.model["vocab_size"]
        # The warm-up meets the step sizes of the workloads, so that their kernels are selected before the clock starts.
        warm_ups = [_create_input_rows(_create_warm_up(workload), vocab_size, seed=-1) for workload in workloads]
        inputs = [_create_input_rows(workload, vocab_size) for workload in workloads]
        generation = workloads[0].generation | {"max_new_tokens": workloads[0].output_tokens[1]}
        overrides = [*self._list_overrides(case.model, case.dtype), "world=1", *case.overrides, *self._overrides]
        overrides += [f"generation.{key}={value}" for key, value in generation.items()]
        seconds = []
        with Orchestrator(overrides) as model:
            for warm_up_rows, rows in zip(warm_ups, inputs, strict=True):
                _time_rows(model, warm_up_rows)
                seconds.append(_time_rows(model, rows))
        vllm_seconds = self._time_vllm(case, [warm_ups[0], *inputs])[1:] if find_spec("vllm") else [None] * len(inputs)
        return [
            _build_table_row(name, case, workload, rates, our_seconds, baseline_seconds)
            for workload, our_seconds, baseline_seconds in zip(workloads, seconds, vllm_seconds, strict=True)
        ]

    def _time_vllm(self, case: GpuCase, workloads: list[InputRows]) -> list[float | None]:
        job_path = self._directory / "vllm-job.json"
        result_path = self._directory / "vllm-result.json"
        job = {"model": str(self._get_model_directory(case.model)), "dtype": case.dtype, "workloads": workloads}
        job_path.write_text(json.dumps(job))
        subprocess.run([sys.executable, "-m", "benchmarks.baselines.vllm", job_path, result_path], check=True)
        return json.loads(result_path.read_text())

    def time_first_result(self) -> TableRow:
        """Time the whole command for one row, the second time that it runs."""
        fields = self._scale_model(LLAMA_8B)
        overrides = [*self._list_overrides(fields, "bfloat16"), "world=1", *self._overrides]
        rows = _create_input_rows(GpuWorkload("first result", 1, (128, 128), (16, 16)), fields["vocab_size"])
        run_command(rows, overrides)
        start = time.perf_counter()
        run_command(rows, overrides)
        seconds = time.perf_counter() - start
        target = format_target(f"{FIRST_RESULT_TARGET_SECONDS} s", seconds <= FIRST_RESULT_TARGET_SECONDS)
        return {"Model": "llama-8b", "Seconds": f"{seconds:.1f}", "Target": target}

    def measure_peak_memory(self, fields: ModelFields, layout: str) -> list[dict[str, Any]]:
        """Return each rank's plan and usage."""
        fields = self._scale_model(fields)
        rows = _create_input_rows(self._scale_workload(_BUDGET_WORKLOAD), fields["vocab_size"])
        return run_command(rows, [*self._list_overrides(fields, "bfloat16"), *layout.split()]).plan["ranks"]


def _create_warm_up(workload: GpuWorkload) -> GpuWorkload:
    prompt_tokens = workload.row_count * workload.input_tokens[1]
    row_count = workload.row_count if prompt_tokens < 50_000 or workload.sample_count > 1 else workload.row_count // 4
    return replace(workload, row_count=row_count, output_tokens=(1, _WARM_UP_OUTPUT_TOKENS))


def _create_input_rows(workload: GpuWorkload, vocab_size: int, seed: int = 0) -> InputRows:
    return [
        {"input_ids": row.prompt_token_ids, "generation": workload.generation | {"max_new_tokens": row.output_length}}
        for row in create_rows(workload, vocab_size, seed)
    ]


def _time_rows(model: Orchestrator, rows: InputRows) -> float:
    start = time.perf_counter()
    results = model.run(rows)
    seconds = time.perf_counter() - start
    for row, result in zip(rows, results, strict=True):
        output_length = row["generation"]["max_new_tokens"]
        completions = [result, *result.get("alternatives", ())]
        if any(len(completion.get("token_ids", ())) != output_length for completion in completions):
            raise SystemExit(f"a row did not get its {output_length} tokens: {result.get('error', 'it ended early')}")
    return seconds


def _build_table_row(
    name: str, case: GpuCase, workload: GpuWorkload, rates: DeviceRates, seconds: float, vllm_seconds: float | None
) -> TableRow:
    rows = create_rows(workload, case.model["vocab_size"], seed=0)
    token_count = workload.sample_count * sum(row.output_length for row in rows)
    roofline_share = compute_roofline_seconds(case, workload, rows, rates) / seconds
    if workload.target_tokens_per_second:
        is_met = token_count / seconds >= workload.target_tokens_per_second
        target = format_target(f"{workload.target_tokens_per_second:,.0f}", is_met)
    else:
        target_share = workload.target_roofline_share or 0
        target = format_target(f"{target_share:.0%}", roofline_share >= target_share)
    table_row = {
        "Model": name,
        "Workload": workload.name,
        "Rows": f"{len(rows):,}",
        "Tokens/s": f"{token_count / seconds:,.0f}",
        "Share of roofline": f"{roofline_share:.0%}",
        "Target": target,
        "Measured rates": f"{rates.layer_flops / 1e12:,.0f} TFLOP/s, {rates.memory_bandwidth / 1e9:,.0f} GB/s",
    }
    if vllm_seconds:
        table_row["vLLM"] = f"{token_count / vllm_seconds:,.0f} ({format_ratio(vllm_seconds / seconds)})"
    return table_row


def _report_peak_memory(benchmark: GpuBenchmark) -> bool:
    """Print each rank's peak, and return whether all are within their budgets."""
    table = []
    is_within_budget = True
    for name, (fields, layout) in BUDGET_CHECKS.items():
        for rank in benchmark.measure_peak_memory(fields, layout):
            is_within_budget &= rank["peak_bytes"] <= rank["budget_bytes"]
            sizes = {f"{key.title()} MiB": f"{rank[f'{key}_bytes'] >> 20:,}" for key in ("peak", "planned", "budget")}
            table.append({"Model": name, "Rank": str(rank["rank"]), **sizes})
    print(format_markdown_table("Peak memory", table), flush=True)
    return is_within_budget


def main() -> None:
    parts = ["memory", *CASES, "start-up"]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--toy", action="store_true", help="tiny models and rows, to check the benchmark itself")
    parser.add_argument("--ours", default="", metavar="OVERRIDES", help="Hydra overrides for each of our timed runs")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("there is no GPU; `--device cpu --toy` checks the benchmark without one")

    device_name = torch.cuda.get_device_name() if options.device == "cuda" else "the CPU"
    with TemporaryDirectory() as directory:
        benchmark = GpuBenchmark(Path(directory), options.device, options.toy, shlex.split(options.ours))
        for part in options.parts:
            print(time.strftime("%X"), part, file=sys.stderr)
            if part == "memory":
                if not _report_peak_memory(benchmark):
                    raise SystemExit("a rank exceeded its memory budget")
            elif part == "start-up":
                print(format_markdown_table("Command to first result", [benchmark.time_first_result()]), flush=True)
            else:
                table = benchmark.time_case(part, CASES[part])
                print(format_markdown_table(f"{part} on {device_name}", table), flush=True)


if __name__ == "__main__":
    main()
