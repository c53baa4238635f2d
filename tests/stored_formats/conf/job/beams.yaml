# @package _global_
model: {name: models/t5, samples: []}
input: {path: inputs/text.jsonl}
generation: {max_new_tokens: 6, num_beams: 3, num_return_sequences: 2, length_penalty: 0.7}
