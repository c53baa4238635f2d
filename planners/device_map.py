"""Converts a plan's shards to a map from transformers' module names to ranks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from orchestrator.model.spec import Spec
from orchestrator.plan import RankPlan, Shard


def _list_external_modules(spec: Spec, shard: Shard) -> list[str]:
    assert spec.outer_modules
    input_modules, output_modules = spec.outer_modules
    names = list(input_modules) if shard.is_first_stage else []
    names += map(spec.stacks[0].get_layer_name, shard.layers[0])
    if shard.is_last_stage:
        names += output_modules
    return names


def _list_shard_modules(spec: Spec, shard: Shard) -> list[str]:
    """Return the names of the modules in `shard`, in model order."""
    if spec.outer_modules:
        return _list_external_modules(spec, shard)
    names: list[str | None] = []
    if shard.is_first_stage:
        names.append(spec.embedding)
        names.append(spec.widening[0] if spec.widening else None)
    for stack, layer_indices in zip(spec.stacks, shard.layers, strict=True):
        if shard.is_first_stage:
            names.append(stack.positions.module if stack.positions else None)
            names.append(stack.token_types[0] if stack.token_types else None)
            names.append(stack.first_norm)
        names += map(stack.get_layer_name, layer_indices)
        if shard.is_last_stage:
            names.append(stack.final_norm)
    if shard.is_last_stage:
        names += [spec.head.dense, spec.head.norm, spec.head.module]
    return [name for name in names if name]


def build_device_map(spec: Spec, rank_plans: Sequence[RankPlan]) -> dict[str, int | list[int] | str]:
    """Map each module to its rank or ranks. A module that any rank offloads maps to "disk", or "cpu" for a GPU."""
    ranks_by_module = defaultdict(list)
    offload_targets = {}
    for rank_plan in rank_plans:
        for name in _list_shard_modules(spec, rank_plan.shard):
            ranks_by_module[name].append(rank_plan.rank)
            weight_module = spec.embedding if name == spec.head.module and spec.head.tied else name
            if weight_module in rank_plan.shard.offloaded_modules:
                offload_targets[name] = "disk" if rank_plan.device == "cpu" else "cpu"
    return {
        name: offload_targets.get(name, ranks[0] if len(ranks) == 1 else ranks)
        for name, ranks in ranks_by_module.items()
    }
