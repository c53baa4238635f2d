"""Checkpoints written by DeepSpeed's `save_mp_checkpoint_path`, with kernel injection or with AutoTP."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from orchestrator.errors import JobError
from orchestrator.model.formats import fused_qkv
from orchestrator.model.formats.fused_qkv import LayerParameter
from orchestrator.model.formats.lazy_tensors import (
    DeepSpeedInt8Tensor,
    FileTensor,
    LazyStateDict,
    LazyTensor,
    Shape,
    concatenate_shards,
    select_replica,
    transpose_tensor,
)
from orchestrator.model.formats.unsharded import read_state_dict, read_unsharded
from orchestrator.model.loader.tensor_resolver import find_stored_name
from orchestrator.model.sharding import get_tensor_shapes
from orchestrator.model.spec import Spec

_INJECTED_PARAMETERS = {
    "norm_w": LayerParameter("attention", "weight"),
    "norm_b": LayerParameter("attention", "bias"),
    "attention.attn_qkvw": LayerParameter("qkv", "weight"),
    "attention.attn_qkvb": LayerParameter("qkv", "bias"),
    "attention.attn_ow": LayerParameter("output", "weight"),
    "attention.attn_ob": LayerParameter("output", "bias"),
    "mlp.attn_nw": LayerParameter("feed_forward", "weight"),
    "mlp.attn_nb": LayerParameter("feed_forward", "bias"),
    "mlp.inter_w": LayerParameter("up", "weight"),
    "mlp.inter_b": LayerParameter("up", "bias"),
    "mlp.output_w": LayerParameter("down", "weight"),
    "mlp.output_b": LayerParameter("down", "bias"),
}
_INJECTED_QKV_LAYOUTS = {
    "bloom": fused_qkv.HEAD_MAJOR,
    "gpt2": fused_qkv.PROJECTION_MAJOR,
    "gpt_neox": fused_qkv.PROJECTION_MAJOR,
    "opt": fused_qkv.PROJECTION_MAJOR,
}
# AutoTP shards these models' fused QKV matrix into contiguous row ranges. It permutes the rows of other models.
_CONTIGUOUS_QKV_MODEL_TYPES = ("bloom", "gpt_neox")
_LAYER_TENSOR_PATTERN = re.compile(r".*?\.(?P<layer_index>\d+)\.(?P<relative_name>.*)")


class _TensorWithScale(NamedTuple):
    tensor: FileTensor
    scale: FileTensor | None


def read_ds_model(
    spec: Spec, model_type: str, sharded_paths: Sequence[Path], unsharded_paths: Sequence[Path], rank_count: int
) -> LazyStateDict:
    """`sharded_paths[partition * rank_count + rank]` is a file of `rank`."""
    if spec.outer_modules:
        raise JobError(
            f"a checkpoint sharded by DeepSpeed requires an architecture of the native engine, but config.json has "
            f"model_type={model_type}; use the unsharded checkpoint"
        )
    shards_by_name = _read_shards(sharded_paths, rank_count)
    expected_shapes = {}
    for spec_name, shape in get_tensor_shapes(spec).items():
        stored_name = find_stored_name(spec, shards_by_name, spec_name)
        if stored_name:
            expected_shapes[stored_name] = shape
    tensors = _drop_redundant_tensors(spec, read_unsharded(unsharded_paths))
    for name, values in shards_by_name.items():
        match = _LAYER_TENSOR_PATTERN.fullmatch(name)
        if match and match["relative_name"] in _INJECTED_PARAMETERS:
            parameter = _INJECTED_PARAMETERS[match["relative_name"]]
            shards = [_unpack_value(name, value) for value in values]
            tensors |= _convert_injected_parameter(spec, model_type, int(match["layer_index"]), parameter, shards)
        elif name in expected_shapes:
            autotp_shards = [_unpack_value(name, value).tensor for value in values]
            tensors[name] = _merge_autotp_shards(spec, model_type, name, autotp_shards, expected_shapes[name])
    return tensors


def _read_shards(paths: Sequence[Path], rank_count: int) -> dict[str, list[Any]]:
    state_dicts = []
    filenames = []
    for rank in range(rank_count):
        rank_paths = paths[rank::rank_count]
        state_dicts.append({name: value for path in rank_paths for name, value in read_state_dict(path).items()})
        filenames.append(", ".join(path.name for path in rank_paths))
    return fused_qkv.group_shards_by_name(state_dicts, filenames)


def _drop_redundant_tensors(spec: Spec, tensors: LazyStateDict) -> LazyStateDict:
    # DeepSpeed's norm wrapper saves each parameter both as `module.weight` and as `module.norm.weight`.
    redundant_names = {name for name in tensors if ".norm." in name and name.replace(".norm.", ".") in tensors}
    head_name = find_stored_name(spec, tensors, f"{spec.head.module}.weight")
    embedding_name = find_stored_name(spec, tensors, f"{spec.embedding}.weight")
    if spec.head.tied and head_name and embedding_name and tensors[head_name].shape != tensors[embedding_name].shape:
        redundant_names.add(head_name)  # AutoTP saves only rank 0's shard of a tied head
    return {name: tensor for name, tensor in tensors.items() if name not in redundant_names}


def _merge_autotp_shards(
    spec: Spec, model_type: str, name: str, shards: Sequence[LazyTensor], full_shape: Shape
) -> LazyTensor:
    size_pairs = zip(shards[0].shape, full_shape, strict=False)
    sharded_axes = [axis for axis, (shard_size, full_size) in enumerate(size_pairs) if shard_size != full_size]
    if not sharded_axes:
        return select_replica(name, shards)
    attention = spec.stacks[0].attention
    if attention.query.module == attention.key.module and model_type not in _CONTIGUOUS_QKV_MODEL_TYPES:
        raise JobError(
            f"AutoTP's sharding of {model_type}'s fused QKV matrix is not supported; use the unsharded checkpoint"
        )
    return concatenate_shards(name, shards, sharded_axes[0], allow_uneven=True)


def _convert_injected_parameter(
    spec: Spec, model_type: str, layer_index: int, parameter: LayerParameter, shards: list[_TensorWithScale]
) -> LazyStateDict:
    if model_type not in _INJECTED_QKV_LAYOUTS:
        raise JobError(
            f"checkpoints saved with kernel injection are supported for {', '.join(_INJECTED_QKV_LAYOUTS)}, but "
            f"config.json has model_type={model_type}; check model.name, or use the unsharded checkpoint"
        )
    float_shards = []
    for tensor, scale in shards:
        if tensor.dtype != "int8":  # stored as [in_features, out_features]; its scale is unused
            float_shards.append(transpose_tensor(tensor))
        elif scale and model_type == "bloom":
            float_shards.append(_make_int8_tensor(tensor, scale))
        else:
            raise JobError(f"{tensor.path} has int8 weights that lack scales or are not BLOOM's; use float weights")
    qkv_layout = _INJECTED_QKV_LAYOUTS[model_type]
    return fused_qkv.convert_layer_parameter(spec, layer_index, parameter, float_shards, qkv_layout)


def _make_int8_tensor(qweight: FileTensor, scale: FileTensor) -> DeepSpeedInt8Tensor:
    """The scales are the first `scale.shape[0]` elements in memory. DeepSpeed uses the others for resharding."""
    row_count = qweight.shape[0]
    group_count = math.prod(scale.shape[:1])
    if not group_count or row_count % group_count or len(qweight.shape) != 2:
        raise JobError(f"{qweight.path} has {group_count} scales for a matrix of {row_count} rows; use float weights")
    return DeepSpeedInt8Tensor("float32", qweight.shape, qweight, replace(scale, shape=(group_count,), strides=(1,)))


def _unpack_value(name: str, value: Any) -> _TensorWithScale:
    match value:
        case FileTensor():
            return _TensorWithScale(value, None)
        case [FileTensor() as tensor, FileTensor() | None as scale]:
            return _TensorWithScale(tensor, scale)
    raise JobError(f"{name} in the checkpoint is neither a tensor nor [tensor, scale]; save it again")
