_target_: orchestrator.strategies.TensorParallel
tensor: 1
