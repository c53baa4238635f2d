from dataclasses import dataclass

from orchestrator.plan import Split
from orchestrator.planners import Planner, Stages


@dataclass
class Even(Planner):
    """The same number of blocks for each stage, whatever they cost."""

    extra_first: bool = False  # whether the first or the last stages take the blocks that are left over

    def split(self, stages: Stages) -> Split:
        places = range(stages.count) if self.extra_first else reversed(range(stages.count))
        shares = [divmod(stack.layers, stages.count) for stack in stages.spec.stacks]
        return tuple(tuple(each + (place < left_over) for each, left_over in shares) for place in places)
