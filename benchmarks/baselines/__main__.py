"""Times jobs in this process. Reads one JSON request per line of stdin, and writes its `RunResult` to stdout."""

import importlib
import json
import os
import sys
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from benchmarks.job import BenchmarkJob, RunResult
from benchmarks.output_comparison import extract_outputs

# Lazy initialization and page faults on mapped weights count as loading. No workload's prompt starts with this text.
WARMUP_PROMPT = "Warming up."


def _read_memory_bytes(field_name: str) -> int:
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(fields[field_name].removesuffix("kB")) * 1024


class LoadedBaseline:
    """A baseline with its model loaded and warmed up, which can run one job repeatedly."""

    def __init__(self, module_name: str, job: BenchmarkJob, settings: dict[str, Any]) -> None:
        module = importlib.import_module(f"benchmarks.baselines.{module_name}")
        self.job = job
        self.tokenizer = AutoTokenizer.from_pretrained(job.model)
        self.idle_bytes = _read_memory_bytes("VmRSS")
        self.run_inference = module.load_model(job, self.tokenizer, **settings)
        mask_token = self.tokenizer.mask_token if job.task == "fill_mask" else ""
        warmup_prompts = [self.tokenizer(WARMUP_PROMPT + mask_token).input_ids]
        if job.is_generation:
            self.run_inference(warmup_prompts, job.generation | {"max_new_tokens": 2})
        else:
            self.run_inference(warmup_prompts)

    def run_job(self) -> RunResult:
        job = self.job
        start_time = time.perf_counter()
        prompts = job.tokenize_prompts(self.tokenizer)
        if job.is_generation:
            token_ids = self.run_inference(prompts, job.generation)
            texts = self.tokenizer.batch_decode(token_ids, skip_special_tokens=True)
            records = [{"token_ids": ids, "output": text} for ids, text in zip(token_ids, texts, strict=True)]
        else:
            records = self.run_inference(prompts)
        seconds = time.perf_counter() - start_time
        return RunResult(
            tokens_per_second=sum(map(len, token_ids if job.is_generation else prompts)) / seconds,
            prompt_tokens=sum(map(len, prompts)),
            peak_bytes=_read_memory_bytes("VmHWM") - self.idle_bytes,
            **extract_outputs(job.task, records, Path()),
        )


def run_orchestrator_api(job: BenchmarkJob, overrides: list[str]) -> RunResult:
    """Run `job` on new ranks, which start with an empty prefix cache and n-gram history."""
    from orchestrator import Orchestrator  # its dependencies are not installed in OpenVINO's environment

    with Orchestrator(job.build_overrides() + overrides) as model:
        start_time = time.perf_counter()
        records = model.run(job.prompts)
        seconds = time.perf_counter() - start_time
    prompt_tokens = sum(record["prompt_tokens"] for record in records)
    token_count = sum(len(record["token_ids"]) for record in records) if job.is_generation else prompt_tokens
    return RunResult(
        tokens_per_second=token_count / seconds,
        prompt_tokens=prompt_tokens,
        peak_bytes=None,
        plan=model.plan,
        **extract_outputs(job.task, records, Path()),
    )


def serve_requests() -> None:
    response_file = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # redirects the libraries' prints to stderr
    baseline = None
    previous_request = None
    for line in sys.stdin:
        request = json.loads(line)
        os.chdir(request.pop("directory"))
        job = BenchmarkJob(**request["job"])
        settings = request["settings"]
        if request["module"] == "orchestrator":
            result = run_orchestrator_api(job, **settings)
        else:
            # With prefix caching the model is reloaded: the cache would contain every prompt of the previous run.
            if baseline is None or request != previous_request or settings.get("prefix_caching"):
                del baseline  # frees the previous model before the next is loaded
                baseline = LoadedBaseline(request["module"], job, settings)
            result = baseline.run_job()
            previous_request = request
        print(json.dumps(asdict(result)), file=response_file, flush=True)


if __name__ == "__main__":
    serve_requests()
