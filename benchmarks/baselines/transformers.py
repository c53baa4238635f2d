"""transformers' `generate`, over batches sorted by length. A device map enables accelerate's disk offload."""

from typing import Any

import torch
import transformers.modeling_utils  # imported early so that it counts as idle memory, not peak memory
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM

from benchmarks.baselines import SEED, GenerateFunction, batch_by_length
from benchmarks.job import BenchmarkJob


def _strip_padding(token_ids: list[int], eos_token_id: int) -> list[int]:
    """Drop the tokens after the first `eos_token_id`."""
    return token_ids[: token_ids.index(eos_token_id) + 1] if eos_token_id in token_ids else token_ids


def load_model(
    job: BenchmarkJob, tokenizer: Any, batch_size: int, device_map: dict[str, str] | None = None
) -> GenerateFunction:
    is_encoder_decoder = AutoConfig.from_pretrained(job.model).is_encoder_decoder
    model_class = AutoModelForSeq2SeqLM if is_encoder_decoder else AutoModelForCausalLM
    model = model_class.from_pretrained(job.model, dtype=job.dtype, device_map=device_map, offload_folder="offload")
    tokenizer.padding_side = "right" if is_encoder_decoder else "left"
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    transformers.set_seed(SEED)

    @torch.inference_mode()
    def generate_tokens(prompts: list[list[int]], generation: dict[str, Any]) -> list[list[int]]:
        outputs: dict[int, list[int]] = {}
        for row_indices, inputs in batch_by_length(prompts, job.max_rows or batch_size, tokenizer):
            sequences = model.generate(**inputs, **generation, pad_token_id=tokenizer.pad_token_id)
            output_start = 1 if is_encoder_decoder else inputs["input_ids"].shape[1]
            outputs.update(zip(row_indices, sequences[:, output_start:].tolist(), strict=True))
        return [_strip_padding(outputs[index], tokenizer.eos_token_id) for index in range(len(prompts))]

    return generate_tokens
