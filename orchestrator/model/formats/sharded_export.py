"""The sharded export format: one safetensors file per rank, and a manifest with the offset of each tensor part."""

from __future__ import annotations

import math
from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from orchestrator.errors import JobError
from orchestrator.kernels.quantization_layout import count_scale_groups
from orchestrator.model.formats.lazy_tensors import (
    ConcatPart,
    ConcatTensor,
    FileTensor,
    HadamardInt8Tensor,
    LazyStateDict,
    LazyTensor,
    Shape,
    transpose_tensor,
)
from orchestrator.model.formats.safetensors import read_safetensors_header
from orchestrator.model.loader.repository import read_json_file

FORMAT_VERSION = 1


class _ManifestModel(BaseModel):
    """The stored key of a field is its alias if it has one, else its name. Stored keys must not change."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)


class PartRecord(_ManifestModel):
    filename: str = Field(validation_alias="file", serialization_alias="file")
    key: str
    offset: Shape = Field(validation_alias="corner", serialization_alias="corner")  # in the full tensor's axes
    shape: Shape  # in the full tensor's axes
    transposed: bool = False  # the file stores the transpose
    scales_key: str | None = Field(default=None, validation_alias="scales", serialization_alias="scales")  # int8 only
    outlier_columns: tuple[int, ...] = ()  # int8 only: input columns, relative to the part, also stored unquantized
    outlier_weights_key: str | None = None


class TensorRecord(_ManifestModel):
    shape: Shape
    parts: list[PartRecord]


class ShardManifest(_ManifestModel):
    format_version: int = Field(validation_alias="format", serialization_alias="format")
    dtype: str
    group_size: int | None
    filenames: list[str] = Field(validation_alias="files", serialization_alias="files")  # indexed by rank
    tensors: dict[str, TensorRecord]


def read_shard_manifest(path: Path) -> ShardManifest:
    content = read_json_file(path)
    if content.get("format") != FORMAT_VERSION:
        raise JobError(
            f"{path} is in format {content.get('format')}, and this version of orchestrator reads format "
            f"{FORMAT_VERSION}; upgrade it, or export the model again"
        )
    try:
        return ShardManifest.model_validate(content)
    except ValidationError as error:
        raise JobError(f"{path} is corrupt ({error.errors()[0]['msg']}); export the model again") from None


def read_sharded_export(manifest: ShardManifest, paths: list[Path]) -> LazyStateDict:
    """`paths` corresponds to `manifest.filenames`."""
    headers = {
        filename: read_safetensors_header(path) for filename, path in zip(manifest.filenames, paths, strict=True)
    }
    tensors: LazyStateDict = {}
    for name, record in manifest.tensors.items():
        parts = tuple(
            ConcatPart(part.offset, _resolve_part(part, headers.get(part.filename, {}), manifest.group_size))
            for part in record.parts
        )
        if not parts or sum(math.prod(part.shape) for part in record.parts) < math.prod(record.shape):
            raise JobError(f"the manifest of {paths[0].parent} lacks a part of {name}; export the model again")
        first_tensor = parts[0].tensor
        is_unsharded = first_tensor.shape == record.shape
        tensors[name] = first_tensor if is_unsharded else ConcatTensor(first_tensor.dtype, record.shape, parts)
    return tensors


def _resolve_part(part: PartRecord, header: dict[str, FileTensor], group_size: int | None) -> LazyTensor:
    stored_shape = part.shape[::-1] if part.transposed else part.shape
    tensor = _find_int8_part(part, header, stored_shape, group_size) if part.scales_key else header.get(part.key)
    if tensor is None or tensor.shape != stored_shape:
        raise JobError(
            f"{part.filename} does not contain {part.key} as the manifest describes it; use the files of one export"
        )
    return transpose_tensor(tensor) if part.transposed else tensor


def _find_int8_part(
    part: PartRecord, header: dict[str, FileTensor], shape: Shape, group_size: int | None
) -> HadamardInt8Tensor | None:
    """Return None if a tensor is missing or does not match `shape`, the unpadded [out_features, in_features]."""
    qweight = header.get(part.key)
    scales = header.get(str(part.scales_key))
    if qweight is None or scales is None:
        return None
    out_features, padded_in_features = qweight.shape
    if qweight.dtype != "int8" or out_features != shape[0] or padded_in_features < shape[1]:
        return None
    if scales.shape != (out_features, count_scale_groups(padded_in_features, group_size)):
        return None
    outlier_weights = None
    if part.outlier_columns:
        outlier_weights = header.get(str(part.outlier_weights_key))
        if outlier_weights is None or outlier_weights.shape != (out_features, len(part.outlier_columns)):
            return None
    return HadamardInt8Tensor("float32", shape, qweight, scales, group_size, part.outlier_columns, outlier_weights)
