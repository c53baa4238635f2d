"""Per-token kernels: LayerNorm and RMSNorm, and RoPE fused with the KV cache write."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.extending import overload

from orchestrator.forward_batch import KV_BLOCK_SIZE, MAX_HEAD_DIM
from orchestrator.kernels.cpu.compiler import get_thread_range, jit_entry_point, jit_function, jit_inline, parallel_for
from orchestrator.kernels.cpu.pointers import (
    BFLOAT16_PAIR_TAG,
    FLOAT32_TAG,
    DtypeTag,
    Pointer,
    allocate_on_stack,
    get_pack_factor,
    make_pointer,
    offset_pointer,
)
from orchestrator.kernels.cpu.simd import (
    LANES,
    broadcast_scalar,
    load_masked,
    multiply_add,
    reduce_sum,
    round_to_bfloat16_bits,
    store_converted,
    store_masked,
    store_scalar,
)

_MAX_HEAD_PAIRS = MAX_HEAD_DIM // 2


class _NormArgs(NamedTuple):
    size: int
    weight: Pointer  # [size]
    bias_address: int  # of [size] floats for LayerNorm, or 0 for RMSNorm
    epsilon: float


class _CacheWriteArgs(NamedTuple):
    keys: Pointer  # in [tokens, queries + keys + values], at the first token's keys
    token_stride: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    cos_sin: Pointer  # [tokens, rotary_dim]
    rotary_dim: int
    qk_norm_weights_address: int  # of [2, head_dim] floats, or 0
    epsilon: float
    kv_cache: Pointer
    block_stride: int


@jit_function
def _normalize_row(x: Pointer, norm: _NormArgs, output: Pointer) -> None:
    size = norm.size
    lane_sums = broadcast_scalar(0.0)
    if norm.bias_address:
        for offset in range(0, size, LANES):
            lane_sums = lane_sums + load_masked(x, offset, size - offset, 0.0)
    mean = reduce_sum(lane_sums) / size
    squares = broadcast_scalar(0.0)
    for offset in range(0, size, LANES):
        deviation = load_masked(x, offset, size - offset, mean) - mean
        squares = multiply_add(deviation, deviation, squares)
    inverse_std = 1 / np.sqrt(reduce_sum(squares) / size + norm.epsilon)
    for offset in range(0, size, LANES):
        count = size - offset
        vector = (load_masked(x, offset, count, 0.0) - mean) * inverse_std
        vector = vector * load_masked(norm.weight, offset, count, 0.0)
        if norm.bias_address:
            vector = vector + load_masked(make_pointer(norm.bias_address, FLOAT32_TAG), offset, count, 0.0)
        store_masked(output, offset, count, vector)


@jit_function
def _norm_thread_main(
    thread_index: int, thread_count: int, x: Pointer, token_count: int, norm: _NormArgs, output: Pointer
) -> None:
    start, stop = get_thread_range(thread_index, thread_count, token_count)
    for token in range(start, stop):
        _normalize_row(offset_pointer(x, token * norm.size), norm, offset_pointer(output, token * norm.size))


@jit_entry_point
def apply_norm(
    thread_count: int,
    x_address: int,
    token_count: int,
    hidden_size: int,
    weight_address: int,
    bias_address: int,
    epsilon: float,
    output_address: int,
) -> None:
    """Apply LayerNorm to the contiguous x [token_count, hidden_size], or RMSNorm if `bias_address` is 0."""
    x = make_pointer(x_address, FLOAT32_TAG)
    norm = _NormArgs(hidden_size, make_pointer(weight_address, FLOAT32_TAG), bias_address, epsilon)
    parallel_for(_norm_thread_main, thread_count, (x, token_count, norm, make_pointer(output_address, FLOAT32_TAG)))


@jit_inline
def _apply_rope(head: Pointer, cos_sin: Pointer, half_dim: int) -> None:
    """Rotate each pair of features (i, i + half_dim) in place."""
    for offset in range(0, half_dim, LANES):
        count = half_dim - offset
        cos = load_masked(cos_sin, offset, count, 0.0)
        sin = load_masked(cos_sin, half_dim + offset, count, 0.0)
        x1 = load_masked(head, offset, count, 0.0)
        x2 = load_masked(head, half_dim + offset, count, 0.0)
        store_masked(head, offset, count, x1 * cos - x2 * sin)
        store_masked(head, half_dim + offset, count, x2 * cos + x1 * sin)


@jit_inline
def _align_to_slot_pair(slot_mapping: Any, token: int) -> int:
    """Advance a thread boundary that would separate two tokens whose values share bfloat16 pairs."""
    splits_pair = 0 < token < len(slot_mapping) and slot_mapping[token] == slot_mapping[token - 1] | 1
    return token + 1 if splits_pair else token


def _store_kv(key: Pointer, value: Pointer, head_dim: int, slot_offset: int, block: Pointer) -> None:
    """Write one head's key and value to token `slot_offset` of its `block`, in the layout of `attention.py`."""


@overload(_store_kv, jit_options={"forceinline": True}, strict=False)
def _overload_store_kv(key: Any, value: Any, head_dim: Any, slot_offset: Any, block: Any) -> Any:
    def store_scalars(key: Pointer, value: Pointer, head_dim: int, slot_offset: int, block: Pointer) -> None:
        for feature in range(head_dim):
            store_scalar(block, feature * KV_BLOCK_SIZE + slot_offset, key[feature])
        for feature in range(head_dim):
            store_scalar(block, (KV_BLOCK_SIZE + slot_offset) * head_dim + feature, value[feature])

    def store_pairs(key: Pointer, value: Pointer, head_dim: int, slot_offset: int, block: Pointer) -> None:
        key_pairs = allocate_on_stack(_MAX_HEAD_PAIRS, BFLOAT16_PAIR_TAG)
        for feature in range(0, head_dim, LANES):
            store_converted(key_pairs, feature, load_masked(key, feature, head_dim - feature, 0.0))
        for pair in range(head_dim // 2):
            block[pair * KV_BLOCK_SIZE + slot_offset] = key_pairs[pair]
        value_pairs = offset_pointer(block, (KV_BLOCK_SIZE + slot_offset) // 2 * head_dim)
        if slot_offset % 2:
            for feature in range(head_dim):
                value_pairs[feature] = (value_pairs[feature] & 0xFFFF) | (round_to_bfloat16_bits(value[feature]) << 16)
        else:  # this zeroes the odd slot, where a stale NaN would survive multiplication by a zero probability
            for feature in range(head_dim):
                value_pairs[feature] = round_to_bfloat16_bits(value[feature])

    return store_pairs if block.dtype == types.uint32 else store_scalars


@jit_function
def _cache_write_thread_main(thread_index: int, thread_count: int, args: _CacheWriteArgs, slot_mapping: Any) -> None:
    head_dim = args.head_dim
    # Heads are numbered from the first key head, so query heads are negative. Without RoPE the range is empty.
    first_rotated_head = -args.num_heads if args.rotary_dim else args.num_kv_heads
    start, stop = get_thread_range(thread_index, thread_count, len(slot_mapping))
    for token in range(_align_to_slot_pair(slot_mapping, start), _align_to_slot_pair(slot_mapping, stop)):
        keys = offset_pointer(args.keys, token * args.token_stride)
        values = offset_pointer(keys, args.num_kv_heads * head_dim)
        for head in range(first_rotated_head, args.num_kv_heads):
            features = offset_pointer(keys, head * head_dim)
            if args.qk_norm_weights_address:
                weights = make_pointer(args.qk_norm_weights_address, FLOAT32_TAG)
                weight = offset_pointer(weights, 0 if head < 0 else head_dim)
                _normalize_row(features, _NormArgs(head_dim, weight, 0, args.epsilon), features)
            _apply_rope(features, offset_pointer(args.cos_sin, token * args.rotary_dim), args.rotary_dim // 2)
        block_id, slot_offset = divmod(slot_mapping[token], KV_BLOCK_SIZE)
        for head in range(args.num_kv_heads):
            head_offset = head * 2 * KV_BLOCK_SIZE * head_dim // get_pack_factor(args.kv_cache)
            block = offset_pointer(args.kv_cache, block_id * args.block_stride + head_offset)
            key = offset_pointer(keys, head * head_dim)
            value = offset_pointer(values, head * head_dim)
            _store_kv(key, value, head_dim, slot_offset, block)


@jit_entry_point
def write_kv_cache(
    thread_count: int,
    keys_address: int,
    token_stride: int,
    num_heads: int,
    num_kv_heads: int,
    head_dim: int,
    cos_sin_address: int,
    rotary_dim: int,
    qk_norm_weights_address: int,
    epsilon: float,
    slot_mapping: Any,
    kv_cache_address: int,
    kv_cache_tag: DtypeTag,
    block_stride: int,
) -> None:
    """Apply QK norm and RoPE in place, unless `rotary_dim` is 0. Then write the keys and values to `slot_mapping`."""
    args = _CacheWriteArgs(
        keys=make_pointer(keys_address, FLOAT32_TAG),
        token_stride=token_stride,
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        cos_sin=make_pointer(cos_sin_address, FLOAT32_TAG),
        rotary_dim=rotary_dim,
        qk_norm_weights_address=qk_norm_weights_address,
        epsilon=epsilon,
        kv_cache=make_pointer(kv_cache_address, kv_cache_tag),
        block_stride=block_stride,
    )
    parallel_for(_cache_write_thread_main, thread_count, (args, slot_mapping))
