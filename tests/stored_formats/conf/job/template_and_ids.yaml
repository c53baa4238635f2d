# @package _global_
model: {name: models/llama, samples: []}
input: {path: inputs/text_and_ids.jsonl, template: 'Summarize: {prompt}'}
generation: {max_new_tokens: 4}
