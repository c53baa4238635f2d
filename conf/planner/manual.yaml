_target_: orchestrator.planners.Manual
