"""Evaluates slices of lazy tensors from memory-mapped files."""

from __future__ import annotations

import math
import mmap
import warnings
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from orchestrator.kernels.cpu.allocator import allocate_mmap
from orchestrator.kernels.quantization_layout import HADAMARD_BLOCK_SIZE
from orchestrator.kernels.quantize import dequantize_matrix
from orchestrator.model.formats.lazy_tensors import (
    ConcatTensor,
    DeepSpeedInt8Tensor,
    FileTensor,
    HadamardInt8Tensor,
    IndexSelectTensor,
    LazyStateDict,
    LazyTensor,
    LoraMergedTensor,
    TransposedTensor,
    iterate_file_tensors,
)
from orchestrator.model.formats.weight_file import WeightFile, WeightFileMonitor
from orchestrator.model.sharding import QUANTIZATION_CHUNK_ELEMENTS, LinearSpec

_COLUMN_CHUNK_BYTES = 2 << 20
_MAX_HEAP_ELEMENTS = 1 << 15  # larger temporaries are allocated with mmap
_MAX_ROW_STRIDE = 3  # query, key and value rows may be interleaved

warnings.filterwarnings("ignore", "The given buffer is not writable", module=__name__)

_Slices = tuple[slice, ...]  # one per axis, each with an explicit start and stop


class TensorReader:
    """Reads tensors without keeping the files' pages resident.

    After consuming the result of `read_tensor`, call `release_pages`. It also raises JobError if a file was
    modified in the meantime, so no output may be derived from the values before it returns.
    """

    def __init__(self, tensors: LazyStateDict) -> None:
        self.tensors = tensors
        self._monitor = WeightFileMonitor()
        self._mappings: dict[WeightFile, mmap.mmap] = {}
        self._accessed_files: set[WeightFile] = set()

    def read_tensor(self, name: str, *slices: slice) -> Tensor:
        """Return `tensor[slices]` in transformers' axis order, with any dtype and strides. The result is read-only."""
        tensor = self.tensors[name]
        slices += (slice(None),) * (len(tensor.shape) - len(slices))
        explicit_slices = (slice(*index.indices(size)[:2]) for index, size in zip(slices, tensor.shape, strict=True))
        return self._evaluate_tensor(tensor, tuple(explicit_slices))

    def iterate_weight_chunks(self, linear: LinearSpec) -> Iterator[Tensor]:
        """Yield the weights of every slice of `linear` as [rows, in_features] chunks, releasing their pages."""
        rows_per_chunk = math.ceil(QUANTIZATION_CHUNK_ELEMENTS / linear.in_features)
        for weight_slice in linear.slices:
            name = f"{weight_slice.module}.weight"
            columns = slice(weight_slice.columns.start, weight_slice.columns.stop)
            for start in weight_slice.rows[::rows_per_chunk]:
                rows = slice(start, min(start + rows_per_chunk, weight_slice.rows.stop))
                if weight_slice.transposed:  # the next chunk is in the same pages
                    yield self.read_tensor(name, columns, rows).T
                else:
                    yield self.read_tensor(name, rows, columns)
                    self.release_pages(name)
            self.release_pages(name)

    def release_pages(self, name: str) -> None:
        """Drop the resident pages of tensor `name`, and of every other tensor read since the last call."""
        self._accessed_files.update(leaf.file for leaf in iterate_file_tensors(self.tensors[name]))
        for file in self._accessed_files:
            self._monitor.check_file(file)
        self._drop_resident_pages()
        self._accessed_files.clear()

    def prefetch_tensor(self, name: str) -> None:
        """Start asynchronous readahead of tensor `name` into the page cache."""
        for leaf in iterate_file_tensors(self.tensors[name]):
            page_offset = leaf.byte_offset % mmap.PAGESIZE
            mapping = self._get_mapping(leaf.file)
            mapping.madvise(mmap.MADV_WILLNEED, leaf.byte_offset - page_offset, leaf.span_bytes + page_offset)

    def _evaluate_tensor(self, tensor: LazyTensor, slices: _Slices) -> Tensor:
        if any(index.start >= index.stop for index in slices):
            return _allocate_result(tensor, slices)
        match tensor:
            case FileTensor():
                return self._read_file_tensor(tensor, slices)
            case ConcatTensor():
                return self._read_concat(tensor, slices)
            case IndexSelectTensor():
                return self._read_index_select(tensor, slices)
            case TransposedTensor():
                return self._evaluate_tensor(tensor.source, slices[::-1]).T
            case DeepSpeedInt8Tensor():
                return self._read_deepspeed_int8(tensor, *slices)
            case HadamardInt8Tensor():
                return self._read_hadamard_int8(tensor, *slices)
            case LoraMergedTensor():
                return self._read_lora_merged(tensor, *slices)
        raise TypeError(tensor)

    def _read_file_tensor(self, tensor: FileTensor, slices: _Slices) -> Tensor:
        view = self._get_view(tensor)[slices]
        if view.ndim != 2 or tensor.strides[0] >= tensor.strides[1]:
            return view
        # A few rows of a column-major matrix touch all of its pages, which would exceed the planned memory.
        columns_per_chunk = max(_COLUMN_CHUNK_BYTES // (tensor.strides[1] * view.itemsize), 1)
        if columns_per_chunk >= view.shape[1]:
            return view
        result = _allocate_result(tensor, slices[::-1])  # [columns, rows]
        for destination, source in zip(result.split(columns_per_chunk), view.T.split(columns_per_chunk), strict=True):
            destination.copy_(source)
            self._get_mapping(tensor.file).madvise(mmap.MADV_DONTNEED)
        return result.T

    def _read_concat(self, tensor: ConcatTensor, slices: _Slices) -> Tensor:
        result_offset = tuple(index.start for index in slices)
        result = None
        for part in tensor.parts:
            intersection = tuple(
                slice(max(index.start, start), min(index.stop, start + size))
                for index, start, size in zip(slices, part.offset, part.tensor.shape, strict=True)
            )
            if any(index.start >= index.stop for index in intersection):
                continue
            values = self._evaluate_tensor(part.tensor, _subtract_offset(intersection, part.offset))
            if intersection == slices:
                return values
            if result is None:
                result = _allocate_result(tensor, slices)
            result[_subtract_offset(intersection, result_offset)] = values
            self._drop_resident_pages()
        assert result is not None
        return result

    def _read_index_select(self, tensor: IndexSelectTensor, slices: _Slices) -> Tensor:
        """Read each increasing, nearly contiguous range of row indices with one slice of the source."""
        row_indices = np.array(tensor.row_indices[slices[0]])
        row_strides = np.diff(row_indices)
        range_starts = np.flatnonzero((row_strides < 1) | (row_strides > _MAX_ROW_STRIDE)) + 1
        result = _allocate_result(tensor, slices)
        row_offset = 0
        for indices in np.split(row_indices, range_starts):
            source_rows = slice(int(indices[0]), int(indices[-1]) + 1)
            source = self._evaluate_tensor(tensor.source, (source_rows, *slices[1:]))
            destination = result[row_offset : row_offset + len(indices)]
            torch.index_select(source, 0, torch.from_numpy(indices - source_rows.start), out=destination)
            row_offset += len(indices)
            self._drop_resident_pages()
        return result

    def _read_deepspeed_int8(self, tensor: DeepSpeedInt8Tensor, rows: slice, columns: slice) -> Tensor:
        rows_per_group = tensor.shape[0] // tensor.scales.shape[0]
        row_scales = self._get_view(tensor.scales)[torch.arange(rows.start, rows.stop) // rows_per_group]
        result = _allocate_result(tensor, (rows, columns))
        result.copy_(self._evaluate_tensor(tensor.qweight, (rows, columns)))
        return result.mul_(row_scales[:, None])

    def _read_hadamard_int8(self, tensor: HadamardInt8Tensor, rows: slice, columns: slice) -> Tensor:
        group_size = tensor.group_size
        alignment = math.lcm(HADAMARD_BLOCK_SIZE, group_size or 1)  # dequantization needs complete blocks and groups
        start = columns.start // alignment * alignment
        stop = math.ceil(columns.stop / alignment) * alignment
        groups = slice(start // group_size, stop // group_size) if group_size else slice(None)
        scales = self._get_view(tensor.scales)[rows, groups]
        qweight = self._get_view(tensor.qweight)[rows, start:stop]
        result = _allocate_result(tensor, (rows, slice(0, qweight.shape[1])))
        rows_per_chunk = math.ceil(_MAX_HEAP_ELEMENTS / qweight.shape[1])
        for row_offset in range(0, len(result), rows_per_chunk):
            chunk_rows = slice(row_offset, row_offset + rows_per_chunk)
            result[chunk_rows] = dequantize_matrix(qweight[chunk_rows], scales[chunk_rows], group_size)
        if tensor.outlier_weights:
            outlier_weights = self._get_view(tensor.outlier_weights)[rows]
            for index, column in enumerate(tensor.outlier_columns):
                if columns.start <= column < columns.stop:
                    result[:, column - start] = outlier_weights[:, index]
        return result[:, columns.start - start : columns.stop - start]

    def _read_lora_merged(self, tensor: LoraMergedTensor, rows: slice, columns: slice) -> Tensor:
        rank_slice = slice(0, tensor.left_factor.shape[1])
        left_factor = self._evaluate_tensor(tensor.left_factor, (rows, rank_slice))
        right_factor = self._evaluate_tensor(tensor.right_factor, (rank_slice, columns))
        result = _allocate_result(tensor, (rows, columns))
        result.copy_(self._evaluate_tensor(tensor.base, (rows, columns)))
        return result.addmm_(left_factor.float(), right_factor.float(), alpha=tensor.scaling)

    def _get_view(self, tensor: FileTensor) -> Tensor:
        self._monitor.check_file(tensor.file)  # accessing the mapping of a truncated file raises SIGBUS
        self._accessed_files.add(tensor.file)
        storage = torch.frombuffer(
            self._get_mapping(tensor.file),
            dtype=getattr(torch, tensor.dtype),
            count=tensor.span_elements,
            offset=tensor.byte_offset,
        )
        return storage.as_strided(tensor.shape, tensor.strides)

    def _drop_resident_pages(self) -> None:
        for file in self._accessed_files:
            self._get_mapping(file).madvise(mmap.MADV_DONTNEED)

    def _get_mapping(self, file: WeightFile) -> mmap.mmap:
        if file not in self._mappings:
            self._mappings[file] = mmap.mmap(self._monitor.open_file(file), file.size_bytes, access=mmap.ACCESS_READ)
        return self._mappings[file]


def _allocate_result(tensor: LazyTensor, slices: _Slices) -> Tensor:
    """Large results bypass the heap, where long-lived small allocations would keep their freed pages resident."""
    shape = [max(index.stop - index.start, 0) for index in slices]
    dtype = getattr(torch, tensor.dtype)
    return allocate_mmap(shape, dtype) if math.prod(shape) > _MAX_HEAP_ELEMENTS else torch.empty(shape, dtype=dtype)


def _subtract_offset(slices: _Slices, offset: tuple[int, ...]) -> _Slices:
    return tuple(slice(index.start - start, index.stop - start) for index, start in zip(slices, offset, strict=True))
