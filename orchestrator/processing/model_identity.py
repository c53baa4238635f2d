"""The entries of a job's identity that describe how its checkpoint is interpreted.

The keys and value formats are stored in job directories: changing one makes a stored job a different job.
"""

from __future__ import annotations

from typing import Any

from orchestrator.model.context_length import get_extended_context_length
from orchestrator.model.loader.repository import compute_content_digest
from orchestrator.processing.output_modules import SIGMOID_IMPORT_PATH, OutputModuleConfig
from orchestrator.processing.pooling_config import PoolingConfig
from orchestrator.processing.tasks import ResolvedTask


def get_pooling_identity(config: PoolingConfig) -> list[Any]:
    """Return [[modes, normalize], do_lower_case, max_seq_length], as an embedding model's own files declare them."""
    if not config.is_sentence_transformers or config.is_cross_encoder:
        config = PoolingConfig()
    return [[list(config.pooling.modes), config.pooling.normalize], config.do_lower_case, config.max_seq_length]


def get_interpretation_identity(
    config_json: dict[str, Any], task: ResolvedTask, config: PoolingConfig, output_modules: list[OutputModuleConfig]
) -> dict[str, Any]:
    """Return the settings that `get_pooling_identity` omits. Only those that apply to the checkpoint have a key."""
    is_embedding = task.pooler_task == "embed"
    has_default_pooling = is_embedding and not config.is_sentence_transformers
    if len(config_json.get("id2label") or ()) == 1 and not config_json.get("problem_type"):
        # Any classifier with one label applies a sigmoid.
        output_modules = [module for module in output_modules if not _is_sigmoid_activation(module)]
    identity: dict[str, Any] = {
        "default pooling": "lasttoken" if has_default_pooling and config.pooling.modes == ("lasttoken",) else None,
        "pooled stack": "decoder" if is_embedding and not task.is_encoder_only else None,
        "default prompt": config.prompt,
        "prompt pooling": "excluded" if config.prompt and not config.include_prompt else None,
        "chat template format": config.message_format,
        "checkpoint's chat_template_kwargs": config.chat_template_kwargs,
        "output modules": [_describe_output_module(module) for module in output_modules],
        "attention": "bidirectional" if config_json.get("is_causal") is False else None,
        "RoPE-scaled context length": get_extended_context_length(config_json),
    }
    if config.is_cross_encoder:
        identity["do_lower_case"] = config.do_lower_case
    if config.is_cross_encoder and is_embedding:
        identity["cross-encoder pooling"] = [list(config.pooling.modes), config.pooling.normalize]
    if config.is_sentence_transformers and (config.is_cross_encoder or config.max_seq_length is None):
        identity["max_seq_length"] = config.max_seq_length or "the tokenizer's model_max_length"
    return {key: value for key, value in identity.items() if value}


def _is_sigmoid_activation(module: OutputModuleConfig) -> bool:
    return module.kind == "Activation" and module.options["import_path"] in (None, SIGMOID_IMPORT_PATH)


def _describe_output_module(module: OutputModuleConfig) -> dict[str, Any]:
    weights = {"weights": compute_content_digest([module.weight_path])} if module.weight_path else {}
    return {module.kind: module.options | weights}
