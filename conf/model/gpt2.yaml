name: openai-community/gpt2
samples:
  - "The best way to learn a language is"
  - "When the first snow fell on the village,"
  - "Scientists announced on Monday that"
