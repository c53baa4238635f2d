"""Reads a rank's weight slices from the checkpoint: into the device's layout once, or at each use if offloaded."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor

from orchestrator.forward_batch import get_float_dtype
from orchestrator.kernels.interface import ArgmaxResult, ChannelStats, Kernels, Linear, LinearShape, get_torch_dtype
from orchestrator.kernels.quantize import SmoothedInt8Linear, select_outlier_columns
from orchestrator.model.loader.tensor_reader import TensorReader
from orchestrator.model.loader.tensor_resolver import ResolvedTensors
from orchestrator.model.sharding import QUANTIZATION_CHUNK_ELEMENTS, LinearSpec, WeightSlice, iterate_row_chunks

_GPU_CHUNK_ELEMENTS = 1 << 23
_STATISTICS_SAMPLE_COUNT = 32
_STATISTICS_SAMPLE_ROWS = 32


class LinearOp(Protocol):
    def __call__(self, x: Tensor, out: Tensor, add: bool = False) -> None: ...

    def compute_argmax(self, x: Tensor) -> ArgmaxResult | None: ...

    def gather_embeddings(self, token_ids: Tensor) -> Tensor: ...


class WeightLoader:
    def __init__(
        self, checkpoint: ResolvedTensors, kernels: Kernels, dtype: str, group_size: int | None = None
    ) -> None:
        self.reader = TensorReader(checkpoint)
        self.kernels = kernels
        self.float_dtype = get_torch_dtype(get_float_dtype(dtype))
        self._dtype = get_torch_dtype(dtype)
        self._group_size = group_size
        self._last_offloaded: DiskOffloadedLinear | None = None

    def load_vector(self, name: str, columns: range | None = None) -> Tensor:
        """Return a float32 copy of a small tensor, or of some of its columns."""
        tensor = self.reader.read_tensor(name)
        if columns:
            tensor = tensor[..., columns.start : columns.stop]
        copy = tensor.to(self.kernels.device, torch.float32, copy=True)
        self.reader.release_pages(name)
        return copy

    def load_linear(self, spec: LinearSpec, is_offloaded: bool) -> LinearOp:
        """Load a matrix of a transformer layer."""
        shape = self.get_linear_shape(spec, self._dtype)
        if self._dtype == torch.int8 and not (is_offloaded and self.kernels.device.type == "cpu"):
            chunks = (chunk.to(self.kernels.device) for chunk in self.reader.iterate_weight_chunks(spec))
            shape = replace(shape, outlier_columns=select_outlier_columns(chunks))
        linear = self._create_linear(shape, is_offloaded)
        return self._load_all_rows(linear, spec) if linear else self._create_disk_offloaded(spec)

    def load_embedding(self, spec: LinearSpec, is_offloaded: bool, prunes_argmax: bool) -> LinearOp:
        """Load an embedding or an LM head. With float8 layers, these stay in 16 bits."""
        shape = self.get_linear_shape(spec, self._dtype if self._dtype == torch.int8 else self.float_dtype)
        if prunes_argmax:
            head = self.kernels.create_pruned_argmax_head(shape, self._estimate_channel_stats(spec.slices[0]))
            return self._load_all_rows(head, spec, is_quantizing=True)
        linear = self._create_linear(shape, is_offloaded)
        if linear is None:
            return self._create_disk_offloaded(spec)
        if shape.dtype == torch.int8:
            linear = SmoothedInt8Linear(linear, self._estimate_channel_stats(spec.slices[0]))
        return self._load_all_rows(linear, spec)

    def load_replicated(self, specs: dict[str, LinearSpec]) -> dict[str, LinearOp]:
        """Load the small matrices outside the layers, which are never quantized."""
        return {
            role: self._load_all_rows(self.kernels.create_linear(self.get_linear_shape(spec, self.float_dtype)), spec)
            for role, spec in specs.items()
        }

    def get_linear_shape(self, spec: LinearSpec, dtype: torch.dtype) -> LinearShape:
        if spec.needs_fp32_range and dtype == self.kernels.activation_dtype == torch.float16:
            dtype = torch.bfloat16  # as its input, which may exceed float16's range
        return LinearShape(spec.out_features, spec.in_features, dtype, spec.activation, spec.gated, self._group_size)

    def _create_linear(self, shape: LinearShape, is_offloaded: bool) -> Linear | None:
        """Return None for a layer that must stay in its file."""
        return self.kernels.create_streamed_linear(shape) if is_offloaded else self.kernels.create_linear(shape)

    def _create_disk_offloaded(self, spec: LinearSpec) -> LinearOp:
        linear = DiskOffloadedLinear(self, spec)
        if self._last_offloaded:
            self._last_offloaded.next_spec = spec
        self._last_offloaded = linear
        return linear

    def _load_all_rows(self, linear: Linear, spec: LinearSpec, is_quantizing: bool = False) -> Linear:
        for rows in self._iterate_chunks(spec, is_quantizing or self._dtype.itemsize == 1):
            self.load_rows(linear, spec, rows, rows.start)
        return linear

    def _iterate_chunks(self, spec: LinearSpec, is_quantizing: bool) -> Iterator[range]:
        if self.kernels.device.type != "cpu":
            return iterate_row_chunks(spec, _GPU_CHUNK_ELEMENTS)
        return iterate_row_chunks(spec, QUANTIZATION_CHUNK_ELEMENTS) if is_quantizing else iterate_row_chunks(spec)

    def _estimate_channel_stats(self, weight_slice: WeightSlice) -> ChannelStats:
        """Use rows from all over the matrix. Any values would be correct, and good ones make int8 more accurate."""
        row_count, column_count = weight_slice.full_shape
        sums = torch.zeros(column_count)
        squared_sums = torch.zeros(column_count)
        sampled_count = 0
        # Sums of deviations from a rough mean lose fewer digits.
        rough_mean = self.read_rows(weight_slice, slice(0, _STATISTICS_SAMPLE_ROWS)).float().mean(0)
        for start in range(0, row_count, max(row_count // _STATISTICS_SAMPLE_COUNT, _STATISTICS_SAMPLE_ROWS)):
            rows = slice(start, min(start + _STATISTICS_SAMPLE_ROWS, row_count))
            deviations = self.read_rows(weight_slice, rows) - rough_mean
            sums += deviations.sum(0)
            squared_sums += deviations.square().sum(0)
            sampled_count += len(deviations)
            self.reader.release_pages(f"{weight_slice.module}.weight")
        std = (squared_sums / sampled_count - (sums / sampled_count).square()).clamp(min=0).sqrt()
        std = std.clamp(min=float(std.mean()) / 1000 or 1.0)
        return ChannelStats((rough_mean + sums / sampled_count).to(self.kernels.device), std.to(self.kernels.device))

    def load_rows(self, linear: Linear, spec: LinearSpec, rows: range, first_channel: int) -> None:
        """Copy the output `rows` of `spec` into `linear`, from its `first_channel` on."""
        slice_offset = 0
        for slice_index, weight_slice in enumerate(spec.slices):
            start = max(rows.start - slice_offset, 0)
            stop = min(rows.stop - slice_offset, len(weight_slice.rows))
            if start < stop:
                stored_rows = slice(weight_slice.rows.start + start, weight_slice.rows.start + stop)
                bias = self.reader.read_tensor(weight_slice.bias_name, stored_rows) if weight_slice.bias_name else None
                channel = first_channel + slice_offset + start - rows.start
                linear.load_weight(channel, self.read_rows(weight_slice, stored_rows), bias, slice_index * spec.gated)
                # The next rows of a transposed matrix lie in the same pages.
                if not weight_slice.transposed or stop == len(weight_slice.rows):
                    self.reader.release_pages(f"{weight_slice.module}.weight")
            if not spec.gated:
                slice_offset += len(weight_slice.rows)

    def read_rows(self, weight_slice: WeightSlice, rows: slice) -> Tensor:
        """Return `rows` of the whole matrix, in the slice's columns, as [rows, in_features]."""
        name = f"{weight_slice.module}.weight"
        columns = slice(weight_slice.columns.start, weight_slice.columns.stop)
        if weight_slice.transposed:
            return self.reader.read_tensor(name, columns, rows).T
        return self.reader.read_tensor(name, rows, columns)


class DiskOffloadedLinear:
    """A matrix that stays in its file. Each call reads it chunk by chunk, for the whole batch."""

    def __init__(self, loader: WeightLoader, spec: LinearSpec) -> None:
        self._loader = loader
        self._spec = spec
        self.next_spec: LinearSpec | None = None  # of the offloaded matrix that is used next

    def __call__(self, x: Tensor, out: Tensor, add: bool = False) -> None:
        loader = self._loader
        if self.next_spec:
            for module in {weight_slice.module for weight_slice in self.next_spec.slices}:
                loader.reader.prefetch_tensor(f"{module}.weight")
        shape = loader.get_linear_shape(self._spec, loader.float_dtype)
        for rows in iterate_row_chunks(self._spec):
            linear = loader.kernels.create_linear(replace(shape, out_features=len(rows)), transient=True)
            loader.load_rows(linear, self._spec, rows, 0)
            linear(x, out[:, rows.start : rows.stop], add)

    def compute_argmax(self, x: Tensor) -> None:
        return None

    def gather_embeddings(self, token_ids: Tensor) -> Tensor:
        (weight_slice,) = self._spec.slices
        first_row = weight_slice.rows.start
        embeddings = torch.empty(len(token_ids), self._spec.in_features)
        for rows in iterate_row_chunks(self._spec):
            is_in_chunk = (token_ids >= rows.start) & (token_ids < rows.stop)
            if is_in_chunk.any():
                chunk = self._loader.read_rows(weight_slice, slice(first_row + rows.start, first_row + rows.stop))
                chunk_rows = chunk[token_ids[is_in_chunk] - rows.start]
                embeddings[is_in_chunk] = chunk_rows.to(self._loader.float_dtype).float()
                self._loader.reader.release_pages(f"{weight_slice.module}.weight")
        return embeddings
