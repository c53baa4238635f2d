_target_: planners.even.Even
extra_first: true
