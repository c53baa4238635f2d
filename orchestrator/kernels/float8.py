"""The 8-bit formats with one scale for each row: float8 weights and activations, and the quantized KV cache.

In a quantized KV cache, the KV_BLOCK_SIZE vectors of one head in one block are followed by their float32 scales.
"""

from __future__ import annotations

import torch
from torch import Tensor

from orchestrator.forward_batch import KV_BLOCK_SIZE
from orchestrator.kernels.interface import FLOAT8, FLOAT8_MAX
from orchestrator.kernels.quantization_layout import INT8_MAX

MIN_MAGNITUDE = 1e-30


def get_max_value(dtype: torch.dtype) -> float:
    return FLOAT8_MAX if dtype == FLOAT8 else INT8_MAX


def quantize_rows(matrix: Tensor, dtype: torch.dtype = FLOAT8) -> tuple[Tensor, Tensor]:
    """Return the values [..., features] in `dtype`, and the float32 scales [..., 1] that restore `matrix`."""
    matrix = matrix.float()
    scales = matrix.abs().amax(-1, keepdim=True).clamp_(min=MIN_MAGNITUDE) / get_max_value(dtype)
    values = matrix / scales
    return (values if dtype == FLOAT8 else values.round_()).to(dtype), scales


def split_kv_cache(kv_cache: Tensor, head_dim: int) -> tuple[Tensor, Tensor | None]:
    """Return views of the values [blocks, kv_heads, 2, KV_BLOCK_SIZE, head_dim] and of any scales [..., 1]."""
    value_count = KV_BLOCK_SIZE * head_dim
    values = kv_cache[..., :value_count].unflatten(-1, (KV_BLOCK_SIZE, head_dim))
    if kv_cache.itemsize > 1:
        return values, None
    return values, kv_cache[..., value_count:].view(torch.float32)[..., None]
