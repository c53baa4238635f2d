"""Triton kernels that treat each token or block on its own: norms, RoPE, and writes and copies in the KV cache."""

from typing import Any

import triton
import triton.language as tl

from orchestrator import forward_batch
from orchestrator.kernels.cuda.quantization import FLOAT8_MAX, INT8_MAX, MIN_MAGNITUDE, get_magnitudes, store_token

_BLOCK_SIZE = tl.constexpr(forward_batch.KV_BLOCK_SIZE)
_FLOAT16_MAX = tl.constexpr(65504.0)


@triton.jit
def apply_norm(
    x: "Any", weight: "Any", bias: "Any", epsilon: "Any", out: "Any", out_scales: "Any", FEATURES: tl.constexpr,
    PADDED_FEATURES: tl.constexpr,
) -> None:  # fmt: skip
    features = tl.arange(0, PADDED_FEATURES)
    mask = features < FEATURES
    offsets = tl.program_id(0).to(tl.int64) * FEATURES + features
    values = tl.load(x + offsets, mask, 0.0).to(tl.float32)
    weights = tl.load(weight + features, mask, 0.0)
    if bias is not None:
        values = tl.where(mask, values - tl.sum(values) / FEATURES, 0.0)
    values *= tl.rsqrt(tl.sum(values * values) / FEATURES + epsilon) * weights
    if bias is not None:
        values += tl.load(bias + features, mask, 0.0)
    store_token(out + offsets, out_scales, values, mask)


@triton.jit
def _load_heads(
    heads: "Any", head_mask: "Any", cos_sin: "Any", norm_weight: "Any", epsilon: "Any", HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr, HALF_ROTARY_DIM: tl.constexpr,
) -> "Any":  # fmt: skip
    """Return [heads, PADDED_DIM] in float32: the heads at the pointers `heads` [heads, 1], after any norm and RoPE."""
    features = tl.arange(0, PADDED_DIM)[None, :]
    values = tl.load(heads + features, head_mask & (features < HEAD_DIM), 0.0).to(tl.float32)
    if cos_sin is not None:
        # These indices are contiguous in runs that divide HALF_ROTARY_DIM, so the loads are still vectorized.
        is_rotary = features < 2 * HALF_ROTARY_DIM
        paired_features = (features + HALF_ROTARY_DIM) % (2 * HALF_ROTARY_DIM)
        frequencies = features % HALF_ROTARY_DIM
        paired_values = tl.load(heads + paired_features, head_mask & is_rotary, 0.0).to(tl.float32)
        if norm_weight is not None:
            inverse_rms = tl.rsqrt(tl.sum(values * values, 1) / HEAD_DIM + epsilon)[:, None]
            values *= inverse_rms * tl.load(norm_weight + features, features < HEAD_DIM, 0.0)
            paired_values *= inverse_rms * tl.load(norm_weight + paired_features, is_rotary, 0.0)
        cos = tl.load(cos_sin + frequencies, is_rotary, 1.0)
        sin = tl.load(cos_sin + HALF_ROTARY_DIM + frequencies, is_rotary, 0.0)
        values = values * cos + paired_values * tl.where(features < HALF_ROTARY_DIM, -sin, sin)
    return values


@triton.jit
def _store_cached_heads(
    planes: "Any", block_offset: "Any", values: "Any", head_mask: "Any", HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> None:  # fmt: skip
    dtype: tl.constexpr = planes.dtype.element_ty
    if dtype.primitive_bitwidth == 8:
        max_value: tl.constexpr = INT8_MAX if dtype == tl.int8 else FLOAT8_MAX
        scales = tl.maximum(tl.max(get_magnitudes(values), 1), MIN_MAGNITUDE)[:, None] / max_value
        tl.store((planes + _BLOCK_SIZE * HEAD_DIM).to(tl.pointer_type(tl.float32)) + block_offset, scales, head_mask)
        values *= 1 / scales
        if dtype == tl.int8:
            values = tl.floor(values + 0.5)
    elif dtype == tl.float16:
        values = tl.where(values > _FLOAT16_MAX, _FLOAT16_MAX, tl.where(values < -_FLOAT16_MAX, -_FLOAT16_MAX, values))
    features = tl.arange(0, PADDED_DIM)[None, :]
    tl.store(planes + block_offset * HEAD_DIM + features, values.to(dtype), head_mask & (features < HEAD_DIM))


@triton.jit(do_not_specialize_on_alignment=["slot_mapping"])
def write_kv_cache(
    qkv: "Any", qkv_stride: "Any", slot_mapping: "Any", kv_cache: "Any", cos_sin: "Any", qk_norm_weights: "Any",
    epsilon: "Any", NUM_QUERY_HEADS: tl.constexpr, NUM_KV_HEADS: tl.constexpr, BLOCK_STRIDE: tl.constexpr,
    PLANE: tl.constexpr, HEAD_DIM: tl.constexpr, PADDED_DIM: tl.constexpr, HALF_ROTARY_DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is (tokens, blocks of KV heads and then of query heads). A padding token has slot -1."""
    KV_PROGRAMS: tl.constexpr = (NUM_KV_HEADS + BLOCK_HEADS - 1) // BLOCK_HEADS
    token = tl.program_id(0).to(tl.int64)
    features = tl.arange(0, PADDED_DIM)[None, :]
    is_query = tl.program_id(1) >= KV_PROGRAMS
    head_block = tl.program_id(1) - tl.where(is_query, KV_PROGRAMS, 0)
    heads = (head_block * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[:, None]
    head_mask = heads < tl.where(is_query, NUM_QUERY_HEADS, NUM_KV_HEADS)
    sources = qkv + token * qkv_stride + (heads + tl.where(is_query, 0, NUM_QUERY_HEADS)) * HEAD_DIM
    if cos_sin is not None:
        cos_sin += token * 2 * HALF_ROTARY_DIM
    if qk_norm_weights is not None:
        qk_norm_weights += tl.where(is_query, 0, HEAD_DIM)
    rotated = _load_heads(sources, head_mask, cos_sin, qk_norm_weights, epsilon, HEAD_DIM, PADDED_DIM, HALF_ROTARY_DIM)
    if cos_sin is not None:
        tl.debug_barrier()  # other threads read each feature as their paired one
        tl.store(sources + features, rotated, head_mask & (features < HEAD_DIM))
    if tl.program_id(1) < KV_PROGRAMS:
        slot = tl.load(slot_mapping + token)
        if slot >= 0:
            planes = kv_cache + slot // _BLOCK_SIZE * BLOCK_STRIDE + heads * 2 * PLANE
            value_heads = sources + NUM_KV_HEADS * HEAD_DIM
            values = _load_heads(value_heads, head_mask, None, None, epsilon, HEAD_DIM, PADDED_DIM, HALF_ROTARY_DIM)
            _store_cached_heads(planes, slot % _BLOCK_SIZE, rotated, head_mask, HEAD_DIM, PADDED_DIM)
            _store_cached_heads(planes + PLANE, slot % _BLOCK_SIZE, values, head_mask, HEAD_DIM, PADDED_DIM)


@triton.jit(do_not_specialize=["layer_blocks"])
def copy_blocks(
    kv_cache: "Any", blocks_to_copy: "Any", layer_blocks: "Any", BLOCK_WORDS: tl.constexpr, STEP: tl.constexpr
) -> None:
    """The grid is (copies, layers). `kv_cache` is int32 [layers, layer_blocks, BLOCK_WORDS]."""
    first_block = tl.program_id(1).to(tl.int64) * layer_blocks
    source = kv_cache + (first_block + tl.load(blocks_to_copy + 2 * tl.program_id(0))) * BLOCK_WORDS
    target = kv_cache + (first_block + tl.load(blocks_to_copy + 2 * tl.program_id(0) + 1)) * BLOCK_WORDS
    for start in range(0, BLOCK_WORDS, STEP):
        words = start + tl.arange(0, STEP)
        tl.store(target + words, tl.load(source + words, words < BLOCK_WORDS), words < BLOCK_WORDS)
