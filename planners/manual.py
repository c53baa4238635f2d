"""The planner that takes its split from `planner.split_points`, and the conversion of a split to such points."""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import accumulate, pairwise

from orchestrator.errors import JobError
from orchestrator.model.spec import Spec, Stack
from orchestrator.plan import Split
from orchestrator.planners.planner import Planner, Stages


@dataclass
class Manual(Planner):
    split_points: list[str] = field(default_factory=list)

    def stage_count(self, spec: Spec) -> int:
        boundaries_by_stack = self._parse_boundaries(spec)
        has_points_per_stack = len(set(map(len, boundaries_by_stack))) == 1
        return 1 + len(boundaries_by_stack[0] if has_points_per_stack else self.split_points)

    def split(self, stages: Stages) -> Split:
        stacks = stages.spec.stacks
        boundaries_by_stack = self._parse_boundaries(stages.spec)
        boundary_count = stages.count - 1
        if len(stacks) == 2 and len(self.split_points) == boundary_count:
            # The points form one sequence through the encoder and then the decoder.
            encoder_boundaries, decoder_boundaries = boundaries_by_stack
            boundaries_by_stack = [
                encoder_boundaries + [stacks[0].layers] * len(decoder_boundaries),
                [0] * len(encoder_boundaries) + decoder_boundaries,
            ]
        if any(len(boundaries) != boundary_count for boundaries in boundaries_by_stack):
            scope = " in each stack" if len(stacks) > 1 else ""
            raise JobError(
                f"planner.split_points has {len(self.split_points)} points, but {stages.count} stages need "
                f"{boundary_count}{scope}; change planner.split_points, strategy or world"
            )
        layer_counts_by_stack = [
            [stop - start for start, stop in pairwise([0, *boundaries, stack.layers])]
            for stack, boundaries in zip(stacks, boundaries_by_stack, strict=True)
        ]
        split = tuple(zip(*layer_counts_by_stack, strict=True))
        is_ordered = all(min(layer_counts) >= 0 for layer_counts in split)
        has_empty_stage = any(not any(layer_counts) for layer_counts in split[stages.spec.stages_with_layers])
        if not is_ordered or has_empty_stage:
            raise JobError(
                f"planner.split_points=[{','.join(self.split_points)}] must follow the model's order "
                "and leave no stage empty"
            )
        return split

    def _parse_boundaries(self, spec: Spec) -> list[list[int]]:
        """Return, for each stack, the layer indices at which `split_points` begin a stage."""
        layer_index_maps = [
            {_get_split_point_name(stack, layer_index): layer_index for layer_index in range(stack.layers + 1)}
            for stack in spec.stacks
        ]
        for point in self.split_points:
            if not any(point in layer_indices for layer_indices in layer_index_maps):
                choices = "; ".join(
                    f"{stack.get_layer_name(0)} to {stack.get_layer_name(stack.layers - 1)}" for stack in spec.stacks
                )
                raise JobError(f"planner.split_points: no stage can begin at {point}; choose from {choices}")
        return [
            [layer_indices[point] for point in self.split_points if point in layer_indices]
            for layer_indices in layer_index_maps
        ]


def list_split_points(spec: Spec, split: Split) -> tuple[str, ...]:
    """Return the `split_points` from which the manual planner reproduces `split`."""
    return tuple(
        _get_split_point_name(stack, first_layer_index)
        for stack_index, stack in enumerate(spec.stacks)
        for first_layer_index in accumulate(layer_counts[stack_index] for layer_counts in split[:-1])
    )


def _get_split_point_name(stack: Stack, layer_index: int) -> str:
    """Name the module at `layer_index`. The index after the last layer is the final norm, if the stack has one."""
    if layer_index < stack.layers:
        return stack.get_layer_name(layer_index)
    return stack.final_norm or f"{stack.blocks}.{layer_index}"
