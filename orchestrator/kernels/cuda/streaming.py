"""Offloaded linear layers: their weights stay in pinned host memory, and are copied to the GPU at each use."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from orchestrator.forward_batch import PREFETCH_BUFFER_BYTES
from orchestrator.kernels.cuda.linear import CudaLinear
from orchestrator.kernels.interface import Linear, LinearShape
from orchestrator.kernels.quantization_layout import pad_in_features
from orchestrator.kernels.selection import KernelSelector

_CHANNEL_ALIGNMENT = 64


class WeightPrefetcher:
    """While a GEMM reads one of two device buffers, a second stream fills the other with the next part."""

    def __init__(self, selector: KernelSelector) -> None:
        self.parts: list[CudaLinear] = []
        self._selector = selector
        self._device_module = torch.get_device_module(selector.device)
        self._copy_stream = self._device_module.Stream()
        self._buffers = torch.empty(2, PREFETCH_BUFFER_BYTES, dtype=torch.uint8, device=selector.device)
        self._buffer_index = 0  # of the buffer that is being filled
        self._prefetched_index = -1  # of the part that it receives

    def add_part(self, shape: LinearShape) -> int:
        self.parts.append(CudaLinear(shape, self._selector, on_host=True))
        return len(self.parts) - 1

    def get_weight(self, part_index: int) -> Tensor:
        """Return the part's weight on the device. It is valid until the next call."""
        if self._prefetched_index != part_index:
            self._prefetch_part(part_index)
        self._device_module.current_stream().wait_stream(self._copy_stream)
        weight = self._view_buffer(part_index)
        self._buffer_index ^= 1
        self._prefetch_part((part_index + 1) % len(self.parts))
        return weight

    def _prefetch_part(self, part_index: int) -> None:
        self._copy_stream.wait_stream(self._device_module.current_stream())  # which may still read this buffer
        with self._device_module.stream(self._copy_stream):
            self._view_buffer(part_index).copy_(self.parts[part_index].weight, non_blocking=True)
        self._prefetched_index = part_index

    def _view_buffer(self, part_index: int) -> Tensor:
        weight = self.parts[part_index].weight
        return self._buffers[self._buffer_index, : weight.nbytes].view(weight.dtype).view(weight.shape)


class StreamedLinear(Linear):
    """A layer in parts, each a range of output channels that fits in one of the prefetcher's buffers."""

    def __init__(self, shape: LinearShape, prefetcher: WeightPrefetcher) -> None:
        self.shape = shape
        self._prefetcher = prefetcher
        channel_bytes = pad_in_features(shape.in_features) * shape.dtype.itemsize * (2 if shape.gated else 1)
        part_size = PREFETCH_BUFFER_BYTES // channel_bytes // _CHANNEL_ALIGNMENT * _CHANNEL_ALIGNMENT
        self._part_channels: dict[int, range] = {}
        for start in range(0, shape.out_features, part_size):
            channels = range(start, min(start + part_size, shape.out_features))
            self._part_channels[prefetcher.add_part(replace(shape, out_features=len(channels)))] = channels

    def load_weight(self, start: int, weight: Tensor, bias: Tensor | None, gate_up_index: int = 0) -> None:
        for part_index, channels in self._part_channels.items():
            first = max(channels.start, start)
            stop = min(channels.stop, start + len(weight))
            if first < stop:
                rows = slice(first - start, stop - start)
                part_bias = None if bias is None else bias[rows]
                part = self._prefetcher.parts[part_index]
                part.load_weight(first - channels.start, weight[rows], part_bias, gate_up_index)

    def __call__(self, x: Tensor, out: Tensor, add: bool = False, token_bias: Tensor | None = None) -> None:
        for part_index, channels in self._part_channels.items():
            weight = self._prefetcher.get_weight(part_index)
            part_out = out[:, channels.start : channels.stop]
            self._prefetcher.parts[part_index].run_gemm(weight, x, part_out, add, token_bias)

    def gather_embeddings(self, token_ids: Tensor) -> Tensor:
        embeddings = torch.empty(len(token_ids), self.shape.in_features, device=token_ids.device)
        token_ids = token_ids.cpu()
        for part_index, channels in self._part_channels.items():
            tokens = ((token_ids >= channels.start) & (token_ids < channels.stop)).nonzero()[:, 0]
            if len(tokens):
                part = self._prefetcher.parts[part_index]
                embeddings[tokens] = part.gather_embeddings(token_ids[tokens] - channels.start).float()
        return embeddings
