"""Allocates KV cache blocks, with reference counts. A freed block keeps its content until it is allocated again."""

from __future__ import annotations

from collections import deque
from typing import Any

import numpy as np
from numpy.typing import NDArray

BlockIds = NDArray[np.int64]  # NumPy would convert narrower indices at each use


class BlockPool:
    """Allocation order: free blocks, evictable blocks in the order of their release, blocks never allocated.

    On a CPU, a block that was never used takes no memory.
    """

    def __init__(self, block_count: int) -> None:
        self.block_count = block_count
        self.available_count = block_count
        self.ref_counts = np.zeros(block_count, np.int64)
        self.generations = np.zeros(block_count, np.int64)  # how often each block was allocated
        self._is_cached = np.zeros(block_count, bool)  # the prefix cache may refer to it
        self._free_stack = np.empty(block_count, np.int64)
        self._free_count = 0
        self._evictable: deque[BlockIds] = deque()  # a block that was referenced again is skipped when dequeued
        self._is_in_evictable = np.zeros(block_count, bool)
        self._used_count = 0

    def allocate_blocks(self, count: int) -> BlockIds:
        """`count` must not exceed `available_count`."""
        reused_count = min(count, self._free_count)
        self._free_count -= reused_count
        blocks = self._free_stack[self._free_count : self._free_count + reused_count].copy()
        if reused_count < count:
            blocks = np.concatenate([blocks, *self._take_cached_or_unused(count - reused_count)])
        self.ref_counts[blocks] = 1
        self.generations[blocks] += 1
        self.available_count -= count
        return blocks

    def _take_cached_or_unused(self, count: int) -> list[BlockIds]:
        parts = []
        while count and self._evictable:
            blocks = self._evictable.popleft()
            if len(blocks) > count:
                self._evictable.appendleft(blocks[count:])
                blocks = blocks[:count]
            self._is_in_evictable[blocks] = False
            blocks = blocks[self.ref_counts[blocks] == 0]
            self._is_cached[blocks] = False
            parts.append(blocks)
            count -= len(blocks)
        if count:
            parts.append(np.arange(self._used_count, self._used_count + count))
            self._used_count += count
        return parts

    def mark_cached(self, blocks: BlockIds) -> None:
        self._is_cached[blocks] = True

    def acquire_cached_blocks(self, blocks: BlockIds) -> None:
        """Add a reference to each of the distinct `blocks`, which may be free."""
        self.available_count -= int(np.count_nonzero(self.ref_counts[blocks] == 0))
        self.ref_counts[blocks] += 1

    def increment_ref_counts(self, blocks: BlockIds) -> None:
        """`blocks` are in use, and may repeat."""
        np.add.at(self.ref_counts, blocks, 1)

    def free_blocks(self, blocks: BlockIds, may_repeat: bool = False) -> None:
        """Drop a reference to each of `blocks`. Of those that become free, the last is evicted first."""
        drop_counts: Any = 1
        if may_repeat:
            blocks, drop_counts = np.unique(blocks, return_counts=True)
        ref_counts = self.ref_counts[blocks] = self.ref_counts[blocks] - drop_counts
        blocks = blocks[ref_counts == 0]
        self.available_count += len(blocks)
        is_cached = self._is_cached[blocks]
        evictable = blocks[is_cached & ~self._is_in_evictable[blocks]]
        if len(evictable):
            self._is_in_evictable[evictable] = True
            self._evictable.append(evictable[::-1])
        uncached = blocks[~is_cached]
        self._free_stack[self._free_count : self._free_count + len(uncached)] = uncached
        self._free_count += len(uncached)
