"""The arithmetic of int8 quantization, which is the same on every device.

Weights and activations are both rotated by a Hadamard matrix, in blocks of HADAMARD_BLOCK_SIZE features. The rotation
preserves their product and spreads each outlier over its block, so that one scale per row is enough.

The rounding error of an output is still proportional to the token's norm. In some tokens, usually a text's first, one
feature is hundreds of times larger than the others, and its error exceeds their whole contribution. Such features
bypass int8: see `select_outlier_columns` and `split_outliers`.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from orchestrator.kernels.interface import ArgmaxResult, ChannelStats, Linear
from orchestrator.kernels.quantization_layout import (
    HADAMARD_BLOCK_SIZE,
    INT8_MAX,
    OUTLIER_ENERGY_FRACTION,
    count_outlier_columns,
)


@cache
def get_hadamard_matrix(device: torch.device) -> Tensor:
    """Return the orthonormal Hadamard matrix of order HADAMARD_BLOCK_SIZE, which is its own inverse."""
    matrix = torch.ones(1, 1)
    while len(matrix) < HADAMARD_BLOCK_SIZE:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return (matrix / HADAMARD_BLOCK_SIZE**0.5).to(device)


def apply_hadamard(matrix: Tensor) -> Tensor:
    """Rotate `matrix` [rows, in_features] to float32 [rows, padded in_features]."""
    matrix = _pad_columns(matrix, HADAMARD_BLOCK_SIZE)
    blocks = matrix.float().reshape(-1, HADAMARD_BLOCK_SIZE)
    return (blocks @ get_hadamard_matrix(matrix.device)).view(matrix.shape)


def quantize_matrix(matrix: Tensor, group_size: int | None = None) -> tuple[Tensor, Tensor]:
    """Rotate and quantize `matrix`. Return int8 values [rows, padded in_features] and float32 scales [rows, groups]."""
    return quantize_rotated(apply_hadamard(matrix), group_size)


def quantize_rotated(rotated: Tensor, group_size: int | None) -> tuple[Tensor, Tensor]:
    """Like `quantize_matrix`, for the result of `apply_hadamard`, which it overwrites."""
    groups = _split_groups(rotated, group_size)
    scales = torch.maximum(groups.amax(2), -groups.amin(2)).clamp_(min=1e-30) / INT8_MAX
    rounded = groups.div_(scales[..., None]).round_().flatten(1)
    return rounded[:, : rotated.shape[1]].to(torch.int8), scales


def dequantize_matrix(qweight: Tensor, scales: Tensor, group_size: int | None = None) -> Tensor:
    """Return float32 [rows, padded in_features]. Quantizing all of its columns again reproduces `qweight`."""
    return apply_hadamard(apply_scales(qweight, scales, group_size))


def apply_scales(qweight: Tensor, scales: Tensor, group_size: int | None) -> Tensor:
    """Dequantize without undoing the rotation."""
    return (_split_groups(qweight, group_size) * scales[..., None]).flatten(1)[:, : qweight.shape[1]]


def select_outlier_columns(weight_chunks: Iterable[Tensor]) -> tuple[int, ...]:
    """Return the input columns that are most likely to receive outlier activations, in ascending order.

    Training pairs such a feature with a few unusually large weights, often in a column that is otherwise small. The
    columns are therefore ranked by their largest weight times its ratio to their norm, which needs no calibration data.

    Args:
        weight_chunks: [rows, in_features] tensors that together cover the matrix. There must be at least one.
    """
    max_squares = torch.tensor(0.0)
    squared_norms = torch.tensor(0.0)
    for chunk in weight_chunks:
        squares = chunk.float().square()
        max_squares = torch.maximum(max_squares, squares.amax(0))
        squared_norms = squared_norms + squares.sum(0)
    scores = max_squares / squared_norms.sqrt().clamp(min=1e-30)
    columns = scores.topk(count_outlier_columns(len(scores))).indices
    return tuple(sorted(columns.tolist()))


def split_outliers(x: Tensor, outlier_columns: Tensor) -> tuple[Tensor, Tensor]:
    """Split `x` [tokens, in_features] into the part to quantize, and outliers [tokens, len(outlier_columns)].

    A token that `outlier_columns` dominate has those features moved to the outliers. Other tokens' outliers are zero.
    """
    candidates = x[:, outlier_columns]
    threshold = OUTLIER_ENERGY_FRACTION * x.square().sum(1, keepdim=True)
    outliers = torch.where(candidates.square().sum(1, keepdim=True) > threshold, candidates, 0)
    return x.index_copy(1, outlier_columns, candidates - outliers), outliers


def _pad_columns(matrix: Tensor, multiple: int) -> Tensor:
    padding = -matrix.shape[1] % multiple
    return functional.pad(matrix, (0, padding)) if padding else matrix


def _split_groups(matrix: Tensor, group_size: int | None) -> Tensor:
    """Reshape [rows, columns] to [rows, groups, group_size], zero-padding the last group."""
    column_count = matrix.shape[1]
    group_size = min(group_size or column_count, column_count)
    return _pad_columns(matrix, group_size).unflatten(1, (-1, group_size))


class SmoothedInt8Linear(Linear):
    """An int8 embedding or LM head that stores (weight - mean) / std, with statistics per input channel.

    Final hidden states are very large in the channels where the head is nearly constant, and would dominate the
    activation scale. So the mean's product is computed in float, and the activations are multiplied by std.
    """

    def __init__(self, quantized: Linear, stats: ChannelStats) -> None:
        self._quantized = quantized
        self._stats = stats

    def smooth_weight(self, weight: Tensor) -> Tensor:
        return (weight.to(self._stats.mean.device) - self._stats.mean).div_(self._stats.std)

    def smooth_activations(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the int8 layer's input [tokens, in_features], and the mean's product [tokens] as its token bias."""
        return x * self._stats.std, (x * self._stats.mean).sum(1)

    def load_weight(self, start: int, weight: Tensor, bias: Tensor | None, gate_up_index: int = 0) -> None:
        self._quantized.load_weight(start, self.smooth_weight(weight), bias, gate_up_index)

    def __call__(self, x: Tensor, out: Tensor, add: bool = False, token_bias: Tensor | None = None) -> None:
        smoothed_x, mean_bias = self.smooth_activations(x)
        self._quantized(smoothed_x, out, add, mean_bias)

    def compute_argmax(self, x: Tensor, token_bias: Tensor | None = None) -> ArgmaxResult | None:
        return self._quantized.compute_argmax(*self.smooth_activations(x)) if x.is_cpu else None

    def gather_embeddings(self, token_ids: Tensor) -> Tensor:
        return torch.addcmul(self._stats.mean, self._quantized.gather_embeddings(token_ids), self._stats.std)
