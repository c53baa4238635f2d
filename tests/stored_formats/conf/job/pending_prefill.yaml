# @package _global_
model: {name: models/llama, samples: []}
input: {path: inputs/pending_prefill.jsonl}
generation: {max_new_tokens: 4}
