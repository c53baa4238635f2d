"""OpenVINO GenAI's continuous batching pipeline."""

from typing import Any

import numpy as np
import openvino
import openvino_genai

from benchmarks.baselines import SEED, GenerateFunction, split_into_batches
from benchmarks.job import BenchmarkJob

PRECISION_PROPERTIES = {
    # Without both properties OpenVINO uses a lower precision, and its tokens differ from float32's.
    "float32": {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32"},
    "bfloat16": {"INFERENCE_PRECISION_HINT": "bf16"},
    "int8": {"DYNAMIC_QUANTIZATION_GROUP_SIZE": "64"},  # about 10% faster than the default
}


def load_model(job: BenchmarkJob, tokenizer: Any, model_path: str, prefix_caching: bool = False) -> GenerateFunction:
    scheduler_config = openvino_genai.SchedulerConfig()
    scheduler_config.max_num_batched_tokens = 1024
    scheduler_config.enable_prefix_caching = prefix_caching
    pipeline = openvino_genai.ContinuousBatchingPipeline(
        model_path, scheduler_config, "CPU", PRECISION_PROPERTIES[job.dtype]
    )

    def build_config(row_index: int, generation: dict[str, Any]) -> openvino_genai.GenerationConfig:
        config = pipeline.get_config()
        config.rng_seed = SEED + row_index
        for name, value in generation.items():
            if (name, value) != ("top_k", 0):  # OpenVINO's default is already unlimited, and is not written as 0
                setattr(config, name, value)
        return config

    def generate_tokens(prompts: list[list[int]], generation: dict[str, Any]) -> list[list[int]]:
        row_indices = range(len(prompts))
        # Requests that start in the same step each compute the shared prefix, so one runs first to fill the cache.
        priming_count = 1 if prefix_caching else 0
        outputs = []
        for group in (row_indices[:priming_count], row_indices[priming_count:]):
            for batch in split_into_batches(group, job.max_rows or len(prompts)):
                inputs = [openvino.Tensor(np.array([prompts[index]], dtype=np.int64)) for index in batch]
                results = pipeline.generate(inputs, [build_config(index, generation) for index in batch])
                outputs += [result.m_generation_ids[0] for result in results]
        return outputs

    return generate_tokens
