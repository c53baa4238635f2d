# @package _global_
model: {name: models/llama, samples: []}
input: {path: inputs/token_ids.jsonl}
seed: 7
generation: {max_new_tokens: 8, do_sample: true, temperature: 0.8, top_k: 20, top_p: 0.9, num_return_sequences: 2, logprobs: true}
