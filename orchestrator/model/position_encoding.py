"""The position signals that attention takes: RoPE angles, and biases by relative position."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from orchestrator.model.spec import RelativeBias


def compute_cos_sin(frequencies: Tensor, attention_factor: float, positions: Tensor) -> Tensor:
    """Return [tokens, 2 * frequencies]: the cosines, then the sines."""
    angles = positions[:, None] * frequencies
    cos_sin = torch.cat([angles.cos(), angles.sin()], dim=1)
    return cos_sin if attention_factor == 1 else cos_sin.mul_(attention_factor)


def build_relative_position_bias(table: Tensor, bias: RelativeBias, causal: bool, max_relative_distance: int) -> Tensor:
    """Expand T5's `table` [buckets, heads] to [heads, 2 * max_relative_distance + 1], by key minus query position."""
    relative_positions = torch.arange(-max_relative_distance, max_relative_distance + 1)
    bucket_count = bias.buckets if causal else bias.buckets // 2
    distances = (-relative_positions).clamp(min=0) if causal else relative_positions.abs()
    exact_count = bucket_count // 2  # short distances have a bucket each, and long ones share on a log scale
    log_ratios = torch.log(distances.clamp(min=exact_count) / exact_count) / math.log(bias.max_distance / exact_count)
    log_buckets = exact_count + (log_ratios * (bucket_count - exact_count)).long()
    buckets = torch.where(distances < exact_count, distances, log_buckets.clamp(max=bucket_count - 1))
    if not causal:
        buckets += bucket_count * (relative_positions > 0)
    return table[buckets].T.contiguous()


def build_alibi_bias(num_heads: int, head_range: range, max_relative_distance: int) -> Tensor:
    """The slopes fall geometrically over the largest power of two of heads. Further heads take those in between."""
    base_count = 1 << num_heads.bit_length() - 1
    exponents = torch.tensor([head + 1 if head < base_count else head - base_count + 0.5 for head in head_range])
    slopes = 2 ** (-8 * exponents[:, None] / base_count)
    return slopes * torch.arange(-max_relative_distance, max_relative_distance + 1)
