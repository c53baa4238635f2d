from orchestrator.plan import Arrangement
from orchestrator.strategies import PipelineParallel, Strategy, TensorParallel


class Unmixed(Strategy):
    """A plain pipeline or a plain tensor split, whichever is estimated to be faster."""

    def propose(self, ranks: int) -> list[Arrangement]:
        return PipelineParallel().propose(ranks) + TensorParallel().propose(ranks)
