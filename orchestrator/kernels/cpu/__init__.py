"""CPU kernels, written in Python and compiled by numba for the host's SIMD instruction set."""
