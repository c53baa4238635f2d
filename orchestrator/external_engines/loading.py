"""Builds a transformers model, either with its weights or on the meta device."""

from __future__ import annotations

__lazy_modules__ = ["transformers"]

import pickle
from contextlib import nullcontext
from typing import Any

import torch
import transformers

from orchestrator.errors import JobError
from orchestrator.external_engines.load_config import ExternalLoadConfig
from orchestrator.model.loader.hf_config import load_hf_config

TransformersModel = Any  # a transformers.PreTrainedModel
_MAX_LISTED_NAMES = 5
_MAX_QUOTED_CHARACTERS = 200


def load_model_config(load_config: ExternalLoadConfig) -> Any:
    return load_hf_config(load_config.model_directory, load_config.trust_remote_code)


def get_model_class(load_config: ExternalLoadConfig, model_config: Any) -> Any:
    """Return the class that `load_config.architecture` names, or the class that runs a multimodal model on text."""
    model_class = getattr(transformers, load_config.architecture, None)
    if model_class is None:
        raise JobError(
            f"transformers has no class {load_config.architecture}; set model.architecture to a class that it exports"
        )
    has_remote_code = load_config.trust_remote_code and hasattr(model_config, "auto_map")
    if model_class is transformers.AutoModelForCausalLM and not has_remote_code:
        config_class = type(model_config)
        is_multimodal = config_class in transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING
        if is_multimodal and config_class not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            return transformers.AutoModelForMultimodalLM
    return model_class


def build_meta_model(load_config: ExternalLoadConfig, model_config: Any) -> TransformersModel:
    """Build the model on the meta device, where its parameters have shapes but no storage."""
    model_class = get_model_class(load_config, model_config)
    try:
        with torch.device("meta"):
            if hasattr(model_class, "from_config"):  # an auto class
                return model_class.from_config(model_config, trust_remote_code=load_config.trust_remote_code)
            return model_class._from_config(model_config)
    except Exception as error:  # a model's constructor may raise any exception type
        raise JobError(
            f"transformers cannot build this {model_config.model_type} model as {load_config.architecture}, for "
            f"task={load_config.task} ({summarize_error(error)}); choose another task or model.architecture"
        ) from error


def load_model(load_config: ExternalLoadConfig, dtype: str, **dispatch_options: Any) -> TransformersModel:
    """Load the model for inference. `dispatch_options` are accelerate's arguments to `from_pretrained`."""
    model_class = get_model_class(load_config, load_model_config(load_config))
    try:
        model, loading_info = model_class.from_pretrained(
            load_config.model_directory,
            dtype=getattr(torch, dtype),
            trust_remote_code=load_config.trust_remote_code,
            use_kernels=False,  # hub kernels are remote code
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that `loading_info` lists them
            **dispatch_options,
        )
    except pickle.UnpicklingError as error:
        raise JobError(
            f"transformers cannot read the pickled weights in {load_config.model_directory}, such as a .bin file in "
            "the format of PyTorch before 1.6; convert them with mode=export output.dir=DIRECTORY, and use "
            "model.name=DIRECTORY"
        ) from error
    _validate_loaded_weights(model, loading_info, load_config.head_kind)
    # On a GPU, transformers 5.17 would decode with a copy of the expert weights for each sequence in the batch.
    model._optimize_model_for_decode = nullcontext
    return model.eval().requires_grad_(False)


def summarize_error(error: BaseException) -> str:
    """Return the first line of a library's error, truncated so that it can be quoted in a `JobError`."""
    first_line = str(error).strip().partition("\n")[0]
    return first_line[:_MAX_QUOTED_CHARACTERS] or type(error).__name__


def _validate_loaded_weights(model: TransformersModel, loading_info: dict[str, Any], head_kind: str) -> None:
    """Raise if transformers initialized a weight randomly."""
    missing_names = list(loading_info["missing_keys"])
    if head_kind != "labels":  # only a classifier reads the pooler
        missing_names = [name for name in missing_names if "pooler" not in name.split(".")]
    mismatched_names = [name for name, *_ in loading_info["mismatched_keys"]]
    mismatches = []
    if missing_names:
        mismatches.append(f"is missing {_format_names(missing_names)}")
    if mismatched_names:
        mismatches.append(f"has the wrong shape for {_format_names(mismatched_names)}")
    if mismatches:
        raise JobError(
            f"the checkpoint does not match {type(model).__name__}: it {', and '.join(mismatches)}. "
            "Choose the task and model.architecture that it was trained for"
        )


def _format_names(names: list[str]) -> str:
    listed_names = ", ".join(sorted(names)[:_MAX_LISTED_NAMES])
    omitted_count = len(names) - _MAX_LISTED_NAMES
    return f"{listed_names} and {omitted_count} more" if omitted_count > 0 else listed_names
