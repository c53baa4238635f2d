"""Specs, families, checkpoint reading, and the one transformer block."""
