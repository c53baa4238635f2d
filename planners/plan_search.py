"""Searches arrangements and replica counts for the plans that fit, or reports which setting would make one fit."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from orchestrator.errors import JobError
from orchestrator.plan import MAX_WORLD, Arrangement, Plan
from orchestrator.planners.inputs import PlanningInputs
from orchestrator.planners.plan_builder import PlanBuilder
from orchestrator.planners.planner import Planner
from orchestrator.strategies import Strategy
from orchestrator.utils.formatting import format_bytes, format_ranges

# Tried in order when the model does not fit on the available devices.
_FALLBACK_WORLD_SIZES = (*range(1, 17), 24, 32, 48, 64, 96, 128)


class _Layout(NamedTuple):
    arrangement: Arrangement
    replica_count: int


class _SearchRound(NamedTuple):
    layouts: list[_Layout]
    allow_offload: bool


class _MemoryShortfall(NamedTuple):
    """Ordered by `missing_bytes`."""

    missing_bytes: int
    required_bytes: int
    budget_bytes: int
    rank: int
    world_size: int


@dataclass(frozen=True)
class PlanSearch:
    inputs: PlanningInputs
    strategy: Strategy
    planner: Planner
    world_size: int | None = None  # None for `world=auto`
    replica_count: int | None = None  # None for `replicas=auto`

    def find_plans(self) -> list[Plan]:
        """Return the plans that fit in memory, fastest first. Raise JobError if there is none."""
        plans = self._search_plans()
        if not plans:
            raise JobError(self._describe_memory_shortfall())
        return plans

    def _search_plans(self) -> list[Plan]:
        """Return the plans of the first search round that has any."""
        errors = []
        attempt_count = 0
        for layouts, allow_offload in self._list_search_rounds():
            plans = []
            for arrangement, replica_count in layouts:
                attempt_count += 1
                try:
                    plan = PlanBuilder(self.inputs, arrangement, replica_count).build_plan(self.planner, allow_offload)
                except JobError as error:  # manual split points are valid for only some layouts
                    errors.append(error)
                    continue
                if plan:
                    plans.append(plan)
            if plans:
                return sorted(plans, key=lambda plan: plan.estimated_seconds)
        if len(errors) == attempt_count:
            raise errors[0]
        return []

    def _list_search_rounds(self) -> list[_SearchRound]:
        layouts = self._list_preferred_layouts()
        resident_round = _SearchRound(layouts, allow_offload=False)
        offloadable_layouts = [layout for layout in layouts if self._can_offload(layout.arrangement)]
        offload_round = _SearchRound(offloadable_layouts, allow_offload=True)
        fallback_rounds = list(self._iterate_fallback_rounds(layouts))
        if self.inputs.device.device_count:
            return [resident_round, offload_round, *fallback_rounds]
        # Planning without the hardware asks how many devices the model needs, so more ranks precede offloading.
        return [resident_round, *fallback_rounds, offload_round]

    def _can_offload(self, arrangement: Arrangement) -> bool:
        return self.inputs.allow_offload and self.strategy.can_offload(arrangement)

    def _list_layouts(self, world_size: int, stage_count: int | None = None) -> list[_Layout]:
        """List the layouts with `world_size` ranks and, if it is given, `stage_count` stages."""
        if self.replica_count:
            replica_counts = [self.replica_count]
        elif self.strategy.chooses_replicas:
            replica_counts = list(range(1, world_size + 1))
        else:
            replica_counts = [1]
        return [
            _Layout(arrangement, replica_count)
            for replica_count in replica_counts
            if world_size % replica_count == 0
            for arrangement in self.strategy.list_feasible_arrangements(self.inputs.spec, world_size // replica_count)
            if stage_count in (None, arrangement.stages)
        ]

    def _list_preferred_layouts(self) -> list[_Layout]:
        """List the layouts of `world_size`; else of the sizes that divide the device count; else of the smallest."""
        stage_count = self.planner.stage_count(self.inputs.spec)
        if self.world_size:
            layouts = self._list_layouts(self.world_size)
            if not layouts:
                raise JobError(self._describe_invalid_layout(f"world={self.world_size}"))
            return layouts

        max_world_size = self.inputs.device.device_count // (self.inputs.threads_per_rank or 1)
        layouts = [
            layout
            for world_size in range(1, max_world_size + 1)
            if max_world_size % world_size == 0
            for layout in self._list_layouts(world_size, stage_count)
        ]
        if layouts:
            return layouts
        for world_size in range(1, MAX_WORLD + 1):
            layouts = self._list_layouts(world_size, stage_count)
            if layouts:
                return layouts
        raise JobError(
            self._describe_invalid_layout(f"a split in {stage_count} stages" if stage_count else "this layout")
        )

    def _iterate_fallback_rounds(self, excluded_layouts: list[_Layout]) -> Iterator[_SearchRound]:
        """Yield a round per fallback world size. More ranks add memory only if each has a budget of its own."""
        if self.world_size or self.inputs.memory_budget is None:
            return
        for world_size in _FALLBACK_WORLD_SIZES:
            layouts = [layout for layout in self._list_layouts(world_size) if layout not in excluded_layouts]
            yield _SearchRound(layouts, allow_offload=False)

    def _describe_invalid_layout(self, requested_layout: str) -> str:
        spec = self.inputs.spec
        valid_sizes = [world_size for world_size in range(1, MAX_WORLD + 1) if self._list_layouts(world_size)]
        hint = "Lower strategy.tensor or replicas"
        if valid_sizes:
            hint = f"These world sizes can: {format_ranges(valid_sizes)}"
        replicas = f" and replicas={self.replica_count}" if self.replica_count else ""
        return (
            f"{requested_layout} cannot work with this strategy{replicas}. The model has {spec.num_layers} layers to "
            f"divide among stages and {spec.heads} attention heads to divide among tensor ranks; "
            f"world is replicas x stages x tensor ranks. {hint}"
        )

    def _find_smallest_shortfall(self) -> _MemoryShortfall:
        shortfalls = []
        for arrangement, replica_count in self._list_preferred_layouts():
            builder = PlanBuilder(self.inputs, arrangement, replica_count)
            try:
                rank, required_bytes, budget_bytes = builder.find_memory_requirement(
                    self.planner, self._can_offload(arrangement)
                )
            except JobError:  # manual split points are valid for only some layouts
                continue
            missing_bytes = required_bytes - budget_bytes
            shortfalls.append(_MemoryShortfall(missing_bytes, required_bytes, budget_bytes, rank, builder.world_size))
        return min(shortfalls)

    def _list_memory_fixes(self, shortfall: _MemoryShortfall) -> list[str]:
        """List changes of one setting, each of which makes the job fit."""
        inputs = self.inputs
        required_mib = math.ceil(shortfall.required_bytes / 2**20)
        fixes = [f"planner.memory={required_mib}MiB" if inputs.memory_budget else "more free memory"]
        if not inputs.allow_offload and replace(self, inputs=replace(inputs, allow_offload=True))._has_plan():
            fixes.append("planner.offload=auto")
        if inputs.dtype == "float32" and replace(self, inputs=replace(inputs, dtype="bfloat16"))._has_plan():
            fixes.append("dtype=bfloat16")
        if isinstance(inputs.memory_budget, int):
            for world_size in _FALLBACK_WORLD_SIZES:
                if world_size > shortfall.world_size and replace(self, world_size=world_size)._has_plan():
                    fixes.append(f"more ranks (world={world_size})")
                    break
        return fixes

    def _describe_memory_shortfall(self) -> str:
        shortfall = self._find_smallest_shortfall()
        workload = self.inputs.workload
        largest_row = ""
        if workload.largest_row_index is not None:
            largest_row = f" (the largest has index {workload.largest_row_index})"
        return (
            f"the job does not fit in memory. At best, rank {shortfall.rank} of {shortfall.world_size} needs "
            f"{format_bytes(shortfall.required_bytes)} with {self.inputs.headroom:.0%} headroom and has "
            f"{format_bytes(shortfall.budget_bytes)}: it is short by {format_bytes(shortfall.missing_bytes)}.\n"
            f"It would fit with {', or '.join(self._list_memory_fixes(shortfall))}.\n"
            f"The plan must hold a row of {workload.max_length} tokens{largest_row}. A lower planner.max_length needs "
            "less memory: longer rows then become error rows, or are truncated if input.truncate is set"
        )

    def _has_plan(self) -> bool:
        try:
            return bool(self._search_plans())
        except JobError:
            return False
