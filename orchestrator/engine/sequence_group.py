"""The state of one request that is not in the persistent batch's arrays."""

from __future__ import annotations

from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from orchestrator.engine.ngram_proposer import ProposerState
from orchestrator.engine.request import CompletionOutput, Request, RequestOutput

NO_TOKEN_ERROR = "no token could be sampled: the logits are not finite, or the generation settings ban every token"


class SavedSequence(NamedTuple):
    """A sequence of a preempted request."""

    sample_index: int
    token_ids: NDArray[np.int32]
    logprobs: NDArray[np.float32]


class SequenceGroup:
    """A request's sequences: one for each sample or beam."""

    def __init__(self, request: Request, arrival_index: int) -> None:
        self.request = request
        self.arrival_index = arrival_index  # requests that arrived later are preempted first
        self.indices: list[int] = []  # of the unfinished sequences in the persistent batch
        self.spare_indices: list[int] = []  # reserved for beams that do not exist at present
        self.saved_sequences: list[SavedSequence] = []
        self.beam_scores = [0.0]  # of each unfinished beam
        self.completions: list[tuple[float, CompletionOutput]] = []  # each with its sort key
        self.error: str | None = None
        self.processor_settings: Any = None
        self.proposer_state: ProposerState | None = None
        self.cross_blocks: NDArray[np.int64] | None = None  # for the encoder's output
        self.is_encoding = False  # its encoder output has not yet been written to the KV cache
        # For a prefill-only task:
        self.scheduled_position_count = 0
        self.reduced_outputs: list[NDArray[Any]] = []

    def sort_completions(self) -> None:
        self.completions.sort(key=itemgetter(0))

    def build_output(self) -> RequestOutput:
        self.sort_completions()
        returned = self.completions[: self.request.sampling_params.num_return_sequences]
        return RequestOutput(self.request.request_id, [completion for _, completion in returned], self.error)
