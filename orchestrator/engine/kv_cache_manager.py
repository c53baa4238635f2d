"""The block table of each sequence in the persistent batch: how it grows, is shared, and is freed.

Every stage runs the steps in the order of scheduling, and a step writes all its keys before it reads any. So a block
may be shared as soon as the step that fills it is being scheduled, and reused as soon as its last reader has been.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from orchestrator.engine.block_pool import BlockIds, BlockPool
from orchestrator.engine.persistent_batch import allocate_sparse_array
from orchestrator.engine.prefix_cache import PrefixCache
from orchestrator.forward_batch import EMPTY_INDICES, KV_BLOCK_SIZE, IndexArray, count_blocks


class KVCacheManager:
    def __init__(self, block_count: int, sequence_capacity: int, max_model_len: int) -> None:
        self.pool = BlockPool(block_count)
        self.block_tables = allocate_sparse_array((sequence_capacity, count_blocks(max_model_len)), np.int32)
        self.cross_block_tables = allocate_sparse_array(self.block_tables.shape, np.int32)
        self.num_computed_tokens = np.zeros(sequence_capacity, np.int64)  # includes those of steps in flight
        self.encoder_lens = np.zeros(sequence_capacity, np.int64)
        self._num_blocks = np.zeros(sequence_capacity, np.int64)
        self._expected_blocks = np.zeros(sequence_capacity, np.int64)  # at the sequence's expected length
        self._inherited_blocks = np.zeros(sequence_capacity, np.int64)  # that it will take from its first sibling
        self._prefix_cache = PrefixCache(self.pool)

    def count_unreserved_blocks(self) -> int:
        """Return the free blocks that remain when every sequence has grown to its expected length."""
        growth = self._expected_blocks - np.maximum(self._num_blocks, self._inherited_blocks)
        return self.pool.available_count - int(np.maximum(growth, 0).sum())

    def reserve_blocks(self, indices: list[int], prompt_length: int, expected_length: int) -> None:
        """Record the expected length of the sequences of one request."""
        for index in indices:
            self._expected_blocks[index] = count_blocks(expected_length - 1)
            self._inherited_blocks[index] = 0 if index == indices[0] else (prompt_length - 1) // KV_BLOCK_SIZE

    def allocate_cross_blocks(self, indices: list[int], encoder_length: int) -> BlockIds:
        """Return the blocks for the encoder output that the sequences at `indices` share. The caller frees them."""
        blocks = self.pool.allocate_blocks(count_blocks(encoder_length))
        for index in indices:
            self.cross_block_tables[index, : len(blocks)] = blocks
            self.encoder_lens[index] = encoder_length
        return blocks

    def has_blocks(self, index: int) -> bool:
        return bool(self._num_blocks[index])

    def reuse_cached_prefix(self, index: int, token_ids: NDArray[np.int32]) -> None:
        """Start an empty sequence from the cached blocks of a prefix of `token_ids`."""
        if len(token_ids) >= KV_BLOCK_SIZE:
            blocks = self._prefix_cache.find_blocks(token_ids)
            if len(blocks):
                self.pool.acquire_cached_blocks(blocks)
                self._set_blocks(index, blocks, len(blocks) * KV_BLOCK_SIZE)

    def cache_prefix(self, index: int, token_ids: NDArray[np.int32]) -> None:
        """Insert the sequence's full blocks within `token_ids`, which have been scheduled, into the prefix cache."""
        block_count = len(token_ids) // KV_BLOCK_SIZE
        if block_count:
            blocks = self._get_blocks(index, block_count)
            self._prefix_cache.insert_blocks(token_ids[: block_count * KV_BLOCK_SIZE], blocks)

    def share_prefix(self, index: int, source_index: int, token_count: int) -> None:
        """Start an empty sequence from the first `token_count` tokens of another."""
        blocks = self._get_blocks(source_index, count_blocks(token_count))
        self.pool.increment_ref_counts(blocks)
        self._set_blocks(index, blocks, token_count)

    def _get_blocks(self, index: int, block_count: int) -> BlockIds:
        return self.block_tables[index, :block_count].astype(np.int64)

    def _set_blocks(self, index: int, blocks: BlockIds, token_count: int) -> None:
        self.block_tables[index, : len(blocks)] = blocks
        self._num_blocks[index] = len(blocks)
        self.num_computed_tokens[index] = token_count

    def count_missing_blocks(self, index: int, token_count: int) -> int:
        return count_blocks(token_count) - int(self._num_blocks[index])

    def allocate_prefill_slots(self, index: int, token_count: int) -> None:
        """Extend a sequence to `token_count` computed tokens. Its last block must not be shared, unless it is full."""
        first_block = int(self._num_blocks[index])
        block_count = count_blocks(token_count)
        if block_count > first_block:
            self.block_tables[index, first_block:block_count] = self.pool.allocate_blocks(block_count - first_block)
            self._num_blocks[index] = block_count
        self.num_computed_tokens[index] = token_count

    def allocate_decode_slots(
        self, indices: IndexArray, starts: IndexArray, ends: IndexArray, may_share: bool
    ) -> IndexArray | None:
        """Extend sequences from `starts` to `ends` tokens, by at most one block each.

        Return the blocks to copy first, [copies, 2], or None, with nothing changed, if too few blocks are free.
        Without `may_share`, no sequence has a partly filled block in common with another.
        """
        growing_indices = indices[ends > self._num_blocks[indices] * KV_BLOCK_SIZE]
        copy_on_write_indices = self._find_copy_on_write(indices, starts) if may_share else EMPTY_INDICES
        if len(growing_indices) + len(copy_on_write_indices) > self.pool.available_count:
            return None
        blocks_to_copy = EMPTY_INDICES
        if len(copy_on_write_indices):
            columns = self.num_computed_tokens[copy_on_write_indices] // KV_BLOCK_SIZE
            sources = self.block_tables[copy_on_write_indices, columns].astype(np.int64)
            targets = self.block_tables[copy_on_write_indices, columns] = self.pool.allocate_blocks(
                len(copy_on_write_indices)
            )
            self.pool.free_blocks(sources, may_repeat=True)
            blocks_to_copy = np.column_stack([sources, targets])
        if len(growing_indices):
            self.block_tables[growing_indices, self._num_blocks[growing_indices]] = self.pool.allocate_blocks(
                len(growing_indices)
            )
            self._num_blocks[growing_indices] += 1
        self.num_computed_tokens[indices] = ends
        return blocks_to_copy

    def _find_copy_on_write(self, indices: IndexArray, starts: IndexArray) -> IndexArray:
        """Return the sequences that must copy their last block. If all its holders write to it, one keeps it."""
        is_partial = starts % KV_BLOCK_SIZE > 0
        indices = indices[is_partial]
        blocks = self.block_tables[indices, starts[is_partial] // KV_BLOCK_SIZE]
        must_copy = self.pool.ref_counts[blocks] > 1
        if must_copy.any():
            distinct_blocks, first_writers, writer_counts = np.unique(blocks, return_index=True, return_counts=True)
            must_copy[first_writers[writer_counts == self.pool.ref_counts[distinct_blocks]]] = False
        return indices[must_copy]

    def fork_block_tables(self, targets: IndexArray, sources: IndexArray) -> None:
        """Give each of `targets` the blocks that its source has now."""
        new_blocks = self._list_blocks(sources)
        old_blocks = self._list_blocks(targets)
        self.pool.increment_ref_counts(new_blocks)
        self.pool.free_blocks(old_blocks, may_repeat=True)
        width = self._num_blocks[sources].max()
        self.block_tables[targets, :width] = self.block_tables[sources, :width]
        self._num_blocks[targets] = self._num_blocks[sources]
        self.num_computed_tokens[targets] = self.num_computed_tokens[sources]

    def _list_blocks(self, indices: IndexArray) -> BlockIds:
        block_counts = self._num_blocks[indices]
        width = block_counts.max()
        return self.block_tables[indices, :width][np.arange(width) < block_counts[:, None]].astype(np.int64)

    def free_sequence(self, index: int) -> None:
        self.pool.free_blocks(self._get_blocks(index, self._num_blocks[index]))
        self._num_blocks[index] = 0
        self._expected_blocks[index] = 0
        self.num_computed_tokens[index] = 0
