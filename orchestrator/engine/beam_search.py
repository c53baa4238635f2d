"""One step of one request's beam search, with transformers' rules."""

from __future__ import annotations

from collections.abc import Callable
from operator import attrgetter
from typing import NamedTuple

from orchestrator.engine.persistent_batch import PersistentBatch
from orchestrator.engine.request import CompletionOutput
from orchestrator.engine.sequence_group import SequenceGroup


class BeamCandidate(NamedTuple):
    score: float  # the sum of the beam's processed log-probabilities
    token_id: int
    logprob: float
    parent_index: int  # of the beam that it extends, in the persistent batch


def select_beams(
    batch: PersistentBatch,
    group: SequenceGroup,
    candidates: list[BeamCandidate],
    get_finish_reason: Callable[[BeamCandidate], str | None],
) -> list[BeamCandidate]:
    """Add the `candidates` that finish to the group's completions, and return the continuing beams: none at the end.

    `candidates` are in the order of their ranking scores, which include the sampling noise.
    """
    params = group.request.sampling_params
    length = int(batch.num_tokens[group.indices[0]])
    output_length = length + 1 - len(group.request.prompt_token_ids)
    if params.do_sample:
        candidates.sort(key=attrgetter("score"), reverse=True)

    beams: list[BeamCandidate] = []
    for rank, candidate in enumerate(candidates):
        finish_reason = get_finish_reason(candidate)
        if finish_reason is None:
            beams.append(candidate)
            if len(beams) == params.num_beams:
                break
        elif rank < params.num_beams:
            token_ids, _, logprobs = batch.build_completion(candidate.parent_index, length, finish_reason)
            logprobs = [*logprobs, candidate.logprob] if params.logprobs else []
            completion = CompletionOutput([*token_ids, candidate.token_id], finish_reason, logprobs)
            group.completions.append((-candidate.score / output_length**params.length_penalty, completion))
    group.sort_completions()
    del group.completions[params.num_beams :]
    return beams if beams and _can_improve(group, beams[0].score, output_length) else []


def _can_improve(group: SequenceGroup, best_score: float, output_length: int) -> bool:
    params = group.request.sampling_params
    if len(group.completions) < params.num_beams:
        return True
    if params.early_stopping is True:
        return False
    if params.early_stopping == "never" and params.length_penalty > 0:
        output_length = group.request.max_new_tokens
    worst_finished_score = -group.completions[-1][0]
    return best_score / output_length**params.length_penalty > worst_finished_score
