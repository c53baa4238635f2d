name: google-t5/t5-small
samples:
  - "translate English to German: The library opens at nine."
