defaults:
  - tensor_parallel
