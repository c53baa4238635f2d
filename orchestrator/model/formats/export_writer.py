"""Serializes a model's tensors as export files. Each file is a stream that reads the checkpoint chunk by chunk."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import huggingface_hub
import torch
from torch import Tensor

from orchestrator.errors import JobError
from orchestrator.kernels.quantization_layout import count_scale_groups, pad_in_features
from orchestrator.kernels.quantize import quantize_matrix, select_outlier_columns
from orchestrator.model import sharding
from orchestrator.model.formats.lazy_tensors import FLOAT_ITEM_SIZES, ITEM_SIZES, LazyStateDict, format_filenames
from orchestrator.model.formats.safetensors import StreamedTensor, serialize_safetensors
from orchestrator.model.formats.sharded_export import FORMAT_VERSION, PartRecord, ShardManifest, TensorRecord
from orchestrator.model.loader.repository import SAFETENSORS_INDEX_FILE, SHARD_MANIFEST_FILE
from orchestrator.model.loader.tensor_reader import TensorReader
from orchestrator.model.loader.tensor_resolver import find_stored_name
from orchestrator.model.sharding import LinearSpec, WeightSlice
from orchestrator.model.spec import Spec
from orchestrator.plan import Shard

FileStreams = dict[str, Iterable[Any]]
"""Each file's content as a stream of buffers, by filename."""

_CHUNK_ELEMENTS = 1 << 20
_MAX_FILE_BYTES = 5 * 10**9


class _ExportedSlice(NamedTuple):
    weight_slice: WeightSlice
    is_quantized: bool = False  # only in transformer layers; embeddings and heads stay in float
    outlier_columns: tuple[int, ...] = ()


def serialize_unsharded(tensors: LazyStateDict, dtype: str, max_file_bytes: int = _MAX_FILE_BYTES) -> FileStreams:
    """Return the weight files of `save_pretrained`, with float tensors converted to `dtype`."""
    reader = TensorReader(tensors)
    streams = {
        name: _stream_full_tensor(reader, name, dtype if tensor.dtype in FLOAT_ITEM_SIZES else tensor.dtype)
        for name, tensor in tensors.items()
    }
    file_split = huggingface_hub.split_state_dict_into_shards_factory(
        streams,
        get_storage_size=lambda stream: stream.byte_count,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=max_file_bytes,
    )
    files: FileStreams = {
        filename: serialize_safetensors([streams[name] for name in names])
        for filename, names in file_split.filename_to_tensors.items()
    }
    if file_split.is_sharded:
        index = {"metadata": file_split.metadata, "weight_map": file_split.tensor_to_filename}
        files[SAFETENSORS_INDEX_FILE] = serialize_json(index)
    return files


def serialize_sharded(
    spec: Spec, tensors: LazyStateDict, shards: list[Shard], dtype: str, group_size: int | None
) -> FileStreams:
    """Return one file per element of `shards`, and the manifest.

    A slice that several ranks load is stored in the lowest rank's file. Replicated tensors keep their dtype,
    because workers load vectors in float32.
    """
    builder = _ShardedExportBuilder(spec, tensors, shards, dtype, group_size)
    for rank, shard in enumerate(shards):
        for exported_slice in _iterate_shard_slices(spec, tensors, shard, dtype):
            builder.add_slice(rank, exported_slice)
    builder.add_replicated_tensors()
    return builder.serialize_files()


class _ShardedExportBuilder:
    """Accumulates each rank's tensor streams and the manifest's records."""

    def __init__(
        self, spec: Spec, tensors: LazyStateDict, shards: list[Shard], dtype: str, group_size: int | None
    ) -> None:
        self._spec = spec
        self._tensors = tensors
        self._shards = shards
        self._reader = TensorReader(tensors)
        self._streams_by_rank: list[list[StreamedTensor]] = [[] for _ in shards]
        self._manifest = ShardManifest(
            format_version=FORMAT_VERSION,
            dtype=dtype,
            group_size=group_size,
            filenames=[f"rank-{rank:05}-of-{len(shards):05}.safetensors" for rank in range(len(shards))],
            tensors={name: TensorRecord(shape=tensor.shape, parts=[]) for name, tensor in tensors.items()},
        )

    def add_slice(self, rank: int, exported_slice: _ExportedSlice) -> None:
        """Add the slice to the file of `rank`, unless a lower rank's file has it."""
        manifest = self._manifest
        weight_slice = exported_slice.weight_slice
        name = _get_stored_name(self._spec, self._tensors, f"{weight_slice.module}.weight")
        ranges = _get_stored_ranges(weight_slice)
        offset = tuple(index_range.start for index_range in ranges)
        shape = tuple(len(index_range) for index_range in ranges)
        parts = manifest.tensors[name].parts
        if any(part.offset == offset and part.shape == shape for part in parts):
            return
        key = f"{name}@{offset[0]},{offset[1]}"
        part = PartRecord(filename=manifest.filenames[rank], key=key, offset=offset, shape=shape)
        parts.append(part)
        streams = self._streams_by_rank[rank]
        if exported_slice.is_quantized:
            part.transposed = weight_slice.transposed
            part.scales_key = f"{key}.scales"
            part.outlier_columns = exported_slice.outlier_columns
            part.outlier_weights_key = f"{key}.outlier_weights" if part.outlier_columns else None
            streams.extend(_stream_quantized_slice(self._reader, name, weight_slice, part, manifest.group_size))
        else:
            dtype = self._tensors[name].dtype if manifest.dtype == "int8" else manifest.dtype
            streams.append(StreamedTensor(key, dtype, shape, _iterate_chunks(self._reader, name, ranges, dtype)))

    def add_replicated_tensors(self) -> None:
        """Add each tensor of which no slice has been added."""
        for name, record in self._manifest.tensors.items():
            if not record.parts:
                rank = _find_owner_rank(self._spec, self._shards, name)
                filename = self._manifest.filenames[rank]
                zero_offset = (0,) * len(record.shape)
                record.parts.append(PartRecord(filename=filename, key=name, offset=zero_offset, shape=record.shape))
                self._streams_by_rank[rank].append(_stream_full_tensor(self._reader, name, self._tensors[name].dtype))

    def serialize_files(self) -> FileStreams:
        files: FileStreams = {
            filename: serialize_safetensors(streams)
            for filename, streams in zip(self._manifest.filenames, self._streams_by_rank, strict=True)
        }
        files[SHARD_MANIFEST_FILE] = [self._manifest.model_dump_json(exclude_defaults=True).encode()]
        return files


def serialize_json(content: Any) -> list[bytes]:
    return [json.dumps(content, indent=2).encode() + b"\n"]


def _get_stored_ranges(weight_slice: WeightSlice) -> tuple[range, range]:
    """Return the slice's index ranges in the axis order of the checkpoint's tensor."""
    if weight_slice.transposed:
        return weight_slice.columns, weight_slice.rows
    return weight_slice.rows, weight_slice.columns


def _iterate_shard_slices(spec: Spec, tensors: LazyStateDict, shard: Shard, dtype: str) -> Iterator[_ExportedSlice]:
    is_quantized = dtype == "int8"
    vocab_linears = sharding.get_vocab_linears(spec, shard.tensor_rank, shard.is_first_stage, shard.is_last_stage)
    for linear in vocab_linears.values():
        yield _ExportedSlice(linear.slices[0])
    for stack, layer_indices in zip(spec.stacks, shard.layers, strict=True):
        for layer_index in layer_indices:
            for linear in sharding.get_layer_linears(spec, stack, layer_index, shard.tensor_rank).values():
                outlier_columns = _select_outlier_columns(spec, tensors, linear) if is_quantized else ()
                for weight_slice in _merge_adjacent_slices(linear.slices):
                    yield _ExportedSlice(weight_slice, is_quantized, outlier_columns)


def _merge_adjacent_slices(slices: Iterable[WeightSlice]) -> list[WeightSlice]:
    merged_slices: list[WeightSlice] = []
    for current_slice in sorted(slices, key=lambda weight_slice: (weight_slice.module, weight_slice.rows.start)):
        previous_slice = merged_slices[-1] if merged_slices else None
        if (
            previous_slice
            and previous_slice.module == current_slice.module
            and previous_slice.rows.stop == current_slice.rows.start
        ):
            merged_slices[-1] = previous_slice._replace(rows=range(previous_slice.rows.start, current_slice.rows.stop))
        else:
            merged_slices.append(current_slice)
    return merged_slices


def _find_owner_rank(spec: Spec, shards: list[Shard], name: str) -> int:
    """Return the lowest rank that has the layer of tensor `name`, or 0 if the tensor is outside the layers."""
    for rank, shard in enumerate(shards):
        for stack, layer_indices in zip(spec.stacks, shard.layers, strict=True):
            layer_names = (stack.get_layer_name(layer_index) for layer_index in layer_indices)
            if any(f"{layer_name.removeprefix(spec.base_prefix)}." in name for layer_name in layer_names):
                return rank
    return 0


def _stream_full_tensor(reader: TensorReader, name: str, dtype: str) -> StreamedTensor:
    tensor = reader.tensors[name]
    if dtype not in ITEM_SIZES:
        raise JobError(
            f"{name} in {format_filenames(tensor)} has dtype {dtype}, which cannot be exported; use a float checkpoint"
        )
    ranges = tuple(range(size) for size in tensor.shape)
    return StreamedTensor(name, dtype, tensor.shape, _iterate_chunks(reader, name, ranges, dtype))


def _iterate_chunks(
    reader: TensorReader, name: str, ranges: tuple[range, ...], dtype: str, chunk_axis: int = 0
) -> Iterator[Tensor]:
    """Yield `ranges` (one per axis) of tensor `name` in `dtype`, split along `chunk_axis`."""
    for chunk_ranges in _split_ranges(ranges, reader.tensors[name].shape, chunk_axis):
        chunk = reader.read_tensor(name, *(slice(index_range.start, index_range.stop) for index_range in chunk_ranges))
        converted_chunk = chunk.to(getattr(torch, dtype))
        if dtype == "float16" and converted_chunk is not chunk and (converted_chunk.isinf() & chunk.isfinite()).any():
            raise JobError(f"{name} has values too large for float16; export with dtype=bfloat16 or dtype=float32")
        yield converted_chunk
        reader.release_pages(name)


def _split_ranges(ranges: tuple[range, ...], full_shape: tuple[int, ...], axis: int) -> list[tuple[range, ...]]:
    if not ranges:  # a scalar
        return [()]
    chunk_size = max(_CHUNK_ELEMENTS * full_shape[axis] // max(math.prod(full_shape), 1), 1)
    return [
        (*ranges[:axis], ranges[axis][start : start + chunk_size], *ranges[axis + 1 :])
        for start in range(0, len(ranges[axis]), chunk_size)
    ]


def _select_outlier_columns(spec: Spec, tensors: LazyStateDict, linear: LinearSpec) -> tuple[int, ...]:
    """Return the columns that a worker would select when loading `linear` from the unquantized checkpoint."""
    names = {f"{weight_slice.module}.weight" for weight_slice in linear.slices}
    reader = TensorReader({name: tensors[_get_stored_name(spec, tensors, name)] for name in names})
    return select_outlier_columns(reader.iterate_weight_chunks(linear))


def _get_stored_name(spec: Spec, tensors: LazyStateDict, name: str) -> str:
    stored_name = find_stored_name(spec, tensors, name)
    assert stored_name is not None  # `resolve_tensors` has validated the checkpoint
    return stored_name


def _stream_quantized_slice(
    reader: TensorReader, name: str, weight_slice: WeightSlice, part: PartRecord, group_size: int | None
) -> list[StreamedTensor]:
    """Return the tensors of a `HadamardInt8Tensor`. The qweight must be written first: that computes the others."""
    pending_scales: list[Tensor] = []
    pending_outlier_weights: list[Tensor] = []
    output_axis = 1 if weight_slice.transposed else 0

    def iterate_qweight() -> Iterator[Tensor]:
        for chunk in _iterate_chunks(reader, name, _get_stored_ranges(weight_slice), "float32", output_axis):
            weight = chunk.T if weight_slice.transposed else chunk  # [rows, in_features]
            qweight, scales = quantize_matrix(weight, group_size)
            pending_scales.append(scales)
            if part.outlier_columns:
                pending_outlier_weights.append(weight[:, list(part.outlier_columns)])
            yield qweight

    out_features = len(weight_slice.rows)
    padded_in_features = pad_in_features(len(weight_slice.columns))
    scales_shape = (out_features, count_scale_groups(padded_in_features, group_size))
    streams = [
        StreamedTensor(part.key, "int8", (out_features, padded_in_features), iterate_qweight()),
        StreamedTensor(str(part.scales_key), "float32", scales_shape, _drain_chunks(pending_scales)),
    ]
    if part.outlier_weights_key:
        outlier_shape = (out_features, len(part.outlier_columns))
        outlier_chunks = _drain_chunks(pending_outlier_weights)
        source_dtype = reader.tensors[name].dtype  # rounding them would change the requantized int8 values
        streams.append(StreamedTensor(part.outlier_weights_key, source_dtype, outlier_shape, outlier_chunks))
    return streams


def _drain_chunks(chunks: list[Tensor]) -> Iterator[Tensor]:
    while chunks:
        yield chunks.pop(0)
