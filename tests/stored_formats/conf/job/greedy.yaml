# @package _global_
model: {name: models/llama, samples: []}
input: {path: inputs/text.jsonl, reference: reference}
metric: chrf
generation: {max_new_tokens: 8}
