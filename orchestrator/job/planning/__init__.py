"""Collects the planner's inputs: workload, devices and memory."""
