_target_: orchestrator.planners.Fill
split_points: null
