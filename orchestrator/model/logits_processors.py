"""Penalties, bans and forced tokens, applied on the device to all rows at once. The rules are transformers'."""

from __future__ import annotations

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from orchestrator.forward_batch import IndexArray, LogitsProcessorMetadata, TokenHistory
from orchestrator.kernels.interface import Kernels

_ANY_TOKEN = -1
_BEFORE_START = -2


class LogitsProcessor:
    """Edits `logits` [rows, columns] in place. They are the columns `vocab_range` of the vocabulary."""

    def __init__(self, kernels: Kernels, logits: Tensor, vocab_range: range) -> None:
        self._kernels = kernels
        self._logits = logits
        self._vocab_range = vocab_range
        self._flat_logits = logits.as_strided(((len(logits) - 1) * logits.stride(0) + logits.shape[1],), (1,))

    def apply_processors(
        self, metadata: LogitsProcessorMetadata, logsumexp: Tensor | None, last_token_ids: Tensor | None
    ) -> None:
        """`logsumexp` [rows] is needed for beams. `last_token_ids` [rows] replaces placeholders in the histories."""
        forced = self._locate_pairs(metadata.forced) if len(metadata.forced) else None
        forced_logits = None if forced is None else self._flat_logits[forced]
        for history in metadata.histories:
            self._apply_history(history, logsumexp, last_token_ids)
        if len(metadata.banned):
            self._flat_logits.index_fill_(0, self._locate_pairs(metadata.banned), -torch.inf)
        if len(metadata.forced_rows):
            self._logits.index_fill_(0, self._kernels.copy_to_device(metadata.forced_rows), -torch.inf)
        if forced is not None and forced_logits is not None:  # their log-probability becomes 0, and NaN stays NaN
            certain_logits = 0 if logsumexp is None else logsumexp[forced // self._logits.stride(0)]
            self._flat_logits[forced] = forced_logits * 0 + certain_logits

    def _locate_pairs(self, pairs: IndexArray) -> Tensor:
        """Return the offsets of those (row, token id) `pairs` that lie in this rank's columns."""
        rows, token_ids = pairs.T
        is_local = (token_ids >= self._vocab_range.start) & (token_ids < self._vocab_range.stop)
        offsets = rows * self._logits.stride(0) + token_ids - self._vocab_range.start
        return self._kernels.copy_to_device(offsets[is_local])

    def _apply_history(self, history: TokenHistory, logsumexp: Tensor | None, last_token_ids: Tensor | None) -> None:
        rows = self._kernels.copy_to_device(history.rows)
        lengths = self._kernels.copy_to_device(history.lengths)[:, None]
        token_ids = self._kernels.copy_to_device(history.token_ids).long()  # [rows, positions]
        if last_token_ids is not None:
            token_ids.scatter_(1, lengths - 1, last_token_ids[rows, None])
        is_present = torch.arange(token_ids.shape[1], device=token_ids.device) < lengths

        penalty = history.repetition_penalty
        if penalty != 1:
            offsets, is_local = self._locate_tokens(rows, token_ids, is_present)
            logits = self._flat_logits[offsets]
            origin = logsumexp[rows, None] if history.penalizes_logprobs and logsumexp is not None else 0
            scores = logits - origin
            penalized = torch.where(scores < 0, scores * penalty, scores / penalty) + origin
            self._scatter_logits(offsets, torch.where(is_local, penalized, logits), "amin" if penalty > 1 else "amax")

        prefix_length = history.no_repeat_ngram_size - 1
        if 0 <= prefix_length < token_ids.shape[1]:
            ends_ngram = is_present[:, prefix_length:].clone()
            suffixes = _gather_suffixes(token_ids, lengths, prefix_length)
            for offset in range(prefix_length):
                ends_ngram &= token_ids[:, offset : offset + ends_ngram.shape[1]] == suffixes[:, offset, None]
            self._ban_tokens(rows, token_ids[:, prefix_length:], ends_ngram)

        if history.bad_words_ids:
            words = self._kernels.copy_to_device(_pad_words(history.bad_words_ids))
            prefixes = words[:, :-1]
            suffixes = _gather_suffixes(token_ids, lengths, prefixes.shape[1])
            is_match = ((suffixes[:, None] == prefixes) | (prefixes == _ANY_TOKEN)).all(2)  # [rows, words]
            self._ban_tokens(rows, words[:, -1].expand_as(is_match), is_match)

    def _locate_tokens(self, rows: Tensor, token_ids: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits' offsets for `token_ids` [rows, tokens], and which are in `mask` and in local columns.

        The others get arbitrary valid offsets, spread out so that their atomic updates do not contend.
        """
        column_count = len(self._vocab_range)
        columns = token_ids - self._vocab_range.start
        is_local = mask & (columns >= 0) & (columns < column_count)
        spare_columns = torch.arange(token_ids.shape[1], device=token_ids.device) % column_count
        return rows[:, None] * self._logits.stride(0) + torch.where(is_local, columns, spare_columns), is_local

    def _ban_tokens(self, rows: Tensor, token_ids: Tensor, mask: Tensor) -> None:
        offsets, is_banned = self._locate_tokens(rows, token_ids, mask)
        self._scatter_logits(offsets, torch.where(is_banned, -torch.inf, torch.inf), "amin")

    def _scatter_logits(self, offsets: Tensor, values: Tensor, reduction: str) -> None:
        self._flat_logits.scatter_reduce_(0, offsets.flatten(), values.flatten(), reduction)


def _gather_suffixes(token_ids: Tensor, lengths: Tensor, suffix_length: int) -> Tensor:
    """Return each row's last `suffix_length` tokens, [rows, suffix_length]."""
    positions = lengths + torch.arange(-suffix_length, 0, device=token_ids.device)
    return token_ids.gather(1, positions.clamp(min=0)).masked_fill_(positions < 0, _BEFORE_START)


@lru_cache(maxsize=64)
def _pad_words(words: tuple[tuple[int, ...], ...]) -> IndexArray:
    """Return [words, longest word], aligned at their ends."""
    width = max(map(len, words))
    return np.array([(_ANY_TOKEN,) * (width - len(word)) + word for word in words])
