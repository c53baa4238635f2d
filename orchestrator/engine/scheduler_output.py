"""The work that the scheduler selects for one step."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from orchestrator.engine.sampling_metadata import SamplingRows
from orchestrator.engine.sequence_group import SequenceGroup
from orchestrator.forward_batch import EMPTY_INDICES, ForwardBatch, IndexArray


class DecodeSegments(NamedTuple):
    """Sequences that get logits for all their tokens in the step: the last one, and any draft tokens."""

    indices: IndexArray = EMPTY_INDICES
    starts: IndexArray = EMPTY_INDICES  # positions
    ends: IndexArray = EMPTY_INDICES


class PrefillChunk(NamedTuple):
    sequence_index: int
    start: int  # positions
    end: int


class PoolingChunk(NamedTuple):
    group: SequenceGroup
    output_range: slice  # of the request's `positions`, whose outputs this step gives


@dataclass
class SchedulerOutput:
    """The decoder's tokens are those of `decode`, then those of `prefill_chunks`."""

    cross_kv_groups: list[SequenceGroup]  # whose encoder output this step writes to the KV cache
    encoder_groups: list[SequenceGroup] = field(default_factory=list)
    decode: DecodeSegments = DecodeSegments()  # noqa: RUF009  # it is immutable
    prefill_chunks: list[PrefillChunk] = field(default_factory=list)
    pooling_chunks: list[PoolingChunk] = field(default_factory=list)
    prefill_logits_indices: list[int] = field(default_factory=list)
    token_type_ids: list[tuple[int, list[int]]] = field(default_factory=list)  # each with its first token's index
    blocks_to_copy: IndexArray | None = None
    # Counts, without draft tokens.
    request_count: int = 0
    token_count: int = 0
    logits_row_count: int = 0
    encoder_token_count: int = 0
    draft_count: int = 0
    # Set when the step is complete.
    forward_batch: ForwardBatch = field(init=False)
    sampling_rows: SamplingRows | None = None
    is_launched: bool = False

    @property
    def is_empty(self) -> bool:
        return not (self.token_count or self.encoder_groups or self.cross_kv_groups)

    @property
    def next_token_index(self) -> int:
        return self.token_count + self.draft_count

    def contains_group(self, group: SequenceGroup) -> bool:
        indices = {*self.decode.indices.tolist(), *(chunk.sequence_index for chunk in self.prefill_chunks)}
        return not indices.isdisjoint(group.indices)
