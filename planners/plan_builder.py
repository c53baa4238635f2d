"""Builds the plan for one arrangement and replica count: its split, batch limits, KV cache size and offload."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from orchestrator.errors import JobError
from orchestrator.forward_batch import count_blocks
from orchestrator.plan import Arrangement, Plan, RankPlan, SchedulerConfig, Shard, Split
from orchestrator.planners.balanced import find_minimax_partition
from orchestrator.planners.batch_limits import BatchSizer
from orchestrator.planners.cost import (
    RankCost,
    estimate_job_duration,
    estimate_scheduler_overheads,
    estimate_stage_seconds,
)
from orchestrator.planners.device_map import build_device_map
from orchestrator.planners.external_memory import ExternalRankMemory
from orchestrator.planners.inputs import PlanningInputs
from orchestrator.planners.manual import list_split_points
from orchestrator.planners.memory import LayerCounts, RankMemory, ScalarOrArray, compute_rank_budgets
from orchestrator.planners.offload import OffloadSelection, choose_offload, count_fetched_bytes
from orchestrator.planners.planner import CostTable, Planner, Stages

_PREFAULT_OUTPUT_TOKENS = 96  # output tokens per sequence whose KV cache is prefaulted
_MAX_UNMEASURED_PREFAULT_BYTES = 256 << 20  # over all ranks, when the workload is only estimated
_MAX_OFFLOAD_BATCH_FACTOR = 8  # relative to the device's `max_step_sequences`
_OFFLOAD_BATCH_SEARCH_RATIO = 1.2  # between consecutive candidate batch sizes
_OFFLOAD_BATCH_SEARCH_STEPS = 40


class MemoryRequirement(NamedTuple):
    rank: int
    required_bytes: int  # includes headroom
    budget_bytes: int


class PlanBuilder:
    """All replicas use the same split, so each rank is planned for its smallest budget over the replicas."""

    def __init__(self, inputs: PlanningInputs, arrangement: Arrangement, replica_count: int) -> None:
        self.inputs = inputs
        self.arrangement = arrangement
        self.replica_count = replica_count
        self.world_size = replica_count * arrangement.ranks
        self._rank_budgets = compute_rank_budgets(inputs, self.world_size)
        thread_count = inputs.get_threads_per_rank(self.world_size)
        memory_class = ExternalRankMemory if inputs.spec.external_sizes else RankMemory
        self._rank_memories = [
            memory_class(inputs, arrangement, rank, thread_count, self._get_min_budget(rank))
            for rank in range(arrangement.ranks)
        ]
        self._rank_costs = [RankCost(memory, self.world_size) for memory in self._rank_memories]
        self._batch_sizer = BatchSizer(inputs, arrangement, replica_count)
        # For each stack, its layer count at every index of a stage's cost table.
        self._layer_count_grids = list(np.indices([stack.layers + 1 for stack in inputs.spec.stacks]))

    def build_stage_costs(self, allow_offload: bool) -> Stages:
        grids = self._layer_count_grids
        sizer = self._batch_sizer
        weight_bytes = self._reduce_to_stages([memory.count_weight_bytes(grids) for memory in self._rank_memories])
        excess_bytes = self._reduce_to_stages(
            [memory.count_excess_bytes(grids, sizer.min_config) for memory in self._rank_memories]
        )
        request_count = sizer.build_config(sizer.target_concurrency).max_num_requests
        seconds = estimate_stage_seconds(self._rank_costs, grids, request_count)
        if allow_offload:
            seconds = seconds + np.maximum(excess_bytes, 0) / self._rank_costs[0].load_bandwidth
        seconds[self._build_min_excess_table(allow_offload) > 0] = np.inf
        return Stages(self.inputs.spec, seconds, weight_bytes, excess_bytes, self.inputs.memory_budget is not None)

    def build_plan(self, planner: Planner, allow_offload: bool) -> Plan | None:
        """Return the plan for the split that `planner` chooses, or None if it does not fit in memory."""
        split = self._choose_split(planner, allow_offload)
        if split is None:
            return None
        return self._build_offloaded_plan(split) if allow_offload else self._build_resident_plan(split)

    def find_memory_requirement(self, planner: Planner, allow_offload: bool) -> MemoryRequirement:
        """When no plan fits, return the rank that exceeds its budget the most under the best split."""
        split = self._choose_split(planner, allow_offload)
        if split is None:
            excess_table = self._build_min_excess_table(allow_offload)
            split = find_minimax_partition(excess_table - excess_table.min())
        assert split is not None
        excess_by_rank = [
            self._count_min_excess_bytes(memory, split[memory.stage], allow_offload) for memory in self._rank_memories
        ]
        rank = int(np.argmax(excess_by_rank))
        planned_bytes = excess_by_rank[rank] + self._rank_memories[rank].usable_bytes
        required_bytes = math.ceil((planned_bytes + 1) * (1 + self.inputs.headroom))
        return MemoryRequirement(rank, required_bytes, self._get_min_budget(rank))

    def _get_min_budget(self, rank: int) -> int:
        return min(self._rank_budgets[rank :: self.arrangement.ranks])

    def _choose_split(self, planner: Planner, allow_offload: bool) -> Split | None:
        """Call `planner`, which may be user code, and validate its result."""
        split = planner.split(self.build_stage_costs(allow_offload))
        if split is None:
            return None
        layer_counts = tuple(stack.layers for stack in self.inputs.spec.stacks)
        has_valid_shape = np.shape(split) == (self.arrangement.stages, len(layer_counts))
        if not has_valid_shape or np.min(split) < 0 or tuple(np.sum(split, axis=0)) != layer_counts:
            raise JobError(
                f"the planner's split {split} must divide {layer_counts} layers among {self.arrangement.stages} stages"
            )
        return split

    def _reduce_to_stages(self, rank_tables: Sequence[ScalarOrArray]) -> CostTable:
        """Take the maximum over each stage's tensor-parallel ranks: [rank, ...] -> [stage, ...]."""
        tables = np.array(rank_tables, np.float64)
        return tables.reshape(self.arrangement.stages, -1, *tables.shape[1:]).max(axis=1)

    def _build_min_excess_table(self, allow_offload: bool) -> CostTable:
        """Return `_count_min_excess_bytes` by stage. It is infinite for zero layers in a stage that needs a layer."""
        grids = self._layer_count_grids
        table = self._reduce_to_stages(
            [self._count_min_excess_bytes(memory, grids, allow_offload) for memory in self._rank_memories]
        )
        table.reshape(len(table), -1)[self.inputs.spec.stages_with_layers, 0] = np.inf
        return table

    def _count_min_excess_bytes(
        self, memory: RankMemory, layer_counts: LayerCounts, allow_offload: bool
    ) -> ScalarOrArray:
        """Count the bytes over the budget with the smallest batch and, if allowed, every matrix offloaded."""
        min_config = self._batch_sizer.min_config
        resident_excess = memory.count_excess_bytes(layer_counts, min_config)
        if not allow_offload:
            return resident_excess
        offloadable_bytes = memory.count_sharded_matrix_bytes(layer_counts) * self.inputs.offloadable_fraction
        offloaded_excess = memory.count_excess_bytes(layer_counts, min_config, is_offloading=True) - offloadable_bytes
        return np.minimum(resident_excess, offloaded_excess)

    def _exceeds_budget(self, split: Split, config: SchedulerConfig) -> bool:
        return any(memory.count_excess_bytes(split[memory.stage], config) > 0 for memory in self._rank_memories)

    def _build_resident_plan(self, split: Split) -> Plan | None:
        """Use the highest concurrency that fits without offloading."""
        sizer = self._batch_sizer
        concurrency = bisect_left(
            range(1, sizer.target_concurrency + 1),
            True,
            key=lambda candidate: self._exceeds_budget(split, sizer.build_config(candidate)),
        )
        config = sizer.build_config(concurrency) if concurrency else sizer.min_config

        # Requests can be longer than the mean, so the remaining memory goes to the KV cache, up to what they can use.
        workload = self.inputs.workload
        max_useful_blocks = min(
            sizer.target_concurrency * workload.max_request_blocks,
            math.ceil(workload.row_count * workload.mean_request_blocks),
        )
        extra_blocks = bisect_left(
            range(config.num_kv_blocks + 1, max_useful_blocks + 1),
            True,
            key=lambda block_count: self._exceeds_budget(split, replace(config, num_kv_blocks=block_count)),
        )
        config = replace(config, num_kv_blocks=config.num_kv_blocks + extra_blocks)
        return self._assemble_plan(split, config, max(concurrency, 1), allow_offload=False)

    def _build_offloaded_plan(self, split: Split) -> Plan | None:
        """Use the fastest concurrency: a larger batch amortizes weight fetches, but offloads more weights."""
        sizer = self._batch_sizer
        max_concurrency = sizer.compute_concurrency(_MAX_OFFLOAD_BATCH_FACTOR * self.inputs.device.max_step_sequences)
        candidates = {
            math.ceil(max_concurrency / _OFFLOAD_BATCH_SEARCH_RATIO**step)
            for step in range(_OFFLOAD_BATCH_SEARCH_STEPS)
        }
        plans = [
            self._assemble_plan(split, sizer.build_config(concurrency), concurrency, allow_offload=True)
            for concurrency in sorted(candidates)
        ]
        fastest_plan = min(filter(None, plans), key=lambda plan: plan.estimated_seconds, default=None)
        return fastest_plan or self._assemble_plan(split, sizer.min_config, 1, allow_offload=True)

    def _assemble_plan(
        self, split: Split, config: SchedulerConfig, concurrency: int, allow_offload: bool
    ) -> Plan | None:
        inputs = self.inputs
        # [stage + 1, stack]: the index of each stage's first layer.
        layer_offsets = np.cumsum([[0] * len(split[0]), *split], axis=0).tolist()
        use_pruned_argmax = not allow_offload and self._should_use_pruned_argmax(split, config)
        replica_plans = []
        fetched_bytes = []
        for memory in self._rank_memories:
            layer_ranges = tuple(map(range, layer_offsets[memory.stage], layer_offsets[memory.stage + 1]))
            offload = choose_offload(memory, layer_ranges, config)
            if offload is None or (offload.modules and not allow_offload):
                return None
            replica_plans.append(self._build_rank_plan(memory, layer_ranges, config, offload, use_pruned_argmax))
            fetched_bytes.append(count_fetched_bytes(memory, offload))
        rank_plans = tuple(
            replace(
                replica_plans[rank % self.arrangement.ranks],
                rank=rank,
                device=self._get_device_name(rank),
                budget_bytes=self._rank_budgets[rank],
            )
            for rank in range(self.world_size)
        )
        duration = estimate_job_duration(
            self._rank_costs, split, config, concurrency, self.replica_count, fetched_bytes
        )
        overheads = estimate_scheduler_overheads(self._rank_costs, split, fetched_bytes)
        total_kv_cache_bytes = sum(rank_plan.cache_bytes for rank_plan in rank_plans)
        total_tokens = inputs.workload.row_count * inputs.workload.throughput_tokens_per_row
        return Plan(
            arrangement=self.arrangement,
            replicas=self.replica_count,
            dtype=inputs.dtype,
            headroom=inputs.headroom,
            split_points=list_split_points(inputs.spec, split),
            device_map=build_device_map(inputs.spec, rank_plans),
            ranks=rank_plans,
            scheduler_config=replace(
                config, step_overhead=overheads.step_overhead, kv_read_overhead=overheads.kv_read_overhead
            ),
            rows_at_once=concurrency,
            prefault_block_count=self._count_prefault_blocks(config, concurrency, allow_offload, total_kv_cache_bytes),
            estimated_seconds=duration.startup_seconds + duration.generation_seconds,
            estimated_tokens_per_second=total_tokens / duration.generation_seconds,
            group_size=inputs.group_size,
            kv_cache_quantization=inputs.kv_cache_quantization,
        )

    def _should_use_pruned_argmax(self, split: Split, config: SchedulerConfig) -> bool:
        return self._rank_costs[-1].uses_pruned_argmax and all(
            memory.count_excess_bytes(split[memory.stage], config) + memory.count_pruned_argmax_bytes() <= 0
            for memory in self._rank_memories
        )

    def _build_rank_plan(
        self,
        memory: RankMemory,
        layer_ranges: tuple[range, ...],
        config: SchedulerConfig,
        offload: OffloadSelection,
        use_pruned_argmax: bool,
    ) -> RankPlan:
        """Build the plan of a rank of the first replica."""
        layer_counts = [len(layer_range) for layer_range in layer_ranges]
        kv_cache_bytes = int(memory.count_kv_cache_bytes(layer_counts, config))
        activation_bytes = int(memory.count_activation_bytes(config, kv_cache_bytes, bool(offload.modules)))
        if use_pruned_argmax:
            activation_bytes += memory.count_pruned_argmax_bytes()
        return RankPlan(
            rank=memory.rank,
            device=self._get_device_name(memory.rank),
            threads=memory.thread_count,
            shard=Shard(
                layers=layer_ranges,
                is_first_stage=memory.is_first_stage,
                is_last_stage=memory.is_last_stage,
                tensor_rank=memory.tensor_rank,
                offloaded_modules=offload.modules,
                has_pruned_argmax_head=use_pruned_argmax and memory.is_last_stage,
            ),
            budget_bytes=self._rank_budgets[memory.rank],
            weight_bytes=int(memory.count_weight_bytes(layer_counts)) - offload.byte_count,
            offloaded_bytes=offload.byte_count,
            cache_bytes=kv_cache_bytes,
            activation_bytes=activation_bytes,
        )

    def _count_prefault_blocks(
        self, config: SchedulerConfig, concurrency: int, allow_offload: bool, total_kv_cache_bytes: int
    ) -> int:
        """Count the KV cache blocks whose pages are touched at start-up.

        If the user's budget limits the plan, these are all blocks, so that a job whose memory is not available fails
        immediately. Otherwise they are those of the first requests: page faults are cheaper in bulk than in a kernel.
        """
        inputs = self.inputs
        workload = inputs.workload
        has_user_budget = inputs.memory_budget is not None and not inputs.clamp_to_free_memory
        if has_user_budget and (allow_offload or concurrency < self._batch_sizer.target_concurrency):
            return config.num_kv_blocks
        request_tokens = workload.mean_encoder_tokens + workload.mean_prompt_tokens - workload.shared_prefix_tokens
        if workload.is_generation:
            request_tokens += workload.mean_sequence_count * min(workload.expected_new_tokens, _PREFAULT_OUTPUT_TOKENS)
        block_count = min(concurrency * count_blocks(int(request_tokens)), config.num_kv_blocks)
        if workload.is_measured:
            return block_count
        max_block_count = int(config.num_kv_blocks * _MAX_UNMEASURED_PREFAULT_BYTES / max(total_kv_cache_bytes, 1))
        return min(block_count, max(max_block_count, 1))

    def _get_device_name(self, rank: int) -> str:
        if self.inputs.is_cpu:
            return "cpu"
        gpu_count = self.inputs.device.device_count
        return f"cuda:{rank % gpu_count if gpu_count else rank}"
