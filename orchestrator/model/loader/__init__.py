"""Resolves a checkpoint's tensors and loads a rank's shard of them."""
