# @package _global_
model: {name: models/llama, samples: []}
input: {path: inputs/text.jsonl, chat: true, truncate: left}
generation: {max_new_tokens: 6}
