"""Decides whether loaded workers can run requests that their plan was not made for."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from orchestrator.config.schema import JobConfig
from orchestrator.engine.request import Request
from orchestrator.plan import Plan, Split
from orchestrator.planners import Planner, Stages
from orchestrator.planners.inputs import PlanningInputs, Workload
from orchestrator.planners.plan_builder import PlanBuilder

_PER_JOB_SECTIONS = ("input", "generation", "seed", "metric", "output")
_MAX_SLOWDOWN = 1.1  # of the loaded layout relative to the best one, in addition to _RESTART_SECONDS
_RESTART_SECONDS = 3.0  # the imports of a new fork server
_MIN_KV_CACHE_FRACTION = 0.75  # of a new plan's KV cache, which assumes that every row reaches its length limit
_FULL_ARGMAX_SLOWDOWN = 1.25  # of a plan without the pruned argmax head
_MIN_ENLARGED_ROWS_PER_REPLICA = 256


def get_worker_settings(config: JobConfig) -> dict[str, Any]:
    """Return the settings that determine what the workers load."""
    settings = config.model_dump(exclude=dict.fromkeys(_PER_JOB_SECTIONS, True) | {"model": {"samples"}})
    return settings | {"seed": config.seed if config.model.init == "random" else None}


def may_share_workers(swept_keys: Iterable[str]) -> bool:
    """Return whether two jobs of a sweep over `swept_keys` may have the same worker settings.

    A key that is not in the schema is a user's config group, such as `experiment`, and may set anything.
    """
    sections = (key.partition(".")[0] for key in swept_keys)
    return any(section in _PER_JOB_SECTIONS or section not in JobConfig.model_fields for section in sections)


def exceeds_free_memory(plan: Plan, inputs: PlanningInputs) -> bool:
    return sum(rank.planned_bytes for rank in plan.ranks) > sum(inputs.free_bytes)


def fits_plan(request: Request, plan: Plan) -> bool:
    """Return whether the scheduler of `plan` can run `request`."""
    scheduler_config = plan.scheduler_config
    # A causal prefill-only request is chunked, so it does not need all of its logits rows in one step.
    logits_rows = request.sampling_params.sequence_count
    if scheduler_config.is_bidirectional:
        logits_rows = request.max_logits_rows
    # An external engine's model is planned as one stack, so its plan has no separate encoder limit.
    max_encoder_tokens = scheduler_config.max_num_encoder_tokens or scheduler_config.max_model_len
    return (
        request.max_length <= scheduler_config.max_model_len
        and len(request.encoder_token_ids) <= max_encoder_tokens
        and logits_rows <= scheduler_config.max_num_seqs
        and request.count_kv_blocks(request.max_new_tokens) <= scheduler_config.num_kv_blocks
    )


def enlarge_plan(plan: Plan, inputs: PlanningInputs, estimated_workload: Workload) -> Plan:
    """Return `plan` with the same split, and limits that also cover `estimated_workload` if the memory allows.

    KV cache pages are committed only when rows grow into them. Step buffers are committed at once, so they grow less.
    """
    workload = inputs.workload
    max_length = estimated_workload.max_length
    max_encoder_tokens = estimated_workload.max_encoder_tokens
    # Bidirectional attention needs a whole sequence in one step.
    if inputs.spec.is_causal:
        max_encoder_tokens = min(
            max_encoder_tokens, max(2 * workload.max_encoder_tokens, inputs.device.max_step_tokens)
        )
    else:
        max_length = min(max_length, max(2 * workload.max_length, inputs.device.max_step_tokens))
    enlarged_workload = replace(
        workload,
        row_count=max(workload.row_count, _MIN_ENLARGED_ROWS_PER_REPLICA * plan.replicas),
        mean_sequence_count=1 if workload.is_generation else workload.mean_sequence_count,
        is_greedy=workload.is_generation,
        max_length=max(workload.max_length, max_length),
        max_encoder_tokens=max(workload.max_encoder_tokens, max_encoder_tokens),
        max_sequences_per_request=max(workload.max_sequences_per_request, estimated_workload.max_sequences_per_request),
        max_request_blocks=max(workload.max_request_blocks, estimated_workload.max_request_blocks),
    )
    builder = PlanBuilder(replace(inputs, workload=enlarged_workload), plan.arrangement, plan.replicas)
    enlarged_plan = builder.build_plan(_FixedSplitPlanner(plan), allow_offload=False)
    if (
        not enlarged_plan
        or not _covers_plan(enlarged_plan, plan, workload)
        or _lacks_pruned_argmax(enlarged_plan, plan)
        or exceeds_free_memory(enlarged_plan, inputs)
    ):
        return plan
    return replace(_copy_estimates(enlarged_plan, plan), prefault_block_count=plan.prefault_block_count)


def adapt_loaded_plan(loaded_plan: Plan, new_plans: Sequence[Plan], workload: Workload) -> Plan | None:
    """Return `loaded_plan` with estimates for `workload`, if it covers that and is nearly as fast as `new_plans[0]`."""
    layout = (loaded_plan.arrangement, loaded_plan.replicas)
    new_plan = next((plan for plan in new_plans if (plan.arrangement, plan.replicas) == layout), None)
    if not new_plan or not _covers_plan(loaded_plan, new_plan, workload):
        return None
    slowdown = _FULL_ARGMAX_SLOWDOWN if _lacks_pruned_argmax(loaded_plan, new_plan) else 1
    if slowdown * new_plan.estimated_seconds > _MAX_SLOWDOWN * new_plans[0].estimated_seconds + _RESTART_SECONDS:
        return None
    return _copy_estimates(loaded_plan, new_plan)


def _covers_plan(plan: Plan, required_plan: Plan, workload: Workload) -> bool:
    """Return whether `plan` allows the steps that `required_plan` does, and offloads no more modules."""
    actual = plan.scheduler_config
    required = required_plan.scheduler_config
    return (
        actual.max_num_requests >= required.max_num_requests
        and actual.max_num_seqs >= required.max_num_seqs
        and actual.max_num_batched_tokens >= required.max_num_batched_tokens
        and actual.max_num_encoder_tokens >= required.max_num_encoder_tokens
        and actual.max_model_len >= required.max_model_len
        and actual.max_num_draft_tokens >= required.max_num_draft_tokens
        and actual.num_kv_blocks >= max(workload.max_request_blocks, _MIN_KV_CACHE_FRACTION * required.num_kv_blocks)
        and _count_offloaded_modules(plan) <= _count_offloaded_modules(required_plan)
    )


def _count_offloaded_modules(plan: Plan) -> int:
    return sum(len(rank.shard.offloaded_modules) for rank in plan.ranks)


def _lacks_pruned_argmax(plan: Plan, required_plan: Plan) -> bool:
    return required_plan.ranks[-1].shard.has_pruned_argmax_head and not plan.ranks[-1].shard.has_pruned_argmax_head


def _copy_estimates(plan: Plan, source_plan: Plan) -> Plan:
    return replace(
        plan,
        rows_at_once=source_plan.rows_at_once,
        estimated_seconds=source_plan.estimated_seconds,
        estimated_tokens_per_second=source_plan.estimated_tokens_per_second,
    )


@dataclass
class _FixedSplitPlanner(Planner):
    """Repeats the pipeline split of `plan`."""

    plan: Plan

    def split(self, stages: Stages) -> Split:
        arrangement = self.plan.arrangement
        first_rank_of_each_stage = self.plan.ranks[: arrangement.ranks : arrangement.tensor]
        return tuple(tuple(map(len, rank.shard.layers)) for rank in first_rank_of_each_stage)
