"""A family is a function from a transformers config to a `Spec`. It has no forward pass and no parallel code."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple

from orchestrator.errors import JobError
from orchestrator.model.families import bart, bert, bloom, distilbert, gpt2, llama, opt, t5
from orchestrator.model.families.fields import decoder_classes
from orchestrator.model.families.validation import validate_spec
from orchestrator.model.spec import Spec


class Family(NamedTuple):
    """A model type of the native engine. A head task is "generate", "classify", "fill_mask" or "embed"."""

    spec: Callable[[Any, str], Spec]  # (transformers config, head task) -> spec
    classes: dict[str, str]  # transformers' class name for each supported head task


FAMILIES = {
    "bart": Family(bart.build_bart_spec, bart.CLASS_NAMES),
    "bert": Family(bert.build_bert_spec, bert.get_encoder_class_names("Bert")),
    "bloom": Family(bloom.build_bloom_spec, decoder_classes("Bloom")),
    "distilbert": Family(distilbert.build_distilbert_spec, bert.get_encoder_class_names("DistilBert")),
    "gpt2": Family(gpt2.build_gpt2_spec, gpt2.CLASS_NAMES),
    "gpt_neox": Family(bloom.build_gpt_neox_spec, decoder_classes("GPTNeoX")),
    "llama": Family(llama.build_llama_spec, decoder_classes("Llama")),
    "ministral": Family(llama.build_ministral_spec, decoder_classes("Ministral")),
    "mistral": Family(llama.build_mistral_spec, decoder_classes("Mistral")),
    "opt": Family(opt.build_opt_spec, decoder_classes("OPT")),
    "qwen2": Family(llama.build_qwen2_spec, decoder_classes("Qwen2")),
    "qwen3": Family(llama.build_qwen3_spec, decoder_classes("Qwen3")),
    "roberta": Family(bert.build_roberta_spec, bert.get_encoder_class_names("Roberta")),
    "t5": Family(t5.build_t5_spec, t5.CLASS_NAMES),
    "xlm-roberta": Family(bert.build_roberta_spec, bert.get_encoder_class_names("XLMRoberta")),
}
"""The built-in families, keyed by `model_type`."""


def find_family(model_type: str | None, import_path: str | None) -> Family | None:
    """Return the user's family at `import_path` if that is set, and otherwise the built-in one for `model_type`."""
    if import_path is None:
        return FAMILIES.get(model_type or "")
    try:
        family = resolve_name(import_path)
    except Exception as error:  # the import runs the user's code, which may raise any exception
        raise JobError(
            f"model.family: cannot import {import_path} ({error!r}); give module.NAME, of a module on Python's path"
        ) from None
    if not isinstance(family, Family):
        raise JobError(f"model.family: {import_path} must be an orchestrator.model.families.Family")
    return family


def find_family_source_file(import_path: str) -> Path:
    """Return the source file of the module in `import_path` ("module.NAME" or "module:NAME")."""
    separator = ":" if ":" in import_path else "."
    module_name, _, _ = import_path.rpartition(separator)
    return Path(inspect.getfile(resolve_name(module_name)))


def build_model_spec(config: Any, head_task: str = "generate", import_path: str | None = None) -> Spec:
    """Build the native engine's spec from the transformers `config`.

    Raises:
        JobError: The config needs a computation that the native engine does not implement.
    """
    family = find_family(config.model_type, import_path)
    if family is None:
        raise JobError(f"model_type={config.model_type!r} has no native implementation")
    if getattr(config, "is_heterogeneous", False):
        raise JobError("config.json sets per_layer_config, and the native engine needs identical layers")
    try:
        spec = family.spec(config, head_task)
    except AttributeError as error:
        family_name = import_path or config.model_type
        raise JobError(f"the family {family_name} reads a field that config.json does not have ({error})") from None
    validate_spec(spec, config)
    stored_dtype = str(config.dtype or "float32").removeprefix("torch.")
    return replace(spec, stored_dtype=stored_dtype)
