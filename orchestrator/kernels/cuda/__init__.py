"""Triton kernels for NVIDIA GPUs. Triton evaluates annotations, so the kernels' own are quoted."""
