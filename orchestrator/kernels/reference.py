"""The kernels in plain PyTorch: the reference of all other back ends, and the fallback where those cannot run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from orchestrator.forward_batch import KV_BLOCK_SIZE, AttentionMetadata, SamplingRow, count_blocks
from orchestrator.kernels.float8 import quantize_rows, split_kv_cache
from orchestrator.kernels.interface import (
    FLOAT8,
    SPLITMIX_INCREMENT,
    SPLITMIX_MULTIPLIER_1,
    SPLITMIX_MULTIPLIER_2,
    AttentionConfig,
    Kernels,
    Linear,
    LinearShape,
    RopeInputs,
)
from orchestrator.kernels.quantization_layout import count_scale_groups, pad_in_features
from orchestrator.kernels.quantize import apply_scales, dequantize_matrix, quantize_matrix, split_outliers

_ACTIVATION_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "relu": functional.relu,
    "silu": functional.silu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "gelu": functional.gelu,
    "tanh": torch.tanh,
}
_STRIP_ELEMENTS = 1 << 22  # weights that are converted to float32 at once


class ReferenceLinear(Linear):
    """`weight` is [1 or 2, out_features, in_features]; with 2, the gate projection comes first."""

    def __init__(self, shape: LinearShape, device: torch.device, on_host: bool = False) -> None:
        self.shape = shape
        self.device = device
        self.is_int8 = shape.dtype == torch.int8
        self.is_float8 = shape.dtype == FLOAT8
        self.has_bias = False
        channels = (2 if shape.gated else 1, shape.out_features)
        in_features = pad_in_features(shape.in_features) if self.is_int8 else shape.in_features
        placement: dict[str, Any] = {"pin_memory": device.type == "cuda"} if on_host else {"device": device}
        self.weight = torch.empty(*channels, in_features, dtype=shape.dtype, **placement)
        group_count = count_scale_groups(shape.in_features, shape.group_size) if self.is_int8 else int(self.is_float8)
        self.scales = torch.zeros(*channels, group_count, device=device)
        self.bias = torch.zeros(channels, device=device)
        self.outlier_columns = torch.tensor(shape.outlier_columns, dtype=torch.int64, device=device)
        self.outlier_weight = torch.zeros(*channels, len(shape.outlier_columns), dtype=torch.bfloat16, device=device)

    def load_weight(self, start: int, weight: Tensor, bias: Tensor | None, gate_up_index: int = 0) -> None:
        channels = gate_up_index, slice(start, start + len(weight))
        if self.is_int8:
            weight = weight.to(self.device)
            self.outlier_weight[channels] = weight[:, self.outlier_columns].bfloat16()
            weight, self.scales[channels] = quantize_matrix(weight, self.shape.group_size)
        elif self.is_float8:
            weight, self.scales[channels] = quantize_rows(weight.to(self.device))
        self.weight[channels].copy_(weight)
        if bias is not None:
            self.bias[channels].copy_(bias)
            self.has_bias = True

    def __call__(self, x: Tensor, out: Tensor, add: bool = False, token_bias: Tensor | None = None) -> None:
        result = self.compute_reference(self.weight, x, token_bias)
        out.copy_(out + result if add else result)

    def compute_reference(self, weight: Tensor, x: Tensor, token_bias: Tensor | None) -> Tensor:
        """Return [tokens, out_features] in float32. `weight` is this layer's, on the device of `x`."""
        x = x.float()
        if self.is_int8:
            x, outliers = split_outliers(x, self.outlier_columns)
            x = apply_scales(*quantize_matrix(x), None)
        elif self.is_float8:
            values, scales = quantize_rows(x)
            x = values.float() * scales
        projections = [
            self._compute_projection(x, *operands) for operands in zip(weight, self.scales, self.bias, strict=True)
        ]
        if self.shape.outlier_columns:
            for projection, outlier_weight in zip(projections, self.outlier_weight, strict=True):
                projection += outliers @ outlier_weight.float().T
        if token_bias is not None:
            projections[0] += token_bias[:, None]
        result = _ACTIVATION_FUNCTIONS[self.shape.activation](projections[0])
        return result * projections[1] if self.shape.gated else result

    def _compute_projection(self, x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor) -> Tensor:
        channel_count = max(_STRIP_ELEMENTS // weight.shape[1], 1)
        outputs = []
        for strip, strip_scales in zip(weight.split(channel_count), scales.split(channel_count), strict=True):
            if self.is_int8:
                strip = apply_scales(strip, strip_scales, self.shape.group_size)
            elif self.is_float8:
                strip = strip.float() * strip_scales
            outputs.append(x @ strip.float().T)
        return torch.cat(outputs, dim=1) + bias

    def gather_embeddings(self, token_ids: Tensor) -> Tensor:
        rows = self.weight[0].index_select(0, token_ids).to(self.device)
        if not self.is_int8:
            return rows
        return dequantize_matrix(rows, self.scales[0, token_ids], self.shape.group_size)[:, : self.shape.in_features]


class ReferenceKernels(Kernels):
    """Its operations run on the device of their arguments."""

    def allocate_tensor(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype)

    def create_linear(self, shape: LinearShape, transient: bool = False) -> Linear:
        return ReferenceLinear(shape, self.device)

    def apply_norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float, out: Tensor) -> None:
        if bias is None:
            out.copy_(functional.rms_norm(x.float(), weight.shape, weight, epsilon))
        else:
            out.copy_(functional.layer_norm(x.float(), weight.shape, weight, bias, epsilon))

    def write_kv_cache(
        self, qkv: Tensor, config: AttentionConfig, slot_mapping: Any, kv_cache: Tensor, rope: RopeInputs | None = None
    ) -> None:
        if rope:
            _apply_rope(qkv, config, rope)
        kv = qkv[:, -2 * config.num_kv_heads * config.head_dim :].unflatten(1, (2, config.num_kv_heads, -1))
        kv = kv.transpose(1, 2)  # [tokens, kv_heads, 2, head_dim]
        slots = slot_mapping // KV_BLOCK_SIZE, slice(None), slice(None), slot_mapping % KV_BLOCK_SIZE
        values, scales = split_kv_cache(kv_cache, config.head_dim)
        if scales is None:
            max_value = torch.finfo(kv_cache.dtype).max
            values[slots] = kv.float().clamp(-max_value, max_value).to(kv_cache.dtype)
        else:
            quantized, scales[slots] = quantize_rows(kv, kv_cache.dtype)
            values.view(torch.int8)[slots] = quantized.view(torch.int8)

    def compute_paged_attention(
        self,
        qkv: Tensor,
        config: AttentionConfig,
        metadata: AttentionMetadata,
        kv_cache: Tensor,
        causal: bool,
        position_bias: Tensor | None,
        out: Tensor,
    ) -> None:
        kv_heads = (torch.arange(config.num_heads, device=qkv.device) + config.head_offset) // config.num_queries_per_kv
        segments = (metadata.query_start_loc, metadata.query_lens, metadata.seq_lens, metadata.block_table_offsets)
        for query_start, query_len, seq_len, offset in np.column_stack(segments).tolist():
            block_table = metadata.block_tables[offset : offset + count_blocks(seq_len)].tolist()
            blocks = read_kv_blocks(kv_cache, block_table, config.head_dim)[:, kv_heads]
            keys, values = blocks.permute(2, 1, 0, 3, 4).flatten(2, 3)[:, :, :seq_len]  # [heads, keys, head_dim]
            tokens = slice(query_start, query_start + query_len)
            queries = qkv[tokens, : config.num_heads * config.head_dim].float().unflatten(1, (-1, config.head_dim))
            scores = queries.transpose(0, 1) @ keys.mT * config.scale  # [heads, queries, keys]
            key_positions = torch.arange(seq_len, device=qkv.device)
            distances = key_positions - torch.arange(seq_len - query_len, seq_len, device=qkv.device)[:, None]
            if position_bias is not None:
                scores += position_bias[:, distances + position_bias.shape[1] // 2]
            if causal:
                scores.masked_fill_(distances > 0, -torch.inf)
            if config.sliding_window:
                scores.masked_fill_(distances <= -config.sliding_window, -torch.inf)
            out[tokens] = (scores.softmax(-1) @ values).transpose(0, 1).flatten(1)

    def compute_logsumexp(self, logits: Tensor) -> Tensor:
        return logits.logsumexp(-1)

    def sample_top_k(
        self, logits: Tensor, params: NDArray[np.float64] | None, count: int, token_ids: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        rows = [SamplingRow()] * len(logits) if params is None else map(SamplingRow._make, params.tolist())
        if token_ids is None:
            token_ids = torch.arange(logits.shape[1]).expand(logits.shape)
        keys = torch.stack(list(map(_compute_ranking_keys, logits.cpu().double(), token_ids.cpu(), rows)))
        keys, columns = functional.pad(keys, (0, count), value=-torch.inf).topk(count)
        columns.masked_fill_(~(keys > -torch.inf), -1)
        return columns.to(logits.device), keys.to(logits.device)


def read_kv_blocks(kv_cache: Tensor, block_ids: list[int], head_dim: int) -> Tensor:
    """Return [len(block_ids), kv_heads, 2, KV_BLOCK_SIZE, head_dim] in float32."""
    values, scales = split_kv_cache(kv_cache.view(torch.int8)[block_ids].view(kv_cache.dtype), head_dim)
    return values.float() if scales is None else values.float() * scales


def _apply_rope(qkv: Tensor, config: AttentionConfig, rope: RopeInputs) -> None:
    head_counts = [config.num_heads, config.num_kv_heads]
    target = qkv.unflatten(1, (-1, config.head_dim))[:, : sum(head_counts)]  # [tokens, heads, head_dim]
    heads = target.to(torch.float32, copy=True)
    if rope.qk_norm_weights is not None:
        for part, weight in zip(heads.split(head_counts, dim=1), rope.qk_norm_weights, strict=True):
            part.copy_(functional.rms_norm(part, weight.shape, weight, rope.epsilon))
    cos, sin = rope.cos_sin[:, None].chunk(2, dim=-1)
    rotary_features = heads[..., : rope.cos_sin.shape[1]]
    first, second = rotary_features.chunk(2, dim=-1)
    rotary_features.copy_(torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1))
    target.copy_(heads)


def _compute_ranking_keys(logits: Tensor, token_ids: Tensor, row: SamplingRow) -> Tensor:
    if not (logits < torch.inf).all() or not logits.isfinite().any():
        return torch.full_like(logits, -torch.inf)
    if not row.temperature:
        return logits
    scores = logits / row.temperature
    descending = scores.sort(descending=True).values
    if row.top_k:
        descending = descending[descending >= descending[: int(max(row.top_k, row.min_keep))][-1]]
    probabilities = descending.softmax(0)
    is_in_nucleus = probabilities.cumsum(0) - probabilities < row.top_p
    is_allowed = is_in_nucleus & (probabilities >= row.min_p * probabilities[0])
    threshold = descending[: max(int(is_allowed.sum()), int(row.min_keep))][-1]
    bits = np.uint64(row.seed) + (token_ids.numpy().astype(np.uint64) + np.uint64(1)) * SPLITMIX_INCREMENT
    bits = (bits ^ (bits >> np.uint64(30))) * SPLITMIX_MULTIPLIER_1
    bits = (bits ^ (bits >> np.uint64(27))) * SPLITMIX_MULTIPLIER_2
    uniform = torch.from_numpy(((bits >> np.uint64(12)) + 0.5) * 2.0**-52)
    return (scores - (-uniform.log()).log()).masked_fill(scores < threshold, -torch.inf)
