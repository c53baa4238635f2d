"""Vectorized exponential, softmax and activation functions."""

from __future__ import annotations

import numpy as np

from orchestrator.forward_batch import ACTIVATIONS
from orchestrator.kernels.cpu.compiler import jit_function, jit_inline
from orchestrator.kernels.cpu.pointers import Pointer, get_pack_factor
from orchestrator.kernels.cpu.simd import (
    LANES,
    Vector,
    broadcast_scalar,
    load_masked,
    load_vector,
    multiply_add,
    reduce_max,
    reduce_sum,
    select_if_less,
    shift_into_exponent,
    store_converted,
)

_RELU = ACTIVATIONS.index("relu")
_SILU = ACTIVATIONS.index("silu")
_GELU_TANH = ACTIVATIONS.index("gelu_tanh")
_GELU = ACTIVATIONS.index("gelu")
_TANH = ACTIVATIONS.index("tanh")

_LOG2_E = 1.4426950408889634
_LN2 = 0.6931471805599453
_LN2_HIGH = 0.693359375  # its product with an exponent is exact in float32
_LN2_LOW = -2.12194440e-4
# Adding this rounds a float32 to an integer, and leaves that integer plus the exponent bias in the low mantissa bits.
_EXPONENT_ROUNDING_BIAS = 1.5 * 2**23 + 127


@jit_inline
def compute_exp(x: Vector, low_precision: bool) -> Vector:
    """Return exp(x) within 2 ULP of float32, or of bfloat16 if `low_precision`. It is exactly 0 for x < -87."""
    clamped = select_if_less(88.0, x, 88.0, x)
    biased_exponent = multiply_add(clamped, _LOG2_E, _EXPONENT_ROUNDING_BIAS)
    exponent = biased_exponent - _EXPONENT_ROUNDING_BIAS
    remainder = multiply_add(exponent, -_LN2, clamped)
    polynomial = broadcast_scalar(1 / 6)
    if not low_precision:
        remainder = multiply_add(exponent, -_LN2_LOW, multiply_add(exponent, -_LN2_HIGH, clamped))
        polynomial = multiply_add(remainder, 1 / 5040, 1 / 720)
        polynomial = multiply_add(polynomial, remainder, 1 / 120)
        polynomial = multiply_add(polynomial, remainder, 1 / 24)
        polynomial = multiply_add(polynomial, remainder, 1 / 6)
    polynomial = multiply_add(polynomial, remainder, 0.5)
    polynomial = multiply_add(polynomial, remainder, 1.0)
    polynomial = multiply_add(polynomial, remainder, 1.0)
    return select_if_less(x, -87.0, 0.0, polynomial * shift_into_exponent(biased_exponent))


@jit_function
def compute_unnormalized_softmax(logits: Pointer, count: int, scale: float, output: Pointer) -> tuple[float, float]:
    """Write exp((logits - max_logit) * scale) to `output`, zero-padded to a multiple of LANES.

    Returns:
        `max_logit`, and the sum of the output.
    """
    tail_start = (count - 1) // LANES * LANES
    tail = load_masked(logits, tail_start, count - tail_start, -np.inf)
    lane_maxima = tail
    for offset in range(0, tail_start, LANES):
        vector = load_vector(logits, offset)
        lane_maxima = select_if_less(lane_maxima, vector, vector, lane_maxima)
    max_logit = reduce_max(lane_maxima)
    lane_sums = broadcast_scalar(0.0)
    for offset in range(0, count, LANES):
        vector = load_vector(logits, offset) if offset < tail_start else tail
        vector = compute_exp((vector - max_logit) * scale, get_pack_factor(output) > 1)
        store_converted(output, offset, vector)
        lane_sums = lane_sums + vector
    return max_logit, reduce_sum(lane_sums)


@jit_inline
def apply_activation(x: Vector, activation: int, low_precision: bool) -> Vector:
    """Apply the function `ACTIVATIONS[activation]`. `low_precision` is as for `compute_exp`."""
    if activation == _RELU:
        return select_if_less(x, 0.0, 0.0, x)
    if activation in (_SILU, _GELU_TANH):
        # Both are x * sigmoid(z): z = x, or z = 2 * sqrt(2 / pi) * (x + 0.044715 * x**3).
        if activation == _SILU:
            negative_z = x * -1.0
        else:
            negative_z = x * multiply_add(x * x, -0.07135481627260025, -1.5957691216057308)
        return x / (compute_exp(negative_z, low_precision) + 1.0)
    if activation == _GELU:
        # Formula 7.1.26 of Abramowitz and Stegun gives the normal distribution's tail within 1e-7.
        t = 1.0 / multiply_add(select_if_less(x, 0.0, x * -1.0, x), 0.3275911 * 0.5**0.5, 1.0)
        polynomial = multiply_add(t, 1.061405429, -1.453152027)
        polynomial = multiply_add(polynomial, t, 1.421413741)
        polynomial = multiply_add(polynomial, t, -0.284496736)
        polynomial = multiply_add(polynomial, t, 0.254829592)
        tail_probability = polynomial * t * compute_exp(x * x * -0.5, low_precision) * 0.5
        return x * select_if_less(x, 0.0, tail_probability, 1.0 - tail_probability)
    if activation == _TANH:
        return 1.0 - 2.0 / (compute_exp(x * 2.0, np.bool_(False)) + 1.0)
    return x
