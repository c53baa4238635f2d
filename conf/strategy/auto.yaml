_target_: orchestrator.strategies.Auto
tensor: 1
