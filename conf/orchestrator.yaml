# Every other key, with its type and default, is in orchestrator/config/schema.py.
defaults:
  - orchestrator_base
  - model: t5
  - strategy: auto
  - planner: balanced
  - engine: auto
  - _self_
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none
