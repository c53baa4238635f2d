defaults:
- orchestrator_base
- _self_
- strategy: null
- planner: null
- engine: null
- override hydra/job_logging: none
- override hydra/hydra_logging: none
model:
  name: models/llama
  revision: null
  init: pretrained
  architecture: null
  trust_remote_code: false
  checkpoint: null
  adapter: null
  family: null
  samples: []
strategy:
  _target_: orchestrator.strategies.Auto
  tensor: 1
planner:
  _target_: orchestrator.planners.Balanced
  split_points: null
  headroom: 0.1
  memory: null
  max_length: auto
  offload: auto
world: 1
replicas: auto
threads: auto
engine:
  name: auto
  no_split_module_classes: null
  injection_policy: null
  replace_with_kernel_inject: false
  max_tokens: null
device: auto
dtype: auto
quantize:
  group_size: null
task: embed
mode: run
export:
  sharded: false
timeout: 600.0
seed: 0
input:
  path: inputs/token_ids.jsonl
  prompts: null
  template: '{prompt}'
  chat: false
  limit: null
  truncate: none
  reference: null
metric: null
generation:
  max_new_tokens: auto
  max_length: auto
  min_new_tokens: auto
  min_length: auto
  do_sample: auto
  temperature: auto
  top_k: auto
  top_p: auto
  min_p: auto
  num_beams: auto
  length_penalty: auto
  early_stopping: auto
  num_return_sequences: auto
  repetition_penalty: auto
  no_repeat_ngram_size: auto
  bad_words_ids: auto
  suppress_tokens: auto
  begin_suppress_tokens: auto
  forced_bos_token_id: auto
  forced_eos_token_id: auto
  eos_token_id: auto
  bos_token_id: auto
  pad_token_id: auto
  decoder_start_token_id: auto
  stop_strings: auto
  logprobs: auto
batch:
  max_rows: auto
  max_tokens: auto
  speculate: true
output:
  dir: unfinished/causal_embed
  overwrite: false
