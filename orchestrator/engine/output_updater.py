"""Applies a step's sampled tokens to the persistent batch. The native engine and the external ones share it."""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import groupby

import numpy as np

from orchestrator.engine.beam_search import BeamCandidate, select_beams
from orchestrator.engine.persistent_batch import PersistentBatch
from orchestrator.engine.sampling_metadata import SamplingRows
from orchestrator.engine.sequence_group import NO_TOKEN_ERROR, SequenceGroup
from orchestrator.engine.stop_checker import StopChecker
from orchestrator.forward_batch import IndexArray, SamplerOutput


@dataclass
class BatchUpdate:
    """What changed in the persistent batch. The caller applies these changes to the KV cache."""

    extended_indices: IndexArray  # the sequences that got a token, with repeats; some may have been freed
    token_count: int  # one for each position of a request, however many sequences it has
    fork_targets: list[int] = field(default_factory=list)  # beams, which now continue the sequence that was at...
    fork_sources: list[int] = field(default_factory=list)  # ...these indices
    released_indices: list[int] = field(default_factory=list)  # which no longer hold a sequence
    finished_groups: list[SequenceGroup] = field(default_factory=list)


class OutputUpdater:
    def __init__(self, batch: PersistentBatch, stop_checker: StopChecker) -> None:
        self._batch = batch
        self._stop_checker = stop_checker

    def apply_output(self, rows: SamplingRows, output: SamplerOutput) -> BatchUpdate:
        batch = self._batch
        is_accepted = batch.sequence_ids[rows.indices] == rows.sequence_ids  # else it finished, or was preempted
        token_ids = output.token_ids[:, 0]
        if rows.has_drafts:
            is_accepted &= self._verify_drafts(rows, token_ids)
        update = BatchUpdate(rows.indices, self._count_tokens(rows, is_accepted))
        beam_rows = None
        if batch.beam_request_count:
            is_beam = batch.candidate_counts[rows.indices] > 1
            beam_rows = np.flatnonzero(is_accepted & is_beam)
            is_accepted &= ~is_beam

        accepted_rows = is_accepted.nonzero()[0]
        indices = update.extended_indices = rows.indices[accepted_rows]
        positions = rows.positions[accepted_rows]
        token_ids = token_ids[accepted_rows]
        lengths = positions + 1
        batch.token_ids[indices, positions] = token_ids
        batch.num_tokens[indices] = lengths  # of repeated indices, the last assignment holds
        if output.logprobs is not None:
            batch.logprobs[indices, positions] = output.logprobs[accepted_rows, 0]
        may_finish = self._stop_checker.get_stop_candidate_mask(token_ids) | (lengths >= batch.max_lens[indices])
        for row in may_finish.nonzero()[0].tolist():
            self._check_finished(int(indices[row]), int(positions[row]), int(token_ids[row]), update)
        if beam_rows is not None and len(beam_rows):
            self._update_beams(rows.indices[beam_rows].tolist(), beam_rows, output, update)
        return update

    def _verify_drafts(self, rows: SamplingRows, token_ids: IndexArray) -> np.ndarray:
        """Return which rows follow only draft tokens that equal what the rows before them sampled."""
        is_mismatch = token_ids != self._batch.token_ids[rows.indices, rows.positions]
        prior_mismatch_counts = is_mismatch.cumsum() - is_mismatch
        draft_counts = rows.positions - self._batch.num_tokens[rows.indices]
        first_rows = np.arange(len(token_ids)) - draft_counts
        return prior_mismatch_counts == prior_mismatch_counts.take(first_rows, mode="clip")

    def _count_tokens(self, rows: SamplingRows, is_accepted: np.ndarray) -> int:
        if not self._batch.multi_sequence_request_count:
            return int(np.count_nonzero(is_accepted))
        indices = rows.indices[is_accepted]
        is_sibling = (np.diff(self._batch.get_arrival_indices(indices)) == 0) & (np.diff(indices) != 0)
        return len(indices) - int(np.count_nonzero(is_sibling))

    def _check_finished(self, index: int, position: int, token_id: int, update: BatchUpdate) -> None:
        batch = self._batch
        group = batch.groups[index]
        if group is None:  # an earlier row of this step finished it
            return
        if token_id < 0:
            group.error = NO_TOKEN_ERROR
            self._finish_group(group, update)
            return
        finish_reason = self._stop_checker.get_finish_reason(
            group.request.sampling_params, batch.token_ids[index, :position], token_id, batch.max_lens[index]
        )
        if finish_reason is None:
            return
        completion = batch.build_completion(index, position + 1, finish_reason)
        group.completions.append((batch.get_sample_index(index), completion))
        if len(group.indices) == 1:
            self._finish_group(group, update)
        else:
            group.indices.remove(index)
            batch.free_index(index)
            update.released_indices.append(index)

    def _finish_group(self, group: SequenceGroup, update: BatchUpdate) -> None:
        update.released_indices += (*group.indices, *group.spare_indices)
        update.finished_groups.append(group)
        self._batch.remove_group(group)

    def _update_beams(self, indices: list[int], rows: IndexArray, output: SamplerOutput, update: BatchUpdate) -> None:
        batch = self._batch
        assert output.ranking_scores is not None and output.scores is not None and output.logprobs is not None
        parent_scores = np.array([batch.groups[index].beam_scores[batch.get_sample_index(index)] for index in indices])
        ranking_scores = output.ranking_scores[rows] + parent_scores[:, None]
        is_allowed = (output.token_ids[rows] >= 0) & np.isfinite(ranking_scores)
        ranking_scores[~is_allowed] = -np.inf
        scores = output.scores[rows] + parent_scores[:, None]
        parent_indices = np.broadcast_to(np.array(indices)[:, None], scores.shape)
        fields = scores, output.token_ids[rows], output.logprobs[rows], parent_indices
        flat_fields = [values.ravel().tolist() for values in fields]

        new_beams: list[BeamCandidate] = []
        stop = 0
        for group, row_groups in groupby([batch.groups[index] for index in indices]):
            start = stop
            stop += len(list(row_groups))
            order = (-ranking_scores[start:stop]).argsort(axis=None, kind="stable")
            candidate_count = min(np.count_nonzero(is_allowed[start:stop]), batch.candidate_counts[indices[start]])
            best = (order[:candidate_count] + start * scores.shape[1]).tolist()
            candidates = [BeamCandidate(*[values[entry] for values in flat_fields]) for entry in best]
            new_beams += self._advance_beam_search(group, candidates, update)
        if new_beams:
            self._fork_beams(new_beams, update)

    def _advance_beam_search(
        self, group: SequenceGroup, candidates: list[BeamCandidate], update: BatchUpdate
    ) -> list[BeamCandidate]:
        batch = self._batch
        length = batch.num_tokens[group.indices[0]]
        max_length = batch.max_lens[group.indices[0]]

        def get_finish_reason(candidate: BeamCandidate) -> str | None:
            previous_token_ids = batch.token_ids[candidate.parent_index, :length]
            params = group.request.sampling_params
            return self._stop_checker.get_finish_reason(params, previous_token_ids, candidate.token_id, max_length)

        beams = select_beams(batch, group, candidates, get_finish_reason)
        if not beams:
            group.error = None if group.completions else NO_TOKEN_ERROR
            self._finish_group(group, update)
            return []
        all_indices = group.indices + group.spare_indices
        update.released_indices += group.indices[len(beams) :]
        group.indices = all_indices[: len(beams)]
        group.spare_indices = all_indices[len(beams) :]
        group.beam_scores = [beam.score for beam in beams]
        update.fork_targets += group.indices
        return beams

    def _fork_beams(self, beams: list[BeamCandidate], update: BatchUpdate) -> None:
        batch = self._batch
        update.fork_sources = [beam.parent_index for beam in beams]
        targets = np.array(update.fork_targets)
        sources = np.array(update.fork_sources)
        lengths = batch.num_tokens[sources]
        width = lengths.max()
        batch.token_ids[targets, :width] = batch.token_ids[sources, :width]
        batch.token_ids[targets, lengths] = [beam.token_id for beam in beams]
        if batch.logprobs_request_count:
            batch.logprobs[targets, :width] = batch.logprobs[sources, :width]
            batch.logprobs[targets, lengths] = [beam.logprob for beam in beams]
        batch.num_tokens[targets] = lengths + 1
        update.extended_indices = np.concatenate([update.extended_indices, targets])
