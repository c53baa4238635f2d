# @package _global_
model: {name: exports/int8, samples: []}
dtype: int8
input: {path: inputs/token_ids.jsonl}
generation: {max_new_tokens: 8, logprobs: true}
