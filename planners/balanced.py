"""The planner that minimizes the slowest stage's step time, over the splits that fit in memory."""

from __future__ import annotations

import numpy as np

from orchestrator.plan import Split
from orchestrator.planners.planner import CostTable, Planner, Stages


class Balanced(Planner):
    def split(self, stages: Stages) -> Split | None:
        return find_minimax_partition(stages.seconds)


def find_minimax_partition(costs: CostTable) -> Split | None:
    """Minimize the largest stage cost. Ties are broken by the sum of squares, which balances the other stages."""
    split = _find_min_cost_partition(costs, np.maximum)
    if split is None:
        return None
    max_cost = max(stage_costs[layer_counts] for stage_costs, layer_counts in zip(costs, split, strict=True))
    return _find_min_cost_partition(np.where(costs <= max_cost, costs**2, np.inf), np.add)


def _find_min_cost_partition(costs: CostTable, combine: np.ufunc) -> Split | None:
    """Minimize the stage costs reduced with `combine`, by dynamic programming. None means no finite split."""
    table_shape = costs.shape[1:]

    # prefix_costs[stage][layer_counts] is the minimum cost of assigning `layer_counts` layers to stages 0..stage.
    prefix_costs = [costs[0]]
    for stage_costs in costs[1:-1]:
        min_costs = np.full(table_shape, np.inf)
        for counts in np.argwhere(np.isfinite(stage_costs)).tolist():
            # This stage takes `counts` layers: entry i of the previous table is a candidate for entry i + counts.
            targets = min_costs[tuple(slice(count, None) for count in counts)]
            previous_costs = prefix_costs[-1][tuple(slice(size) for size in targets.shape)]
            np.minimum(targets, combine(previous_costs, stage_costs[tuple(counts)]), out=targets)
        prefix_costs.append(min_costs)

    # Backtrack from the last stage. The first stage takes the layers that remain.
    remaining_counts = tuple(size - 1 for size in table_shape)
    reversed_split = []
    for stage in range(len(costs) - 1, 0, -1):
        stage_costs = costs[stage][tuple(slice(count + 1) for count in remaining_counts)]
        previous_costs = prefix_costs[stage - 1][tuple(slice(count, None, -1) for count in remaining_counts)]
        total_costs = combine(stage_costs, previous_costs)
        if not np.isfinite(total_costs.min()):
            return None
        layer_counts = tuple(map(int, np.unravel_index(total_costs.argmin(), total_costs.shape)))
        reversed_split.append(layer_counts)
        remaining_counts = tuple(
            remaining - assigned for remaining, assigned in zip(remaining_counts, layer_counts, strict=True)
        )
    if not np.isfinite(costs[0][remaining_counts]):
        return None
    return (remaining_counts, *reversed(reversed_split))
