"""The planner's inputs for a smaller batch, after a rank has run out of memory."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from orchestrator.errors import DeviceOutOfMemoryError, JobError
from orchestrator.job.planning.plan_reuse import fits_plan
from orchestrator.plan import Plan
from orchestrator.planners.inputs import PlanningInputs, Workload
from orchestrator.processing.input_processor import ProcessedRow

_MIN_BATCHED_TOKENS = 32


class BatchSize(NamedTuple):
    """The limits of one scheduler step."""

    request_count: int
    token_count: int

    @classmethod
    def from_plan(cls, plan: Plan) -> BatchSize:
        return cls(plan.scheduler_config.max_num_requests, plan.scheduler_config.max_num_batched_tokens)

    def divide_by_two(self) -> BatchSize:
        min_token_count = min(self.token_count, _MIN_BATCHED_TOKENS)
        return BatchSize(max(self.request_count // 2, 1), max(self.token_count // 2, min_token_count))

    def limit_inputs(self, inputs: PlanningInputs) -> PlanningInputs:
        """Return `inputs` with this batch size as their limit. One step must still hold a request's sequences."""
        min_token_count = inputs.workload.max_sequences_per_request if inputs.workload.is_generation else 1
        return replace(
            inputs, max_num_requests=self.request_count, max_num_batched_tokens=max(self.token_count, min_token_count)
        )

    def __str__(self) -> str:
        return f"batch.max_rows={self.request_count} batch.max_tokens={self.token_count}"


@dataclass
class RequestMaxima:
    """Maxima over the dispatched requests. A plan admits some that exceed its workload's, and so must the next."""

    length: int = 0
    encoder_tokens: int = 0
    sequences: int = 0
    kv_blocks: int = 0

    def observe_row(self, row: ProcessedRow, plan: Plan) -> None:
        request = row.request
        if request and fits_plan(request, plan):
            self.length = max(self.length, request.max_length)
            self.encoder_tokens = max(self.encoder_tokens, len(request.encoder_token_ids))
            self.sequences = max(self.sequences, request.max_logits_rows)
            self.kv_blocks = max(self.kv_blocks, request.count_kv_blocks(request.max_new_tokens))

    def extend_workload(self, workload: Workload) -> Workload:
        return replace(
            workload,
            max_length=max(workload.max_length, self.length),
            max_encoder_tokens=max(workload.max_encoder_tokens, self.encoder_tokens),
            max_sequences_per_request=max(workload.max_sequences_per_request, self.sequences),
            max_request_blocks=max(workload.max_request_blocks, self.kv_blocks),
        )


def select_smaller_plan(plans: list[Plan], failed_plan: Plan, error: DeviceOutOfMemoryError) -> Plan:
    """Return the one of `plans` with the layout of `failed_plan`, else the fastest. Its batch must be smaller."""
    layout = (failed_plan.arrangement, failed_plan.replicas)
    plan = next((plan for plan in plans if (plan.arrangement, plan.replicas) == layout), plans[0])
    if BatchSize.from_plan(plan) >= BatchSize.from_plan(failed_plan):
        raise JobError(
            f"a rank ran out of memory even with the smallest batch ({BatchSize.from_plan(failed_plan)}); free some "
            "memory on its device, lower planner.memory so that weights are offloaded, lower planner.max_length, "
            "or use more ranks",
            error.traceback_text,
        )
    return plan
