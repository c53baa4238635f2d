"""Models at their published sizes, with random weights. None has an end token, so each row runs to its length."""

import json
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig

from benchmarks.baselines import SEED
from benchmarks.flop_count import build_model

ModelFields = dict[str, Any]

DTYPE = "bfloat16"
T5_LARGE: ModelFields = {
    "model_type": "t5",
    "architectures": ["T5ForConditionalGeneration"],
    "vocab_size": 32128,
    "d_model": 1024,
    "d_ff": 4096,
    "d_kv": 64,
    "num_heads": 16,
    "num_layers": 24,
    "decoder_start_token_id": 0,
}
LLAMA_8B: ModelFields = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 8192,
    "rope_theta": 500000.0,
    "rms_norm_eps": 1e-5,
}
LLAMA_1B = LLAMA_8B | {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "head_dim": 64,
    "tie_word_embeddings": True,
}
QWEN3_600M: ModelFields = {
    "model_type": "qwen3",
    "architectures": ["Qwen3ForCausalLM"],
    "vocab_size": 151936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "rope_theta": 1000000.0,
    "tie_word_embeddings": True,
}


def shrink_model(fields: ModelFields) -> ModelFields:
    """Return a tiny model of the same architecture."""
    if fields["model_type"] == "t5":
        return fields | {"vocab_size": 512, "d_model": 128, "d_ff": 256, "num_heads": 2, "num_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
    return fields | heads | {"vocab_size": 512, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}


def write_random_model(fields: ModelFields, directory: Path, device: str) -> None:
    """The weights are drawn on `device`: a CPU takes minutes for 8 billion."""
    fields = fields | {"eos_token_id": None, "pad_token_id": 0, "dtype": DTYPE}
    torch.manual_seed(SEED)
    build_model(AutoConfig.for_model(**fields), device, DTYPE).save_pretrained(directory)
    (directory / "config.json").write_text(json.dumps(fields))  # with the names that older transformers read too
