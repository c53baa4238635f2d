"""The planner interface: a planner assigns transformer layers to pipeline stages."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from orchestrator.model.spec import Spec
from orchestrator.plan import Split

CostTable = NDArray[np.float64]
"""A stage's cost for every layer count: [stage, layers] or, for two stacks, [stage, encoder layers, decoder layers]."""


@dataclass(frozen=True)
class Stages:
    """The cost tables from which a planner chooses a split."""

    spec: Spec
    seconds: CostTable  # time of a typical step; infinite if the stage would be empty or could not run
    weight_bytes: CostTable
    excess_bytes: CostTable  # bytes over the budget with the smallest batch and no offload; <= 0 means it fits
    budget_given: bool  # whether the user set `planner.memory`

    @property
    def count(self) -> int:
        return len(self.seconds)


class Planner(ABC):
    @abstractmethod
    def split(self, stages: Stages) -> Split | None:
        """Return each stage's layer counts, or None if no split can run. The caller checks that the split fits."""

    def stage_count(self, spec: Spec) -> int | None:
        """Return the number of stages that the planner's settings require, or None for any number."""
        return None
