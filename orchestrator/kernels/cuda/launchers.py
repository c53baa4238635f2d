"""Launches the Triton kernels that have no alternative but the reference. The signatures are those of `Kernels`."""

from __future__ import annotations

import numpy as np
import torch
import triton
from numpy.typing import NDArray
from torch import Tensor

from orchestrator.forward_batch import has_filters
from orchestrator.kernels.cuda import norm_rope_cache, sampling
from orchestrator.kernels.cuda.device import copy_array_to_device
from orchestrator.kernels.cuda.quantization import get_token_scales
from orchestrator.kernels.interface import AttentionConfig, RopeInputs

_MAX_ROW_REGISTERS = 128  # the most that a program of 16 warps can have
_HEADS_PER_PROGRAM = 8
_MAX_SAMPLING_BLOCK = 4096
_COPY_STEP_WORDS = 4096
_CHUNK_COLUMNS = 64
_CHUNKS_PER_PROGRAM = 64


def apply_norm(x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float, out: Tensor) -> None:
    token_count, feature_count = x.shape
    padded_features = triton.next_power_of_2(feature_count)
    norm_rope_cache.apply_norm[(token_count,)](
        x, weight, bias, epsilon, out, get_token_scales(out), feature_count, padded_features,
        num_warps=min(max(padded_features // 512, 4), 16), maxnreg=_MAX_ROW_REGISTERS,
    )  # fmt: skip


def write_kv_cache(
    qkv: Tensor, config: AttentionConfig, slot_mapping: Tensor, kv_cache: Tensor, rope: RopeInputs | None = None
) -> None:
    query_heads = qkv.shape[1] // config.head_dim - 2 * config.num_kv_heads
    program_count = triton.cdiv(config.num_kv_heads, _HEADS_PER_PROGRAM)
    if rope:
        program_count += triton.cdiv(query_heads, _HEADS_PER_PROGRAM)
    cos_sin, qk_norm_weights, epsilon = rope or (None, None, 0.0)
    norm_rope_cache.write_kv_cache[qkv.shape[0], program_count](
        qkv, qkv.stride(0), slot_mapping, kv_cache, cos_sin, qk_norm_weights, epsilon, NUM_QUERY_HEADS=query_heads,
        NUM_KV_HEADS=config.num_kv_heads, BLOCK_STRIDE=kv_cache.stride(0), PLANE=kv_cache.shape[3],
        HEAD_DIM=config.head_dim, PADDED_DIM=triton.next_power_of_2(config.head_dim),
        HALF_ROTARY_DIM=0 if cos_sin is None else cos_sin.shape[1] // 2, BLOCK_HEADS=_HEADS_PER_PROGRAM,
    )  # fmt: skip


def copy_blocks(kv_cache: Tensor, blocks_to_copy: NDArray[np.int64]) -> None:
    words = kv_cache.transpose(0, 1).view(torch.int32).flatten(2)  # [layers, blocks, words]
    layer_count, block_count, word_count = words.shape
    norm_rope_cache.copy_blocks[len(blocks_to_copy), layer_count](
        words, copy_array_to_device(blocks_to_copy, words.device), block_count, word_count, _COPY_STEP_WORDS
    )


def _get_row_launch_options(logits: Tensor) -> dict[str, int]:
    block = min(triton.next_power_of_2(logits.shape[1]), _MAX_SAMPLING_BLOCK)
    return {
        "COLUMNS": logits.shape[1],
        "BLOCK": block,
        "num_warps": max(block // 256, 1),
        "maxnreg": _MAX_ROW_REGISTERS,
    }


def compute_logsumexp(logits: Tensor) -> Tensor:
    out = logits.new_empty(logits.shape[0])
    sampling.compute_logsumexp[(logits.shape[0],)](logits, logits.stride(0), out, **_get_row_launch_options(logits))
    return out


def select_top_columns(logits: Tensor, count: int) -> Tensor:
    """The `count` largest logits lie in the `count` chunks with the largest maxima, so one pass over all suffices."""
    row_count, column_count = logits.shape
    chunk_count = triton.cdiv(column_count, _CHUNK_COLUMNS)
    maxima = logits.new_empty(row_count, chunk_count)
    sampling.compute_chunk_maxima[row_count, triton.cdiv(chunk_count, _CHUNKS_PER_PROGRAM)](
        logits, logits.stride(0), maxima, column_count, _CHUNK_COLUMNS, _CHUNKS_PER_PROGRAM
    )
    chunks = maxima.topk(min(count, chunk_count), sorted=False).indices
    columns = (chunks[:, :, None] * _CHUNK_COLUMNS + torch.arange(_CHUNK_COLUMNS, device=logits.device)).flatten(1)
    is_padding = columns >= column_count
    values = logits.gather(1, columns.clamp_(max=column_count - 1))
    # Padding repeats the last column, so it must rank below every real column, also below a banned one.
    values = values.clamp_(min=torch.finfo(values.dtype).min).masked_fill_(is_padding, -torch.inf)
    return columns.gather(1, values.topk(count, sorted=False).indices).sort().values


def sample_top_k(
    logits: Tensor, params: NDArray[np.float64] | None, count: int, token_ids: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    row_count = logits.shape[0]
    columns = logits.new_empty((row_count, count), dtype=torch.int64)
    keys = logits.new_empty((row_count, count), dtype=torch.float64)
    sampling.sample_top_k[(row_count,)](
        logits, logits.stride(0), token_ids, 0 if token_ids is None else token_ids.stride(0),
        None if params is None else copy_array_to_device(params, logits.device), columns, keys, count,
        has_filters(params), **_get_row_launch_options(logits),
    )  # fmt: skip
    return columns, keys
