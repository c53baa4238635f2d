"""Triton kernels and helpers that quantize activations, with one scale for each token."""

from typing import Any
from weakref import WeakKeyDictionary

import torch
import triton
import triton.language as tl
from torch import Tensor

from orchestrator.kernels import float8, interface, quantization_layout

_HADAMARD_SIZE = tl.constexpr(quantization_layout.HADAMARD_BLOCK_SIZE)
_OUTLIER_ENERGY_FRACTION = tl.constexpr(quantization_layout.OUTLIER_ENERGY_FRACTION)
OUTLIER_COLUMN_COUNT = tl.constexpr(quantization_layout.OUTLIER_COLUMN_COUNT)
INT8_MAX = tl.constexpr(quantization_layout.INT8_MAX)
FLOAT8_MAX = tl.constexpr(interface.FLOAT8_MAX)
MIN_MAGNITUDE = tl.constexpr(float8.MIN_MAGNITUDE)
_token_scales: WeakKeyDictionary[torch.UntypedStorage, Tensor] = WeakKeyDictionary()


def get_token_scales(activations: Tensor) -> Tensor | None:
    """Return the scales [tokens] of float8 `activations` [tokens, features], or None for any other dtype.

    The scales belong to the tensor's storage, so the kernel that writes a buffer and the one that reads it find the
    same ones. `activations` must be the leading rows of a contiguous buffer.
    """
    if activations.dtype != interface.FLOAT8:
        return None
    storage = activations.untyped_storage()
    if storage not in _token_scales:
        _token_scales[storage] = torch.empty(storage.nbytes() // activations.shape[1], device=activations.device)
    return _token_scales[storage][: activations.shape[0]]


def read_activations(activations: Tensor, rows: Tensor | slice = slice(None)) -> Tensor:
    """Return `rows` of `activations` in float32, with any token scales applied."""
    scales = get_token_scales(activations)
    if scales is None:
        return activations[rows].float()
    return activations.view(torch.int8)[rows].view(activations.dtype).float() * scales[rows, None]


def write_activations(values: Tensor, out: Tensor) -> None:
    """Copy `values` to `out` with PyTorch, and quantize them if `out` is float8."""
    scales = get_token_scales(out)
    if scales is not None:
        values, row_scales = float8.quantize_rows(values)
        scales.copy_(row_scales[:, 0])
    out.copy_(values)


@triton.jit
def get_magnitudes(values: "Any") -> "Any":
    """NaN becomes infinite, so that a scale carries it: a maximum would drop it."""
    return tl.where(values == values, tl.abs(values), float("inf"))


@triton.jit
def store_token(out: "Any", scales: "Any", values: "Any", mask: "Any") -> None:
    """Store one token's float32 `values`. With `scales`, quantize them to float8."""
    if scales is not None:
        scale = tl.maximum(tl.max(tl.where(mask, get_magnitudes(values), 0.0)), MIN_MAGNITUDE) / FLOAT8_MAX
        tl.store(scales + tl.program_id(0), scale)
        values *= 1 / scale
    tl.store(out, values.to(out.dtype.element_ty), mask)


@triton.jit
def _load_rotated(
    row: "Any", features: "Any", outlier_mask: "Any", has_outliers: "Any", hadamard: "Any", IN_FEATURES: tl.constexpr
) -> "Any":
    values = tl.load(row + features, features < IN_FEATURES, 0.0).to(tl.float32)
    if outlier_mask is not None:
        values = tl.where(
            has_outliers & (tl.load(outlier_mask + features, features < IN_FEATURES, 0) != 0), 0.0, values
        )
    return tl.dot(values, hadamard)


@triton.jit
def quantize_int8(
    x: "Any", x_stride: "Any", hadamard_matrix: "Any", outlier_columns: "Any", outlier_mask: "Any", out: "Any",
    scales: "Any", outliers: "Any", IN_FEATURES: tl.constexpr, PADDED_FEATURES: tl.constexpr, BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    """Quantize one token, BLOCKS Hadamard blocks at a time: one pass finds the scale, and another rounds.

    A token whose energy is mostly in `outlier_columns` moves them to `outliers` [tokens, OUTLIER_COLUMN_COUNT].
    """
    token = tl.program_id(0).to(tl.int64)
    x += token * x_stride
    lanes = tl.arange(0, _HADAMARD_SIZE)
    features = tl.arange(0, BLOCKS)[:, None] * _HADAMARD_SIZE + lanes[None, :]
    has_outliers = False
    if outliers is not None:
        energy = tl.zeros((BLOCKS, _HADAMARD_SIZE), tl.float32)
        for offset in range(0, PADDED_FEATURES, BLOCKS * _HADAMARD_SIZE):
            values = tl.load(x + offset + features, offset + features < IN_FEATURES, 0.0).to(tl.float32)
            energy += values * values
        outlier_lanes = tl.arange(0, OUTLIER_COLUMN_COUNT)
        outlier_values = tl.load(x + tl.load(outlier_columns + outlier_lanes)).to(tl.float32)
        has_outliers = tl.sum(outlier_values * outlier_values) > _OUTLIER_ENERGY_FRACTION * tl.sum(energy)
        tl.store(outliers + token * OUTLIER_COLUMN_COUNT + outlier_lanes, tl.where(has_outliers, outlier_values, 0.0))
    hadamard = tl.load(hadamard_matrix + lanes[:, None] * _HADAMARD_SIZE + lanes[None, :])
    magnitudes = tl.zeros((BLOCKS, _HADAMARD_SIZE), tl.float32)
    for offset in range(0, PADDED_FEATURES, BLOCKS * _HADAMARD_SIZE):
        rotated = _load_rotated(x, offset + features, outlier_mask, has_outliers, hadamard, IN_FEATURES)
        magnitudes = tl.maximum(magnitudes, get_magnitudes(rotated))
    scale = tl.maximum(tl.max(magnitudes), MIN_MAGNITUDE) / INT8_MAX
    for offset in range(0, PADDED_FEATURES, BLOCKS * _HADAMARD_SIZE):
        rotated = _load_rotated(x, offset + features, outlier_mask, has_outliers, hadamard, IN_FEATURES)
        quantized = tl.floor(rotated / scale + 0.5).to(tl.int8)
        tl.store(out + token * PADDED_FEATURES + offset + features, quantized, offset + features < PADDED_FEATURES)
    tl.store(scales + token, scale)
