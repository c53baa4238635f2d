"""Which requests wait and which run: admission, preemption and release."""

from __future__ import annotations

from collections import deque
from itertools import count
from operator import attrgetter

import numpy as np

from orchestrator.engine.kv_cache_manager import KVCacheManager
from orchestrator.engine.persistent_batch import PersistentBatch
from orchestrator.engine.request import Request
from orchestrator.engine.scheduler_output import SchedulerOutput
from orchestrator.engine.sequence_group import SequenceGroup
from orchestrator.forward_batch import count_blocks

_OUTPUT_LENGTH_MARGIN = 1.25
_OUTPUT_LENGTH_DECAY = 0.9


class RequestQueues:
    """A running request goes through `encoder_queue`, if it has an encoder, and `prefill_queue`; then it decodes."""

    def __init__(self, batch: PersistentBatch, kv_cache: KVCacheManager, max_running: int) -> None:
        self.waiting: deque[SequenceGroup] = deque()
        self.running: set[SequenceGroup] = set()
        self.encoder_queue: deque[SequenceGroup] = deque()
        self.prefill_queue: deque[SequenceGroup] = deque()
        self.is_decodable = np.zeros(len(batch.groups), bool)  # for each sequence: it has exactly one token to compute
        self._batch = batch
        self._kv_cache = kv_cache
        self._max_running = max_running
        self._arrival_indices = count()
        self._output_length_ema: float | None = None
        self._unreserved_blocks: int | None = None  # computed at most once in a step

    def add_request(self, request: Request) -> None:
        self.waiting.append(SequenceGroup(request, next(self._arrival_indices)))

    def begin_step(self) -> None:
        self._unreserved_blocks = None

    def count_pending_tokens(self) -> tuple[int, int]:
        """Return the tokens that the queued requests have yet to compute, in the encoder and in the decoder."""
        encoder_tokens = sum(len(group.request.encoder_token_ids) for group in self.encoder_queue)
        indices = [group.indices[0] for group in self.prefill_queue]
        if not indices:
            return encoder_tokens, 0
        return encoder_tokens, int(
            (self._batch.num_tokens[indices] - self._kv_cache.num_computed_tokens[indices]).sum()
        )

    def admit_request(self) -> SequenceGroup | None:
        """Admit the next request, if the KV cache should hold all requests at the output length seen so far."""
        if not self.waiting or len(self.running) >= self._max_running:
            return None
        group = self.waiting[0]
        request = group.request
        if request.sampling_params.sequence_count > self._batch.free_count:
            return None
        output_length = self._estimate_output_length(group)
        block_count = request.count_kv_blocks(output_length)
        if self._unreserved_blocks is None:
            self._unreserved_blocks = self._kv_cache.count_unreserved_blocks()
        if self.running and block_count > self._unreserved_blocks:
            return None
        # Sequences beyond their estimate may have taken blocks since the count, and these are allocated at once.
        if count_blocks(len(request.encoder_token_ids)) > self._kv_cache.pool.available_count:
            return None

        self._unreserved_blocks -= block_count
        self.running.add(self.waiting.popleft())
        self._batch.add_group(group)
        indices = group.indices + group.spare_indices
        prompt_length = len(request.prompt_token_ids)
        self._kv_cache.reserve_blocks(indices, prompt_length, prompt_length + output_length)
        if request.encoder_token_ids:
            group.cross_blocks = self._kv_cache.allocate_cross_blocks(indices, len(request.encoder_token_ids))
            self.encoder_queue.append(group)
        else:
            self.prefill_queue.append(group)
        return group

    def _estimate_output_length(self, group: SequenceGroup) -> int:
        request = group.request
        if self._output_length_ema is None:
            return request.max_new_tokens
        saved = group.saved_sequences
        generated_count = len(saved[0].token_ids) - len(request.prompt_token_ids) if saved else 0
        estimate = max(int(_OUTPUT_LENGTH_MARGIN * self._output_length_ema), 2 * generated_count, 1)
        return min(estimate, request.max_new_tokens)

    def preempt_request(self, step: SchedulerOutput) -> SequenceGroup | None:
        """Move the newest request to `waiting`, unless `step` needs its blocks. Its tokens are recomputed later.

        The oldest request is never preempted, so the job always makes progress.
        """
        by_arrival = attrgetter("arrival_index")
        group = max((group for group in self.running if not group.is_encoding), key=by_arrival, default=None)
        if group is None or group is min(self.running, key=by_arrival) or step.contains_group(group):
            return None
        for queue in (self.encoder_queue, self.prefill_queue):
            if group in queue:
                queue.remove(group)
        self._batch.save_sequences(group)
        self.release_request(group)
        self.waiting.appendleft(group)
        self._unreserved_blocks = 0  # admit nothing more in this step
        return group

    def release_request(self, group: SequenceGroup) -> None:
        for index in (*group.indices, *group.spare_indices):
            self.release_sequence(index)
        self._batch.remove_group(group)
        self._remove_running(group)

    def release_sequence(self, index: int) -> None:
        self.is_decodable[index] = False
        self._kv_cache.free_sequence(index)

    def finish_request(self, group: SequenceGroup) -> None:
        """Remove a request whose sequences have all been released."""
        self._remove_running(group)
        output_length = max((len(completion.token_ids) for _, completion in group.completions), default=1)
        previous = self._output_length_ema or output_length
        self._output_length_ema = output_length + _OUTPUT_LENGTH_DECAY * (previous - output_length)

    def _remove_running(self, group: SequenceGroup) -> None:
        self.running.remove(group)
        if group.cross_blocks is not None:
            self._kv_cache.pool.free_blocks(group.cross_blocks)
            group.cross_blocks = None
