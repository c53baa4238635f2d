"""How sentence-transformers prepares a checkpoint's input and pools its hidden states."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from orchestrator.engine.request import Pooling
from orchestrator.model.loader.repository import MODULES_FILE, ModelFiles
from orchestrator.processing.sentence_transformers_files import (
    LIBRARY_CONFIG_FILE,
    TRANSFORMER_CONFIG_FILE,
    SentenceTransformersFiles,
    make_unsupported_error,
)

# Pooling mode -> the flag that older releases save for it, in the order in which the modes are concatenated.
_LEGACY_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_POOLING_KEYS = {"pooling_mode", "include_prompt", "embedding_dimension", "word_embedding_dimension"}

_LOADER_KEYS = {"trust_remote_code", "token", "revision", "cache_dir", "local_files_only", "subfolder"}
_MODEL_KEYS = _LOADER_KEYS | {"dtype", "torch_dtype", "attn_implementation", "device_map"}
_TOKENIZER_KEYS = _LOADER_KEYS | {"model_max_length", "padding_side"}
# The keys of sentence_bert_config.json that hold arguments of `from_pretrained`, with the accepted arguments.
_ACCEPTED_ARGUMENTS = {
    "model_kwargs": _MODEL_KEYS,
    "model_args": _MODEL_KEYS,
    "processor_kwargs": _TOKENIZER_KEYS,
    "tokenizer_args": _TOKENIZER_KEYS,
    "config_kwargs": _LOADER_KEYS,
    "config_args": _LOADER_KEYS,
}
_TRANSFORMER_KEYS = {
    *_ACCEPTED_ARGUMENTS,
    "max_seq_length",
    "do_lower_case",
    "transformer_task",
    "modality_config",
    "module_output_name",
    "processing_kwargs",
    # These do not change the result of `encode` or `predict`.
    "backend",
    "unpad_inputs",
    "query_length",
    "document_length",
    "query_expansion",
}
# Arguments of `apply_chat_template` that control tokenization instead of reaching the template.
_CHAT_TOKENIZATION_KEYS = {"padding", "truncation", "max_length", "return_tensors", "restore_suffix"}


@dataclass(frozen=True)
class PoolingConfig:
    """The input and pooling settings of an embedding model or a cross-encoder. The defaults change nothing."""

    pooling: Pooling = field(default_factory=Pooling)
    is_sentence_transformers: bool = False  # sentence-transformers saved the checkpoint, and is its reference
    is_cross_encoder: bool = False  # the output modules return the final scores
    max_seq_length: int | None = None  # None: the tokenizer's `model_max_length`, up to `max_position_embeddings`
    do_lower_case: bool = False
    prompt: str = ""  # prepended to the text, or a system turn if `message_format` is set
    include_prompt: bool = True  # whether the prompt's tokens are pooled
    # If set, text goes through the chat template. A turn's content is then a string ("flat"), a list of typed
    # parts ("structured"), or whichever the template expects ("auto").
    message_format: str | None = None
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)

    @property
    def truncates(self) -> bool:
        """Whether `input.truncate=auto` truncates."""
        return self.is_sentence_transformers


def get_default_pooling_config(files: ModelFiles) -> PoolingConfig:
    """Return the settings with which sentence-transformers embeds a plain transformers checkpoint."""
    architectures = files.config.get("architectures") or [""]
    is_causal_lm = architectures[0].endswith("ForCausalLM") and files.config.get("is_causal", True)
    return PoolingConfig(
        pooling=Pooling(modes=("lasttoken" if is_causal_lm else "mean",)),
        message_format="auto" if _has_chat_template(files) else None,
    )


def read_pooling_config(files: ModelFiles, module_files: SentenceTransformersFiles) -> PoolingConfig:
    """Return the settings that `module_files` declares, or raise JobError naming one that is not implemented."""
    transformer_config = module_files.transformer_config
    _reject_unknown_keys(TRANSFORMER_CONFIG_FILE, transformer_config, _TRANSFORMER_KEYS)
    for key, accepted_arguments in _ACCEPTED_ARGUMENTS.items():
        _reject_unknown_keys(TRANSFORMER_CONFIG_FILE, transformer_config.get(key), accepted_arguments, f"{key}.")
    message_format = _read_message_format(module_files)
    if not module_files.has_modules_file and _has_chat_template(files):
        message_format = "auto"  # without modules.json, sentence-transformers infers the modalities
    config = PoolingConfig(
        is_sentence_transformers=True,
        is_cross_encoder=module_files.task_name == "classify",
        max_seq_length=_read_max_seq_length(transformer_config),
        do_lower_case=bool(transformer_config.get("do_lower_case")),
        prompt=_read_default_prompt(module_files.library_config),
        message_format=message_format,
        chat_template_kwargs=_read_chat_template_kwargs(transformer_config),
    )
    return _apply_pooling_module(config, files, module_files) if module_files.head_task == "embed" else config


def _has_chat_template(files: ModelFiles) -> bool:
    tokenizer_config = files.read_json("tokenizer_config.json") or {}
    return files.is_present("chat_template.jinja") or bool(tokenizer_config.get("chat_template"))


def _apply_pooling_module(
    config: PoolingConfig, files: ModelFiles, module_files: SentenceTransformersFiles
) -> PoolingConfig:
    class_names = [module.class_name for module in module_files.modules]
    if class_names[:1] != ["Pooling"]:
        setting = f"the module {class_names[0]} in place of Pooling" if class_names else "no Pooling module"
        raise make_unsupported_error(MODULES_FILE, setting)
    filename = module_files.modules[0].config_filename
    files.root.require_files([filename])
    module_config = files.root.read_json(filename)
    _reject_unknown_keys(filename, module_config, _POOLING_KEYS | set(_LEGACY_FLAGS.values()))
    flagged_modes = [mode for mode, key in _LEGACY_FLAGS.items() if module_config.get(key)]
    modes = module_config.get("pooling_mode") or flagged_modes or "mean"
    if isinstance(modes, str):
        modes = [modes]
    for mode in modes:
        if mode not in _LEGACY_FLAGS:
            hint = f"the supported values are {', '.join(_LEGACY_FLAGS)}"
            raise make_unsupported_error(filename, f"pooling_mode={mode!r}", hint)
    pooling = Pooling(modes=tuple(modes), normalize=class_names[1:2] == ["Normalize"])
    return replace(config, pooling=pooling, include_prompt=module_config.get("include_prompt", True))


def _read_max_seq_length(transformer_config: dict[str, Any]) -> int | None:
    """Return the first of three settings, in sentence-transformers' order of precedence."""
    text_kwargs = (transformer_config.get("processing_kwargs") or {}).get("text") or {}
    tokenizer_kwargs = transformer_config.get("tokenizer_args") or transformer_config.get("processor_kwargs") or {}
    return (
        text_kwargs.get("max_length")
        or tokenizer_kwargs.get("model_max_length")
        or transformer_config.get("max_seq_length")
    )


def _read_default_prompt(library_config: dict[str, Any]) -> str:
    prompt_name = library_config.get("default_prompt_name")
    if prompt_name is None:
        return ""
    prompts = {"query": "", "document": ""} | (library_config.get("prompts") or {})
    if prompt_name not in prompts:
        setting = f"default_prompt_name={prompt_name!r} without such a prompt"
        raise make_unsupported_error(LIBRARY_CONFIG_FILE, setting, f"set it to one of: {', '.join(prompts)}")
    return prompts[prompt_name] or ""


def _read_message_format(module_files: SentenceTransformersFiles) -> str | None:
    """Validate the modality that text uses, and return its format if that modality is "message"."""
    modalities = module_files.transformer_config.get("modality_config")
    if modalities is None:
        return None
    modality = "message" if "message" in modalities else "text"
    if modality not in modalities:
        raise make_unsupported_error(TRANSFORMER_CONFIG_FILE, "a modality_config without text")
    expected_parameters = {
        "method": "forward",
        "method_output_name": "last_hidden_state" if module_files.head_task == "embed" else "logits",
    }
    for key, expected_value in expected_parameters.items():
        value = modalities[modality].get(key)
        if value not in (expected_value, [expected_value]):
            raise make_unsupported_error(TRANSFORMER_CONFIG_FILE, f"modality_config.{modality}.{key}={value!r}")
    output_name = module_files.transformer_config.get("module_output_name")
    if output_name != module_files.transformer_output_name:
        raise make_unsupported_error(TRANSFORMER_CONFIG_FILE, f"module_output_name={output_name!r}")
    return modalities["message"].get("format", "auto") if modality == "message" else None


def _read_chat_template_kwargs(transformer_config: dict[str, Any]) -> dict[str, Any]:
    """Validate `processing_kwargs`, and return the arguments that it gives to the chat template."""
    processing_kwargs = transformer_config.get("processing_kwargs") or {}
    template_kwargs = processing_kwargs.get("chat_template") or {}
    accepted_keys = {
        "text": {"max_length"},
        "common": set(),
        "chat_template": set(template_kwargs) - _CHAT_TOKENIZATION_KEYS,
    }
    for section, keys in accepted_keys.items():
        key_prefix = f"processing_kwargs.{section}."
        _reject_unknown_keys(TRANSFORMER_CONFIG_FILE, processing_kwargs.get(section), keys, key_prefix)
    return template_kwargs


def _reject_unknown_keys(
    filename: str, values: dict[str, Any] | None, known_keys: set[str], key_prefix: str = ""
) -> None:
    for key, value in (values or {}).items():
        if key not in known_keys and value is not None:
            raise make_unsupported_error(filename, f"{key_prefix}{key}={value!r}")
