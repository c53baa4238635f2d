"""Token sampling without a sort: top-k, top-p and min-p reduce to one probability threshold, found by bisection."""

from __future__ import annotations

from typing import Any

import numpy as np

from orchestrator.forward_batch import SamplingRow
from orchestrator.kernels.cpu.compiler import get_thread_range, jit_entry_point, jit_function, jit_inline, parallel_for
from orchestrator.kernels.cpu.pointers import FLOAT32_TAG, INT64_TAG, Pointer, load_struct, make_pointer, offset_pointer
from orchestrator.kernels.cpu.simd import (
    LANES,
    bitcast_to_float,
    broadcast_scalar,
    compare_greater,
    count_trailing_zeros,
    load_masked,
    load_vector,
    reduce_sum,
    select_if_less,
)
from orchestrator.kernels.cpu.vector_math import compute_unnormalized_softmax
from orchestrator.kernels.interface import (
    SPLITMIX_INCREMENT,
    SPLITMIX_MULTIPLIER_1,
    SPLITMIX_MULTIPLIER_2,
)

_FLOAT32_ONE_BITS = 0x3F800000
_FLOAT64_TAG = np.float64(0)


@jit_inline
def _insert_candidate(token_ids: Any, keys: Any, token_id: int, key: float) -> None:
    """Insert `key`, which must exceed `keys[-1]`, into the descending `keys`. On a tie the earlier token is first."""
    index = len(keys) - 1
    while index > 0 and keys[index - 1] < key:
        token_ids[index] = token_ids[index - 1]
        keys[index] = keys[index - 1]
        index -= 1
    token_ids[index] = token_id
    keys[index] = key


@jit_function
def _select_greedy(logits: Pointer, vocab_size: int, token_ids: Any, keys: Any) -> None:
    """Write the largest logits to `keys`. If a logit is NaN or +inf, all `token_ids` are -1."""
    for offset in range(0, vocab_size, LANES):
        lane_mask = compare_greater(load_masked(logits, offset, vocab_size - offset, -np.inf), keys[-1])
        while lane_mask:
            token_id = offset + count_trailing_zeros(lane_mask)
            lane_mask &= lane_mask - np.uint64(1)
            if not logits[token_id] < np.inf:
                for index in range(len(keys)):
                    token_ids[index] = -1
                    keys[index] = -np.inf
                return
            if logits[token_id] > keys[-1]:
                _insert_candidate(token_ids, keys, token_id, logits[token_id])


@jit_function
def _sum_above_threshold(probabilities: Pointer, vocab_size: int, threshold_bits: int, by_mass: bool) -> float:
    """Return the sum (if `by_mass`) or the count of the probabilities above the float32 with `threshold_bits`."""
    threshold = bitcast_to_float(threshold_bits)
    lane_sums = broadcast_scalar(0.0)
    for offset in range(0, vocab_size, LANES):
        vector = load_vector(probabilities, offset)
        lane_sums = lane_sums + select_if_less(threshold, vector, vector if by_mass else broadcast_scalar(1.0), 0.0)
    return reduce_sum(lane_sums)


@jit_function
def _find_threshold(probabilities: Pointer, vocab_size: int, low_bits: int, target: float, by_mass: bool) -> int:
    """Return the bits of a threshold, at least `low_bits`, that keeps the fewest tokens with `target` mass or count."""
    high_bits = _FLOAT32_ONE_BITS
    while high_bits - low_bits > 1:
        middle_bits = (low_bits + high_bits) // 2
        kept = _sum_above_threshold(probabilities, vocab_size, middle_bits, by_mass)
        if kept < target:
            high_bits = middle_bits
        elif kept == target and not by_mass:
            return middle_bits
        else:
            low_bits = middle_bits
    return low_bits


@jit_inline
def _generate_uniform(seed: float, token_id: int) -> float:
    """Return the SplitMix64 output for (`seed`, `token_id`), as a float in (0, 1)."""
    state = np.uint64(seed) + np.uint64(token_id + 1) * SPLITMIX_INCREMENT
    state = (state ^ (state >> np.uint64(30))) * SPLITMIX_MULTIPLIER_1
    state = (state ^ (state >> np.uint64(27))) * SPLITMIX_MULTIPLIER_2
    return (np.int64(state >> np.uint64(12)) + 0.5) * 2.0**-52


@jit_function
def _sample_row(
    logits: Pointer,
    vocab_size: int,
    params: SamplingRow,
    ids_address: int,
    probabilities: Pointer,
    token_ids: Any,
    keys: Any,
) -> None:
    """Write the largest keys, logit / temperature + Gumbel noise, of the tokens that pass the filters.

    `ids_address` points to the token id of each column, which determines its noise. If it is 0, the column does.
    """
    inverse_temperature = np.float32(min(1 / params.temperature, 1e38))
    max_logit, total_mass = compute_unnormalized_softmax(logits, vocab_size, inverse_temperature, probabilities)
    if not total_mass >= 1:  # NaN
        return
    threshold_bits = np.int64(0)
    if params.top_k:
        threshold_bits = _find_threshold(probabilities, vocab_size, threshold_bits, params.top_k, np.bool_(False))
    if params.top_p < 1:
        target_mass = params.top_p * _sum_above_threshold(probabilities, vocab_size, threshold_bits, np.bool_(True))
        threshold_bits = _find_threshold(probabilities, vocab_size, threshold_bits, target_mass, np.bool_(True))
    threshold = max(bitcast_to_float(threshold_bits), np.float32(params.min_p * (1 - 1e-7)))
    if params.min_keep > 1:
        min_keep_bits = _find_threshold(probabilities, vocab_size, np.int64(0), params.min_keep, np.bool_(False))
        threshold = min(threshold, bitcast_to_float(min_keep_bits))
    # Ranking by probability / exponential noise gives the same order, and avoids most logarithms.
    for offset in range(0, vocab_size, LANES):
        lane_mask = compare_greater(load_vector(probabilities, offset), threshold)
        while lane_mask:
            token_id = offset + count_trailing_zeros(lane_mask)
            lane_mask &= lane_mask - np.uint64(1)
            noise_id = make_pointer(ids_address, INT64_TAG)[token_id] if ids_address else token_id
            uniform = _generate_uniform(params.seed, noise_id)
            if probabilities[token_id] > keys[-1] * (1 - uniform):
                key = probabilities[token_id] / -np.log(uniform)
                if key > keys[-1]:
                    _insert_candidate(token_ids, keys, token_id, key)
    for index in range(len(keys)):
        if token_ids[index] >= 0:
            keys[index] = np.log(keys[index]) + max_logit / params.temperature


@jit_function
def _sampling_thread_main(
    thread_index: int,
    thread_count: int,
    logits: Pointer,
    logits_stride: int,
    vocab_size: int,
    sampling_params: Any,
    ids_address: int,
    ids_stride_bytes: int,
    scratch: Pointer,
    token_ids: Any,
    keys: Any,
) -> None:
    probabilities = offset_pointer(scratch, thread_index * (vocab_size + LANES))
    for row in range(thread_index, len(sampling_params), thread_count):
        row_logits = offset_pointer(logits, row * logits_stride)
        params = load_struct(make_pointer(sampling_params[row].ctypes.data, _FLOAT64_TAG), SamplingRow)
        if params.temperature:
            _sample_row(
                row_logits,
                vocab_size,
                params,
                ids_address + row * ids_stride_bytes,
                probabilities,
                token_ids[row],
                keys[row],
            )
        else:
            _select_greedy(row_logits, vocab_size, token_ids[row], keys[row])


@jit_entry_point
def sample_top_k(
    thread_count: int,
    logits_address: int,
    logits_stride: int,
    vocab_size: int,
    sampling_params: Any,
    ids_address: int,
    ids_stride_bytes: int,
    scratch_address: int,
    token_ids: Any,
    keys: Any,
) -> None:
    """Fill `token_ids` and `keys`, [rows, k], which the caller initializes to -1 and -inf.

    `sampling_params` is float64 [rows, SamplingRow fields]. The scratch buffer is [thread_count, vocab_size + LANES].
    """
    logits = make_pointer(logits_address, FLOAT32_TAG)
    scratch = make_pointer(scratch_address, FLOAT32_TAG)
    args = (logits, logits_stride, vocab_size, sampling_params, ids_address, ids_stride_bytes, scratch, token_ids, keys)
    parallel_for(_sampling_thread_main, thread_count, args)


@jit_function
def _logsumexp_thread_main(
    thread_index: int,
    thread_count: int,
    logits: Pointer,
    logits_stride: int,
    vocab_size: int,
    scratch: Pointer,
    output: Any,
) -> None:
    probabilities = offset_pointer(scratch, thread_index * (vocab_size + LANES))
    start, stop = get_thread_range(thread_index, thread_count, len(output))
    for row in range(start, stop):
        row_logits = offset_pointer(logits, row * logits_stride)
        max_logit, total_mass = compute_unnormalized_softmax(row_logits, vocab_size, np.float32(1), probabilities)
        output[row] = max_logit + np.log(total_mass)


@jit_entry_point
def compute_logsumexp(
    thread_count: int, logits_address: int, logits_stride: int, vocab_size: int, scratch_address: int, output: Any
) -> None:
    """Fill `output` [rows]. The scratch buffer is as for `sample_top_k`."""
    logits = make_pointer(logits_address, FLOAT32_TAG)
    scratch = make_pointer(scratch_address, FLOAT32_TAG)
    parallel_for(_logsumexp_thread_main, thread_count, (logits, logits_stride, vocab_size, scratch, output))
