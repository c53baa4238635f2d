"""Flattens a `SchedulerOutput` into the arrays of a `ForwardBatch`, by vector operations."""

from __future__ import annotations

from itertools import chain

import numpy as np
from numpy.typing import NDArray

from orchestrator.engine.kv_cache_manager import KVCacheManager
from orchestrator.engine.persistent_batch import PersistentBatch
from orchestrator.engine.sampling_metadata import SamplingRows, build_sampling_metadata
from orchestrator.engine.scheduler_output import SchedulerOutput
from orchestrator.engine.sequence_group import SequenceGroup
from orchestrator.forward_batch import (
    EMPTY_INDICES,
    KV_BLOCK_SIZE,
    AttentionMetadata,
    ForwardBatch,
    IndexArray,
    StackInputs,
    count_blocks,
    expand_ranges,
)

_MAX_TABLE_PADDING = 1 << 19  # entries; beyond that, block tables are concatenated and not padded


def build_forward_batch(step: SchedulerOutput, batch: PersistentBatch, kv_cache: KVCacheManager) -> None:
    """Set `step.forward_batch` and `step.sampling_rows`."""
    decoder = None
    cross_metadata = None
    logits_indices = EMPTY_INDICES
    sampling_metadata = None
    if step.token_count:
        indices, starts, ends = step.decode
        if step.prefill_chunks:
            indices, starts, ends = np.concatenate([np.array(step.decode), np.array(step.prefill_chunks).T], axis=1)
        decoder, token_sequences = _build_decoder_inputs(step, indices, starts, ends, batch, kv_cache)
        if batch.groups[indices[0]].cross_blocks is not None:
            cross_metadata = _build_cross_metadata(indices, decoder.attention_metadata, batch, kv_cache)
        logits_indices = np.arange(len(step.decode.indices) + step.draft_count)
        if step.prefill_logits_indices:
            logits_indices = np.concatenate([logits_indices, step.prefill_logits_indices])
        if len(logits_indices) and not step.pooling_chunks:
            sequence_indices = token_sequences[logits_indices]
            positions = decoder.positions[logits_indices] + 1
            sequence_ids = batch.sequence_ids[sequence_indices]
            step.sampling_rows = SamplingRows(sequence_indices, positions, sequence_ids, step.draft_count > 0)
            sampling_metadata = build_sampling_metadata(batch, step.sampling_rows)
    step.forward_batch = ForwardBatch(
        encoder=_build_encoder_inputs(step.encoder_groups) if step.encoder_groups else None,
        cross_slot_mapping=_list_cross_slots(step.cross_kv_groups) if step.cross_kv_groups else EMPTY_INDICES,
        decoder=decoder,
        cross_attention_metadata=cross_metadata,
        blocks_to_copy=step.blocks_to_copy,
        logits_indices=logits_indices,
        sampling_metadata=sampling_metadata,
    )


def _build_decoder_inputs(
    step: SchedulerOutput,
    indices: IndexArray,
    starts: IndexArray,
    ends: IndexArray,
    batch: PersistentBatch,
    kv_cache: KVCacheManager,
) -> tuple[StackInputs, IndexArray]:
    """Return the inputs, and the index of each token's sequence."""
    query_lens = ends - starts
    if step.next_token_index == len(indices):
        token_sequences = indices
        positions = starts
        query_start_loc = np.arange(len(indices))
    else:
        token_sequences = indices.repeat(query_lens)
        positions = expand_ranges(starts, query_lens)
        query_start_loc = query_lens.cumsum() - query_lens
    block_columns = positions // KV_BLOCK_SIZE
    blocks = _take_elements(kv_cache.block_tables, token_sequences, block_columns)
    slot_mapping = (blocks - block_columns) * KV_BLOCK_SIZE + positions
    token_type_ids = np.zeros_like(positions) if step.token_type_ids else None
    for first_token, type_ids in step.token_type_ids:
        token_type_ids[first_token : first_token + len(type_ids)] = type_ids  # type: ignore[index]

    block_tables, table_offsets = _gather_block_tables(kv_cache.block_tables, indices, ends)
    shared_prefix_lens = _measure_shared_prefixes(block_tables, starts)
    metadata = AttentionMetadata(
        query_start_loc, query_lens, ends, table_offsets, shared_prefix_lens, block_tables.ravel()
    )
    token_ids = _take_elements(batch.token_ids, token_sequences, positions).astype(np.int64)
    return StackInputs(token_ids, positions, slot_mapping, metadata, token_type_ids), token_sequences


def _take_elements(table: NDArray[np.int32], rows: IndexArray, columns: IndexArray) -> NDArray[np.int32]:
    """Return `table[rows, columns]`, which flat indices do several times as fast."""
    return table.take(rows * table.shape[1] + columns)


def _gather_block_tables(
    block_tables: NDArray[np.int32], indices: IndexArray, seq_lens: IndexArray
) -> tuple[NDArray[np.int32], IndexArray]:
    """Return the tables of `indices`, as a padded 2-D array or else concatenated, and each one's offset."""
    width = count_blocks(int(seq_lens.max()))
    area = width * len(indices)
    if area < _MAX_TABLE_PADDING or area - int(seq_lens.sum()) // KV_BLOCK_SIZE < _MAX_TABLE_PADDING:
        return block_tables[indices, :width], np.arange(0, area, width)
    lengths = count_blocks(seq_lens)
    tables = [block_tables[index, :length] for index, length in zip(indices.tolist(), lengths.tolist(), strict=True)]
    return np.concatenate(tables), lengths.cumsum() - lengths


def _measure_shared_prefixes(block_tables: NDArray[np.int32], starts: IndexArray) -> IndexArray:
    """Return the leading keys that each segment has in common with the one before, if `block_tables` is 2-D."""
    lengths = np.zeros(len(starts), np.int64)
    if len(starts) > 1 and block_tables.ndim == 2 and (block_tables[1:, 0] == block_tables[:-1, 0]).any():
        common_blocks = (block_tables[1:] == block_tables[:-1]).argmin(axis=1)
        computed_blocks = np.minimum(starts[1:], starts[:-1]) // KV_BLOCK_SIZE
        lengths[1:] = np.minimum(common_blocks, computed_blocks) * KV_BLOCK_SIZE
    return lengths


def _build_cross_metadata(
    indices: IndexArray, self_attention: AttentionMetadata, batch: PersistentBatch, kv_cache: KVCacheManager
) -> AttentionMetadata:
    """The sequences of one request form one segment, so that they read its encoder output once."""
    query_start_loc = self_attention.query_start_loc
    query_lens = self_attention.query_lens
    if batch.multi_sequence_request_count:
        first_segments = np.flatnonzero(np.diff(batch.get_arrival_indices(indices), prepend=-1))
        indices = indices[first_segments]
        query_start_loc = query_start_loc[first_segments]
        query_lens = np.add.reduceat(query_lens, first_segments)
    seq_lens = kv_cache.encoder_lens[indices]
    block_tables, table_offsets = _gather_block_tables(kv_cache.cross_block_tables, indices, seq_lens)
    no_prefixes = np.zeros(len(indices), np.int64)
    return AttentionMetadata(query_start_loc, query_lens, seq_lens, table_offsets, no_prefixes, block_tables.ravel())


def _build_encoder_inputs(groups: list[SequenceGroup]) -> StackInputs:
    """The encoder's keys live for one layer of one step, in consecutive blocks of a cache of its own."""
    token_lists = [group.request.encoder_token_ids for group in groups]
    lengths = np.array([len(token_ids) for token_ids in token_lists])
    block_counts = count_blocks(lengths)
    table_offsets = block_counts.cumsum() - block_counts
    no_prefixes = np.zeros_like(lengths)
    block_tables = np.arange(block_counts.sum(), dtype=np.int32)
    return StackInputs(
        token_ids=np.fromiter(chain.from_iterable(token_lists), np.int64),
        positions=expand_ranges(np.zeros_like(lengths), lengths),
        slot_mapping=expand_ranges(table_offsets * KV_BLOCK_SIZE, lengths),
        attention_metadata=AttentionMetadata(
            lengths.cumsum() - lengths, lengths, lengths, table_offsets, no_prefixes, block_tables
        ),
    )


def _list_cross_slots(groups: list[SequenceGroup]) -> IndexArray:
    offsets = np.arange(KV_BLOCK_SIZE)
    slots = []
    for group in groups:
        assert group.cross_blocks is not None
        block_slots = group.cross_blocks[:, None] * KV_BLOCK_SIZE + offsets
        slots.append(block_slots.ravel()[: len(group.request.encoder_token_ids)])
    return np.concatenate(slots)
