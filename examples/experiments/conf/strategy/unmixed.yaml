_target_: strategies.unmixed.Unmixed
