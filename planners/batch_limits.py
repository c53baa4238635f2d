"""Derives the scheduler's per-step limits from a number of concurrent requests."""

from __future__ import annotations

import math

from orchestrator.engine.ngram_proposer import MAX_DRAFT_TOKENS
from orchestrator.plan import Arrangement, SchedulerConfig
from orchestrator.planners.inputs import PlanningInputs

_MIN_STEP_TOKENS = 32
_MAX_STEP_DRAFT_TOKENS = 256
_STEP_TOKENS_PER_SEQUENCE = 8  # when memory limits the batch


class BatchSizer:
    """Builds the `SchedulerConfig` of one replica, independently of the split and the memory budget."""

    def __init__(self, inputs: PlanningInputs, arrangement: Arrangement, replica_count: int) -> None:
        self._inputs = inputs
        self._microbatch_count = arrangement.steps_in_flight
        self._rows_per_replica = math.ceil(inputs.workload.row_count / replica_count)
        # More concurrent requests than this do not increase throughput.
        self.target_concurrency = self.compute_concurrency(inputs.device.max_step_sequences)
        # The smallest config that can run the largest request.
        self.min_config = self.build_config(1, is_minimal=True)

    def compute_concurrency(self, step_sequences: int) -> int:
        """Return the number of concurrent requests that fills each microbatch with `step_sequences` sequences."""
        device = self._inputs.device
        workload = self._inputs.workload
        if workload.is_generation:
            step_requests = step_sequences / workload.mean_sequence_count
        else:
            step_tokens = device.max_step_tokens * step_sequences / device.max_step_sequences
            request_tokens = workload.mean_encoder_tokens + workload.mean_prompt_tokens - workload.shared_prefix_tokens
            step_requests = 2 * step_tokens / max(request_tokens, 1)  # doubled, so that short requests fill a step too
        max_num_requests = self._inputs.max_num_requests or max(int(step_requests), 1)
        return min(max_num_requests * self._microbatch_count, self._rows_per_replica)

    def build_config(self, concurrency: int, is_minimal: bool = False) -> SchedulerConfig:
        """Size the steps and KV cache for `concurrency` requests. `is_minimal` caps tokens and disables drafts."""
        inputs = self._inputs
        spec = inputs.spec
        workload = inputs.workload
        is_memory_limited = concurrency < self.target_concurrency
        request_count = math.ceil(concurrency / self._microbatch_count)
        if workload.is_generation:
            sequence_count = math.ceil(request_count * workload.mean_sequence_count)
        else:
            sequence_count = min(request_count * workload.max_sequences_per_request, inputs.device.max_step_tokens // 2)
        # One step computes all of a request's logits, except in a causal prefill-only task, which can be chunked.
        is_chunkable = spec.is_causal and not workload.is_generation
        min_sequence_count = 1 if is_chunkable else workload.max_sequences_per_request

        token_count = inputs.max_num_batched_tokens or max(inputs.device.max_step_tokens, 2 * sequence_count)
        if is_memory_limited and workload.is_generation:  # smaller activation buffers leave more for the KV cache
            token_count = min(token_count, max(_STEP_TOKENS_PER_SEQUENCE * sequence_count, _MIN_STEP_TOKENS))
        token_count = min(token_count, request_count * workload.max_length)
        if is_minimal:
            token_count = min(token_count, _MIN_STEP_TOKENS)
        token_count = max(token_count, min_sequence_count if spec.is_causal else workload.max_length)

        draft_token_count = 0
        if inputs.enable_speculation and workload.is_generation and workload.mean_sequence_count < 2 and not is_minimal:
            drafts_per_request = 1 if is_memory_limited else MAX_DRAFT_TOKENS
            spare_tokens = max(token_count - sequence_count, 0)
            draft_token_count = min(
                drafts_per_request * request_count,
                inputs.device.max_step_sequences,
                _MAX_STEP_DRAFT_TOKENS,
                spare_tokens,
            )

        if spec.head.kind == "none":  # hidden states need no logits buffer
            max_num_seqs = token_count
        else:
            max_num_seqs = min(max(sequence_count, min_sequence_count), token_count)
        return SchedulerConfig(
            max_num_requests=request_count,
            max_num_seqs=max_num_seqs,
            max_num_batched_tokens=token_count,
            max_num_encoder_tokens=max(token_count, workload.max_encoder_tokens) if spec.is_encoder_decoder else 0,
            num_kv_blocks=max(math.ceil(concurrency * workload.mean_request_blocks), workload.max_request_blocks),
            max_model_len=workload.max_length,
            is_bidirectional=not spec.is_causal,
            max_num_draft_tokens=draft_token_count,
        )
