"""Prefix caching: finds the KV cache blocks that already hold the start of a prompt.

The cached prompts are kept in lexicographic order, so the longest match with a new prompt is one of its two neighbours.
A lookup thus compares whole arrays, and costs no Python work for each block.
"""

from __future__ import annotations

from bisect import bisect_left
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from orchestrator.engine.block_pool import BlockIds, BlockPool
from orchestrator.forward_batch import KV_BLOCK_SIZE

_BLOCK_BYTES = KV_BLOCK_SIZE * np.dtype(np.int32).itemsize
_NO_BLOCKS: BlockIds = np.zeros(0, np.int64)
_MIN_ENTRY_LIMIT = 256


class _Entry(NamedTuple):
    blocks: BlockIds
    generations: NDArray[np.int64]  # of the blocks when they were cached; a block that was allocated since is stale


class PrefixCache:
    def __init__(self, pool: BlockPool) -> None:
        self._pool = pool
        self._keys: list[bytes] = []  # the token ids of whole blocks, sorted
        self._entries: dict[bytes, _Entry] = {}
        self._entry_limit = _MIN_ENTRY_LIMIT

    def find_blocks(self, token_ids: NDArray[np.int32]) -> BlockIds:
        """Return the blocks of the longest cached prefix of `token_ids`."""
        key = token_ids.tobytes()
        while True:
            key_index = bisect_left(self._keys, key)
            neighbours = self._keys[max(key_index - 1, 0) : key_index + 1]
            matches = [(_count_common_blocks(key, neighbour), neighbour) for neighbour in neighbours]
            block_count, best_key = max(matches, default=(0, b""))
            if not block_count:
                return _NO_BLOCKS
            if not self._drop_stale_blocks(best_key):
                return self._entries[best_key].blocks[:block_count]

    def insert_blocks(self, token_ids: NDArray[np.int32], blocks: BlockIds) -> None:
        """Insert `blocks`, which hold `token_ids` from position 0 on, into the cache."""
        self._pool.mark_cached(blocks)
        self._insert_entry(token_ids.tobytes(), _Entry(blocks, self._pool.generations[blocks]))
        if len(self._keys) > self._entry_limit:
            for key in self._keys.copy():
                if key in self._entries:
                    self._drop_stale_blocks(key)
            self._entry_limit = max(2 * len(self._keys), _MIN_ENTRY_LIMIT)

    def _insert_entry(self, key: bytes, entry: _Entry) -> None:
        if key not in self._entries:
            key_index = bisect_left(self._keys, key)
            self._keys.insert(key_index, key)
            # An earlier chunk of the same prompt is now redundant.
            if key_index and key.startswith(self._keys[key_index - 1]):
                previous = self._entries[self._keys[key_index - 1]]
                if previous.blocks[-1] == entry.blocks[len(previous.blocks) - 1]:
                    del self._entries[self._keys.pop(key_index - 1)]
        self._entries[key] = entry

    def _drop_stale_blocks(self, key: bytes) -> bool:
        """Truncate the entry before its first stale block, and return whether there was one."""
        entry = self._entries[key]
        is_stale = self._pool.generations[entry.blocks] != entry.generations
        valid_count = int(is_stale.argmax())
        if not is_stale[valid_count]:
            return False
        del self._entries[self._keys.pop(bisect_left(self._keys, key))]
        shorter_key = key[: valid_count * _BLOCK_BYTES]
        if valid_count and shorter_key not in self._entries:
            self._insert_entry(shorter_key, _Entry(entry.blocks[:valid_count], entry.generations[:valid_count]))
        return True


def _count_common_blocks(first: bytes, second: bytes) -> int:
    length = min(len(first), len(second))
    if first[:_BLOCK_BYTES] != second[:_BLOCK_BYTES]:
        return 0
    differs = np.frombuffer(first, np.uint8, length) != np.frombuffer(second, np.uint8, length)
    first_difference = int(differs.argmax())
    return (first_difference if differs[first_difference] else length) // _BLOCK_BYTES
