"""Adds encoder inputs and chunks of prompts to a step, after its decode tokens."""

from __future__ import annotations

from bisect import bisect_left

from orchestrator.engine.kv_cache_manager import KVCacheManager
from orchestrator.engine.persistent_batch import PersistentBatch
from orchestrator.engine.request import PoolingParams
from orchestrator.engine.request_queues import RequestQueues
from orchestrator.engine.scheduler_output import PoolingChunk, PrefillChunk, SchedulerOutput
from orchestrator.engine.sequence_group import SequenceGroup
from orchestrator.forward_batch import KV_BLOCK_SIZE
from orchestrator.plan import SchedulerConfig


class PrefillScheduler:
    def __init__(
        self, config: SchedulerConfig, batch: PersistentBatch, kv_cache: KVCacheManager, queues: RequestQueues
    ) -> None:
        self._config = config
        self._batch = batch
        self._kv_cache = kv_cache
        self._queues = queues

    def schedule_encoder(self, step: SchedulerOutput, token_budget: int) -> None:
        """An encoder input is never chunked, so the first one may exceed `token_budget`."""
        queue = self._queues.encoder_queue
        while queue and len(step.encoder_groups) < self._config.max_num_requests:
            length = len(queue[0].request.encoder_token_ids)
            if step.encoder_groups and step.encoder_token_count + length > token_budget:
                break
            group = queue.popleft()
            group.is_encoding = True
            step.encoder_groups.append(group)
            step.encoder_token_count += length

    def schedule_prefill(self, step: SchedulerOutput, token_budget: int) -> list[SequenceGroup]:
        """Fill the step up to `token_budget`, and return the requests whose prefill it completes."""
        queues = self._queues
        completed = []
        while step.token_count < token_budget and step.request_count < self._config.max_num_requests:
            if not queues.prefill_queue and (queues.encoder_queue or not queues.admit_request()):
                break
            if not queues.prefill_queue:
                break
            group = queues.prefill_queue[0]
            pooling_params = group.request.pooling_params
            previous_token_count = step.token_count
            if pooling_params:
                is_complete = self._schedule_pooling(step, group, pooling_params, token_budget)
            else:
                is_complete = self._schedule_prompt(step, group, token_budget)
            if step.token_count > previous_token_count:
                step.request_count += 1
            if is_complete:
                completed.append(queues.prefill_queue.popleft())
            elif group in queues.running:  # else it was preempted; continue with the next request
                break
        return completed

    def _schedule_prompt(self, step: SchedulerOutput, group: SequenceGroup, token_budget: int) -> bool:
        """Return whether the prefill is complete. A multi-sequence request leaves its last tokens to decode."""
        batch = self._batch
        kv_cache = self._kv_cache
        is_single = len(group.indices) == 1
        if is_single and step.logits_row_count >= self._config.max_num_seqs:
            return False
        first_index = group.indices[0]
        shareable_length = len(group.request.prompt_token_ids) - 1
        for index in group.indices:
            target_length = int(batch.num_tokens[index]) - (0 if is_single else 1)
            if index == first_index:
                self._reuse_cached_prefix(group, shareable_length)
            elif not kv_cache.has_blocks(index):
                # Only a decode step copies a partly filled block before it writes to it.
                is_fork = target_length == shareable_length == kv_cache.num_computed_tokens[first_index]
                shared_length = shareable_length if is_fork else shareable_length // KV_BLOCK_SIZE * KV_BLOCK_SIZE
                kv_cache.share_prefix(index, first_index, shared_length)
            start = int(kv_cache.num_computed_tokens[index])
            end = min(target_length, start + token_budget - step.token_count)
            if end > start and not self._add_chunk(step, group, PrefillChunk(index, start, end)):
                return False
            if end < target_length:
                return False
        if is_single:
            step.prefill_logits_indices.append(step.next_token_index - 1)
            step.logits_row_count += 1
        return True

    def _schedule_pooling(
        self, step: SchedulerOutput, group: SequenceGroup, params: PoolingParams, token_budget: int
    ) -> bool:
        index = group.indices[0]
        positions = params.positions
        first_output = group.scheduled_position_count
        output_stop = min(first_output + self._config.max_num_seqs - step.logits_row_count, len(positions))
        remaining_tokens = token_budget - step.token_count
        if self._config.is_bidirectional:
            start = 0
            end = len(group.request.prompt_token_ids)
            if output_stop < len(positions) or (step.token_count and end > remaining_tokens):
                return False
        else:
            self._reuse_cached_prefix(group, positions[first_output])
            start = int(self._kv_cache.num_computed_tokens[index])
            last_end = positions[output_stop] if output_stop < len(positions) else positions[-1] + 1
            end = min(start + remaining_tokens, last_end)
        first_token = step.next_token_index
        if end <= start or not self._add_chunk(step, group, PrefillChunk(index, start, end)):
            return False

        if params.token_type_ids:
            step.token_type_ids.append((first_token, list(params.token_type_ids[start:end])))
        output_range = slice(first_output, bisect_left(positions, end, first_output))
        if output_range.stop > first_output:
            step.prefill_logits_indices += [first_token + position - start for position in positions[output_range]]
            step.logits_row_count += output_range.stop - first_output
            step.pooling_chunks.append(PoolingChunk(group, output_range))
        group.scheduled_position_count = output_range.stop
        return output_range.stop == len(positions)

    def _can_cache_prefix(self, group: SequenceGroup) -> bool:
        """Keys can be shared only if they depend on nothing but the tokens before them."""
        request = group.request
        has_token_types = request.pooling_params and request.pooling_params.token_type_ids
        return not (self._config.is_bidirectional or request.encoder_token_ids or has_token_types)

    def _reuse_cached_prefix(self, group: SequenceGroup, max_length: int) -> None:
        index = group.indices[0]
        if self._can_cache_prefix(group) and not self._kv_cache.has_blocks(index):
            self._kv_cache.reuse_cached_prefix(index, self._batch.token_ids[index, :max_length])

    def _add_chunk(self, step: SchedulerOutput, group: SequenceGroup, chunk: PrefillChunk) -> bool:
        """Add `chunk` to the step, unless the KV cache has no blocks for it even after preemption."""
        kv_cache = self._kv_cache
        index = chunk.sequence_index
        while kv_cache.count_missing_blocks(index, chunk.end) > kv_cache.pool.available_count:
            if self._queues.preempt_request(step) in (None, group):
                return False
        kv_cache.allocate_prefill_slots(index, chunk.end)
        step.prefill_chunks.append(chunk)
        step.token_count += chunk.end - chunk.start
        cached_length = min(chunk.end, len(group.request.prompt_token_ids) - 1)
        adds_full_block = cached_length // KV_BLOCK_SIZE > chunk.start // KV_BLOCK_SIZE
        if adds_full_block and self._can_cache_prefix(group):
            kv_cache.cache_prefix(index, self._batch.token_ids[index, :cached_length])
        return True
