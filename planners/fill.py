"""The planner with accelerate's rule: assign layers in model order, filling each stage up to a byte limit."""

from __future__ import annotations

from collections import deque

from orchestrator.plan import Split
from orchestrator.planners.planner import Planner, Stages

_STAGE_LIMIT_FACTOR = 1.1


class Fill(Planner):
    def split(self, stages: Stages) -> Split:
        stacks = stages.spec.stacks
        # The stack index of each unassigned layer, in model order.
        unassigned_layers = deque(index for index, stack in enumerate(stacks) for _ in range(stack.layers))
        max_stage_bytes = _compute_max_stage_bytes(stages)
        split = []
        for stage in range(stages.count):
            layer_counts = [0] * len(stacks)
            later_stage_count = stages.count - 1 - stage
            while len(unassigned_layers) > later_stage_count:  # reserves a layer for each later stage
                candidate_counts = layer_counts.copy()
                candidate_counts[unassigned_layers[0]] += 1
                table_index = (stage, *candidate_counts)
                if stages.budget_given:
                    exceeds_limit = stages.excess_bytes[table_index] > 0
                else:
                    exceeds_limit = stages.weight_bytes[table_index] > max_stage_bytes
                if exceeds_limit and any(layer_counts) and later_stage_count:
                    break
                layer_counts = candidate_counts
                unassigned_layers.popleft()
            split.append(tuple(layer_counts))
        return tuple(split)


def _compute_max_stage_bytes(stages: Stages) -> float:
    """Return (model bytes + largest module's bytes) / stage count * 1.1. A tied head is counted once."""
    first_stage_bytes = stages.weight_bytes[0]
    embedding_bytes = first_stage_bytes.flat[0]  # the entry for zero layers
    head_bytes = 0 if stages.spec.head.tied else stages.weight_bytes[-1].flat[0]
    stack_indices = range(first_stage_bytes.ndim)
    layer_bytes = []
    for stack_index in stack_indices:
        one_layer_counts = tuple(int(axis == stack_index) for axis in stack_indices)
        layer_bytes.append(first_stage_bytes[one_layer_counts] - embedding_bytes)
    model_bytes = first_stage_bytes.flat[-1] + head_bytes
    largest_module_bytes = max(embedding_bytes, head_bytes, *layer_bytes)
    return float((model_bytes + largest_module_bytes) / stages.count * _STAGE_LIMIT_FACTOR)
