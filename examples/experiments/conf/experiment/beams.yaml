# @package _global_
defaults:
  - german
  - _self_

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      generation.num_beams: 1,2,4
output:
  dir: runs/beams
