_target_: orchestrator.strategies.PipelineParallel
tensor: 1
