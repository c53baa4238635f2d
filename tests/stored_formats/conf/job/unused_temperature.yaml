# @package _global_
model: {name: models/llama, samples: []}
input: {path: inputs/token_ids.jsonl}
generation: {max_new_tokens: 4, temperature: 0.5}
