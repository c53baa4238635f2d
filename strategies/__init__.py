"""A strategy lists the pipeline-parallel and tensor-parallel sizes that one replica of the model can use."""

from orchestrator.strategies.arrangements import Auto, PipelineParallel, Sequential, Strategy, TensorParallel

__all__ = ["Auto", "PipelineParallel", "Sequential", "Strategy", "TensorParallel"]
