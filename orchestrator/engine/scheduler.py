"""Continuous batching over the paged KV cache, with no tensors.

A step takes one token of each decoding sequence, by vector operations, and fills the rest of its token budget with
chunked prefill. With asynchronous scheduling, the next step is scheduled while the last one's tokens are still being
sampled: they are placeholders until then, and the extra token of a sequence that has finished meanwhile is discarded.
"""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

import numpy as np

from orchestrator.engine.batch_builder import build_forward_batch
from orchestrator.engine.draft_scheduler import DraftScheduler
from orchestrator.engine.kv_cache_manager import KVCacheManager
from orchestrator.engine.output_updater import BatchUpdate, OutputUpdater
from orchestrator.engine.persistent_batch import PersistentBatch
from orchestrator.engine.prefill_scheduler import PrefillScheduler
from orchestrator.engine.request import Request, RequestOutput, TokenBytes
from orchestrator.engine.request_queues import RequestQueues
from orchestrator.engine.scheduler_output import DecodeSegments, SchedulerOutput
from orchestrator.engine.sequence_group import SequenceGroup
from orchestrator.engine.stop_checker import StopChecker
from orchestrator.forward_batch import IndexArray, SamplerOutput
from orchestrator.plan import SchedulerConfig

_MIN_MICROBATCH_TOKENS = 32  # smaller steps are dominated by fixed overhead
_MIN_ASYNC_SEQUENCES = 32  # below this, draft tokens gain more than asynchronous scheduling, which excludes them


class StepBudget(NamedTuple):
    sequence_count: int
    token_count: int
    encoder_token_count: int
    pending_prefill_token_count: int


class Scheduler:
    def __init__(self, config: SchedulerConfig, microbatch_count: int, async_scheduling: bool = False) -> None:
        self.config = config
        self.microbatch_count = microbatch_count
        self.async_scheduling = async_scheduling
        self.token_bytes: TokenBytes = []
        self.in_flight: deque[SchedulerOutput] = deque()
        sequence_capacity = config.max_num_seqs * microbatch_count
        self.batch = PersistentBatch(sequence_capacity, config.max_model_len)
        self.kv_cache = KVCacheManager(config.num_kv_blocks, sequence_capacity, config.max_model_len)
        self._queues = RequestQueues(self.batch, self.kv_cache, config.max_num_requests * microbatch_count)
        self._prefill_scheduler = PrefillScheduler(config, self.batch, self.kv_cache, self._queues)
        self._draft_scheduler = DraftScheduler(config, self.batch)
        self._stop_checker = StopChecker(self.token_bytes)
        self._output_updater = OutputUpdater(self.batch, self._stop_checker)
        self._cross_kv_groups: list[SequenceGroup] = []
        self._unlaunched_count = 0
        self._has_placeholders = False

    @property
    def is_idle(self) -> bool:
        return not (self._queues.running or self._queues.waiting or self.in_flight)

    @property
    def _uses_drafts(self) -> bool:
        prefers_async = self.async_scheduling and self.batch.sequence_count >= _MIN_ASYNC_SEQUENCES
        return self.config.max_num_draft_tokens > 0 and not prefers_async and not self._has_placeholders

    def add_request(self, request: Request) -> None:
        self._stop_checker.register_params(request.sampling_params)
        self._queues.add_request(request)

    def schedule_step(self) -> SchedulerOutput | None:
        """Return the next step, if there is work and fewer than `microbatch_count` steps wait for their launch."""
        if self._unlaunched_count == self.microbatch_count:
            return None
        step = SchedulerOutput(self._cross_kv_groups)
        self._cross_kv_groups = []
        budget = self._admit_requests()
        self._schedule_decode(step, budget)
        self._prefill_scheduler.schedule_encoder(step, budget.encoder_token_count)
        prefill_budget = min(budget.token_count, self.config.max_num_batched_tokens - step.draft_count)
        prefilled_groups = self._prefill_scheduler.schedule_prefill(step, prefill_budget)
        if not step.is_empty:
            build_forward_batch(step, self.batch, self.kv_cache)
            if self._has_placeholders and len(step.decode.indices):
                step.forward_batch = step.forward_batch._replace(has_placeholders=True)
            self.in_flight.append(step)
            self._unlaunched_count += 1
        for group in step.cross_kv_groups:
            group.is_encoding = False
        for group in prefilled_groups:
            if group.request.pooling_params:
                self._queues.release_request(group)
            elif len(group.indices) > 1:
                self._queues.is_decodable[group.indices] = True
        if step.is_empty:
            return self.schedule_step() if prefilled_groups else None
        return step

    def mark_launched(self, step: SchedulerOutput) -> None:
        """Record that the last stage has run `step`, or queued it. Call `schedule_step` before the next launch."""
        step.is_launched = True
        self._unlaunched_count -= 1
        self._cross_kv_groups = step.encoder_groups
        self._queues.prefill_queue += step.encoder_groups

    def add_placeholders(self) -> None:
        """Let the sequences of the oldest step be scheduled again, with ~n in place of the token of logits row n."""
        batch = self.batch
        rows = self.in_flight[0].sampling_rows
        if rows is None or rows.has_drafts or self._uses_drafts:
            return
        may_continue = batch.sequence_ids[rows.indices] == rows.sequence_ids
        may_continue &= rows.positions + 1 < batch.max_lens[rows.indices]
        if batch.beam_request_count:
            may_continue &= batch.candidate_counts[rows.indices] == 1
        row_indices = may_continue.nonzero()[0]
        indices = rows.indices[row_indices]
        batch.token_ids[indices, rows.positions[row_indices]] = ~row_indices
        self._queues.is_decodable[indices] = True
        self._has_placeholders = len(indices) > 0

    def update_from_output(self, output: SamplerOutput | None) -> tuple[list[RequestOutput], int]:
        """Apply the output of the oldest step. Return the requests that it finished, and the tokens generated."""
        rows = self.in_flight.popleft().sampling_rows
        self._has_placeholders = False
        if rows is None or output is None:
            return [], 0
        update = self._output_updater.apply_output(rows, output)
        num_computed_tokens = self.kv_cache.num_computed_tokens
        indices = update.extended_indices
        self._fork_beams(update)
        num_tokens = self.batch.num_tokens[indices]
        if rows.has_drafts:  # the keys of rejected draft tokens are overwritten
            num_computed_tokens[indices] = num_tokens - 1
        self._queues.is_decodable[indices] = num_computed_tokens[indices] < num_tokens
        for index in update.released_indices:
            self._queues.release_sequence(index)
        for group in update.finished_groups:
            self._queues.finish_request(group)
        return [group.build_output() for group in update.finished_groups], update.token_count

    def _fork_beams(self, update: BatchUpdate) -> None:
        if update.fork_targets:
            self.kv_cache.fork_block_tables(np.array(update.fork_targets), np.array(update.fork_sources))

    def _admit_requests(self) -> StepBudget:
        """Admit enough requests to fill all microbatches, and return this one's equal share of the work."""
        config = self.config
        queues = self._queues
        queues.begin_step()
        encoder_tokens, prefill_tokens = queues.count_pending_tokens()
        token_limit = config.max_num_batched_tokens
        while encoder_tokens + prefill_tokens < token_limit * self.microbatch_count:
            group = queues.admit_request()
            if group is None:
                break
            if group.request.encoder_token_ids:
                encoder_tokens += len(group.request.encoder_token_ids)
            else:
                prefill_tokens += int(self.batch.num_tokens[group.indices[0]])
        encoder_limit = min(config.max_num_encoder_tokens, token_limit)
        if self.microbatch_count == 1:
            return StepBudget(config.max_num_seqs, token_limit, encoder_limit, prefill_tokens)

        steps = [step for step in self.in_flight if not step.is_launched]
        decodable_count = int(np.count_nonzero(queues.is_decodable))
        sequence_count = decodable_count + len(queues.prefill_queue) + sum(step.logits_row_count for step in steps)
        token_count = decodable_count + prefill_tokens + sum(step.token_count for step in steps)
        encoder_tokens += sum(step.encoder_token_count for step in steps)
        return StepBudget(
            sequence_count=-(-sequence_count // self.microbatch_count),
            token_count=min(max(-(-token_count // self.microbatch_count), _MIN_MICROBATCH_TOKENS), token_limit),
            encoder_token_count=min(-(-encoder_tokens // self.microbatch_count), encoder_limit),
            pending_prefill_token_count=prefill_tokens,
        )

    def _schedule_decode(self, step: SchedulerOutput, budget: StepBudget) -> None:
        kv_cache = self.kv_cache
        allows_drafts = self._uses_drafts
        while True:
            indices, request_count = self._select_decode_sequences(budget.sequence_count)
            if not len(indices):
                return
            starts = kv_cache.num_computed_tokens[indices]
            ends = starts + 1
            draft_counts = self._write_draft_tokens(indices, starts, budget) if allows_drafts else None
            if draft_counts is not None:
                ends += draft_counts
            blocks_to_copy = kv_cache.allocate_decode_slots(
                indices, starts, ends, self.batch.multi_sequence_request_count > 0
            )
            if blocks_to_copy is not None:
                break
            if draft_counts is None and not self._queues.preempt_request(step):
                return
            allows_drafts = False

        self._queues.is_decodable[indices] = False
        step.decode = DecodeSegments(indices, starts, ends)
        step.blocks_to_copy = blocks_to_copy if len(blocks_to_copy) else None
        step.request_count = request_count
        step.token_count = step.logits_row_count = len(indices)
        step.draft_count = 0 if draft_counts is None else int(draft_counts.sum())

    def _select_decode_sequences(self, sequence_budget: int) -> tuple[IndexArray, int]:
        """Return the oldest decodable sequences, of whole requests, and the number of those requests."""
        indices = self._queues.is_decodable.nonzero()[0]
        if len(indices) > 1:
            indices = indices[self.batch.sort_keys[indices].argsort()]
        if (self.microbatch_count == 1 and not self.batch.multi_sequence_request_count) or not len(indices):
            return indices, len(indices)
        request_ends = np.flatnonzero(np.diff(self.batch.get_arrival_indices(indices), append=-1)) + 1
        request_count = min(
            int(request_ends.searchsorted(sequence_budget)) + 1,
            int(request_ends.searchsorted(self.config.max_num_seqs, side="right")),
            self.config.max_num_requests,
        )
        return indices[: request_ends[request_count - 1]], request_count

    def _write_draft_tokens(self, indices: IndexArray, starts: IndexArray, budget: StepBudget) -> IndexArray | None:
        step_tokens = max(min(len(indices) + budget.pending_prefill_token_count, budget.token_count), len(indices))
        key_count = int((starts + self.kv_cache.encoder_lens[indices]).sum())
        return self._draft_scheduler.write_draft_tokens(indices, step_tokens, key_count)
