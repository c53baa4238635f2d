"""A minimal transformers script, the start-up baseline. Usage: plain_script MODEL PROMPT..."""

import sys

from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

if __name__ == "__main__":
    model_name, *prompts = sys.argv[1:]
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    model = AutoModelForSeq2SeqLM.from_pretrained(model_name)
    sequences = model.generate(**tokenizer(prompts, padding=True, return_tensors="pt"), max_new_tokens=256)
    print(*tokenizer.batch_decode(sequences, skip_special_tokens=True), sep="\n")
