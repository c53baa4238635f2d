name: google/flan-t5-base
samples:
  - "Translate to German: The weather is nice today."
  - "Is this review positive or negative? The soup was cold and the waiter was rude."
  - "Answer the question: What do bees make?"
