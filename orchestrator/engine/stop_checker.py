"""Stop conditions. A vector filter finds the few tokens that may end a sequence, and only those are checked."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from orchestrator.engine.request import SamplingParams, TokenBytes
from orchestrator.forward_batch import IndexArray


class StopChecker:
    def __init__(self, token_bytes: TokenBytes) -> None:
        """`token_bytes` may be filled later, before the first request with stop strings."""
        self._token_bytes = token_bytes
        self._may_stop = np.array([True, False])  # by token id + 1; the last entry stands for all larger ids
        self._eos_token_ids: set[int] = set()
        self._final_bytes: set[int] = set()

    def register_params(self, params: SamplingParams) -> None:
        """Add the EOS tokens of `params` to the filter, and the tokens that hold the last byte of a stop string."""
        if not self._eos_token_ids.issuperset(params.eos_token_id):
            self._eos_token_ids.update(params.eos_token_id)
            self._mark_tokens(list(params.eos_token_id))
        for stop_string in params.stop_strings:
            final_byte = stop_string.encode()[-1]
            if final_byte not in self._final_bytes:
                self._final_bytes.add(final_byte)
                self._mark_tokens([token for token, text in enumerate(self._token_bytes) if final_byte in text])

    def _mark_tokens(self, token_ids: list[int]) -> None:
        missing_count = max(token_ids, default=0) + 3 - len(self._may_stop)
        self._may_stop = np.pad(self._may_stop, (0, max(missing_count, 0)))
        self._may_stop[np.array(token_ids, np.int64) + 1] = True

    def get_stop_candidate_mask(self, token_ids: IndexArray) -> NDArray[np.bool_]:
        """Return which tokens may stop a sequence. That includes the invalid token -1."""
        return self._may_stop.take(token_ids + 1, mode="clip")

    def get_finish_reason(
        self, params: SamplingParams, previous_token_ids: NDArray[np.int32], token_id: int, max_length: int
    ) -> str | None:
        if token_id in params.eos_token_id:
            return "stop"
        for stop_string in params.stop_strings:
            if self._completes_stop_string(stop_string.encode(), previous_token_ids, token_id):
                return "stop"
        return "length" if len(previous_token_ids) + 1 >= max_length else None

    def _completes_stop_string(self, stop: bytes, previous_token_ids: NDArray[np.int32], token_id: int) -> bool:
        """As in transformers, the string must end in the last token, and may begin in the prompt."""
        last_text = self._token_bytes[token_id]
        if stop[-1] not in last_text:
            return False
        overlap = len(stop) - 1
        previous_tail = previous_token_ids[max(len(previous_token_ids) - overlap, 0) :].tolist()
        previous_text = b"".join([self._token_bytes[token] for token in previous_tail])
        return stop in previous_text[max(len(previous_text) - overlap, 0) :] + last_text
