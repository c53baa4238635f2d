# @package _global_
model: {name: models/llama, samples: []}
task: embed
input: {path: inputs/token_ids.jsonl}
