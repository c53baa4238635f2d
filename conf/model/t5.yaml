name: google-t5/t5-small
samples:
  - "translate English to German: The house is wonderful."
  - "translate English to German: We are going to the market tomorrow morning."
  - "translate English to German: Where is the nearest train station?"
