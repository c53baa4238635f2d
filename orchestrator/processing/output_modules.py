"""The sentence-transformers modules that follow pooling, or a cross-encoder's logits. They run in the driver."""

from __future__ import annotations

__lazy_modules__ = ["torch", "orchestrator.model.loader.tensor_reader"]

from collections.abc import Callable
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from orchestrator.errors import JobError
from orchestrator.model.formats.unsharded import read_unsharded
from orchestrator.model.loader.repository import MODULES_FILE, PICKLE_FILE, SAFETENSORS_FILE, ModelFiles, Repository
from orchestrator.model.loader.tensor_reader import TensorReader
from orchestrator.processing.sentence_transformers_files import (
    ModuleEntry,
    SentenceTransformersFiles,
    get_config_activation,
    make_unsupported_error,
)

Array = NDArray[Any]
ArrayFunction = Callable[[Array], Array]

_SUPPORTED_CLASSES = ("Dense", "LayerNorm", "Normalize", "Dropout", "LogitScore")
_WEIGHT_FILES = (SAFETENSORS_FILE, PICKLE_FILE)
_IDENTITY = "torch.nn.modules.linear.Identity"
SIGMOID_IMPORT_PATH = "torch.nn.modules.activation.Sigmoid"
_TANH = "torch.nn.modules.activation.Tanh"
_LAYER_NORM_EPSILON = 1e-5
_NORMALIZE_EPSILON = 1e-12


class OutputModuleConfig(NamedTuple):
    """One step from the engine's output to the final embedding or scores."""

    kind: str  # a sentence-transformers class name, "Activation" or "Truncate"
    options: dict[str, Any]
    weight_path: Path | None = None


def read_output_module_configs(files: ModelFiles, module_files: SentenceTransformersFiles) -> list[OutputModuleConfig]:
    """Return the steps that follow the engine's pooler, or raise JobError naming one that is not implemented."""
    is_pooled = module_files.head_task == "embed"
    entries = module_files.modules[1:] if is_pooled else module_files.modules
    feature_name = "sentence_embedding" if is_pooled else module_files.transformer_output_name
    configs = []
    for entry in entries:
        if entry.class_name not in _SUPPORTED_CLASSES:
            hint = f"the supported modules are Transformer, Pooling, {', '.join(_SUPPORTED_CLASSES)}"
            raise make_unsupported_error(MODULES_FILE, f"the module {entry.class_name}", hint)
        if entry.class_name != "Dropout":
            config = _read_module_config(files.root, entry)
            feature_name = _get_output_feature_name(entry, config.options, feature_name)
            configs.append(config)
    if is_pooled and entries and entries[0].class_name == "Normalize":
        del configs[0]  # the engine's pooler normalizes

    is_cross_encoder = module_files.task_name == "classify"
    if feature_name != ("scores" if is_cross_encoder else "sentence_embedding"):
        raise make_unsupported_error(MODULES_FILE, f"a last module whose output is {feature_name!r}")
    if is_cross_encoder:
        import_path = module_files.library_config.get("activation_fn") or get_config_activation(files.config)
        _validate_activation(import_path, "cross-encoder config", "activation_fn")
        configs.append(OutputModuleConfig("Activation", {"import_path": import_path}))
    elif module_files.library_config.get("truncate_dim"):
        configs.append(OutputModuleConfig("Truncate", {"size": module_files.library_config["truncate_dim"]}))
    return configs


def _read_module_config(repository: Repository, entry: ModuleEntry) -> OutputModuleConfig:
    filename = entry.config_filename
    if entry.class_name == "Normalize":  # older releases save no file for it
        return OutputModuleConfig(
            "Normalize", repository.read_json(filename) if repository.is_present(filename) else {}
        )
    repository.require_files([filename])
    options = repository.read_json(filename)
    if entry.class_name == "LogitScore":
        if not isinstance(options.get("true_token_id"), int):
            raise make_unsupported_error(filename, f"true_token_id={options.get('true_token_id')!r}")
        return OutputModuleConfig("LogitScore", options)
    _validate_activation(options.get("activation_function"), filename, "activation_function")
    weight_files = [f"{entry.path}/{name}" for name in _WEIGHT_FILES]
    weight_file = next(filter(repository.is_present, weight_files), weight_files[0])
    (weight_path,) = repository.require_files([weight_file])
    return OutputModuleConfig(entry.class_name, options, weight_path)


def _get_output_feature_name(entry: ModuleEntry, options: dict[str, Any], available_name: str) -> str:
    """Modules exchange named features. Only a chain is supported: each must read the previous one's output."""
    is_logit_score = entry.class_name == "LogitScore"
    input_name = options.get("module_input_name", "causal_logits" if is_logit_score else "sentence_embedding")
    if input_name != available_name:
        setting = f"a {entry.class_name} module with module_input_name={input_name!r} instead of {available_name!r}"
        raise make_unsupported_error(MODULES_FILE, setting)
    return "scores" if is_logit_score else options.get("module_output_name") or input_name


def _validate_activation(import_path: str | None, filename: str, key: str) -> None:
    if import_path is not None and not import_path.startswith("torch.nn."):
        raise make_unsupported_error(filename, f"{key}={import_path!r}", "only classes of torch.nn are")


class OutputModules:
    """The loaded output modules. With no configs, `apply` returns its argument."""

    def __init__(self, configs: list[OutputModuleConfig]) -> None:
        self._functions = [_load_module(config) for config in configs]

    def apply(self, values: Array) -> Array:
        """Map `values` [..., in_features] to [..., out_features]."""
        for function in self._functions:
            values = function(values)
        return values


def _load_module(config: OutputModuleConfig) -> ArrayFunction:
    options = config.options
    match config.kind:
        case "Dense":
            return _load_dense(config)
        case "LayerNorm":
            weight_shapes = dict.fromkeys(("norm.weight", "norm.bias"), (options.get("dimension"),))
            weights = _load_weights(config, weight_shapes)
            return partial(_apply_layer_norm, weight=weights["norm.weight"], bias=weights["norm.bias"])
        case "Normalize":
            return _normalize_vectors
        case "LogitScore":
            return partial(_score_logits, true_id=options["true_token_id"], false_id=options.get("false_token_id"))
        case "Activation":
            return _load_score_activation(options["import_path"])
        case _:
            return lambda values: values[..., : options["size"]]


def _load_dense(config: OutputModuleConfig) -> ArrayFunction:
    options = config.options
    in_features = options.get("in_features")
    out_features = options.get("out_features")
    use_residual = options.get("use_residual", False)
    weight_shapes: dict[str, tuple[Any, ...]] = {"linear.weight": (out_features, in_features)}
    if options.get("bias", True):
        weight_shapes["linear.bias"] = (out_features,)
    if use_residual and in_features != out_features:
        weight_shapes["residual.weight"] = (out_features, in_features)
    weights = _load_weights(config, weight_shapes)
    activation = _load_activation(options.get("activation_function", _TANH) or _IDENTITY)

    def apply_dense(values: Array) -> Array:
        if values.shape[-1] != in_features:
            raise JobError(
                f"{config.weight_path} has in_features={in_features}, but its input has {values.shape[-1]} features; "
                "save or download the checkpoint again"
            )
        outputs = activation(_apply_linear(values, weights["linear.weight"]) + weights.get("linear.bias", 0))
        if "residual.weight" in weights:
            return outputs + _apply_linear(values, weights["residual.weight"])
        return outputs + values if use_residual else outputs

    return apply_dense


def _load_weights(config: OutputModuleConfig, expected_shapes: dict[str, tuple[Any, ...]]) -> dict[str, Array]:
    assert config.weight_path is not None
    tensors = read_unsharded([config.weight_path])
    shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    if shapes != expected_shapes:
        raise JobError(
            f"{config.weight_path} has the tensors {shapes}, but its config.json implies {expected_shapes}; "
            "save or download the checkpoint again"
        )
    reader = TensorReader(tensors)
    weights = {}
    for name in tensors:
        weights[name] = reader.read_tensor(name).float().numpy().copy()
        reader.release_pages(name)  # also checks that the file has not changed
    return weights


def _load_activation(import_path: str) -> ArrayFunction:
    if import_path == _IDENTITY:
        return np.asarray
    try:
        module = resolve_name(import_path)().eval()
    except (AttributeError, ImportError, TypeError, ValueError) as error:
        raise JobError(f"the checkpoint's activation {import_path} cannot be created ({error}); repair it") from None
    return lambda values: module(torch.tensor(values)).detach().numpy()


def _load_score_activation(import_path: str | None) -> ArrayFunction:
    """By default, a cross-encoder applies a sigmoid to a single score and returns several scores unchanged."""
    if import_path is not None:
        return _load_activation(import_path)
    sigmoid = _load_activation(SIGMOID_IMPORT_PATH)
    return lambda scores: sigmoid(scores) if scores.shape[-1] == 1 else scores


def _apply_linear(values: Array, weight: Array) -> Array:
    # Unlike matmul, einsum starts no BLAS threads to compete with the ranks, and its rounding ignores the batch size.
    return np.einsum("...i,oi->...o", values, weight)


def _apply_layer_norm(values: Array, weight: Array, bias: Array) -> Array:
    centered = values - values.mean(axis=-1, keepdims=True)
    return centered / np.sqrt(values.var(axis=-1, keepdims=True) + _LAYER_NORM_EPSILON) * weight + bias


def _normalize_vectors(values: Array) -> Array:
    return values / np.maximum(np.linalg.norm(values, axis=-1, keepdims=True), _NORMALIZE_EPSILON)


def _score_logits(logits: Array, true_id: int, false_id: int | None) -> Array:
    """Map a causal LM's `logits` [..., vocabulary] to a relevance score [..., 1]."""
    scores = logits[..., [true_id]]
    return scores if false_id is None else scores - logits[..., [false_id]]
