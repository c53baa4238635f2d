"""The job identity: every value, other than the input row, that a result depends on.

The identity is stored in orchestrator.json, so its keys and the form of its values are a file format. They are
spelled out here, and never derived from a field name, a repr or a tuple position. An absent key equals None. A setting
that is added later must therefore be stored as None at its default, so that older jobs keep their identity.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from orchestrator.config.generation import ResolvedGenerationConfig
from orchestrator.config.schema import JobConfig, auto_to_none
from orchestrator.plan import Shard
from orchestrator.processing.model_resolver import ResolvedModel

INPUT_DIGEST_KEY = "the input's content"
EXPLICIT_TEMPLATE_KEY = "input.template overrides messages and input_ids"
CHAT_DISABLED_KEY = "input.chat overrides the checkpoint's chat format"
_DEFAULT_TEMPLATE = "{prompt}"

CONFIG_KEYS: dict[str, Callable[[JobConfig, ResolvedModel], Any]] = {
    "quantize.group_size": lambda config, _: config.quantize.group_size,
    "quantize.kv_cache": lambda config, _: None if config.quantize.kv_cache == "auto" else config.quantize.kv_cache,
    "planner.max_length": lambda config, _: auto_to_none(config.planner.max_length),
    "input.template": lambda config, _: config.input.template or _DEFAULT_TEMPLATE,
    EXPLICIT_TEMPLATE_KEY: lambda config, _: True if config.input.template == _DEFAULT_TEMPLATE else None,
    "input.chat": lambda config, _: bool(config.input.chat),
    CHAT_DISABLED_KEY: lambda config, model: (
        True if config.input.chat is False and model.pooling_config.message_format else None
    ),
    "input.chat_template_kwargs": lambda config, _: config.input.chat_template_kwargs or None,
    "input.truncate": lambda config, model: config.input.get_effective_truncate(model.pooling_config.truncates),
}

GENERATION_KEYS: dict[str, Callable[[ResolvedGenerationConfig], Any]] = {
    "seed": lambda settings: settings.sampling_params.seed,
    "generation.do_sample": lambda settings: settings.sampling_params.do_sample,
    "generation.temperature": lambda settings: settings.sampling_params.temperature,
    "generation.top_k": lambda settings: settings.sampling_params.top_k,
    "generation.top_p": lambda settings: settings.sampling_params.top_p,
    "generation.min_p": lambda settings: settings.sampling_params.min_p,
    "generation.num_beams": lambda settings: settings.sampling_params.num_beams,
    "generation.length_penalty": lambda settings: settings.sampling_params.length_penalty,
    "generation.early_stopping": lambda settings: settings.sampling_params.early_stopping,
    "generation.num_return_sequences": lambda settings: settings.sampling_params.num_return_sequences,
    "generation.repetition_penalty": lambda settings: settings.sampling_params.repetition_penalty,
    "generation.no_repeat_ngram_size": lambda settings: settings.sampling_params.no_repeat_ngram_size,
    "generation.bad_words_ids": lambda settings: settings.sampling_params.bad_words_ids,
    "generation.suppress_tokens": lambda settings: settings.sampling_params.suppress_tokens,
    "generation.begin_suppress_tokens": lambda settings: settings.sampling_params.begin_suppress_tokens,
    "generation.forced_bos_token_id": lambda settings: settings.sampling_params.forced_bos_token_id,
    "generation.forced_eos_token_id": lambda settings: settings.sampling_params.forced_eos_token_id,
    "generation.eos_token_id": lambda settings: settings.sampling_params.eos_token_id,
    "generation.stop_strings": lambda settings: settings.sampling_params.stop_strings,
    "generation.logprobs": lambda settings: settings.sampling_params.logprobs,
    "generation.renormalize_logits": lambda settings: True if settings.sampling_params.renormalize_logits else None,
    "generation.max_new_tokens": lambda settings: settings.max_new_tokens,
    "generation.max_length": lambda settings: settings.max_length,
    "generation.min_new_tokens": lambda settings: settings.min_new_tokens,
    "generation.min_length": lambda settings: settings.min_length,
    "generation.start_token": lambda settings: settings.start_token,
}


def build_identity(config: JobConfig, model: ResolvedModel, dtype: str) -> dict[str, Any]:
    """Return the identity without the input's digest and `model.get_files_identity()`. `dtype` is the resolved one."""
    return {
        **{key: get_value(model.generation_config) for key, get_value in GENERATION_KEYS.items()},
        "dtype": dtype,
        **{key: get_value(config, model) for key, get_value in CONFIG_KEYS.items()},
        **get_behavior_identity(model, dtype),
    }


def get_behavior_identity(model: ResolvedModel, dtype: str) -> dict[str, Any]:
    """Return a key for each way in which this release runs `model` differently from results version 1."""
    identity = model.get_interpretation_identity()
    if dtype == "int8":
        identity = identity | {"int8 quantization": "outlier columns in bfloat16"}
    return identity


def format_shard_identity(shard: Shard) -> str:
    """Return the text by which a sharded export's identity records one rank's layers and tensor-parallel rank."""
    layer_ranges = [f"range({layers.start}, {layers.stop})" for layers in shard.layers]
    stacks = f"{layer_ranges[0]}," if len(layer_ranges) == 1 else ", ".join(layer_ranges)
    return f"(({stacks}), TensorPart(rank={shard.tensor_rank.rank}, size={shard.tensor_rank.size}))"
