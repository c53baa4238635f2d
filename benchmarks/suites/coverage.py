"""The `width` suite: varies one factor at a time, and compares the command line and Python API with a baseline."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from transformers import AutoTokenizer

from benchmarks.convert import create_if_missing
from benchmarks.engines import LibraryEngine
from benchmarks.random_models import LLAMA_1B, write_random_model
from benchmarks.result import CaseRecord
from benchmarks.runner import BenchmarkRunner, Suite
from benchmarks.suites.offload import create_accelerate_baseline
from benchmarks.tables import build_comparison_table
from benchmarks.workloads import (
    CHAT,
    COMPLETE,
    TRANSLATE,
    BenchmarkWorkload,
    TextLoader,
    load_english_news,
    load_masked_news,
    load_passages,
    load_short_translation_prompts,
)

BERT = "google-bert/bert-base-uncased"
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
BART = "facebook/bart-large-cnn"


def _create_prefill_only_workload(
    task: str, model: str, load_prompts: TextLoader, row_count: int, batch_size: int
) -> BenchmarkWorkload:
    baselines = {"transformers": {"batch_size": batch_size}}
    return BenchmarkWorkload(model, load_prompts, row_count, generation={}, baselines=baselines, task=task)


def _create_short_prompt_workload(row_count: int) -> BenchmarkWorkload:
    return BenchmarkWorkload(
        model=TRANSLATE.model,
        load_prompts=load_short_translation_prompts,
        row_count=row_count,
        generation={"max_new_tokens": 4},
        baselines={"ctranslate2": {"batch_size": 128}},
    )


def _create_passage_workload(prompt_length: int) -> BenchmarkWorkload:
    return replace(
        CHAT.replace_size(row_count=4, max_new_tokens=32),
        load_prompts=partial(load_passages, CHAT.model, prompt_length),
        use_chat_template=False,
    )


PREFILL_ONLY_WORKLOADS = [
    _create_prefill_only_workload("classify", SST2, load_english_news, row_count=256, batch_size=16),
    _create_prefill_only_workload("embed", MINILM, load_english_news, row_count=1024, batch_size=32),
    _create_prefill_only_workload("score", COMPLETE.model, load_english_news, row_count=96, batch_size=16),
    _create_prefill_only_workload("fill_mask", BERT, load_masked_news, row_count=128, batch_size=16),
    _create_prefill_only_workload("forward", BERT, load_english_news, row_count=48, batch_size=8),
]
TRANSLATE_SUBSET = replace(TRANSLATE, row_count=128)
DECODING_WORKLOADS = {
    "beams": replace(TRANSLATE, row_count=48).replace_generation(num_beams=4),
    "sampling": TRANSLATE_SUBSET.replace_generation(do_sample=True, top_k=50),
    "nucleus": replace(CHAT, row_count=24).replace_generation(
        max_new_tokens=48, do_sample=True, top_k=0, top_p=0.9, temperature=0.8
    ),
}
STRATEGY_OVERRIDES = {
    "sequential": "strategy=sequential",
    "pipeline": "strategy=pipeline",
    "tensor": "strategy=tensor",
    "replicas": "replicas=2",
}
SUMMARIZE = BenchmarkWorkload(
    model=BART,
    load_prompts=partial(load_passages, BART, 400),
    row_count=4,
    generation={
        "num_beams": 4,
        "length_penalty": 2.0,
        "no_repeat_ngram_size": 3,
        "min_new_tokens": 56,
        "max_new_tokens": 64,
    },
    baselines={"ctranslate2": {"batch_size": 8}},
)


def measure_case(
    workload: BenchmarkWorkload,
    runner: BenchmarkRunner,
    overrides: str = "",
    check_outputs: bool = True,
    baseline: LibraryEngine | None = None,
) -> CaseRecord:
    baseline = baseline or runner.create_baseline(workload.fastest_baseline, workload)
    command_engine = runner.create_command_engine("Command line", overrides)
    api_engine = runner.create_api_engine("Python", overrides)
    return runner.compare_engines(workload, [baseline, command_engine, api_engine], check_outputs=check_outputs)


def measure_offload(runner: BenchmarkRunner) -> CaseRecord:
    workload = COMPLETE.replace_size(row_count=24, max_new_tokens=16)
    overrides = "world=1 planner.memory=300MiB"
    job = runner.create_job(workload)
    peak_bytes = runner.create_command_engine(overrides=overrides).run_job(job).peak_bytes or 0
    return measure_case(workload, runner, overrides, baseline=create_accelerate_baseline(runner, job, peak_bytes))


def measure_random_llama(runner: BenchmarkRunner) -> CaseRecord:
    def write_model(directory: Path) -> None:
        tokenizer = AutoTokenizer.from_pretrained(CHAT.model)
        write_random_model(LLAMA_1B | {"vocab_size": len(tokenizer)}, directory, "cpu")
        tokenizer.save_pretrained(directory)

    model_directory = create_if_missing(runner.cache_directory / "random" / "llama-1b", write_model)
    workload = replace(COMPLETE.replace_size(row_count=8, max_new_tokens=24), model=str(model_directory))
    # Random weights generate repetitive output, which would inflate the acceptance rate of n-gram speculation.
    return measure_case(workload, runner, "batch.speculate=false", check_outputs=False)


SUITE = Suite(
    title="Tokens per second in float32, with one factor varied",
    cases={
        "task/generate": partial(measure_case, TRANSLATE_SUBSET),
        **{f"task/{workload.task}": partial(measure_case, workload) for workload in PREFILL_ONLY_WORKLOADS},
        **{f"decoding/{name}": partial(measure_case, workload) for name, workload in DECODING_WORKLOADS.items()},
        "offload": measure_offload,
        **{
            f"strategy/{name}": partial(measure_case, TRANSLATE_SUBSET, overrides=f"{overrides} world=2")
            for name, overrides in STRATEGY_OVERRIDES.items()
        },
        **{
            f"rows/{row_count}": partial(measure_case, _create_short_prompt_workload(row_count), check_outputs=False)
            for row_count in (1, 100, 10_000)
        },
        **{
            f"prompt/{length}": partial(measure_case, _create_passage_workload(length), check_outputs=False)
            for length in (10, 100, 500, 2000)
        },
        "model/bart-large-cnn": partial(measure_case, SUMMARIZE, check_outputs=False),
        "model/llama-1b": measure_random_llama,
    },
    build_table=build_comparison_table,
    repeat_count=1,
)
