"""Checkpoint formats. Each reader parses only headers and returns lazy tensors under transformers' names."""
