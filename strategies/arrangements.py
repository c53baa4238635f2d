"""The built-in strategies. Each maps a rank count to candidate arrangements."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass

from orchestrator.model.spec import Spec
from orchestrator.plan import Arrangement


class Strategy(ABC):
    chooses_replicas = False  # whether `replicas=auto` may resolve to more than 1

    @abstractmethod
    def propose(self, ranks: int) -> list[Arrangement]:
        """Return the arrangements of `ranks` ranks for one replica. The planner chooses the fastest that fits."""

    def can_offload(self, arrangement: Arrangement) -> bool:
        return True

    def list_feasible_arrangements(self, spec: Spec, rank_count: int) -> list[Arrangement]:
        """Return the proposed arrangements whose parallel sizes do not exceed the model's dimensions."""
        max_tensor_parallel_size = min(spec.heads, spec.inner, spec.vocabulary)
        return [
            arrangement
            for arrangement in self.propose(rank_count)
            if arrangement.stages <= spec.num_layers and arrangement.tensor <= max_tensor_parallel_size
        ]


class Sequential(Strategy):
    """Pipeline stages with one microbatch, so only one stage runs at a time."""

    def propose(self, ranks: int) -> list[Arrangement]:
        return [Arrangement("sequential", stages=ranks, tensor=1, steps_in_flight=1)]


@dataclass
class PipelineParallel(Strategy):
    """Pipeline stages with one microbatch per stage, so all stages run concurrently."""

    tensor: int = 1  # tensor-parallel ranks per stage

    def propose(self, ranks: int) -> list[Arrangement]:
        if ranks % self.tensor:
            return []
        stage_count = ranks // self.tensor
        return [Arrangement("pipeline_parallel", stages=stage_count, tensor=self.tensor, steps_in_flight=stage_count)]


class TensorParallel(Strategy):
    """Every rank holds a shard of each layer's attention heads and feed-forward columns."""

    def propose(self, ranks: int) -> list[Arrangement]:
        return [Arrangement("tensor_parallel", stages=1, tensor=ranks, steps_in_flight=1)]


class Auto(Strategy):
    """Every combination of pipeline parallelism, tensor parallelism and replicas."""

    chooses_replicas = True

    def propose(self, ranks: int) -> list[Arrangement]:
        if ranks == 1:
            return Sequential().propose(ranks)
        arrangements = []
        for tensor_parallel_size in range(1, ranks):
            arrangements += PipelineParallel(tensor_parallel_size).propose(ranks)
        return arrangements + TensorParallel().propose(ranks)
