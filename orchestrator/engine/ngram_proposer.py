"""Speculative decoding by n-gram prompt lookup: drafts continue the latest earlier occurrence of the suffix."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

MAX_DRAFT_TOKENS = 11

_MATCH_LENGTHS = (1, 2, 3, 4, 6, 8, 12, 16)
_MAX_COOLDOWN_STEPS = 4
_CODE_POINT_COUNT = 0x110000
_PRIOR_OBSERVATION_COUNT = 4.0
_MAX_OBSERVATION_COUNT = 256.0


@dataclass(slots=True)
class ProposerState:
    """A sequence's tokens as characters, which `str.rfind` searches quickly, and its last prediction."""

    text: str
    encoder_length: int  # the text starts with the encoder's tokens
    match_length: int = 0  # the tokens that the prediction is based on
    predicted_token_ids: list[int] = field(default_factory=list)
    cooldown_steps: int = 0  # steps to skip before the next lookup


def create_proposer_state(encoder_token_ids: list[int]) -> ProposerState:
    return ProposerState(_convert_to_text(encoder_token_ids), len(encoder_token_ids))


def _convert_to_text(token_ids: list[int]) -> str:
    return "".join([chr(token_id % _CODE_POINT_COUNT) for token_id in token_ids])


class NgramProposer:
    """It learns the acceptance rate of each match length, also from predictions that were too unlikely to schedule."""

    def __init__(self) -> None:
        lengths = range(_MATCH_LENGTHS[-1] + 1)
        self._acceptance_rates = [length / (length + 2.5) for length in lengths]
        self._observation_counts = [_PRIOR_OBSERVATION_COUNT for _ in lengths]

    def propose_tokens(
        self, state: ProposerState, token_ids: NDArray[np.int32], max_count: int, min_probability: float
    ) -> list[int]:
        """Return up to `max_count` tokens, each of which is accepted with at least `min_probability`."""
        new_token_ids = token_ids[len(state.text) - state.encoder_length :].tolist()
        self._update_acceptance_rates(state, new_token_ids)
        text = state.text = state.text + _convert_to_text(new_token_ids)
        match_length = 0
        match_end = 0
        for length in _MATCH_LENGTHS:
            match_start = text.rfind(text[-length:], 0, -1)
            if match_start < 0:
                break
            match_length = length
            match_end = match_start + length

        predicted = state.predicted_token_ids = []
        state.match_length = match_length
        probability = 1.0
        while match_length and probability >= min_probability and len(predicted) <= max_count:
            probability *= self._acceptance_rates[min(match_length + len(predicted), _MATCH_LENGTHS[-1])]
            predicted.append(ord(text[match_end + len(predicted) % (len(text) - match_end)]))  # periodic
        state.cooldown_steps = 0 if len(predicted) > 1 else self._count_cooldown_steps(match_length, min_probability)
        return predicted[:-1]

    def _count_cooldown_steps(self, match_length: int, min_probability: float) -> int:
        """A match grows by at most one token a step, so no lookup can succeed until it may be long enough."""
        rates = self._acceptance_rates[match_length + 1 : match_length + 1 + _MAX_COOLDOWN_STEPS]
        return next((steps for steps, rate in enumerate(rates) if rate >= min_probability), len(rates))

    def _update_acceptance_rates(self, state: ProposerState, new_token_ids: list[int]) -> None:
        pairs = zip(state.predicted_token_ids, new_token_ids, strict=False)
        for length, (predicted, actual) in enumerate(pairs, state.match_length):
            length = min(length, _MATCH_LENGTHS[-1])
            observation_count = min(self._observation_counts[length] + 1, _MAX_OBSERVATION_COUNT)
            self._observation_counts[length] = observation_count
            error = (predicted == actual) - self._acceptance_rates[length]
            self._acceptance_rates[length] += error / observation_count
            if predicted != actual:
                break
