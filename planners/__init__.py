"""Computes a `Plan` from sizes, costs and memory budgets, without starting a process or reading a weight."""

from orchestrator.planners.balanced import Balanced
from orchestrator.planners.fill import Fill
from orchestrator.planners.manual import Manual
from orchestrator.planners.planner import Planner, Stages

__all__ = ["Balanced", "Fill", "Manual", "Planner", "Stages"]
