"""The tokens and sampling parameters of all running sequences, in arrays that a step updates by vector operations."""

from __future__ import annotations

import math
import mmap
import struct
from collections.abc import Sequence
from hashlib import blake2b
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import DTypeLike, NDArray

from orchestrator.engine.request import CompletionOutput, SamplingParams
from orchestrator.engine.sequence_group import SavedSequence, SequenceGroup
from orchestrator.forward_batch import IndexArray, SamplingRow

_SAMPLE_INDEX_BITS = 16
_SEED_MESSAGE_BYTES = 128  # one block of BLAKE2b
_MAX_SEED_PREFIX_BYTES = 112
_GREEDY_ROW = SamplingRow()


def allocate_sparse_array(shape: Sequence[int], dtype: DTypeLike) -> NDArray[Any]:
    """Return zeros whose pages take memory only when written. NumPy's own would be in huge pages."""
    memory = mmap.mmap(-1, math.prod(shape) * np.dtype(dtype).itemsize, flags=mmap.MAP_PRIVATE)
    return np.frombuffer(memory, dtype).reshape(shape)


class ProcessorSettings:
    """One object for all running requests whose logits processors have equal settings."""

    def __init__(self, params: SamplingParams) -> None:
        self.params = params


class PersistentBatch:
    """A sequence keeps its index in the arrays from its admission until it finishes or is preempted."""

    def __init__(self, sequence_capacity: int, max_model_len: int) -> None:
        self.token_ids = allocate_sparse_array((sequence_capacity, max_model_len + 1), np.int32)
        self.logprobs = allocate_sparse_array(self.token_ids.shape, np.float32)
        self.num_tokens = np.zeros(sequence_capacity, np.int64)  # without placeholders and draft tokens
        self.prompt_lens = np.zeros(sequence_capacity, np.int64)
        self.min_lens = np.zeros(sequence_capacity, np.int64)
        self.max_lens = np.zeros(sequence_capacity, np.int64)
        self.sequence_ids = np.full(sequence_capacity, -1)  # never reused, so that a stale step's output is recognized
        self.sort_keys = np.zeros(sequence_capacity, np.int64)  # the arrival index, then the sample index
        self.sampling_params = np.zeros((sequence_capacity, len(SamplingRow._fields)))
        self.candidate_counts = np.ones(sequence_capacity, np.int64)  # more than 1 for beams
        self.needs_logprobs = np.zeros(sequence_capacity, bool)
        self.processor_ids = np.zeros(sequence_capacity, np.int64)  # the id() of the ProcessorSettings; 0 for none
        # The text whose hash is a token's seed, up to the position.
        self.seed_prefixes = np.zeros(sequence_capacity, f"S{_SEED_MESSAGE_BYTES}")
        self.seed_prefix_lens = np.zeros(sequence_capacity, np.int64)
        self.groups: list[Any] = [None] * sequence_capacity
        # These counts of running requests let a step skip the work for a feature that none of them uses.
        self.sampling_request_count = 0
        self.logprobs_request_count = 0
        self.processor_request_count = 0
        self.beam_request_count = 0
        self.multi_sequence_request_count = 0
        self._free_indices = list(reversed(range(sequence_capacity)))
        self._next_sequence_id = 0
        self._processor_settings: WeakValueDictionary[tuple[Any, ...], ProcessorSettings] = WeakValueDictionary()

    @property
    def free_count(self) -> int:
        return len(self._free_indices)

    @property
    def sequence_count(self) -> int:
        return len(self.groups) - len(self._free_indices)

    def get_arrival_indices(self, indices: IndexArray) -> IndexArray:
        return self.sort_keys[indices] >> _SAMPLE_INDEX_BITS

    def get_sample_index(self, index: int) -> int:
        return int(self.sort_keys[index]) & ((1 << _SAMPLE_INDEX_BITS) - 1)

    def add_group(self, group: SequenceGroup) -> None:
        request = group.request
        params = request.sampling_params
        self._update_feature_counts(group, 1)
        if request.has_logits_processors:
            group.processor_settings = self._get_processor_settings(params)
        sequences = group.saved_sequences
        if not sequences:
            token_ids = request.prompt_token_ids
            prompt = np.frombuffer(struct.pack(f"{len(token_ids)}i", *token_ids), np.int32)  # faster than np.array
            initial_count = 1 if params.num_beams > 1 else params.sequence_count
            sequences = [SavedSequence(index, prompt, self.logprobs[0, :0]) for index in range(initial_count)]
        for sequence in sequences:
            index = self._allocate_index(group, sequence.sample_index)
            group.indices.append(index)
            self.token_ids[index, : len(sequence.token_ids)] = sequence.token_ids
            self.num_tokens[index] = len(sequence.token_ids)
            if len(sequence.logprobs):
                self.logprobs[index, : len(sequence.logprobs)] = sequence.logprobs
        group.spare_indices = [self._allocate_index(group, beam) for beam in range(len(sequences), params.num_beams)]
        group.saved_sequences = []

    def save_sequences(self, group: SequenceGroup) -> None:
        """Copy the tokens of a request that is being preempted, for `add_group` to restore."""
        for index in group.indices:
            length = self.num_tokens[index]
            logprobs = self.logprobs[index, : length if self.needs_logprobs[index] else 0]
            saved = SavedSequence(self.get_sample_index(index), self.token_ids[index, :length].copy(), logprobs.copy())
            group.saved_sequences.append(saved)

    def remove_group(self, group: SequenceGroup) -> None:
        self._update_feature_counts(group, -1)
        for index in (*group.indices, *group.spare_indices):
            self.free_index(index)
        group.indices = []
        group.spare_indices = []

    def free_index(self, index: int) -> None:
        self.sequence_ids[index] = -1
        self.groups[index] = None
        self._free_indices.append(index)

    def build_completion(self, index: int, length: int, finish_reason: str) -> CompletionOutput:
        outputs = slice(self.prompt_lens[index], length)
        logprobs = self.logprobs[index, outputs].tolist() if self.needs_logprobs[index] else []
        return CompletionOutput(self.token_ids[index, outputs].tolist(), finish_reason, logprobs)

    def _allocate_index(self, group: SequenceGroup, sample_index: int) -> int:
        request = group.request
        params = request.sampling_params
        prompt_length = len(request.prompt_token_ids)
        eos_count = len(params.eos_token_id)
        index = self._free_indices.pop()
        self.groups[index] = group
        self.sequence_ids[index] = self._next_sequence_id
        self._next_sequence_id += 1
        self.sort_keys[index] = group.arrival_index << _SAMPLE_INDEX_BITS | sample_index
        self.prompt_lens[index] = prompt_length
        self.min_lens[index] = prompt_length + request.min_new_tokens
        self.max_lens[index] = prompt_length + request.max_new_tokens
        self.needs_logprobs[index] = params.logprobs
        self.processor_ids[index] = id(group.processor_settings) if group.processor_settings else 0
        # Enough candidates that `num_beams` remain if every beam samples every EOS token.
        self.candidate_counts[index] = max(2, 1 + eos_count) * params.num_beams if params.num_beams > 1 else 1
        row = _GREEDY_ROW
        if params.do_sample:
            min_keep = 1 + max(eos_count, 1) if params.num_beams > 1 else 1
            row = SamplingRow(params.temperature, params.top_k, params.top_p, params.min_p, min_keep)
            prefix = b"%d %d %d " % (params.seed, request.request_id, sample_index)
            if len(prefix) > _MAX_SEED_PREFIX_BYTES:
                prefix = blake2b(prefix).digest()
            self.seed_prefixes[index] = prefix
            self.seed_prefix_lens[index] = len(prefix)
        self.sampling_params[index] = row
        return index

    def _update_feature_counts(self, group: SequenceGroup, change: int) -> None:
        params = group.request.sampling_params
        if params.do_sample:
            self.sampling_request_count += change
        if params.logprobs:
            self.logprobs_request_count += change
        if group.request.has_logits_processors:
            self.processor_request_count += change
        if params.num_beams > 1:
            self.beam_request_count += change
        if params.sequence_count > 1:
            self.multi_sequence_request_count += change

    def _get_processor_settings(self, params: SamplingParams) -> ProcessorSettings:
        key = (
            params.repetition_penalty,
            params.num_beams > 1,
            params.no_repeat_ngram_size,
            params.bad_words_ids,
            params.suppress_tokens,
            params.begin_suppress_tokens,
            params.forced_bos_token_id,
            params.forced_eos_token_id,
            params.eos_token_id,
            params.renormalize_logits,
        )
        return self._processor_settings.setdefault(key, ProcessorSettings(params))
