_target_: orchestrator.planners.Balanced
split_points: null
