"""Reads a job's input into rows. This package is independent of models and ranks."""
