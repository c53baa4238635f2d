# @package _global_
model: {name: models/llama, samples: []}
input: {path: inputs/long.jsonl, truncate: left}
generation: {max_new_tokens: 4}
