"""Triton kernels for attention over the paged KV cache, with an online softmax in base 2.

A program computes one tile (see attention_tiles.py) for one KV head. A tile's rows are its queries times the query
heads that read that KV head.
"""

from typing import Any

import triton
import triton.language as tl

from orchestrator import forward_batch
from orchestrator.kernels.cuda.attention_tiles import TileColumn

_BLOCK_SIZE = tl.constexpr(forward_batch.KV_BLOCK_SIZE)
_TILE_COLUMNS = tl.constexpr(len(TileColumn))
_QUERY_START, _QUERY_COUNT, _KEY_START, _KEY_END, _TABLE_OFFSET, _FIRST_POSITION = (
    tl.constexpr(int(column)) for column in TileColumn
)
_LOG2_E = tl.constexpr(1.4426950408889634)
_MIN_SCORE = tl.constexpr(-1e30)  # finite, so that differences from it are not NaN


@triton.jit
def _load_scales(planes: "Any", key_index: "Any", key_mask: "Any", HEAD_DIM: tl.constexpr) -> "Any":
    scales = (planes + _BLOCK_SIZE * HEAD_DIM).to(tl.pointer_type(tl.float32))
    return tl.load(scales + key_index % _BLOCK_SIZE, key_mask, 0)


@triton.jit
def _attend_key_range(
    accumulator: "Any", row_max: "Any", row_sum: "Any", queries: "Any", positions: "Any", row_mask: "Any",
    head_cache: "Any", block_table: "Any", bias_rows: "Any", start: "Any", end: "Any", scale: "Any",
    MASKED: tl.constexpr, CAUSAL: tl.constexpr, WINDOW: tl.constexpr, BLOCK_STRIDE: tl.constexpr,
    PLANE: tl.constexpr, HEAD_DIM: tl.constexpr, PADDED_DIM: tl.constexpr, BLOCK_N: tl.constexpr,
) -> "Any":  # fmt: skip
    """Update the softmax state with the keys from `start` to `end`. Without MASKED, every row sees all of them."""
    QUANTIZED: tl.constexpr = PLANE > _BLOCK_SIZE * HEAD_DIM
    features = tl.arange(0, PADDED_DIM)[None, :]
    for key_start in range(start, end, BLOCK_N):
        key_index = tl.multiple_of(key_start, _BLOCK_SIZE) + tl.arange(0, BLOCK_N)
        key_mask = (key_index < end) | (not MASKED)
        load_mask = key_mask[:, None] & ((features < HEAD_DIM) | (PADDED_DIM == HEAD_DIM))
        planes = head_cache + tl.load(block_table + key_index // _BLOCK_SIZE, key_mask, 0).to(tl.int64) * BLOCK_STRIDE
        key_pointers = (planes + key_index % _BLOCK_SIZE * HEAD_DIM)[:, None] + features
        keys = tl.load(key_pointers, load_mask, 0.0).to(queries.dtype)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")  # [rows, keys]
        if QUANTIZED:
            scores *= _load_scales(planes, key_index, key_mask, HEAD_DIM)[None, :]
        scores *= scale
        if MASKED:
            distances = key_index[None, :] - positions[:, None]
            is_visible = key_mask[None, :] & ((distances <= 0) | (not CAUSAL))
            if WINDOW:
                is_visible &= distances > -WINDOW
            if bias_rows is not None:
                scores += _LOG2_E * tl.load(bias_rows[:, None] + distances, is_visible & row_mask[:, None], 0)
            scores = tl.where(is_visible, scores, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights = tl.exp2(scores - new_max[:, None])
        rescale = tl.exp2(row_max - new_max)
        row_sum = row_sum * rescale + tl.sum(weights, 1)
        row_max = new_max
        if QUANTIZED:  # the factor keeps small scales in float16's normal range
            weights *= _load_scales(planes + PLANE, key_index, key_mask, HEAD_DIM)[None, :] * 128
        values = tl.load(key_pointers + PLANE, load_mask, 0.0).to(queries.dtype)
        accumulator = tl.dot(weights.to(queries.dtype), values, accumulator * rescale[:, None], input_precision="ieee")
    return accumulator, row_max, row_sum


@triton.jit(do_not_specialize=["max_relative_distance", "token_count"], do_not_specialize_on_alignment=["tiles"])
def compute_attention(
    qkv: "Any", qkv_stride: "Any", out: "Any", out_stride: "Any", prefix_logsumexp: "Any", partial_outputs: "Any",
    partial_logsumexp: "Any", token_count: "Any", kv_cache: "Any", tiles: "Any", block_tables: "Any", bias: "Any",
    max_relative_distance: "Any", scale: "Any", IS_PREFILL: tl.constexpr, CAUSAL: tl.constexpr, WINDOW: tl.constexpr,
    NUM_HEADS: tl.constexpr, HEAD_OFFSET: tl.constexpr, QUERIES_PER_KV: tl.constexpr, BLOCK_STRIDE: tl.constexpr,
    PLANE: tl.constexpr, HEAD_DIM: tl.constexpr, PADDED_DIM: tl.constexpr, BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is (tiles * kv_heads, KV splits). PLANE is the size of the cache's last axis.

    A prefill tile also writes `prefix_logsumexp` [tokens, heads]. A decode tile whose key start is not 0 continues
    from that and from `out`, which hold the result for its shared prefix. With several KV splits, the results go to
    `partial_outputs` [splits, tokens, heads, HEAD_DIM] and `partial_logsumexp` [splits, tokens, heads].
    """
    NUM_KV_HEADS: tl.constexpr = (NUM_HEADS + HEAD_OFFSET + QUERIES_PER_KV - 1) // QUERIES_PER_KV
    QUANTIZED: tl.constexpr = PLANE > _BLOCK_SIZE * HEAD_DIM
    VALUE_FACTOR: tl.constexpr = 128 if QUANTIZED else 1
    tile = tiles + tl.program_id(0) // NUM_KV_HEADS * _TILE_COLUMNS
    kv_head = tl.program_id(0) % NUM_KV_HEADS
    query_count = tl.load(tile + _QUERY_COUNT).to(tl.int32)
    if query_count == 0:
        return
    row_queries = tl.arange(0, BLOCK_M) // QUERIES_PER_KV
    row_heads = kv_head * QUERIES_PER_KV + tl.arange(0, BLOCK_M) % QUERIES_PER_KV - HEAD_OFFSET
    row_mask = (row_queries < query_count) & (row_heads >= 0) & (row_heads < NUM_HEADS)
    row_tokens = tl.load(tile + _QUERY_START) + row_queries
    block_table = block_tables + tl.load(tile + _TABLE_OFFSET)
    first_position = tl.load(tile + _FIRST_POSITION).to(tl.int32)
    positions = first_position + row_queries

    prefix_length = tl.load(tile + _KEY_START).to(tl.int32)
    start = prefix_length
    end = tl.load(tile + _KEY_END).to(tl.int32)
    if CAUSAL:
        end = tl.minimum(end, first_position + query_count)
    if WINDOW:
        start = tl.maximum(first_position + 1 - WINDOW, start) // _BLOCK_SIZE * _BLOCK_SIZE
    if partial_outputs is not None:
        split_length = tl.cdiv(tl.cdiv(end - start, BLOCK_N), tl.num_programs(1)) * BLOCK_N
        start += tl.program_id(1) * split_length
        end = tl.minimum(end, start + split_length)

    features = tl.arange(0, PADDED_DIM)[None, :]
    columns = row_heads[:, None] * HEAD_DIM + features
    mask = row_mask[:, None] & ((features < HEAD_DIM) | (PADDED_DIM == HEAD_DIM))
    queries = tl.load(qkv + row_tokens[:, None] * qkv_stride + columns, mask, 0.0)
    if QUANTIZED:  # 8-bit values convert to float16 in fewer instructions than to bfloat16
        queries = queries.to(tl.float32).to(tl.float16)
    row_max = tl.full((BLOCK_M,), _MIN_SCORE, tl.float32)
    row_sum = tl.zeros((BLOCK_M,), tl.float32)
    accumulator = tl.zeros((BLOCK_M, PADDED_DIM), tl.float32)
    if not IS_PREFILL:
        has_prefix = row_mask & (prefix_length > 0) & (tl.program_id(1) == 0)
        row_max = tl.load(prefix_logsumexp + row_tokens * NUM_HEADS + row_heads, has_prefix, _MIN_SCORE)
        row_sum = has_prefix.to(tl.float32)
        prefix_outputs = tl.load(out + row_tokens[:, None] * out_stride + columns, mask & has_prefix[:, None], 0.0)
        accumulator = prefix_outputs.to(tl.float32) * VALUE_FACTOR

    head_cache = kv_cache + kv_head * 2 * PLANE
    bias_rows = None
    if bias is not None:
        bias_rows = bias + row_heads * (2 * max_relative_distance + 1) + max_relative_distance
    if IS_PREFILL and not WINDOW and bias is None:
        unmasked_end = (tl.minimum(end, first_position + 1) if CAUSAL else end) // BLOCK_N * BLOCK_N
        accumulator, row_max, row_sum = _attend_key_range(
            accumulator, row_max, row_sum, queries, positions, row_mask, head_cache, block_table, None, start,
            unmasked_end, scale * _LOG2_E, False, CAUSAL, WINDOW, BLOCK_STRIDE, PLANE, HEAD_DIM, PADDED_DIM, BLOCK_N,
        )  # fmt: skip
        start = unmasked_end
    accumulator, row_max, row_sum = _attend_key_range(
        accumulator, row_max, row_sum, queries, positions, row_mask, head_cache, block_table, bias_rows, start,
        end, scale * _LOG2_E, True, CAUSAL, WINDOW, BLOCK_STRIDE, PLANE, HEAD_DIM, PADDED_DIM, BLOCK_N,
    )  # fmt: skip

    row_sum = tl.maximum(row_sum, 1e-30)  # a split may have no visible key
    outputs = accumulator * (1 / (row_sum * VALUE_FACTOR))[:, None]
    logsumexp = row_max + tl.log2(row_sum)
    if partial_outputs is None:
        tl.store(out + row_tokens[:, None] * out_stride + columns, outputs, mask)
        if IS_PREFILL:
            tl.store(prefix_logsumexp + row_tokens * NUM_HEADS + row_heads, logsumexp, row_mask)
    else:
        partial_rows = (tl.program_id(1) * token_count + row_tokens) * NUM_HEADS + row_heads
        tl.store(partial_outputs + partial_rows[:, None] * HEAD_DIM + features, outputs, mask)
        tl.store(partial_logsumexp + partial_rows, logsumexp, row_mask)


@triton.jit(do_not_specialize=["token_count", "split_count"], do_not_specialize_on_alignment=["tiles"])
def merge_kv_splits(
    partial_outputs: "Any", partial_logsumexp: "Any", token_count: "Any", split_count: "Any", tiles: "Any", out: "Any",
    out_stride: "Any", HEAD_DIM: tl.constexpr, PADDED_DIM: tl.constexpr, MAX_SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is (tiles, heads)."""
    tile = tiles + tl.program_id(0) * _TILE_COLUMNS
    head = tl.program_id(1)
    splits = tl.arange(0, MAX_SPLITS)
    features = tl.arange(0, PADDED_DIM)
    query_start = tl.load(tile + _QUERY_START)
    for token in range(query_start, query_start + tl.load(tile + _QUERY_COUNT)):
        partial_rows = (splits * token_count + token) * tl.num_programs(1) + head
        logsumexp = tl.load(partial_logsumexp + partial_rows, splits < split_count, float("-inf"))
        mask = (splits < split_count)[:, None] & (features < HEAD_DIM)[None, :]
        outputs = tl.load(partial_outputs + partial_rows[:, None] * HEAD_DIM + features[None, :], mask, 0.0)
        weights = tl.exp2(logsumexp - tl.max(logsumexp))
        merged = tl.sum(outputs * weights[:, None], 0) / tl.sum(weights)
        tl.store(out + token * out_stride + head * HEAD_DIM + features, merged, features < HEAD_DIM)
