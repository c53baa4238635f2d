"""Lazy tensors: picklable expressions over byte ranges of files. `TensorReader` evaluates slices of them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from orchestrator.errors import JobError
from orchestrator.model.formats.weight_file import WeightFile

Shape = tuple[int, ...]

FLOAT_ITEM_SIZES = {"float64": 8, "float32": 4, "float16": 2, "bfloat16": 2}
ITEM_SIZES = FLOAT_ITEM_SIZES | {"int64": 8, "int32": 4, "int16": 2, "int8": 1, "uint8": 1, "bool": 1}
_COMPARISON_CHUNK_BYTES = 1 << 22


@dataclass(frozen=True)
class LazyTensor:
    dtype: str  # the narrowest dtype that represents the values exactly
    shape: Shape


@dataclass(frozen=True)
class FileTensor(LazyTensor):
    """A strided view of a file."""

    file: WeightFile
    byte_offset: int
    strides: Shape  # in elements

    @property
    def path(self) -> Path:
        return self.file.path

    @property
    def span_elements(self) -> int:
        """Number of elements from the first to the last one in the file, including gaps."""
        if 0 in self.shape:
            return 0
        return 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))

    @property
    def span_bytes(self) -> int:
        return self.span_elements * ITEM_SIZES[self.dtype]


class ConcatPart(NamedTuple):
    offset: Shape  # index of the part's first element in the concatenated tensor
    tensor: LazyTensor


@dataclass(frozen=True)
class ConcatTensor(LazyTensor):
    """A tensor assembled from parts that cover `shape`. Parts may overlap or extend beyond `shape`."""

    parts: tuple[ConcatPart, ...]


@dataclass(frozen=True)
class IndexSelectTensor(LazyTensor):
    """`source[row_indices]`."""

    source: LazyTensor
    row_indices: tuple[int, ...]


@dataclass(frozen=True)
class TransposedTensor(LazyTensor):
    source: LazyTensor


@dataclass(frozen=True)
class DeepSpeedInt8Tensor(LazyTensor):
    """DeepSpeed's int8 format: equal groups of consecutive rows, with one scale per group."""

    qweight: FileTensor  # [out_features, in_features]
    scales: FileTensor  # [groups]


@dataclass(frozen=True)
class HadamardInt8Tensor(LazyTensor):
    """The int8 format of `kernels.quantize`."""

    qweight: FileTensor  # [out_features, padded in_features]
    scales: FileTensor  # [out_features, groups]
    group_size: int | None
    outlier_columns: tuple[int, ...] = ()
    outlier_weights: FileTensor | None = None  # [out_features, len(outlier_columns)], unquantized


@dataclass(frozen=True)
class LoraMergedTensor(LazyTensor):
    """`base + scaling * left_factor @ right_factor`."""

    base: LazyTensor  # [rows, columns]
    left_factor: LazyTensor  # [rows, LoRA rank]
    right_factor: LazyTensor  # [LoRA rank, columns]
    scaling: float


LazyStateDict = dict[str, LazyTensor]


def compute_contiguous_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def transpose_tensor(tensor: LazyTensor) -> LazyTensor:
    if isinstance(tensor, FileTensor):
        return replace(tensor, shape=tensor.shape[::-1], strides=tensor.strides[::-1])
    return TransposedTensor(tensor.dtype, tensor.shape[::-1], tensor)


def select_rows(tensor: LazyTensor, row_indices: tuple[int, ...]) -> LazyTensor:
    if row_indices == tuple(range(tensor.shape[0])):
        return tensor
    return IndexSelectTensor(tensor.dtype, (len(row_indices), *tensor.shape[1:]), tensor, row_indices)


def truncate_rows(tensor: LazyTensor, max_row_count: int) -> LazyTensor:
    if tensor.shape[0] <= max_row_count:
        return tensor
    part = ConcatPart((0,) * len(tensor.shape), tensor)
    return ConcatTensor(tensor.dtype, (max_row_count, *tensor.shape[1:]), (part,))


def concatenate_shards(name: str, shards: Sequence[LazyTensor], axis: int, allow_uneven: bool = False) -> LazyTensor:
    """Concatenate the per-rank `shards` of tensor `name` along `axis`.

    The shards must have the same dtype and shape. With `allow_uneven`, their sizes along `axis` may differ.
    """
    first_shard = shards[0]
    for shard in shards:
        if len(shard.shape) <= axis or shard.dtype != first_shard.dtype:
            raise _make_shard_mismatch_error(name, first_shard, shard)
        expected_size = shard.shape[axis] if allow_uneven else first_shard.shape[axis]
        if shard.shape != _replace_axis(first_shard.shape, axis, expected_size):
            raise _make_shard_mismatch_error(name, first_shard, shard)
    if len(shards) == 1:
        return first_shard

    zero_offset = (0,) * len(first_shard.shape)
    parts = []
    total_size = 0
    for shard in shards:
        parts.append(ConcatPart(_replace_axis(zero_offset, axis, total_size), shard))
        total_size += shard.shape[axis]
    return ConcatTensor(first_shard.dtype, _replace_axis(first_shard.shape, axis, total_size), tuple(parts))


def select_replica(name: str, replicas: Sequence[LazyTensor]) -> LazyTensor:
    """Return one copy of a tensor that every rank saved unsharded.

    Vectors are compared by content, which cheaply detects files of different models. Matrices are compared by shape.
    """
    first_replica = replicas[0]
    is_vector = len(first_replica.shape) == 1
    for replica in replicas:
        if replica.shape != first_replica.shape or (is_vector and not has_same_content(first_replica, replica)):
            raise _make_shard_mismatch_error(name, first_replica, replica)
    return first_replica


def iterate_file_tensors(tensor: LazyTensor) -> Iterator[FileTensor]:
    """Yield the leaves of the expression."""
    if isinstance(tensor, FileTensor):
        yield tensor
    elif isinstance(tensor, ConcatTensor):
        for part in tensor.parts:
            yield from iterate_file_tensors(part.tensor)
    else:
        for operand in vars(tensor).values():
            if isinstance(operand, LazyTensor):
                yield from iterate_file_tensors(operand)


def get_weight_files(tensors: Iterable[LazyTensor]) -> list[WeightFile]:
    """Return the distinct files that `tensors` are read from."""
    return list(dict.fromkeys(leaf.file for tensor in tensors for leaf in iterate_file_tensors(tensor)))


def format_filenames(tensor: LazyTensor) -> str:
    return ", ".join(file.path.name for file in get_weight_files([tensor]))


def has_same_content(first: LazyTensor, second: LazyTensor) -> bool:
    """Return whether the tensors are the same expression, or views with the same layout of identical bytes."""
    if first == second:
        return True
    if not isinstance(first, FileTensor) or not isinstance(second, FileTensor) or first.dtype not in ITEM_SIZES:
        return False
    if first.dtype != second.dtype or first.shape != second.shape or first.strides != second.strides:
        return False
    return all(
        np.array_equal(_read_chunk(first, offset), _read_chunk(second, offset))
        for offset in range(0, first.span_bytes, _COMPARISON_CHUNK_BYTES)
    )


def make_corrupt_file_error(path: Path, format_name: str) -> JobError:
    return JobError(f"{path} is truncated or is not a {format_name} file; download or save it again")


def _read_chunk(tensor: FileTensor, offset: int) -> np.ndarray:
    byte_count = min(_COMPARISON_CHUNK_BYTES, tensor.span_bytes - offset)
    return np.fromfile(tensor.path, np.uint8, byte_count, offset=tensor.byte_offset + offset)


def _replace_axis(shape: Shape, axis: int, value: int) -> Shape:
    return (*shape[:axis], value, *shape[axis + 1 :])


def _make_shard_mismatch_error(name: str, first: LazyTensor, second: LazyTensor) -> JobError:
    locations = [f"{format_filenames(shard)} ({shard.dtype} {list(shard.shape)})" for shard in (first, second)]
    return JobError(
        f"the shards are from different checkpoints: {name} differs in {' and '.join(locations)}; "
        "use the files of one checkpoint"
    )
