"""Layers as Megatron and DeepSpeed's kernels save them: sharded by rank, with a fused query-key-value matrix."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from orchestrator.errors import JobError
from orchestrator.model import sharding
from orchestrator.model.formats.lazy_tensors import (
    LazyStateDict,
    LazyTensor,
    concatenate_shards,
    format_filenames,
    select_replica,
    select_rows,
    transpose_tensor,
)
from orchestrator.model.spec import Spec
from orchestrator.plan import TensorParallelRank

QkvLayout = tuple[str, str, str]
"""The axes of one rank's fused rows, outermost first. The "projection" axis is query, key, value."""

PROJECTION_MAJOR: QkvLayout = ("projection", "head", "feature")
HEAD_MAJOR: QkvLayout = ("head", "projection", "feature")
PROJECTION_MINOR: QkvLayout = ("head", "feature", "projection")

_COLUMN_PARALLEL_ROLES = ("qkv", "up")


class LayerParameter(NamedTuple):
    role: str  # a key of `sharding.get_layer_linears` or `sharding.get_layer_norm_modules`
    parameter_name: str  # "weight" or "bias"


class _ModuleRows(NamedTuple):
    module: str  # relative to the layer
    rows: range


def convert_layer_parameter(
    spec: Spec, layer_index: int, parameter: LayerParameter, shards: Sequence[LazyTensor], qkv_layout: QkvLayout
) -> LazyStateDict:
    """Merge the per-rank `shards` of a parameter into tensors with transformers' names and layout.

    The shards of a matrix are [out_features, in_features].
    """
    stack = spec.stacks[0]
    if layer_index >= stack.layers:
        raise JobError(
            f"{format_filenames(shards[0])} has layer {layer_index}, but config.json has {stack.layers} layers; "
            "set model.name to the checkpoint's own config"
        )
    norm_module = sharding.get_layer_norm_modules(stack, layer_index).get(parameter.role)
    if norm_module:
        name = f"{norm_module}.{parameter.parameter_name}"
        return {name: select_replica(name, shards)}

    slices = sharding.get_layer_linears(spec, stack, layer_index, TensorParallelRank())[parameter.role].slices
    name = f"{slices[0].module}.{parameter.parameter_name}"
    is_weight = parameter.parameter_name == "weight"
    if parameter.role in _COLUMN_PARALLEL_ROLES:
        merged_tensor = concatenate_shards(name, shards, axis=0)
    elif is_weight:
        merged_tensor = concatenate_shards(name, shards, axis=1)
    else:
        merged_tensor = select_replica(name, shards)

    tensors = {name: merged_tensor}
    if parameter.role == "qkv":
        _validate_qkv_shape(spec, name, merged_tensor, len(shards))
        layer_name = stack.get_layer_name(layer_index)
        targets = tuple(
            _ModuleRows(weight_slice.module.removeprefix(layer_name), weight_slice.rows) for weight_slice in slices
        )
        tensors = {
            f"{layer_name}{module}.{parameter.parameter_name}": select_rows(merged_tensor, row_indices)
            for module, row_indices in _compute_row_indices(targets, len(shards), spec.head_dim, qkv_layout).items()
        }
    if is_weight and slices[0].transposed:
        return {name: transpose_tensor(tensor) for name, tensor in tensors.items()}
    return tensors


def group_shards_by_name(state_dicts: Sequence[dict[str, Any]], filenames: Sequence[str]) -> dict[str, list[Any]]:
    """Return each tensor's shards in rank order. `state_dicts` and `filenames` are indexed by rank."""
    names = dict.fromkeys(name for state_dict in state_dicts for name in state_dict)
    for state_dict, filename in zip(state_dicts, filenames, strict=True):
        missing_names = [name for name in names if name not in state_dict]
        if missing_names:
            raise JobError(
                f"{missing_names[0]} is missing from {filename}, but other ranks have it; "
                "use the files of one checkpoint"
            )
    return {name: [state_dict[name] for state_dict in state_dicts] for name in names}


def _validate_qkv_shape(spec: Spec, name: str, tensor: LazyTensor, rank_count: int) -> None:
    if tensor.shape[0] != 3 * spec.heads * spec.head_dim or spec.heads % rank_count:
        raise JobError(
            f"{name} in {format_filenames(tensor)} has {tensor.shape[0]} rows in {rank_count} shards, which does not "
            f"match config.json's {spec.heads} heads of size {spec.head_dim}; list every shard, and use their config"
        )


@lru_cache(1)  # all layers share the returned tuples, so they are pickled once for the workers
def _compute_row_indices(
    targets: tuple[_ModuleRows, ...], rank_count: int, head_dim: int, layout: QkvLayout
) -> dict[str, tuple[int, ...]]:
    """For each row of each target module, return its index in the concatenated shards.

    `targets` lists all query rows, then all key rows, then all value rows.
    """
    axis_sizes = {"projection": 3, "head": -1, "feature": head_dim}
    row_count = sum(len(target.rows) for target in targets)
    stored_indices = np.arange(row_count).reshape(rank_count, *(axis_sizes[axis] for axis in layout))
    stored_axes = ("rank", *layout)
    permutation = [stored_axes.index(axis) for axis in ("projection", "rank", "head", "feature")]
    source_indices = iter(stored_indices.transpose(permutation).ravel().tolist())

    index_maps: dict[str, dict[int, int]] = {target.module: {} for target in targets}
    for target in targets:
        for row in target.rows:
            index_maps[target.module][row] = next(source_indices)
    return {module: tuple(index_map[row] for row in sorted(index_map)) for module, index_map in index_maps.items()}
