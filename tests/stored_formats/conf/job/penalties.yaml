# @package _global_
model: {name: models/llama, samples: []}
input: {path: inputs/text.jsonl, template: 'Q: {prompt} A:'}
generation: {max_new_tokens: 12, min_new_tokens: 2, repetition_penalty: 1.3, no_repeat_ngram_size: 2, stop_strings: [a, e, "7", Z], suppress_tokens: [5, 6], bad_words_ids: [[7, 8]]}
