# @package _global_
model: {name: models/llama, samples: []}
input: {path: inputs/prefill.jsonl}
generation: {max_new_tokens: 4}
