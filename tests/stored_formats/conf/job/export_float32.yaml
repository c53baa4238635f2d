# @package _global_
model: {name: exports/float32, samples: []}
input: {path: inputs/token_ids.jsonl}
generation: {max_new_tokens: 8, logprobs: true}
