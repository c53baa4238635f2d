"""Turns a step's logits into tokens, on the device. Tensor ranks exchange only their candidates where that is exact."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from orchestrator.forward_batch import (
    MAX_TOP_K_CANDIDATES,
    MIN_KEEP_COLUMN,
    TEMPERATURE_COLUMN,
    TOP_K_COLUMN,
    SamplerOutput,
    SamplingMetadata,
    has_filters,
)
from orchestrator.kernels.interface import ArgmaxResult, Kernels
from orchestrator.model.logits_processors import LogitsProcessor
from orchestrator.model.transformer_layer import TensorGroup

_TIE_MARGIN = 8  # further candidates, for tokens that tie with the last one that top-k keeps
_MIN_CANDIDATES = 16
_MAX_EXACT_FLOAT32 = 1 << 24  # token ids are exchanged as float32


class CandidateScores(NamedTuple):
    """[rows, candidates] each, but `logsumexp` [rows, 1]."""

    ranking_keys: Tensor
    logits: Tensor  # after the logits processors
    raw_logits: Tensor
    logsumexp: Tensor  # of the raw logits


class SampledTokens(NamedTuple):
    """A step's result on the device."""

    token_ids: Tensor  # [rows, candidates]
    scores: CandidateScores | None = None
    params: NDArray[np.float64] | None = None

    def copy_to_host_async(self, kernels: Kernels) -> Callable[[], SamplerOutput]:
        """Start the copy. The returned function waits for it, and may be called more than once."""
        wait_for_arrays = kernels.copy_to_host_async(self.token_ids, *(self.scores or ()))
        if self.scores is None:
            return lambda: SamplerOutput(wait_for_arrays()[0])

        @cache
        def wait_for_output() -> SamplerOutput:
            token_ids, ranking_keys, logits, raw_logits, logsumexp = wait_for_arrays()
            temperatures = np.zeros((1, 1)) if self.params is None else self.params[:, TEMPERATURE_COLUMN, None]
            temperatures = np.where(temperatures > 0, temperatures, 1.0)
            with np.errstate(invalid="ignore"):  # a row without finite logits has the token id -1
                ranking_scores = ranking_keys - logsumexp / temperatures
                scores = (logits - logsumexp) / temperatures
                return SamplerOutput(token_ids, ranking_scores, scores, raw_logits - logsumexp)

        return wait_for_output


class _Candidates(NamedTuple):
    """[rows, columns] each."""

    logits: Tensor
    raw_logits: Tensor
    token_ids: Tensor | None = None  # None if a column is its token id


class Sampler:
    """With a `tensor_group`, every rank ends with the sampled tokens, so each can embed them in the next step."""

    def __init__(
        self, kernels: Kernels, tensor_group: TensorGroup | None = None, vocab_ranges: Sequence[range] = ()
    ) -> None:
        """`vocab_ranges` holds the columns of each tensor rank."""
        self._kernels = kernels
        self._tensor_group = tensor_group
        self._vocab_ranges = vocab_ranges

    def sample_tokens(
        self, logits: Tensor, metadata: SamplingMetadata, last_token_ids: Tensor | None = None
    ) -> SampledTokens:
        """`logits` [rows, vocabulary] is changed in place. A tensor rank needs only its own columns of it."""
        group = self._tensor_group
        if group is None:
            return self._sample_unsharded(logits, metadata, last_token_ids)
        vocab_range = self._vocab_ranges[group.rank]
        local_logits = logits[:, vocab_range.start : vocab_range.stop]
        if metadata.needs_only_argmax:
            columns, keys = self._kernels.sample_top_k(local_logits, None, 1)
            return self.merge_argmax(ArgmaxResult(columns[:, 0], keys[:, 0].float()))
        top_count = _count_top_candidates(metadata)
        candidate_count = top_count or (0 if has_filters(metadata.params) else metadata.candidate_count)
        min_shard_size = min(map(len, self._vocab_ranges))
        if 0 < candidate_count <= min(min_shard_size, MAX_TOP_K_CANDIDATES) and logits.shape[1] <= _MAX_EXACT_FLOAT32:
            return self._sample_sharded(group, local_logits, metadata, last_token_ids, top_count)

        group.gather_logits(vocab_range)  # top-p and min-p over the whole vocabulary need all logits
        if group.rank == 0:
            sampled = self._sample_unsharded(logits, metadata, last_token_ids)
            group.all_gather(sampled.token_ids[:, :1].float())
            return sampled
        return SampledTokens(group.all_gather(logits.new_zeros(len(logits), 1))[0].long())

    def merge_argmax(self, argmax: ArgmaxResult) -> SampledTokens:
        """Return the greedy tokens, given the argmax among this rank's columns."""
        group = self._tensor_group
        if group is None:
            return SampledTokens(argmax.indices[:, None])
        values = argmax.values.masked_fill(argmax.indices < 0, torch.inf)
        token_ids = argmax.indices + self._vocab_ranges[group.rank].start
        gathered = group.all_gather(torch.stack([values, token_ids.float()], dim=1))  # [ranks, rows, 2]
        best_values, best_ranks = gathered[:, :, 0].max(0, keepdim=True)
        best_token_ids = gathered[:, :, 1].gather(0, best_ranks).long()
        return SampledTokens(best_token_ids.masked_fill_(best_values == torch.inf, -1).view(-1, 1))

    def _sample_unsharded(
        self, logits: Tensor, metadata: SamplingMetadata, last_token_ids: Tensor | None
    ) -> SampledTokens:
        kernels = self._kernels
        logsumexp = kernels.compute_logsumexp(logits) if _needs_scores(metadata) else None
        candidates = self._process_logits(logits, None, metadata, logsumexp, last_token_ids)
        is_single_pass = metadata.params is None and metadata.candidate_count == 1
        if kernels.selects_top_k_first and not is_single_pass:
            top_count = _count_top_candidates(metadata)
            if 0 < top_count < logits.shape[1]:
                columns = kernels.select_top_columns(logits, top_count)
                candidates = _Candidates(logits.gather(1, columns), candidates.raw_logits.gather(1, columns), columns)
        return self._sample_candidates(candidates, metadata, logsumexp)

    def _sample_sharded(
        self,
        group: TensorGroup,
        logits: Tensor,
        metadata: SamplingMetadata,
        last_token_ids: Tensor | None,
        top_count: int,
    ) -> SampledTokens:
        """Each rank offers its `top_count` largest logits, or if that is 0, its tokens with the best noisy keys."""
        kernels = self._kernels
        vocab_range = self._vocab_ranges[group.rank]
        logsumexp = self._compute_logsumexp(logits, group) if _needs_scores(metadata) else None
        raw_logits = self._process_logits(logits, group, metadata, logsumexp, last_token_ids).raw_logits
        if top_count:
            columns = kernels.select_top_columns(logits, top_count)
            offered_logits = logits.gather(1, columns)
        else:
            token_ids = torch.arange(vocab_range.start, vocab_range.stop, device=logits.device).expand_as(logits)
            columns = kernels.sample_top_k(logits, metadata.params, metadata.candidate_count, token_ids)[0]
            is_missing = columns < 0
            # A shard without a candidate is either all banned, or has a NaN or +inf that must fail the row.
            filler = logits.amax(1, keepdim=True) - torch.inf if metadata.processors else torch.nan
            filler = torch.where(is_missing[:, :1], filler, -torch.inf)
            offered_logits = torch.where(is_missing, filler, logits.gather(1, columns.clamp_(min=0)))
        fields = offered_logits, raw_logits.gather(1, columns), (columns + vocab_range.start).float()
        gathered = group.all_gather(torch.cat(fields, dim=1)).unflatten(2, (len(fields), -1))
        all_logits, all_raw_logits, all_token_ids = gathered.permute(2, 1, 0, 3).flatten(2).contiguous()
        return self._sample_candidates(
            _Candidates(all_logits, all_raw_logits, all_token_ids.long()), metadata, logsumexp
        )

    def _process_logits(
        self,
        logits: Tensor,
        group: TensorGroup | None,
        metadata: SamplingMetadata,
        logsumexp: Tensor | None,
        last_token_ids: Tensor | None,
    ) -> _Candidates:
        """With a `group`, `logits` is this rank's columns."""
        if metadata.processors is None:
            return _Candidates(logits, logits)
        raw_logits = logits.clone() if metadata.needs_logprobs else logits
        vocab_range = self._vocab_ranges[group.rank] if group else range(logits.shape[1])
        processor = LogitsProcessor(self._kernels, logits, vocab_range)
        processor.apply_processors(metadata.processors, logsumexp, last_token_ids)
        if logsumexp is not None and len(metadata.processors.renormalized_rows):
            rows = self._kernels.copy_to_device(metadata.processors.renormalized_rows)
            processed_logits = logits[rows]
            shifts = logsumexp[rows] - self._compute_logsumexp(processed_logits, group)
            logits[rows] = processed_logits + shifts[:, None]  # a score is a logit minus the raw logsumexp
        return _Candidates(logits, raw_logits)

    def _compute_logsumexp(self, logits: Tensor, group: TensorGroup | None) -> Tensor:
        logsumexp = self._kernels.compute_logsumexp(logits)
        if group is None:
            return logsumexp
        logsumexp.masked_fill_(logits.amax(1) == -torch.inf, -torch.inf)  # a kernel gives NaN for a banned shard
        return group.all_gather(logsumexp[:, None]).logsumexp(0)[:, 0]

    def _sample_candidates(
        self, candidates: _Candidates, metadata: SamplingMetadata, logsumexp: Tensor | None
    ) -> SampledTokens:
        columns, ranking_keys = self._kernels.sample_top_k(
            candidates.logits, metadata.params, metadata.candidate_count, candidates.token_ids
        )
        if candidates.token_ids is None and logsumexp is None:
            return SampledTokens(columns)
        token_ids = columns
        valid_columns = columns.clamp(min=0)
        if candidates.token_ids is not None:
            token_ids = candidates.token_ids.gather(1, valid_columns).masked_fill_(columns < 0, -1)
        if logsumexp is None:
            return SampledTokens(token_ids)
        logits = candidates.logits.gather(1, valid_columns)
        raw_logits = candidates.raw_logits.gather(1, valid_columns)
        scores = CandidateScores(ranking_keys, logits, raw_logits, logsumexp[:, None])
        return SampledTokens(token_ids, scores, metadata.params)


def _needs_scores(metadata: SamplingMetadata) -> bool:
    return metadata.needs_logprobs or metadata.candidate_count > 1


def _count_top_candidates(metadata: SamplingMetadata) -> int:
    """Return how many of each row's largest logits decide its result: a power of two, or 0 if that is too many."""
    count = metadata.candidate_count
    params = metadata.params
    if params is not None:
        sampled_params = params[params[:, TEMPERATURE_COLUMN] > 0]
        if not sampled_params[:, TOP_K_COLUMN].all():
            return 0
        count = max(count, int(sampled_params[:, [TOP_K_COLUMN, MIN_KEEP_COLUMN]].max()) + _TIE_MARGIN)
    count = max(1 << (count - 1).bit_length(), _MIN_CANDIDATES)
    return count if count <= MAX_TOP_K_CANDIDATES else 0
