"""Partitions a step's attention into tiles, on the host.

Decode tiles have few rows and are bound by memory. Prefill tiles have many rows. A prefix that consecutive decoding
sequences share becomes one prefill tile over all their queries, and each decode tile then covers only its suffix.
"""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from orchestrator.forward_batch import AttentionMetadata, IndexArray, expand_ranges

MAX_KV_SPLITS = 32
MIN_SHARED_PREFIX_LEN = 64
_MIN_SPLIT_LENGTH = 64


class TileColumn(IntEnum):
    QUERY_START = 0  # the token index of the first query
    QUERY_COUNT = 1  # 0 for padding
    KEY_START = 2
    KEY_END = 3
    TABLE_OFFSET = 4
    FIRST_POSITION = 5  # of the first query


class TileSizes(NamedTuple):
    decode_queries: int  # in one tile
    prefill_queries: int
    min_decode_tiles: int  # that fill the device without KV splits


class TilePlan(NamedTuple):
    """The tiles are [tiles, len(TileColumn)], longest first."""

    decode_tiles: IndexArray
    prefill_tiles: IndexArray
    split_count: int  # of each decode tile's keys


def plan_tiles(metadata: AttentionMetadata, sizes: TileSizes) -> TilePlan:
    segments = np.empty((len(metadata.seq_lens), len(TileColumn)), np.int64)
    segments[:, TileColumn.QUERY_START] = metadata.query_start_loc
    segments[:, TileColumn.QUERY_COUNT] = metadata.query_lens
    segments[:, TileColumn.KEY_START] = 0
    segments[:, TileColumn.KEY_END] = metadata.seq_lens
    segments[:, TileColumn.TABLE_OFFSET] = metadata.block_table_offsets
    segments[:, TileColumn.FIRST_POSITION] = metadata.seq_lens - metadata.query_lens
    is_decode = metadata.query_lens <= sizes.decode_queries
    decode_count = np.count_nonzero(is_decode)
    prefill_tiles = segments[:0]
    if decode_count < len(segments):
        prefill_tiles = _split_queries(segments[~is_decode], sizes.prefill_queries)
    if 2 * decode_count >= sizes.min_decode_tiles and metadata.shared_prefix_lens.any():
        prefix_tiles = _extract_shared_prefixes(segments, metadata, sizes.prefill_queries)
        prefill_tiles = np.concatenate([prefill_tiles, prefix_tiles])
    decode_tiles = _sort_by_key_count(segments[is_decode])
    return TilePlan(decode_tiles, _sort_by_key_count(prefill_tiles), _count_kv_splits(decode_tiles, sizes))


def _split_queries(segments: IndexArray, max_queries: int) -> IndexArray:
    tile_counts = -(-segments[:, TileColumn.QUERY_COUNT] // max_queries)
    tiles = segments.repeat(tile_counts, axis=0)
    skipped_queries = expand_ranges(np.zeros_like(tile_counts), tile_counts) * max_queries
    tiles[:, TileColumn.QUERY_START] += skipped_queries
    tiles[:, TileColumn.FIRST_POSITION] += skipped_queries
    tiles[:, TileColumn.QUERY_COUNT] = np.minimum(tiles[:, TileColumn.QUERY_COUNT] - skipped_queries, max_queries)
    return tiles


def _extract_shared_prefixes(segments: IndexArray, metadata: AttentionMetadata, max_queries: int) -> IndexArray:
    """Return a tile for each group of single-query segments with a common prefix, and move their key starts."""
    indices = np.arange(len(segments))
    is_single = metadata.query_lens == 1
    continues_run = (metadata.shared_prefix_lens >= MIN_SHARED_PREFIX_LEN) & is_single
    continues_run[1:] &= is_single[:-1]
    run_starts = np.maximum.accumulate(np.where(continues_run, 0, indices))
    starts_group = (indices - run_starts) % max_queries == 0
    group_starts = np.flatnonzero(starts_group)
    group_sizes = np.diff(group_starts, append=len(segments))
    pair_lengths = np.where(starts_group, np.iinfo(np.int64).max, metadata.shared_prefix_lens)
    prefix_lengths = np.where(group_sizes > 1, np.minimum.reduceat(pair_lengths, group_starts), 0)

    tiles = segments[group_starts]
    tiles[:, TileColumn.QUERY_COUNT] = group_sizes
    tiles[:, TileColumn.KEY_END] = prefix_lengths
    tiles[:, TileColumn.FIRST_POSITION] = prefix_lengths  # past all keys, so that no causal mask applies
    segments[:, TileColumn.KEY_START] = prefix_lengths.repeat(group_sizes)
    return tiles[group_sizes > 1]


def _count_keys(tiles: IndexArray) -> IndexArray:
    return tiles[:, TileColumn.FIRST_POSITION] + tiles[:, TileColumn.QUERY_COUNT] - tiles[:, TileColumn.KEY_START]


def _sort_by_key_count(tiles: IndexArray) -> IndexArray:
    """Long tiles start first, so that short ones fill the last wave."""
    return tiles.take((-_count_keys(tiles)).argsort(), axis=0) if len(tiles) > 1 else tiles


def _count_kv_splits(decode_tiles: IndexArray, sizes: TileSizes) -> int:
    """Return a power of two, so that few CUDA graphs are needed."""
    if not len(decode_tiles):
        return 1
    useful_splits = min(
        sizes.min_decode_tiles // len(decode_tiles), _count_keys(decode_tiles[:1])[0] // _MIN_SPLIT_LENGTH
    )
    return 1 << int(np.clip(useful_splits, 1, MAX_KV_SPLITS)).bit_length() - 1
