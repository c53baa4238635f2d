"""The implementations of attention on a GPU, among which kernel selection chooses.

Prefill tiles run first, then decode tiles, each through its own choice of `candidate(AttentionCall)`.
"""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import triton
from torch import Tensor

from orchestrator.forward_batch import AttentionMetadata
from orchestrator.kernels.cuda import attention
from orchestrator.kernels.cuda.attention_tiles import MAX_KV_SPLITS, TileColumn, TilePlan, TileSizes
from orchestrator.kernels.cuda.device import (
    MAX_REGISTERS,
    copy_array_to_device,
    count_multiprocessors,
    translate_resource_errors,
)
from orchestrator.kernels.interface import AttentionConfig
from orchestrator.kernels.selection import Kernel

_MIN_DOT_SIZE = 16
_DECODE_PROGRAMS_PER_MULTIPROCESSOR = 4
_KEY_TILE_BYTES = 16 << 10
_MAX_FLASH_HEAD_DIM = 256


class UncachedPrefills(NamedTuple):
    """The last segments of a step, if their keys are all in the step itself, so that no block table is needed."""

    first_token: int
    cumulative_lengths: Tensor  # [segments + 1], int32
    max_length: int
    other_prefill_tiles: Tensor


class DeviceTiles(NamedTuple):
    decode_tiles: Tensor
    prefill_tiles: Tensor
    split_count: int
    block_tables: Tensor
    host_metadata: AttentionMetadata  # for the reference, if no candidate passes its self-check
    uncached_prefills: UncachedPrefills | None = None


class AttentionCall(NamedTuple):
    qkv: Tensor
    config: AttentionConfig
    tiles: DeviceTiles
    kv_cache: Tensor
    causal: bool
    position_bias: Tensor | None
    out: Tensor
    prefix_logsumexp: Tensor  # [tokens, heads]: from prefill tiles to the decode tiles that continue them


class AttentionLaunchConfig(NamedTuple):
    key_tile_factor: float  # of the default number of keys in one iteration
    num_warps: int
    num_stages: int


# The first of each is the default: it spills no register, and fits the shared memory of every GPU from sm_80 on.
_DECODE_CONFIGS = (AttentionLaunchConfig(1, 4, 3), AttentionLaunchConfig(0.5, 2, 3), AttentionLaunchConfig(1, 4, 2))
_PREFILL_CONFIGS = (AttentionLaunchConfig(0.25, 8, 3), AttentionLaunchConfig(1, 8, 3), AttentionLaunchConfig(2, 8, 3))
_FLASH_FALLBACK_CONFIG = AttentionLaunchConfig(1, 8, 2)


def pad_head_dim(config: AttentionConfig) -> int:
    return max(triton.next_power_of_2(config.head_dim), _MIN_DOT_SIZE)


def _count_tile_rows(config: AttentionConfig, kv_cache: Tensor, is_prefill: bool) -> int:
    is_wide = kv_cache.itemsize == 4 or config.head_dim > 128
    rows = (32 if is_wide else 128) if is_prefill else _MIN_DOT_SIZE
    return max(triton.next_power_of_2(config.num_queries_per_kv), rows)


def get_tile_sizes(config: AttentionConfig, kv_cache: Tensor) -> TileSizes:
    program_count = _DECODE_PROGRAMS_PER_MULTIPROCESSOR * count_multiprocessors(kv_cache.device)
    return TileSizes(
        decode_queries=_count_tile_rows(config, kv_cache, is_prefill=False) // config.num_queries_per_kv,
        prefill_queries=_count_tile_rows(config, kv_cache, is_prefill=True) // config.num_queries_per_kv,
        min_decode_tiles=triton.cdiv(program_count, config.num_kv_heads),
    )


def find_uncached_prefills(
    metadata: AttentionMetadata, plan: TilePlan, sizes: TileSizes, device: torch.device
) -> UncachedPrefills | None:
    is_uncached = (metadata.query_lens == metadata.seq_lens) & (metadata.query_lens > sizes.decode_queries)
    if not is_uncached[-1]:
        return None
    first_segment = 0 if is_uncached.all() else np.flatnonzero(~is_uncached)[-1] + 1
    first_token = int(metadata.query_start_loc[first_segment])
    lengths = metadata.query_lens[first_segment:]
    other_tiles = plan.prefill_tiles[plan.prefill_tiles[:, TileColumn.QUERY_START] < first_token]
    return UncachedPrefills(
        first_token,
        copy_array_to_device(np.cumsum([0, *lengths], dtype=np.int32), device),
        int(lengths.max()),
        copy_array_to_device(other_tiles, device),
    )


def list_decode_candidates() -> dict[str, Kernel]:
    return {_name_config("decode", config): partial(run_decode_tiles, config) for config in _DECODE_CONFIGS}


def list_prefill_candidates(call: AttentionCall) -> dict[str, Kernel]:
    candidates: dict[str, Kernel] = {
        _name_config("prefill", config): partial(run_prefill_tiles, config) for config in _PREFILL_CONFIGS
    }
    has_plain_mask = call.causal and call.position_bias is None and not call.config.sliding_window
    has_whole_groups = call.config.num_heads == call.config.num_kv_heads * call.config.num_queries_per_kv
    has_flash_head_dim = call.config.head_dim % 8 == 0 and call.config.head_dim <= _MAX_FLASH_HEAD_DIM
    if call.qkv.is_cuda and call.kv_cache.itemsize == 2 and has_plain_mask and has_whole_groups and has_flash_head_dim:
        candidates["flash_attention"] = run_flash_attention
    return candidates


def _name_config(kind: str, config: AttentionLaunchConfig) -> str:
    return "triton_{}_keys{}_warps{}_stages{}".format(kind, *config)


def run_prefill_tiles(launch_config: AttentionLaunchConfig, call: AttentionCall) -> None:
    _launch_attention(launch_config, call, call.tiles.prefill_tiles, is_prefill=True)


def run_decode_tiles(launch_config: AttentionLaunchConfig, call: AttentionCall) -> None:
    tiles = call.tiles.decode_tiles
    split_count = call.tiles.split_count
    if split_count == 1:
        _launch_attention(launch_config, call, tiles, is_prefill=False)
        return
    config = call.config
    token_count = call.qkv.shape[0]
    logsumexp = call.prefix_logsumexp.new_empty((split_count, token_count, config.num_heads))
    outputs = logsumexp.new_empty((*logsumexp.shape, config.head_dim))
    _launch_attention(launch_config, call, tiles, False, outputs, logsumexp)
    attention.merge_kv_splits[tiles.shape[0], config.num_heads](
        outputs, logsumexp, token_count, split_count, tiles, call.out, call.out.stride(0), config.head_dim,
        pad_head_dim(config), MAX_KV_SPLITS,
    )  # fmt: skip


def run_flash_attention(call: AttentionCall) -> None:
    """Use PyTorch's variable-length FlashAttention for uncached prefills, and the paged kernel for other tiles."""
    uncached = call.tiles.uncached_prefills
    other_tiles = uncached.other_prefill_tiles if uncached else call.tiles.prefill_tiles
    if other_tiles.shape[0]:
        _launch_attention(_FLASH_FALLBACK_CONFIG, call, other_tiles, is_prefill=True)
    if uncached is None:
        return
    config = call.config
    heads = call.qkv[uncached.first_token :].unflatten(1, (-1, config.head_dim))
    queries, keys, values = heads.split([config.num_heads, config.num_kv_heads, config.num_kv_heads], dim=1)
    outputs = torch.ops.aten._flash_attention_forward(
        queries, keys, values, uncached.cumulative_lengths, uncached.cumulative_lengths, uncached.max_length,
        uncached.max_length, dropout_p=0.0, is_causal=call.causal, return_debug_mask=False, scale=config.scale,
    )[0]  # fmt: skip
    call.out[uncached.first_token :] = outputs.flatten(1)


def _launch_attention(
    launch_config: AttentionLaunchConfig,
    call: AttentionCall,
    tiles: Tensor,
    is_prefill: bool,
    partial_outputs: Tensor | None = None,
    partial_logsumexp: Tensor | None = None,
) -> None:
    config = call.config
    kv_cache = call.kv_cache
    padded_dim = pad_head_dim(config)
    default_keys = _KEY_TILE_BYTES // (max(padded_dim, 128) * max(kv_cache.itemsize, 2))
    if kv_cache.itemsize == 4:
        default_keys //= 2  # a float32 dot product uses no tensor core, and needs more registers
    grid = tiles.shape[0] * config.num_kv_heads, 1 if partial_outputs is None else partial_outputs.shape[0]
    with translate_resource_errors():
        attention.compute_attention[grid](
            call.qkv, call.qkv.stride(0), call.out, call.out.stride(0), call.prefix_logsumexp, partial_outputs,
            partial_logsumexp, call.qkv.shape[0], kv_cache, tiles, call.tiles.block_tables, call.position_bias,
            max_relative_distance=0 if call.position_bias is None else call.position_bias.shape[1] // 2,
            scale=config.scale, IS_PREFILL=is_prefill, CAUSAL=call.causal, WINDOW=config.sliding_window,
            NUM_HEADS=config.num_heads, HEAD_OFFSET=config.head_offset, QUERIES_PER_KV=config.num_queries_per_kv,
            BLOCK_STRIDE=kv_cache.stride(0), PLANE=kv_cache.shape[3], HEAD_DIM=config.head_dim, PADDED_DIM=padded_dim,
            BLOCK_M=_count_tile_rows(config, kv_cache, is_prefill),
            BLOCK_N=max(int(default_keys * launch_config.key_tile_factor), _MIN_DOT_SIZE),
            num_warps=launch_config.num_warps, num_stages=launch_config.num_stages, maxnreg=MAX_REGISTERS,
        )  # fmt: skip
