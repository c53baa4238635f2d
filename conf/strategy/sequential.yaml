_target_: orchestrator.strategies.Sequential
tensor: 1
