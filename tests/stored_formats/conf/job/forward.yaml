# @package _global_
model: {name: models/bert, samples: []}
task: forward
input: {path: inputs/token_ids.jsonl}
