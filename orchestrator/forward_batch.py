"""The description of one step that the scheduler sends to every rank: flat host arrays with no padding."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

KV_BLOCK_SIZE = 16
"""Tokens in one block of the KV cache."""

MAX_HEAD_DIM = 1024
"""The CPU attention kernel keeps a tile of queries on its stack."""

MAX_CAPTURE_TOKENS = 64
"""On a CPU, the kernel calls of steps up to this size are captured and replayed, to avoid Python's overhead."""

PREFETCH_BUFFER_BYTES = 64 << 20
"""The largest part of an offloaded matrix that is copied to a GPU at once."""

MAX_TOP_K_CANDIDATES = 128
"""Up to this many top logits of a row are selected before sampling, or exchanged between tensor ranks."""

ACTIVATIONS = ("none", "relu", "silu", "gelu_tanh", "gelu", "tanh")

IndexArray = NDArray[np.int64]
EMPTY_INDICES: IndexArray = np.zeros(0, np.int64)


def count_blocks(token_count: Any) -> Any:
    """Return the KV cache blocks that hold `token_count` tokens, for an integer or for each element of an array."""
    return (token_count + (KV_BLOCK_SIZE - 1)) // KV_BLOCK_SIZE


def get_float_dtype(dtype: str) -> str:
    """Return the dtype of what `dtype` leaves unquantized: activations, the KV cache, small and offloaded matrices."""
    return "bfloat16" if dtype in ("int8", "float8") else dtype


def expand_ranges(starts: NDArray[Any], lengths: NDArray[Any]) -> IndexArray:
    """Return the concatenation of `range(start, start + length)` for each pair."""
    offsets = lengths.cumsum() - lengths
    shifts = (starts - offsets).repeat(lengths)
    return shifts + np.arange(len(shifts))


class AttentionMetadata(NamedTuple):
    """A segment is a run of queries that attend to one block table. They are the last positions of its keys."""

    query_start_loc: IndexArray  # [segments]: the token index of the first query
    query_lens: IndexArray  # [segments]
    seq_lens: IndexArray  # [segments]: the number of keys
    block_table_offsets: IndexArray  # [segments]: the index of the segment's first entry in `block_tables`
    # [segments]: leading keys, in whole blocks and before all queries, that the previous segment also has.
    shared_prefix_lens: IndexArray
    block_tables: NDArray[np.int32]  # [entries]


class StackInputs(NamedTuple):
    """The tokens that pass through one stack."""

    token_ids: IndexArray  # [tokens]; the placeholder ~n stands for the nth token that the previous step samples
    positions: IndexArray  # [tokens]
    slot_mapping: IndexArray  # [tokens]: block * KV_BLOCK_SIZE + offset, where the token's key and value are written
    attention_metadata: AttentionMetadata
    token_type_ids: IndexArray | None = None  # [tokens]; None for all zeros


class SamplingRow(NamedTuple):
    """The columns of `SamplingMetadata.params`, and their values for a greedy row."""

    temperature: float = 0.0  # 0 selects the argmax, with no noise and no filter
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    min_keep: int = 1
    seed: int = 0  # below 2**53


TEMPERATURE_COLUMN, TOP_K_COLUMN, TOP_P_COLUMN, MIN_P_COLUMN, MIN_KEEP_COLUMN, SEED_COLUMN = range(6)


def has_filters(params: NDArray[np.float64] | None) -> bool:
    """Return whether any row of `SamplingMetadata.params` sets top-k, top-p or min-p."""
    if params is None:
        return False
    return bool(params[:, TOP_K_COLUMN].any() or params[:, MIN_P_COLUMN].any() or params[:, TOP_P_COLUMN].min() < 1)


class TokenHistory(NamedTuple):
    """The logits rows that share the settings of the processors which read earlier tokens."""

    rows: IndexArray  # [rows]
    token_ids: NDArray[np.int32]  # [rows, max(lengths)]; the last token of a row may be a placeholder
    lengths: IndexArray  # [rows]
    repetition_penalty: float
    penalizes_logprobs: bool  # beam search penalizes log-probabilities, not logits
    no_repeat_ngram_size: int
    bad_words_ids: tuple[tuple[int, ...], ...]  # each of two tokens or more


class LogitsProcessorMetadata(NamedTuple):
    histories: list[TokenHistory]
    banned: IndexArray  # [pairs, 2]: logits row, token id
    forced_rows: IndexArray  # the rows in which only the tokens of `forced` are allowed
    forced: IndexArray  # [pairs, 2]: logits row, token id
    renormalized_rows: IndexArray  # whose scores are normalized again after the processors


class SamplingMetadata(NamedTuple):
    params: NDArray[np.float64] | None = None  # [logits rows, the fields of SamplingRow]; None if all are greedy
    candidate_count: int = 1  # tokens to return for each row; more than 1 for beam search
    needs_logprobs: bool = False
    processors: LogitsProcessorMetadata | None = None

    @property
    def needs_only_argmax(self) -> bool:
        return self.params is None and self.candidate_count == 1 and not self.needs_logprobs and not self.processors


class ForwardBatch(NamedTuple):
    """An encoder's output returns to the scheduler's rank, and reaches every stage with the next step."""

    encoder: StackInputs | None
    cross_slot_mapping: IndexArray  # the KV cache slots for the previous step's encoder output
    decoder: StackInputs | None  # for the last stack, which in a model like BERT is the only one
    cross_attention_metadata: AttentionMetadata | None
    blocks_to_copy: IndexArray | None  # [copies, 2]: source, target. No target is also a source
    logits_indices: IndexArray  # the decoder tokens whose outputs are needed, ascending
    sampling_metadata: SamplingMetadata | None = None  # None for a prefill-only task
    has_placeholders: bool = False


class SamplerOutput(NamedTuple):
    """The candidates of each logits row, best first. All arrays are [logits rows, candidates]."""

    token_ids: IndexArray  # -1 where no token is allowed, or the logits are not finite
    # Only for beam search or logprobs:
    ranking_scores: NDArray[Any] | None = None  # `scores` plus the Gumbel noise
    scores: NDArray[Any] | None = None  # log-probabilities after the logits processors and the temperature
    logprobs: NDArray[Any] | None = None  # the model's own
