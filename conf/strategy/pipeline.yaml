defaults:
  - pipeline_parallel
