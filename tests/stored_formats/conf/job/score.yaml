# @package _global_
model: {name: models/llama, samples: []}
task: score
input: {path: inputs/continuations.jsonl}
