"""Run a Hugging Face model over a data set, split across the hardware you have."""

from typing import TYPE_CHECKING, Any

from orchestrator.errors import JobError

if TYPE_CHECKING:
    from orchestrator.entrypoints.api import Orchestrator

__all__ = ["JobError", "Orchestrator"]


def __getattr__(name: str) -> Any:
    """Import the Python API on first use, so that the fork server and `--help` never import it."""
    if name != "Orchestrator":
        raise AttributeError(f"module 'orchestrator' has no attribute {name!r}")
    from orchestrator.entrypoints.api import Orchestrator

    return Orchestrator
