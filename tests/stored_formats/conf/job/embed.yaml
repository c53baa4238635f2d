# @package _global_
model: {name: models/bert, samples: []}
task: embed
input: {path: inputs/text.jsonl}
