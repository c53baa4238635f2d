"""Builds a step's `SamplingMetadata` from the persistent batch. It needs the tokens' positions, not their values."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from orchestrator.engine.persistent_batch import PersistentBatch
from orchestrator.engine.request import SamplingParams
from orchestrator.forward_batch import (
    EMPTY_INDICES,
    SEED_COLUMN,
    TEMPERATURE_COLUMN,
    IndexArray,
    LogitsProcessorMetadata,
    SamplingMetadata,
    TokenHistory,
)

_GREEDY = SamplingMetadata()
_NO_PAIRS = EMPTY_INDICES.reshape(0, 2)


class SamplingRows(NamedTuple):
    """What each row of a step's logits belongs to. The rows of one request are consecutive."""

    indices: IndexArray  # of the sequence in the persistent batch; a sequence with draft tokens has several rows
    positions: IndexArray  # of the token that the row samples
    sequence_ids: IndexArray
    has_drafts: bool = False


def build_sampling_metadata(batch: PersistentBatch, rows: SamplingRows) -> SamplingMetadata:
    if not (
        batch.sampling_request_count
        or batch.logprobs_request_count
        or batch.processor_request_count
        or batch.beam_request_count
    ):
        return _GREEDY
    params = None
    seeds = np.zeros(len(rows.indices), np.uint64)
    if batch.sampling_request_count:
        params = batch.sampling_params.take(rows.indices, axis=0)
        seeds = _compute_seeds(batch, rows)
        params[:, SEED_COLUMN] = seeds
        seeds[params[:, TEMPERATURE_COLUMN] == 0] = 0
    return SamplingMetadata(
        params=params if params is not None and params[:, TEMPERATURE_COLUMN].any() else None,
        candidate_count=int(batch.candidate_counts[rows.indices].max()) if batch.beam_request_count else 1,
        needs_logprobs=bool(batch.logprobs_request_count and batch.needs_logprobs[rows.indices].any()),
        processors=_build_processor_metadata(batch, rows, seeds) if batch.processor_request_count else None,
    )


def _compute_seeds(batch: PersistentBatch, rows: SamplingRows) -> np.ndarray:
    """A token's seed is a 53-bit hash of the job's seed, the request id, the sample index and the position."""
    from orchestrator.kernels.cpu.token_seeds import hash_positions  # a greedy job on a GPU never imports numba

    digests = np.empty(len(rows.indices), np.uint64)
    prefix_words = batch.seed_prefixes.view(np.uint64).reshape(len(batch.seed_prefixes), -1)
    hash_positions(prefix_words, batch.seed_prefix_lens, rows.indices, rows.positions, digests)
    return digests.byteswap() >> np.uint64(11)


def _build_processor_metadata(
    batch: PersistentBatch, rows: SamplingRows, seeds: np.ndarray
) -> LogitsProcessorMetadata | None:
    """The rules and their precedence are transformers'."""
    processor_ids = batch.processor_ids[rows.indices]
    histories = []
    banned = [_NO_PAIRS]
    renormalized_rows = [EMPTY_INDICES]
    forced: dict[int, list[int]] = {}
    for processor_id in set(processor_ids.tolist()) - {0}:
        row_indices = np.flatnonzero(processor_ids == processor_id)
        indices = rows.indices[row_indices]
        positions = rows.positions[row_indices]
        params = batch.groups[indices[0]].request.sampling_params
        prompt_lens = batch.prompt_lens[indices]
        first_free_positions = prompt_lens if params.forced_bos_token_id is None else np.maximum(prompt_lens, 2)
        is_first = positions == first_free_positions

        if params.renormalize_logits:
            renormalized_rows.append(row_indices)
        bad_tokens = [word[0] for word in params.bad_words_ids if len(word) == 1 and word[0] not in params.eos_token_id]
        banned.append(_list_pairs(row_indices, (*params.suppress_tokens, *bad_tokens)))
        banned.append(_list_pairs(row_indices[is_first], params.begin_suppress_tokens))
        banned.append(_list_pairs(row_indices[positions < batch.min_lens[indices]], params.eos_token_id))

        forced_tokens: dict[int, tuple[int, ...]] = {}
        if params.forced_bos_token_id is not None:
            forced_tokens |= dict.fromkeys(np.flatnonzero(positions == 1).tolist(), (params.forced_bos_token_id,))
        if params.forced_eos_token_id:
            final_members = np.flatnonzero(positions == batch.max_lens[indices] - 1).tolist()
            forced_tokens |= dict.fromkeys(final_members, params.forced_eos_token_id)
        for member_index, token_ids in forced_tokens.items():
            row = int(row_indices[member_index])
            forced[row] = _filter_forced_tokens(params, token_ids, is_first[member_index], int(seeds[row]))

        bad_words = tuple(word for word in params.bad_words_ids if len(word) > 1)
        if params.repetition_penalty != 1 or params.no_repeat_ngram_size or bad_words:
            token_history = batch.token_ids[indices, : positions.max()]
            settings = params.repetition_penalty, params.num_beams > 1, params.no_repeat_ngram_size, bad_words
            histories.append(TokenHistory(row_indices, token_history, positions, *settings))

    banned_pairs = np.concatenate(banned)
    if not (histories or len(banned_pairs) or forced):
        return None
    forced_pairs = np.array([(row, token) for row, tokens in forced.items() for token in tokens], np.int64)
    forced_rows = np.array([*forced], np.int64)
    return LogitsProcessorMetadata(
        histories, banned_pairs, forced_rows, forced_pairs.reshape(-1, 2), np.concatenate(renormalized_rows)
    )


def _list_pairs(rows: IndexArray, token_ids: tuple[int, ...]) -> IndexArray:
    if not (token_ids and len(rows)):
        return _NO_PAIRS
    return np.column_stack([rows.repeat(len(token_ids)), np.tile(token_ids, len(rows))])


def _filter_forced_tokens(params: SamplingParams, token_ids: tuple[int, ...], is_first: bool, seed: int) -> list[int]:
    """Forcing overrides every ban but suppression. Beams get all forced tokens, and `seed` picks one for others."""
    suppressed = {*params.suppress_tokens, *(params.begin_suppress_tokens if is_first else ())}
    allowed = sorted(set(token_ids) - suppressed)
    return allowed if params.num_beams > 1 or not allowed else [allowed[seed % len(allowed)]]
