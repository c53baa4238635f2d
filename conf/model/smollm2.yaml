name: HuggingFaceTB/SmolLM2-135M-Instruct
samples:
  - messages: [{role: user, content: "What is the capital of France?"}]
  - messages: [{role: user, content: "Name three primary colours."}]
  - messages: [{role: user, content: "Explain in one sentence what a compiler does."}]
