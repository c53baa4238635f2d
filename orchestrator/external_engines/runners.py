"""Selects a batch from the waiting requests, and runs it on a model that is not split into pipeline stages."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple, Protocol

import torch

from orchestrator.engine.request import Request, RequestOutput
from orchestrator.external_engines.forward_pass import ForwardPass, PaddedLengths, build_request_outputs
from orchestrator.external_engines.generation import GenerationRunner
from orchestrator.external_engines.size_inference import list_layer_configs
from orchestrator.forward_batch import KV_BLOCK_SIZE
from orchestrator.kernels.interface import Kernels
from orchestrator.model.spec import Spec
from orchestrator.plan import Plan, SchedulerConfig


class StaticBatchRunner(Protocol):
    def select_batch(self, waiting_requests: list[Request]) -> list[Request]:
        """Return the next batch, on the scheduler rank. It contains the first request, so that none starves."""

    def run_batch(self, batch: list[Request]) -> list[RequestOutput]:
        """Run the batch. All ranks that execute the model call this with the same batch."""


class BatchLimits(NamedTuple):
    scheduler_config: SchedulerConfig
    max_prefill_tokens: int  # `generate` prefills all prompts of a batch in one forward pass
    context_length: int | None

    @classmethod
    def from_plan(cls, plan: Plan, spec: Spec) -> BatchLimits:
        """The prefill may use the memory of the KV cache that only the decode steps fill, and unplanned memory."""
        config = plan.scheduler_config
        assert spec.external_sizes is not None
        itemsize = getattr(torch, plan.dtype).itemsize
        activation_bytes_per_token = spec.external_sizes.activation_elements_per_token * itemsize
        token_limits = []
        for rank_plan in plan.ranks:
            unplanned_bytes = max(rank_plan.budget_bytes / (1 + plan.headroom) - rank_plan.planned_bytes, 0)
            usable_bytes = (
                unplanned_bytes + rank_plan.cache_bytes + config.max_num_batched_tokens * activation_bytes_per_token
            )
            kv_bytes_per_token = rank_plan.cache_bytes / (config.num_kv_blocks * KV_BLOCK_SIZE)
            token_limits.append(int(usable_bytes / (activation_bytes_per_token + kv_bytes_per_token)))
        return cls(config, min(token_limits), spec.context)


class WholeModelRunner:
    """A `StaticBatchRunner` for a model whose `forward` and `generate` this rank calls directly."""

    def __init__(
        self,
        forward_pass: ForwardPass,
        generation_runner: GenerationRunner,
        kernels: Kernels,
        batch_limits: BatchLimits,
        device: str,
    ) -> None:
        self._forward_pass = forward_pass
        self._generation_runner = generation_runner
        self._kernels = kernels
        self._batch_limits = batch_limits
        self._device = device
        self._longrope_threshold = _get_longrope_threshold(list_layer_configs(forward_pass.model)[0])

    def select_batch(self, waiting_requests: list[Request]) -> list[Request]:
        batch = waiting_requests[:1]
        batch_key = self._get_batch_key(batch[0])
        for request in waiting_requests[1:]:
            if self._get_batch_key(request) != batch_key:
                continue
            if not self._fits_limits([*batch, request]):
                break
            batch.append(request)
        return batch

    def run_batch(self, batch: list[Request]) -> list[RequestOutput]:
        if not batch[0].pooling_params:
            return self._generation_runner.run(batch)
        inputs = self._forward_pass.build_inputs(batch, PaddedLengths.from_requests(batch), self._device)
        return build_request_outputs(self._kernels, batch, self._forward_pass(inputs).to(self._device))

    def _get_batch_key(self, request: Request) -> Hashable:
        if request.pooling_params:
            return "forward", self._forward_pass.get_batch_key(request), self._get_longrope_key(request)
        return "generate", self._generation_runner.get_batch_key(request), self._get_longrope_key(request)

    def _get_longrope_key(self, request: Request) -> Hashable:
        """LongRoPE selects the frequencies for the whole batch from its longest sequence."""
        if self._longrope_threshold is None or request.max_length <= self._longrope_threshold:
            return "short"
        if len(request.prompt_token_ids) > self._longrope_threshold:
            return "long"
        return len(request.prompt_token_ids)  # which determines the step at which it crosses the threshold

    def _fits_limits(self, batch: list[Request]) -> bool:
        config = self._batch_limits.scheduler_config
        if len(batch) > config.max_num_requests:
            return False
        lengths = PaddedLengths.from_requests(batch)
        if batch[0].pooling_params:
            return len(batch) * lengths.total_length <= config.max_num_batched_tokens
        # Every sequence runs until the last one finishes, so all grow to the longest prompt plus the longest output.
        final_length = lengths.prompt_length + max(request.max_new_tokens for request in batch)
        sequence_count = sum(request.max_logits_rows for request in batch)
        kv_token_count = sequence_count * (lengths.encoder_length + final_length - 1)
        position_count = final_length - 1 if lengths.encoder_length else final_length
        max_position_count = self._batch_limits.context_length
        if self._longrope_threshold and self._get_longrope_key(batch[0]) == "short":
            max_position_count = self._longrope_threshold
        return (
            sequence_count <= config.max_num_seqs
            and sequence_count * lengths.total_length <= self._batch_limits.max_prefill_tokens
            and kv_token_count <= config.num_kv_blocks * KV_BLOCK_SIZE
            and (max_position_count is None or position_count <= max_position_count)
        )


def _get_longrope_threshold(text_config: Any) -> int | None:
    """Return the sequence length above which the model uses LongRoPE's long factors, or None without LongRoPE."""
    rope_parameters = getattr(text_config, "rope_parameters", None) or {}
    if rope_parameters.get("rope_type") != "longrope":
        return None
    return rope_parameters["original_max_position_embeddings"]
