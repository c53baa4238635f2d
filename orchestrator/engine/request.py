"""The engine's request and output types."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from numpy.typing import NDArray

from orchestrator.forward_batch import KV_BLOCK_SIZE, count_blocks

TokenBytes = list[bytes]
"""The text of each token id, for stop strings."""


@dataclass(frozen=True)
class SamplingParams:
    """Generation settings with every default filled in, under transformers' names and meanings."""

    seed: int = 0
    do_sample: bool = False
    temperature: float = 1.0
    top_k: int = 50
    top_p: float = 1.0
    min_p: float = 0.0
    num_beams: int = 1
    length_penalty: float = 1.0
    early_stopping: bool | str = False
    num_return_sequences: int = 1
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    bad_words_ids: tuple[tuple[int, ...], ...] = ()
    suppress_tokens: tuple[int, ...] = ()
    begin_suppress_tokens: tuple[int, ...] = ()
    forced_bos_token_id: int | None = None
    forced_eos_token_id: tuple[int, ...] = ()
    eos_token_id: tuple[int, ...] = ()
    stop_strings: tuple[str, ...] = ()
    logprobs: bool = False
    renormalize_logits: bool = False  # only for beams that are not sampled, since it changes nothing else

    @property
    def sequence_count(self) -> int:
        """The beams or samples of one request."""
        return self.num_beams if self.num_beams > 1 else self.num_return_sequences


class Pooling(NamedTuple):
    """How token states become one embedding: the concatenation of each mode's vector."""

    modes: tuple[str, ...] = ("mean",)
    normalize: bool = False


class PoolingParams(NamedTuple):
    """A prefill-only task, and which of the model's outputs it takes."""

    task: str
    positions: Sequence[int]  # in the prompt, ascending; a classifier's head reads one
    target_token_ids: Sequence[int] = ()  # score: the token that follows each position
    token_type_ids: Sequence[int] = ()  # empty for all zeros
    pooling: Pooling = Pooling()


class Request(NamedTuple):
    request_id: int
    encoder_token_ids: list[int]  # empty unless the model is an encoder-decoder
    prompt_token_ids: list[int]  # for the last stack, or the only one
    max_new_tokens: int = 1
    min_new_tokens: int = 0
    sampling_params: SamplingParams = SamplingParams()
    pooling_params: PoolingParams | None = None  # None to generate

    @property
    def max_logits_rows(self) -> int:
        """The most rows of outputs that the request takes from one step."""
        return len(self.pooling_params.positions) if self.pooling_params else self.sampling_params.sequence_count

    @property
    def max_length(self) -> int:
        """The most tokens that the request may reach, input and output. A decoder's start token does not count."""
        encoder_length = len(self.encoder_token_ids)
        if self.pooling_params:
            return max(encoder_length, len(self.prompt_token_ids))
        return max(encoder_length - 1, 0) + len(self.prompt_token_ids) + self.max_new_tokens

    @property
    def has_logits_processors(self) -> bool:
        params = self.sampling_params
        return bool(
            self.min_new_tokens > 0
            or params.repetition_penalty != 1
            or params.no_repeat_ngram_size
            or params.bad_words_ids
            or params.suppress_tokens
            or params.begin_suppress_tokens
            or params.forced_eos_token_id
            or params.forced_bos_token_id is not None
        )

    def count_kv_blocks(self, new_tokens: int) -> int:
        sequence_count = self.sampling_params.sequence_count
        return count_kv_blocks(len(self.encoder_token_ids), len(self.prompt_token_ids), new_tokens, sequence_count)


def needs_only_argmax(request: Request) -> bool:
    """Return whether all that `request` takes from its logits is the index of the largest."""
    params = request.sampling_params
    needs_logits = request.pooling_params or params.do_sample or params.logprobs or request.has_logits_processors
    return not needs_logits and params.num_beams == 1


def count_kv_blocks(encoder_length: int, prompt_length: int, new_tokens: int, sequence_count: int) -> int:
    """Return the most blocks that a request holds. Its sequences share the prompt's full blocks.

    The last generated token is never fed to the model, so it needs no slot.
    """
    shared_blocks = (prompt_length - 1) // KV_BLOCK_SIZE
    private_blocks = count_blocks(prompt_length + new_tokens - 1) - shared_blocks
    return count_blocks(encoder_length) + shared_blocks + sequence_count * private_blocks


class CompletionOutput(NamedTuple):
    token_ids: list[int]
    finish_reason: str
    logprobs: list[float]


class RequestOutput(NamedTuple):
    request_id: int
    completions: list[CompletionOutput]
    error: str | None = None
    pooling_output: NDArray[Any] | None = None
