# @package _global_
model: {name: models/bert, samples: []}
input: {path: inputs/text.jsonl}
