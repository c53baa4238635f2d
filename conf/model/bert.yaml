name: google-bert/bert-base-uncased
samples:
  - "The capital of France is [MASK]."
  - "She opened the [MASK] and looked outside."
  - "Water freezes when it gets [MASK] enough."
