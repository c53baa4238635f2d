"""Megatron checkpoints of GPT models: one file per tensor-parallel rank."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from orchestrator.errors import JobError
from orchestrator.model.formats import fused_qkv
from orchestrator.model.formats.fused_qkv import LayerParameter, QkvLayout
from orchestrator.model.formats.lazy_tensors import (
    FileTensor,
    LazyStateDict,
    LazyTensor,
    concatenate_shards,
    select_replica,
    truncate_rows,
)
from orchestrator.model.formats.torch_pickle import read_torch_pickle
from orchestrator.model.spec import Spec

_QKV_LAYOUT_BY_VERSION: dict[float, QkvLayout] = {
    0: fused_qkv.PROJECTION_MAJOR,
    1: fused_qkv.PROJECTION_MINOR,
    2: fused_qkv.HEAD_MAJOR,
    3: fused_qkv.HEAD_MAJOR,
}
_ROLE_BY_MODULE = {
    "input_layernorm": "attention",
    "attention.query_key_value": "qkv",
    "attention.dense": "output",
    "post_attention_layernorm": "feed_forward",
    "mlp.dense_h_to_4h": "up",
    "mlp.dense_4h_to_h": "down",
}
_LAYER_MODULE_PATTERN = re.compile(r"(?:.*\.)?layers\.(?P<layer_index>\d+)\.(?:self_)?(?P<relative_name>.*)")
_UNUSED_MODULES = ("word_embeddings_for_head", "final_linear")  # the embedding's copy; a head that the task lacks


class _DeclaredVersion(NamedTuple):
    version: float
    source: str  # precedes the version in error messages


def read_megatron(spec: Spec, paths: Sequence[Path], json_version: float | None) -> LazyStateDict:
    """`paths` is indexed by rank. `json_version` is the checkpoint JSON's "version"."""
    _validate_architecture(spec)
    contents = {path: read_torch_pickle(path, skip_training_state=True) for path in paths}
    qkv_layout = _resolve_qkv_layout(contents, json_version)
    state_dicts = [_extract_state_dict(content, path, len(paths)) for path, content in contents.items()]
    tensors: LazyStateDict = {}
    for name, shards in fused_qkv.group_shards_by_name(state_dicts, [str(path) for path in paths]).items():
        module, _, parameter_name = name.rpartition(".")
        if parameter_name not in ("weight", "bias"):  # buffers, such as RoPE frequencies
            continue
        match = _LAYER_MODULE_PATTERN.fullmatch(module)
        if match and match["relative_name"] in _ROLE_BY_MODULE:
            parameter = LayerParameter(_ROLE_BY_MODULE[match["relative_name"]], parameter_name)
            tensors |= fused_qkv.convert_layer_parameter(spec, int(match["layer_index"]), parameter, shards, qkv_layout)
            continue
        converted_tensors = _convert_non_layer_parameter(spec, name, shards)
        if not converted_tensors and not module.endswith(_UNUSED_MODULES):
            raise JobError(
                f"{paths[0]} has {name}, which is not a parameter of the model in config.json; "
                "set model.name to a config of the checkpoint's architecture"
            )
        tensors |= converted_tensors
    return tensors


def _validate_architecture(spec: Spec) -> None:
    stack = spec.stacks[0]
    if spec.outer_modules or not stack.causal or stack.feed_forward.gate or spec.kv_heads != spec.heads:
        raise JobError(
            "a Megatron checkpoint requires the native engine and a decoder without grouped-query attention or a "
            "gated MLP, such as GPT-2 or BLOOM; set model.name to a directory with such a config.json"
        )


def _resolve_qkv_layout(contents: dict[Path, dict[str, Any]], json_version: float | None) -> QkvLayout:
    """Return the layout of the declared versions, which must agree: the tensors do not reveal their layout."""
    declared_versions = []
    if json_version is not None:
        declared_versions.append(_DeclaredVersion(json_version, 'the checkpoint JSON has "version":'))
    for path, content in contents.items():
        file_version = content.get("checkpoint_version")
        if file_version is not None:
            declared_versions.append(_DeclaredVersion(file_version, f"{path} has checkpoint_version"))

    description_by_layout: dict[QkvLayout, str] = {}
    for version, source in declared_versions:
        if version not in _QKV_LAYOUT_BY_VERSION:
            raise JobError(
                f"Megatron checkpoint version {version} is not supported; supported versions: 0, 1.0, 2.0, 3.0"
            )
        description_by_layout.setdefault(_QKV_LAYOUT_BY_VERSION[version], f"{source} {version}")
    if len(description_by_layout) > 1:
        raise JobError(
            f"{', but '.join(description_by_layout.values())}, and these versions order the QKV rows differently; "
            'remove "version" from the JSON, and list the files of one checkpoint'
        )
    return next(iter(description_by_layout), _QKV_LAYOUT_BY_VERSION[0])


def _convert_non_layer_parameter(spec: Spec, name: str, shards: list[LazyTensor]) -> LazyStateDict:
    """Return the merged tensor under transformers' name, or an empty dictionary if `spec` has no such module."""
    stack = spec.stacks[0]
    module, _, parameter_name = name.rpartition(".")
    vocab_parallel_modules = {"word_embeddings": spec.embedding, "final_linear": spec.head.module}
    for suffix, target_module in vocab_parallel_modules.items():
        if target_module and module.endswith(suffix):
            padded_tensor = concatenate_shards(name, shards, axis=0)  # padded to a multiple of the rank count
            return {f"{target_module}.{parameter_name}": truncate_rows(padded_tensor, spec.vocabulary)}
    replicated_modules = {
        "position_embeddings": stack.positions.module if stack.positions else None,
        "word_embeddings.norm": stack.first_norm,
        "final_layernorm": stack.final_norm,
    }
    for suffix, replicated_module in replicated_modules.items():
        if replicated_module and module.endswith(suffix):
            return {f"{replicated_module}.{parameter_name}": select_replica(name, shards)}
    return {}


def _extract_state_dict(content: dict[str, Any], path: Path, rank_count: int) -> dict[str, FileTensor]:
    saved_rank_count = content.get("mp_world_size", rank_count)
    if saved_rank_count != rank_count:
        raise JobError(f"{path} is one of {saved_rank_count} shards, but {rank_count} are listed; list them all")
    model_state = content.get("module") or content.get("model")
    if not isinstance(model_state, dict):
        raise JobError(f"{path} has no 'module' or 'model' key, so it is not Megatron's; check the JSON's \"type\"")
    return dict(_flatten_state_dict(model_state, prefix=""))


def _flatten_state_dict(nested_state: dict[str, Any], prefix: str) -> Iterator[tuple[str, FileTensor]]:
    for key, value in nested_state.items():
        if isinstance(value, dict):
            yield from _flatten_state_dict(value, f"{prefix}{key}.")
        elif isinstance(value, FileTensor):
            yield f"{prefix}{key}", value
