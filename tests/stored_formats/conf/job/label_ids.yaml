# @package _global_
model: {name: models/bert, samples: []}
input: {path: inputs/label_ids.jsonl, reference: label}
metric: accuracy
