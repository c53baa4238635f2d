"""CTranslate2's `Translator`, with one single-threaded worker per core."""

import math
import os
from typing import Any

import ctranslate2

from benchmarks.baselines import SEED, GenerateFunction
from benchmarks.job import BenchmarkJob


def load_model(job: BenchmarkJob, tokenizer: Any, model_path: str, batch_size: int) -> GenerateFunction:
    core_count = len(os.sched_getaffinity(0))
    worker_count = min(core_count, len(job.prompts))
    batch_size = min(batch_size, math.ceil(len(job.prompts) / worker_count))  # a short job still uses every worker
    ctranslate2.set_random_seed(SEED)
    translator = ctranslate2.Translator(
        model_path, compute_type=job.dtype, inter_threads=worker_count, intra_threads=core_count // worker_count
    )

    def generate_tokens(prompts: list[list[int]], generation: dict[str, Any]) -> list[list[int]]:
        results = translator.translate_batch(
            [tokenizer.convert_ids_to_tokens(prompt) for prompt in prompts],
            max_batch_size=job.max_rows or batch_size,
            max_decoding_length=generation["max_new_tokens"],
            min_decoding_length=min(generation.get("min_new_tokens", 1), generation["max_new_tokens"]),
            beam_size=generation.get("num_beams", 1),
            length_penalty=generation.get("length_penalty", 1.0),
            no_repeat_ngram_size=generation.get("no_repeat_ngram_size", 0),
            sampling_topk=generation.get("top_k", 1),
            sampling_topp=generation.get("top_p", 1.0),
            sampling_temperature=generation.get("temperature", 1.0),
            return_end_token=True,
        )
        return [tokenizer.convert_tokens_to_ids(result.hypotheses[0]) for result in results]

    return generate_tokens
