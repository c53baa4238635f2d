"""Paged attention over the KV cache.

Within a block, each KV head's keys are stored as [head_dim, KV_BLOCK_SIZE] and its values as [KV_BLOCK_SIZE, head_dim],
so both QK^T and PV are register tile updates. A cache of bfloat16 pairs packs each along its first axis. The rows of a
tile are (query token, query head) pairs that share a KV head. While one KV head is read, the next is prefetched.

Sequences with a shared prefix fill a tile together, and read that prefix once. Each row still sums its keys in order,
so its result does not depend on the rest of the batch.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from orchestrator.forward_batch import KV_BLOCK_SIZE, MAX_HEAD_DIM
from orchestrator.kernels.cpu.compiler import jit_entry_point, jit_function, jit_inline, parallel_for
from orchestrator.kernels.cpu.microkernel import (
    MR,
    TILE_FLOATS,
    make_zero_tile,
    specialize_row_count,
    store_tile,
    update_tile,
)
from orchestrator.kernels.cpu.pointers import (
    CACHE_LINE_FLOATS,
    FLOAT32_TAG,
    INT64_TAG,
    DtypeTag,
    Pointer,
    allocate_on_stack,
    cast_pointer,
    get_pack_factor,
    load_struct,
    make_pointer,
    offset_pointer,
)
from orchestrator.kernels.cpu.simd import (
    LANES,
    increment_atomically,
    load_blocks,
    load_masked,
    load_vector,
    prefetch_line,
    store_converted,
    store_masked,
    store_vector,
)
from orchestrator.kernels.cpu.vector_math import compute_unnormalized_softmax

_QUERY_STRIDE = MAX_HEAD_DIM + CACHE_LINE_FLOATS
_QUERY_TILE_ELEMENTS = MR * _QUERY_STRIDE + LANES
_BLOCKS_PER_VECTOR = LANES // KV_BLOCK_SIZE
_QUERIES_PER_TASK = 8 * MR
_MIN_SHARED_PREFIX_LEN = 64
_MAX_SHARING_SEGMENTS = 2 * MR
_OUTPUT_TILE_FLOATS = 2 * TILE_FLOATS  # a part that starts at a later row still loads a whole tile
_BLOCK_ID_TAG = np.int32(0)


class Segment(NamedTuple):
    """One segment of `AttentionMetadata`."""

    query_start: int
    query_len: int
    seq_len: int
    block_table_offset: int
    shared_prefix_len: int


_SEGMENT_FIELD_COUNT = len(Segment._fields)


class _HeadTask(NamedTuple):
    """One KV head's work for consecutive segments with a common prefix, or for some queries of one segment."""

    first_segment: int
    segment_stop: int
    prefix_len: int  # 0 for a single segment
    first_query: int
    kv_head: int


class _TilePart(NamedTuple):
    """A range of keys that some rows of a tile attend to: a shared prefix, or the keys of one segment."""

    first_row: int
    row_count: int
    segment_index: int
    key_start: int
    key_end: int


_PART_FIELD_COUNT = len(_TilePart._fields)
_MAX_PART_ELEMENTS = (MR + 1) * _PART_FIELD_COUNT


class _KVHeadView(NamedTuple):
    """The first `seq_len` cached tokens of one sequence, in one KV head."""

    data: Pointer  # the head's keys in block 0
    block_table: Pointer
    seq_len: int


class _AttentionArgs(NamedTuple):
    queries: Pointer  # [tokens, num_heads * head_dim]
    query_stride: int
    output: Pointer  # [tokens, num_heads * head_dim]
    output_stride: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    num_queries_per_kv: int
    head_offset: int
    scale: float
    sliding_window: int
    kv_cache: Pointer
    block_stride: int
    segments: Pointer
    block_tables: Pointer
    is_causal: bool
    position_bias: Pointer  # [num_heads, 2 * max_relative_distance + 1]
    max_relative_distance: int
    score_stride: int


@jit_inline
def _get_block_offset(kv: _KVHeadView, position: int, block_stride: int) -> int:
    """Return the element offset of the block that holds `position`, clamped to the sequence's last block."""
    clamped = np.uint64(max(min(position, kv.seq_len - 1), 0))
    return kv.block_table[clamped // np.uint64(KV_BLOCK_SIZE)] * block_stride


@specialize_row_count
@jit_inline
def _compute_qk_tile(
    row_count: int,
    query_tile: Pointer,
    k_count: int,
    kv: _KVHeadView,
    next_kv: _KVHeadView,
    block_stride: int,
    scores: Pointer,
    score_stride: int,
) -> None:
    """Write `scores` [row_count, kv.seq_len], and prefetch the keys of `next_kv` unless it is empty."""
    block_offsets = allocate_on_stack(_BLOCKS_PER_VECTOR, INT64_TAG)
    prefetch_offsets = allocate_on_stack(_BLOCKS_PER_VECTOR, INT64_TAG)
    for position in range(0, kv.seq_len, LANES):
        for block in range(_BLOCKS_PER_VECTOR):
            block_offsets[block] = _get_block_offset(kv, position + block * KV_BLOCK_SIZE, block_stride)
            prefetch_offsets[block] = _get_block_offset(next_kv, position + block * KV_BLOCK_SIZE, block_stride)
        tile = make_zero_tile()
        for k_index in range(k_count):
            if next_kv.seq_len:
                for block in range(_BLOCKS_PER_VECTOR):
                    prefetch_line(next_kv.data, prefetch_offsets[block] + k_index * KV_BLOCK_SIZE)
            keys = load_blocks(kv.data, block_offsets, k_index * KV_BLOCK_SIZE)
            tile = update_tile(tile, row_count, offset_pointer(query_tile, k_index), _QUERY_STRIDE, keys)
        store_tile(offset_pointer(scores, position), score_stride, row_count, tile)


@jit_inline
def _load_tile(source: Pointer) -> Any:
    return (
        load_vector(source, 0),
        load_vector(source, LANES),
        load_vector(source, 2 * LANES),
        load_vector(source, 3 * LANES),
        load_vector(source, 4 * LANES),
        load_vector(source, 5 * LANES),
    )


@specialize_row_count
@jit_inline
def _compute_pv_tile(
    row_count: int,
    probabilities: Pointer,
    probability_stride: int,
    kv: _KVHeadView,
    next_kv: _KVHeadView,
    value_offset: int,
    head_dim: int,
    block_stride: int,
    output_tile: Pointer,
) -> None:
    """Add to `output_tile` [row_count, LANES], for the LANES value features at `value_offset` in each block."""
    tile = _load_tile(output_tile)
    pack_factor = get_pack_factor(probabilities)
    for position in range(0, kv.seq_len, KV_BLOCK_SIZE):
        values = offset_pointer(kv.data, value_offset + _get_block_offset(kv, position, block_stride))
        next_values = offset_pointer(next_kv.data, value_offset + _get_block_offset(next_kv, position, block_stride))
        token_count = min(KV_BLOCK_SIZE, kv.seq_len - position)
        for k_index in range(-(-token_count // pack_factor)):
            if next_kv.seq_len:
                for line_offset in range(0, LANES, CACHE_LINE_FLOATS):
                    prefetch_line(next_values, k_index * head_dim + line_offset)
            column = offset_pointer(probabilities, position // pack_factor + k_index)
            tile = update_tile(tile, row_count, column, probability_stride, load_vector(values, k_index * head_dim))
    store_tile(output_tile, LANES, row_count, tile)


@jit_inline
def _get_segment(args: _AttentionArgs, segment_index: int) -> Segment:
    return load_struct(offset_pointer(args.segments, segment_index * _SEGMENT_FIELD_COUNT), Segment)


@jit_inline
def _get_kv_head_view(args: _AttentionArgs, segment: Segment, kv_head: int, start: int, stop: int) -> _KVHeadView:
    """Return the keys from `start`, a multiple of KV_BLOCK_SIZE, to `stop`."""
    head_offset = kv_head * 2 * KV_BLOCK_SIZE * args.head_dim // get_pack_factor(args.kv_cache)
    block_table = offset_pointer(args.block_tables, segment.block_table_offset + start // KV_BLOCK_SIZE)
    return _KVHeadView(offset_pointer(args.kv_cache, head_offset), block_table, stop - start)


@jit_inline
def _store_part(parts: Pointer, part_index: int, part: _TilePart) -> None:
    for field_index in range(_PART_FIELD_COUNT):
        parts[part_index * _PART_FIELD_COUNT + field_index] = part[field_index]


@jit_inline
def _get_part_views(
    args: _AttentionArgs, task: _HeadTask, part: _TilePart, next_kv: _KVHeadView
) -> tuple[_KVHeadView, _KVHeadView]:
    """Return the keys of `part`, and those to prefetch: after a shared prefix, the next segment's."""
    segment = _get_segment(args, part.segment_index)
    kv = _get_kv_head_view(args, segment, task.kv_head, part.key_start, part.key_end)
    if task.prefix_len:
        next_segment = _get_segment(args, min(part.segment_index + 1, task.segment_stop - 1))
        key_end = next_segment.seq_len if part.key_start else task.prefix_len
        next_kv = _get_kv_head_view(args, next_segment, task.kv_head, task.prefix_len, key_end)
    return kv, next_kv


@jit_inline
def _normalize_scores(
    args: _AttentionArgs, operand_tag: DtypeTag, scores: Pointer, head: int, position: int, key_count: int
) -> float:
    """Turn one row's `key_count` scores into unnormalized probabilities, in place, and return their sum."""
    visible_count = position + 1 if args.is_causal else key_count
    probabilities = cast_pointer(scores, operand_tag)
    if args.max_relative_distance:
        head_bias = offset_pointer(args.position_bias, head * (2 * args.max_relative_distance + 1))
        row_bias = offset_pointer(head_bias, args.max_relative_distance - position)
        for key in range(0, visible_count, LANES):
            bias = load_masked(row_bias, key, visible_count - key, 0.0)
            store_vector(scores, key, load_vector(scores, key) + bias)
    if args.sliding_window:
        for key in range(position + 1 - args.sliding_window):
            scores[key] = -np.inf
    _, row_sum = compute_unnormalized_softmax(scores, visible_count, np.float32(1), probabilities)
    for key in range(-(-visible_count // LANES) * LANES, key_count, LANES):
        store_converted(probabilities, key, 0.0)
    return row_sum


@jit_function
def _attend_kv_head(
    args: _AttentionArgs, operand_tag: DtypeTag, task: _HeadTask, next_task_kv: _KVHeadView, scores: Pointer
) -> None:
    """Compute attention for the query heads of `task.kv_head`, for up to _QUERIES_PER_TASK queries of each segment."""
    head_dim = args.head_dim
    pack_factor = get_pack_factor(args.kv_cache)
    head_start = max(task.kv_head * args.num_queries_per_kv - args.head_offset, 0)
    head_stop = min((task.kv_head + 1) * args.num_queries_per_kv - args.head_offset, args.num_heads)
    query_tile = allocate_on_stack(_QUERY_TILE_ELEMENTS, operand_tag)
    output_tile = allocate_on_stack(_OUTPUT_TILE_FLOATS, FLOAT32_TAG)
    parts = allocate_on_stack(_MAX_PART_ELEMENTS, INT64_TAG)
    row_sums = allocate_on_stack(MR, FLOAT32_TAG)
    row_tokens = allocate_on_stack(MR, INT64_TAG)
    row_heads = allocate_on_stack(MR, INT64_TAG)
    row_positions = allocate_on_stack(MR, INT64_TAG)
    row_key_ends = allocate_on_stack(MR, INT64_TAG)
    segment_index = task.first_segment
    query = task.first_query
    head = head_start
    while segment_index < task.segment_stop:
        row_count = 0
        part_count = 1 if task.prefix_len else 0
        skipped_len = 0
        while row_count < MR and segment_index < task.segment_stop:
            segment = _get_segment(args, segment_index)
            context_len = segment.seq_len - segment.query_len
            query_stop = min(task.first_query + _QUERIES_PER_TASK, segment.query_len)
            if args.sliding_window:  # earlier keys are skipped in whole vectors, so any tile sums in the same order
                skipped_len = max(context_len + query + 1 - args.sliding_window, 0) // LANES * LANES
            first_row = row_count
            while row_count < MR and query < query_stop:
                row_tokens[row_count] = segment.query_start + query
                row_heads[row_count] = head
                row_positions[row_count] = context_len + query
                query_offset = row_tokens[row_count] * args.query_stride + head * head_dim
                for feature in range(0, head_dim, LANES):
                    vector = load_masked(args.queries, query_offset + feature, head_dim - feature, 0.0)
                    store_converted(offset_pointer(query_tile, row_count * _QUERY_STRIDE), feature, vector * args.scale)
                row_count += 1
                head += 1
                if head == head_stop:
                    head = head_start
                    query += 1
            key_start = task.prefix_len + skipped_len
            key_end = row_positions[row_count - 1] + 1 if args.is_causal else segment.seq_len
            for row in range(first_row, row_count):
                row_key_ends[row] = key_end
            _store_part(
                parts, part_count, _TilePart(first_row, row_count - first_row, segment_index, key_start, key_end)
            )
            part_count += 1
            if query == query_stop:
                segment_index += 1
                query = task.first_query
        if task.prefix_len:
            _store_part(parts, 0, _TilePart(0, row_count, task.first_segment, 0, task.prefix_len))
        is_last_tile = segment_index == task.segment_stop
        next_kv = next_task_kv if is_last_tile else _KVHeadView(next_task_kv.data, next_task_kv.block_table, 0)

        for part_index in range(part_count):
            part = load_struct(offset_pointer(parts, part_index * _PART_FIELD_COUNT), _TilePart)
            kv, prefetched_kv = _get_part_views(args, task, part, next_kv)
            part_queries = offset_pointer(query_tile, part.first_row * _QUERY_STRIDE)
            part_scores = offset_pointer(scores, part.first_row * args.score_stride + part.key_start - skipped_len)
            k_count = head_dim // pack_factor
            _compute_qk_tile(
                part.row_count,
                (part_queries, k_count, kv, prefetched_kv, args.block_stride, part_scores, args.score_stride),
            )
        for row in range(row_count):
            row_scores = offset_pointer(scores, row * args.score_stride)
            position = row_positions[row] - skipped_len
            key_count = row_key_ends[row] - skipped_len
            row_sums[row] = _normalize_scores(args, operand_tag, row_scores, row_heads[row], position, key_count)

        for feature in range(0, head_dim, LANES):
            value_offset = KV_BLOCK_SIZE * head_dim // pack_factor + feature
            store_tile(output_tile, LANES, MR, make_zero_tile())
            for part_index in range(part_count):
                part = load_struct(offset_pointer(parts, part_index * _PART_FIELD_COUNT), _TilePart)
                kv, prefetched_kv = _get_part_views(args, task, part, next_kv)
                first_column = (part.key_start - skipped_len) // pack_factor
                probabilities = offset_pointer(scores, part.first_row * args.score_stride + first_column)
                _compute_pv_tile(
                    part.row_count,
                    (
                        cast_pointer(probabilities, operand_tag),
                        args.score_stride,
                        kv,
                        prefetched_kv,
                        value_offset,
                        head_dim,
                        args.block_stride,
                        offset_pointer(output_tile, part.first_row * LANES),
                    ),
                )
            for row in range(row_count):
                output_offset = row_tokens[row] * args.output_stride + row_heads[row] * head_dim
                vector = load_vector(output_tile, row * LANES) * (np.float32(1) / row_sums[row])
                store_masked(args.output, output_offset + feature, head_dim - feature, vector)


@jit_inline
def _find_sharing_segments(args: _AttentionArgs, first_segment: int, segment_limit: int) -> tuple[int, int]:
    """Return the end of the run of short segments that share a prefix, and its length in whole vectors."""
    segment_stop = first_segment + 1
    prefix_len = 0
    if _get_segment(args, first_segment).query_len <= _QUERIES_PER_TASK:
        while segment_stop < segment_limit:
            segment = _get_segment(args, segment_stop)
            if segment.shared_prefix_len < _MIN_SHARED_PREFIX_LEN or segment.query_len > _QUERIES_PER_TASK:
                break
            prefix_len = min(prefix_len, segment.shared_prefix_len) if prefix_len else segment.shared_prefix_len
            segment_stop += 1
    return segment_stop, prefix_len // LANES * LANES


@jit_inline
def _get_task_view(args: _AttentionArgs, task: _HeadTask) -> _KVHeadView:
    segment = _get_segment(args, task.first_segment)
    return _get_kv_head_view(args, segment, task.kv_head, 0, segment.seq_len)


@jit_function
def _run_attention_thread(
    thread_index: int,
    thread_count: int,
    args: _AttentionArgs,
    operand_tag: DtypeTag,
    segment_count: int,
    scratch: Pointer,
    task_counter: Pointer,
) -> None:
    scores = offset_pointer(scratch, thread_index * MR * args.score_stride)
    # With enough segments a task takes all KV heads, which are adjacent in a block, and is claimed dynamically.
    is_dynamic = segment_count >= 4 * thread_count
    max_run_length = min(max(segment_count // thread_count, 1), _MAX_SHARING_SEGMENTS)
    task_index = 0
    claimed_task = thread_index
    # Each KV head stays pending until its successor is known, so that it can prefetch the successor.
    pending = _HeadTask(0, 0, 0, 0, 0)
    first_segment = 0
    while first_segment < segment_count:
        segment_limit = min(first_segment + max_run_length, segment_count)
        segment_stop, prefix_len = _find_sharing_segments(args, first_segment, segment_limit)
        kv_heads_per_task = args.num_kv_heads if is_dynamic and not prefix_len else 1
        for first_kv_head in range(0, args.num_kv_heads, kv_heads_per_task):
            for first_query in range(0, _get_segment(args, first_segment).query_len, _QUERIES_PER_TASK):
                if task_index == claimed_task:
                    for kv_head in range(first_kv_head, first_kv_head + kv_heads_per_task):
                        task = _HeadTask(first_segment, segment_stop, prefix_len, first_query, kv_head)
                        _attend_kv_head(args, operand_tag, pending, _get_task_view(args, task), scores)
                        pending = task
                    if is_dynamic:
                        claimed_task = thread_count + increment_atomically(task_counter)
                    else:
                        claimed_task += thread_count
                task_index += 1
        first_segment = segment_stop
    _attend_kv_head(args, operand_tag, pending, _get_task_view(args, pending), scores)


@jit_entry_point
def compute_paged_attention(
    thread_count: int,
    queries_address: int,
    query_stride: int,
    output_address: int,
    output_stride: int,
    num_heads: int,
    num_kv_heads: int,
    head_dim: int,
    num_queries_per_kv: int,
    head_offset: int,
    scale: float,
    sliding_window: int,
    kv_cache_address: int,
    kv_cache_tag: DtypeTag,
    block_stride: int,
    operand_tag: DtypeTag,
    segments: Any,
    block_tables: Any,
    is_causal: bool,
    position_bias_address: int,
    max_relative_distance: int,
    scratch_address: int,
    score_stride: int,
) -> None:
    """`operand_tag` is the type to which queries and probabilities are converted before they multiply the cache.

    The scratch buffer is [thread_count, MR, score_stride] floats. A `max_relative_distance` of 0 means no bias.
    """
    args = _AttentionArgs(
        queries=make_pointer(queries_address, FLOAT32_TAG),
        query_stride=query_stride,
        output=make_pointer(output_address, FLOAT32_TAG),
        output_stride=output_stride,
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        num_queries_per_kv=num_queries_per_kv,
        head_offset=head_offset,
        scale=scale,
        sliding_window=sliding_window,
        kv_cache=make_pointer(kv_cache_address, kv_cache_tag),
        block_stride=block_stride,
        segments=make_pointer(segments.ctypes.data, INT64_TAG),
        block_tables=make_pointer(block_tables.ctypes.data, _BLOCK_ID_TAG),
        is_causal=is_causal,
        position_bias=make_pointer(position_bias_address, FLOAT32_TAG),
        max_relative_distance=max_relative_distance,
        score_stride=score_stride,
    )
    scratch = make_pointer(scratch_address, FLOAT32_TAG)
    task_counter = allocate_on_stack(1, INT64_TAG)
    task_counter[0] = 0
    parallel_for(_run_attention_thread, thread_count, (args, operand_tag, len(segments), scratch, task_counter))
