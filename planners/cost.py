"""The cost model: estimates step and job times from FLOPs, memory traffic, messages and the device profile."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from orchestrator.model.sharding import get_kv_head_range, get_query_head_range
from orchestrator.plan import SchedulerConfig, Split
from orchestrator.planners.memory import LayerCounts, RankMemory, ScalarOrArray

_BANDWIDTH_SCALING_EXPONENT = 0.5  # n cores have n ** 0.5 times the memory bandwidth of one
_THREAD_SCALING_EXPONENT = 0.88  # n threads of one rank have n ** 0.88 times the FLOPS of one
_SUSTAINED_FLOPS_FRACTION = 0.9  # of a core's peak GEMM rate, over a whole job with its norms and activations
_ATTENTION_FLOPS_FRACTION = 0.55  # of the GEMM rate
_GPUS_PER_NODE = 8
_INTER_NODE_BANDWIDTH_FRACTION = 0.125  # of the link bandwidth within a node
_STEP_OVERHEAD_SECONDS = 3e-4
_SCHEDULING_SECONDS_PER_SEQUENCE = 8e-6  # to schedule and record one token
_PROCESS_START_SECONDS = 0.05
_QUANTIZATION_SECONDS_PER_WEIGHT = 6e-9  # to build the pruned argmax's int8 copy of the head
_PRUNED_HEAD_TIME_FRACTION = {"float32": 0.28, "float16": 0.28, "bfloat16": 0.5}  # of the full head's time
_EXPOSED_OVERHEAD_FRACTION = 0.6  # of a step's fixed costs; the rest overlaps with computation


class JobDuration(NamedTuple):
    startup_seconds: float
    generation_seconds: float


class SchedulerOverheads(NamedTuple):
    """Costs of a decode step, in units of one token's compute time."""

    step_overhead: float  # independent of the batch size
    kv_read_overhead: float  # of reading one cached token's keys and values


class RankCost:
    """The cost model of one rank of a replica."""

    def __init__(self, memory: RankMemory, world_size: int) -> None:
        inputs = memory.inputs
        arrangement = memory.arrangement
        device = inputs.device
        self.memory = memory
        self.inputs = inputs
        self.rows_per_replica = math.ceil(inputs.workload.row_count * arrangement.ranks / world_size)
        self.flops = device.flops
        self.memory_bandwidth = device.memory_bandwidth
        self.load_bandwidth = device.load_bandwidth
        self.link_bandwidth = device.link_bandwidth
        if inputs.is_cpu:
            active_stage_count = min(arrangement.steps_in_flight, inputs.workload.row_count, arrangement.stages)
            self._scale_rates_to_cores(world_size // arrangement.stages * active_stage_count)
        elif arrangement.tensor > _GPUS_PER_NODE:
            self.link_bandwidth *= _INTER_NODE_BANDWIDTH_FRACTION
        local_kv_heads = len(get_kv_head_range(inputs.spec, memory.tensor_rank))
        self.kv_bytes_per_token = 2 * local_kv_heads * inputs.spec.head_dim * inputs.kv_cache_itemsize  # in one layer
        supports_pruned_argmax = inputs.is_cpu and not inputs.spec.outer_modules and inputs.workload.is_greedy
        self.uses_pruned_argmax = supports_pruned_argmax and self._is_pruned_argmax_faster()

    def _scale_rates_to_cores(self, active_rank_count: int) -> None:
        """Convert per-core rates to this rank's, when `active_rank_count` ranks compute at the same time."""
        core_count = min(active_rank_count * self.memory.thread_count, self.inputs.device.device_count)
        cores_per_rank = core_count / active_rank_count
        exponent = _THREAD_SCALING_EXPONENT if cores_per_rank > 1 else 1
        self.flops *= _SUSTAINED_FLOPS_FRACTION * cores_per_rank**exponent
        bandwidth_scale = core_count**_BANDWIDTH_SCALING_EXPONENT / active_rank_count
        self.memory_bandwidth *= bandwidth_scale
        self.load_bandwidth *= bandwidth_scale

    def _is_pruned_argmax_faster(self) -> bool:
        """Whether the time that the pruned argmax saves over the job exceeds the time to quantize the head."""
        inputs = self.inputs
        head_elements = self.memory.sizes.vocab_matrix_elements
        batch_size = min(self.rows_per_replica, inputs.max_num_requests or inputs.device.max_step_sequences)
        step_count = self.rows_per_replica * inputs.workload.expected_new_tokens / batch_size
        head_seconds = step_count * self._estimate_gemm_seconds(head_elements, batch_size)
        saved_seconds = head_seconds * (1 - _PRUNED_HEAD_TIME_FRACTION.get(inputs.dtype, 1))
        return saved_seconds > head_elements * _QUANTIZATION_SECONDS_PER_WEIGHT / self.memory.thread_count

    def estimate_stack_seconds(
        self,
        stack_index: int,
        layer_count: ScalarOrArray,
        decode_tokens: float,
        total_tokens: float,
        logits_rows: float,
    ) -> ScalarOrArray:
        """Estimate one step through `layer_count` layers of a stack, and through the head if it follows them.

        The step has `total_tokens` tokens. `decode_tokens` of them decode, and `logits_rows` of them need logits.
        """
        memory = self.memory
        spec = self.inputs.spec
        is_last_stack = stack_index == len(spec.stacks) - 1
        matrix_elements = memory.sizes.layer_matrix_elements[stack_index]
        sublayer_count = 2
        if is_last_stack and spec.is_encoder_decoder:
            matrix_elements -= memory.sizes.cross_kv_elements  # it runs on the encoder's tokens
            sublayer_count = 3
        layer_seconds = self._estimate_gemm_seconds(matrix_elements, total_tokens)
        layer_seconds += self._estimate_attention_seconds(is_last_stack, decode_tokens, total_tokens)
        if memory.tensor_rank.size > 1:  # one all-reduce per sublayer
            layer_seconds += sublayer_count * self._estimate_message_seconds(2 * total_tokens)
        layer_seconds += self.inputs.device.layer_launch_seconds * sublayer_count / 2

        seconds = layer_count * layer_seconds
        if is_last_stack and memory.is_last_stage:
            seconds += self._estimate_head_seconds(logits_rows)
            if self.inputs.is_cpu:
                seconds += decode_tokens * _SCHEDULING_SECONDS_PER_SEQUENCE
            seconds += 4 * logits_rows * spec.output_size / self.memory_bandwidth  # one pass over float32 logits
        seconds += _STEP_OVERHEAD_SECONDS
        if memory.arrangement.stages > 1:
            seconds += self._estimate_message_seconds(total_tokens)
        return seconds

    def estimate_decode_seconds(self, layer_counts: LayerCounts, batch_size: float) -> float:
        """Estimate a step in which `batch_size` sequences decode one token each, with no prefill."""
        last_stack_index = len(layer_counts) - 1
        return self.estimate_stack_seconds(last_stack_index, layer_counts[-1], batch_size, batch_size, batch_size)

    def estimate_step_seconds(self, layer_counts: LayerCounts, request_count: float) -> list[ScalarOrArray]:
        """Estimate each stack's part of a steady-state step: `request_count` requests, and the prefill of new ones."""
        workload = self.inputs.workload
        logits_rows = request_count * workload.mean_sequence_count
        decode_tokens = logits_rows if workload.is_generation else request_count
        new_request_count = request_count / workload.expected_new_tokens
        cached_prefix_tokens = workload.shared_prefix_tokens * (1 - 1 / self.rows_per_replica)
        prefill_tokens = new_request_count * max(workload.mean_prompt_tokens - cached_prefix_tokens - 1, 0)
        decoder_seconds = self.estimate_stack_seconds(
            len(layer_counts) - 1, layer_counts[-1], decode_tokens, decode_tokens + prefill_tokens, logits_rows
        )
        if len(layer_counts) == 1:
            return [decoder_seconds]

        # An encoder input is never chunked, so with less than one new request per step only some steps encode.
        encoder_layers, decoder_layers = layer_counts
        encoder_tokens = max(new_request_count, 1) * workload.mean_encoder_tokens
        encoder_step_fraction = min(new_request_count, 1)
        encoder_seconds = self.estimate_stack_seconds(
            0, encoder_layers, decode_tokens=0, total_tokens=encoder_tokens, logits_rows=0
        )
        cross_kv_seconds = decoder_layers * self._estimate_gemm_seconds(
            self.memory.sizes.cross_kv_elements, encoder_tokens
        )
        return [encoder_step_fraction * encoder_seconds, decoder_seconds + encoder_step_fraction * cross_kv_seconds]

    def _estimate_attention_seconds(self, is_last_stack: bool, decode_tokens: float, total_tokens: float) -> float:
        """Estimate the attention of one layer."""
        spec = self.inputs.spec
        workload = self.inputs.workload
        mean_output_tokens = workload.expected_new_tokens / 2  # generated so far, averaged over a request's steps
        decode_context = workload.mean_encoder_tokens
        if is_last_stack:
            decode_context += workload.mean_prompt_tokens + mean_output_tokens
        prefill_context = (
            workload.mean_encoder_tokens + (workload.shared_prefix_tokens + workload.mean_prompt_tokens) / 2
        )
        query_key_pairs = decode_tokens * decode_context + (total_tokens - decode_tokens) * prefill_context
        flop_count = 4 * query_key_pairs * len(get_query_head_range(spec, self.memory.tensor_rank)) * spec.head_dim

        # A request's beams read its input's KV cache together, and a shared prefix stays in the processor's cache.
        beam_shared_tokens = (decode_context - mean_output_tokens) * (1 - 1 / workload.mean_sequence_count)
        read_tokens = max(decode_context - workload.shared_prefix_tokens - beam_shared_tokens, 1)
        byte_count = (decode_tokens * read_tokens + 2 * total_tokens) * self.kv_bytes_per_token
        return _combine_overlapped_seconds(
            flop_count / (self.flops * _ATTENTION_FLOPS_FRACTION), byte_count / self.memory_bandwidth
        )

    def _estimate_head_seconds(self, logits_rows: float) -> float:
        head_elements: float = self.memory.replicated_matrix_elements
        if self.inputs.spec.head.kind == "vocabulary":
            head_elements += self.memory.sizes.vocab_matrix_elements
        if self.uses_pruned_argmax:
            head_elements *= _PRUNED_HEAD_TIME_FRACTION[self.inputs.dtype]
        return self._estimate_gemm_seconds(head_elements, logits_rows)

    def _estimate_gemm_seconds(self, weight_elements: float, token_count: float) -> float:
        compute_seconds = 2 * weight_elements * token_count / self.flops
        memory_seconds = weight_elements * self.inputs.weight_itemsize / self.memory_bandwidth
        return _combine_overlapped_seconds(compute_seconds, memory_seconds)

    def _estimate_message_seconds(self, token_count: float) -> float:
        """Estimate the transfer of `token_count` float32 hidden states between ranks."""
        byte_count = 4 * token_count * self.inputs.spec.hidden
        return self.inputs.device.link_latency_seconds + byte_count / self.link_bandwidth


def estimate_stage_seconds(
    rank_costs: Sequence[RankCost], layer_counts: LayerCounts, request_count: float
) -> ScalarOrArray:
    """Estimate the step time of each stage: [stage, *shape of the layer counts].

    Encoder work is bursty, so each stack must be balanced separately. A stage is therefore timed as if it had, of
    both stacks, the larger of its fraction of the encoder and its fraction of the decoder.
    """
    total_layer_counts = [stack.layers for stack in rank_costs[0].inputs.spec.stacks]
    model_seconds_by_stack = rank_costs[-1].estimate_step_seconds(total_layer_counts, request_count)
    rank_fractions = []
    for cost in rank_costs:
        rank_seconds_by_stack = cost.estimate_step_seconds(layer_counts, request_count)
        stack_fractions = [
            rank_seconds / model_seconds
            for rank_seconds, model_seconds in zip(rank_seconds_by_stack, model_seconds_by_stack, strict=True)
        ]
        rank_fractions.append(np.max(stack_fractions, axis=0))
    tensor_parallel_size = rank_costs[0].memory.arrangement.tensor
    stage_fractions = np.reshape(rank_fractions, (-1, tensor_parallel_size, *np.shape(layer_counts[0]))).max(axis=1)
    return stage_fractions * sum(model_seconds_by_stack)


def estimate_job_duration(
    rank_costs: Sequence[RankCost],
    split: Split,
    config: SchedulerConfig,
    max_concurrent_requests: int,
    replica_count: int,
    fetched_bytes: Sequence[int],
) -> JobDuration:
    """`fetched_bytes` has, for each rank, the offloaded bytes that it fetches per step."""
    arrangement = rank_costs[0].memory.arrangement
    workload = rank_costs[0].inputs.workload
    row_count = rank_costs[0].rows_per_replica
    concurrent_requests = min(max_concurrent_requests, row_count)
    microbatch_count = min(arrangement.steps_in_flight, concurrent_requests)

    def estimate_iteration_seconds(microbatch_size: float, include_prefill: bool) -> float:
        """Estimate the time in which every microbatch passes through all stages once."""
        stage_seconds = [0.0] * arrangement.stages
        for cost, rank_fetched_bytes in zip(rank_costs, fetched_bytes, strict=True):
            stage = cost.memory.stage
            if include_prefill:
                seconds: float = sum(cost.estimate_step_seconds(split[stage], microbatch_size))
            else:
                seconds = cost.estimate_decode_seconds(split[stage], microbatch_size)
            stage_seconds[stage] = max(stage_seconds[stage], seconds + rank_fetched_bytes / cost.load_bandwidth)
        return max(sum(stage_seconds), microbatch_count * max(stage_seconds))

    iteration_count = row_count * workload.expected_new_tokens / concurrent_requests
    steady_state_seconds = estimate_iteration_seconds(concurrent_requests / microbatch_count, include_prefill=True)
    generation_seconds = iteration_count * steady_state_seconds
    if concurrent_requests > 1:  # the longest outputs continue after the other requests have finished
        tail_steps = min(workload.mean_max_new_tokens - workload.expected_new_tokens, workload.expected_new_tokens)
        generation_seconds += tail_steps * estimate_iteration_seconds(1, include_prefill=False)
    bubble_fraction = (arrangement.stages - 1) / arrangement.stages  # while the pipeline fills
    generation_seconds += bubble_fraction * estimate_iteration_seconds(config.max_num_requests, include_prefill=True)

    load_seconds = 0.0
    for cost, rank_fetched_bytes in zip(rank_costs, fetched_bytes, strict=True):
        resident_bytes = cost.memory.count_weight_bytes(split[cost.memory.stage]) - rank_fetched_bytes
        load_seconds = max(load_seconds, 2 * resident_bytes / cost.load_bandwidth)  # page faults double the time
    startup_seconds = load_seconds + _PROCESS_START_SECONDS * replica_count * arrangement.ranks
    return JobDuration(startup_seconds, float(generation_seconds))


def estimate_scheduler_overheads(
    rank_costs: Sequence[RankCost], split: Split, fetched_bytes: Sequence[int]
) -> SchedulerOverheads:
    step_seconds = 0.0
    kv_read_seconds = 0.0
    token_compute_seconds = 0.0
    for cost, rank_fetched_bytes in zip(rank_costs, fetched_bytes, strict=True):
        memory = cost.memory
        layer_counts = split[memory.stage]
        decoder_layers = layer_counts[-1]
        step_seconds += _EXPOSED_OVERHEAD_FRACTION * cost.estimate_decode_seconds(layer_counts, batch_size=1)
        step_seconds += rank_fetched_bytes / cost.load_bandwidth
        kv_read_seconds += _EXPOSED_OVERHEAD_FRACTION * decoder_layers * cost.kv_bytes_per_token / cost.memory_bandwidth
        weight_elements = decoder_layers * memory.sizes.layer_matrix_elements[-1]
        if memory.is_last_stage:
            weight_elements += memory.sizes.vocab_matrix_elements
        token_compute_seconds += 2 * weight_elements / cost.flops
    return SchedulerOverheads(float(step_seconds / token_compute_seconds), kv_read_seconds / token_compute_seconds)


def _combine_overlapped_seconds(compute_seconds: float, memory_seconds: float) -> float:
    """A smooth maximum: compute and memory traffic overlap, but not completely when their times are similar."""
    return (compute_seconds**2.5 + memory_seconds**2.5) ** 0.4
