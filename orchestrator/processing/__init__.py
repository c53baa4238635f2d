"""Resolves the model and task, and converts input rows to requests and outputs to results."""
