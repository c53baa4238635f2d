"""Restricts the plan search to the layouts that a launcher's processes can run."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from itertools import groupby

from orchestrator.errors import JobError
from orchestrator.plan import Arrangement
from orchestrator.planners.plan_search import PlanSearch
from orchestrator.strategies import Strategy


def apply_node_constraints(search: PlanSearch, node_indices: list[int], engine: str) -> PlanSearch:
    """Use every launched process, and keep each tensor group on one node. `node_indices` has each rank's node."""
    world_size = len(node_indices)
    if search.world_size not in (None, world_size):
        raise JobError(
            f"the job asks for {search.world_size} ranks, but the launcher started {world_size}; use world=auto"
        )
    # The ranks of a tensor group are consecutive, so its size must divide every run of ranks on one node.
    max_tensor_size = math.gcd(*(len(list(ranks)) for _, ranks in groupby(node_indices)))
    strategy = _NodeLocalStrategy(search.strategy, max_tensor_size)
    replica_count = search.replica_count or (None if strategy.chooses_replicas else 1)
    if engine != "native":
        if replica_count not in (None, world_size):
            raise JobError(
                f"under a launcher, engine={engine} can only run a whole model on each rank; "
                f"use replicas={world_size}, or run without the launcher"
            )
        replica_count = world_size
    if replica_count and world_size % replica_count == 0:
        arrangements = search.strategy.propose(world_size // replica_count)
        if arrangements and not any(map(strategy.is_node_local, arrangements)):
            if search.replica_count or arrangements[0].strategy != "tensor_parallel":
                raise JobError(
                    f"a tensor group of {arrangements[0].tensor} ranks would span nodes; here its size must divide "
                    f"{max_tensor_size}. Use strategy=pipeline strategy.tensor={max_tensor_size}, or strategy=tensor "
                    f"replicas={world_size // max_tensor_size}, or start more consecutive ranks on each node"
                )
            replica_count = world_size // max_tensor_size
    return replace(search, strategy=strategy, world_size=world_size, replica_count=replica_count)


@dataclass
class _NodeLocalStrategy(Strategy):
    """Drops the arrangements of `base_strategy` whose tensor groups would span nodes."""

    base_strategy: Strategy
    max_tensor_size: int

    def __post_init__(self) -> None:
        self.chooses_replicas = self.base_strategy.chooses_replicas

    def is_node_local(self, arrangement: Arrangement) -> bool:
        return self.max_tensor_size % arrangement.tensor == 0

    def can_offload(self, arrangement: Arrangement) -> bool:
        return self.base_strategy.can_offload(arrangement)

    def propose(self, ranks: int) -> list[Arrangement]:
        return list(filter(self.is_node_local, self.base_strategy.propose(ranks)))
