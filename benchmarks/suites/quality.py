"""Measures each dtype's effect on BLEU, perplexity and weight memory."""

import json
import math
import shlex
import statistics
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from transformers import AutoConfig

from benchmarks.flop_count import build_model
from benchmarks.job import BenchmarkJob, RunResult
from benchmarks.process import PYTHON, run_python_module
from benchmarks.result import CaseRecord, compute_bleu
from benchmarks.runner import BenchmarkRunner, Suite
from benchmarks.tables import TableRow, format_target
from benchmarks.workloads import CHAT, COMPLETE, TRANSLATE, BenchmarkWorkload

DTYPES = ("float32", "bfloat16", "float16", "int8")
_SCORE_WORKLOAD = replace(COMPLETE, task="score", generation={}, row_count=512)
WORKLOADS = {"translate": TRANSLATE, "gpt2": _SCORE_WORKLOAD, "smollm2": replace(_SCORE_WORKLOAD, model=CHAT.model)}
INT8_MAX_BLEU_LOSS = 0.5
INT8_MAX_PERPLEXITY_INCREASE = 0.02
INT8_MAX_LAYER_BYTES_RATIO = 0.3


def measure_layer_bytes_ratio(job: BenchmarkJob, result: RunResult, overrides: str) -> float:
    """Return the transformer layers' planned bytes divided by their float32 size.

    The layers' bytes are the increase in `weight_bytes` when the model is planned with twice as many layers.
    """
    config = AutoConfig.from_pretrained(job.model)
    parameter_count = build_model(config, "meta").num_parameters()
    config.num_hidden_layers *= 2
    if config.is_encoder_decoder:
        config.num_decoder_layers *= 2
    with TemporaryDirectory() as directory:
        config.save_pretrained(directory)
        job_overrides = replace(job, model=directory).build_overrides()
        arguments = ["orchestrator", *job_overrides, *shlex.split(overrides), "mode=plan", "output.dir=plan"]
        run_python_module(PYTHON, arguments, Path(directory))
        doubled_plan = json.loads(Path(directory, "plan", "plan.json").read_text())
    layer_bytes = doubled_plan["ranks"][0]["weight_bytes"] - result.plan["ranks"][0]["weight_bytes"]
    layer_parameter_count = build_model(config, "meta").num_parameters() - parameter_count
    return layer_bytes / (4 * layer_parameter_count)


def measure_case(workload: BenchmarkWorkload, dtype: str, runner: BenchmarkRunner) -> CaseRecord:
    job = runner.create_job(workload, dtype)
    engine = runner.create_command_engine(overrides="world=1")
    result = engine.run_job(job)
    record = {
        "rows": len(job.prompts),
        "overrides": runner.overrides,
        "tokens_per_second": result.tokens_per_second,
        "blocks_share": measure_layer_bytes_ratio(job, result, engine.overrides),
    }
    if workload.load_references:
        return record | {"BLEU": compute_bleu(result, workload.load_references(runner.data_directory))}
    logprobs = [logprob for output in result.prefill_outputs for logprob in output["float_values"]]
    return record | {"perplexity": math.exp(-statistics.fmean(logprobs))}


def _build_row(case_name: str, records: dict[str, CaseRecord]) -> TableRow:
    workload_name, dtype = case_name.split("/")
    record = records[case_name]
    float32_record = records.get(f"{workload_name}/float32")
    metric = "BLEU" if "BLEU" in record else "perplexity"
    layer_bytes_ratio = record["blocks_share"]
    row = {
        "Case": f"`{case_name}`",
        "Rows": f"{record['rows']:,}",
        "Metric": f"{metric} {record[metric]:.2f}",
        "Change": "",
        "Layer bytes, relative to float32": f"{layer_bytes_ratio:.1%}",
    }
    if dtype == "float32" or not float32_record or float32_record["rows"] != record["rows"]:
        return row
    if metric == "BLEU":
        change = record[metric] - float32_record[metric]
        row["Change"] = f"{change:+.2f}"
        quality_target = format_target(f"-{INT8_MAX_BLEU_LOSS}", change >= -INT8_MAX_BLEU_LOSS)
    else:
        change = record[metric] / float32_record[metric] - 1
        row["Change"] = f"{change:+.2%}"
        quality_target = format_target(f"+{INT8_MAX_PERPLEXITY_INCREASE:.0%}", change <= INT8_MAX_PERPLEXITY_INCREASE)
    if dtype == "int8":
        is_size_met = layer_bytes_ratio <= INT8_MAX_LAYER_BYTES_RATIO
        row["Bounds"] = f"{quality_target}; {format_target(f'{INT8_MAX_LAYER_BYTES_RATIO:.0%}', is_size_met)}"
    return row


SUITE = Suite(
    title="Quality, and its change from float32",
    cases={
        f"{name}/{dtype}": partial(measure_case, workload, dtype)
        for name, workload in WORKLOADS.items()
        for dtype in DTYPES
    },
    build_table=lambda records: [_build_row(case_name, records) for case_name in records],
)
