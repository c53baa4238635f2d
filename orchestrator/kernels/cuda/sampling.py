"""Triton kernels that sample tokens, one row of logits to a program and with no sort.

A greedy or unfiltered row takes one pass. Top-p is by rejection: the token with the best noisy key is accepted if the
mass above it is less than top_p, and otherwise only more probable tokens are tried next. Top-k is a threshold found by
bisection, which is cheap because the sampler usually passes only the top logits.
"""

from typing import Any

import triton
import triton.language as tl
from triton.language.extra import libdevice

from orchestrator import forward_batch
from orchestrator.kernels import interface

_INCREMENT = tl.constexpr(int(interface.SPLITMIX_INCREMENT))
_MULTIPLIER_1 = tl.constexpr(int(interface.SPLITMIX_MULTIPLIER_1))
_MULTIPLIER_2 = tl.constexpr(int(interface.SPLITMIX_MULTIPLIER_2))
_PARAM_COUNT = tl.constexpr(len(forward_batch.SamplingRow._fields))
_TEMPERATURE = tl.constexpr(forward_batch.TEMPERATURE_COLUMN)
_TOP_K = tl.constexpr(forward_batch.TOP_K_COLUMN)
_TOP_P = tl.constexpr(forward_batch.TOP_P_COLUMN)
_MIN_P = tl.constexpr(forward_batch.MIN_P_COLUMN)
_MIN_KEEP = tl.constexpr(forward_batch.MIN_KEEP_COLUMN)
_SEED = tl.constexpr(forward_batch.SEED_COLUMN)
_INFINITY_BITS = tl.constexpr(0x7F800000)
_IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def _load_logits(logits: "Any", columns: "Any", COLUMNS: tl.constexpr) -> "Any":
    """NaN becomes +inf, so that it wins every comparison and marks the row as invalid."""
    values = tl.load(logits + columns, columns < COLUMNS, float("-inf"))
    return tl.where(values == values, values, float("inf"))


@triton.jit
def _compute_softmax_statistics(
    logits: "Any", inverse_temperature: "Any", COLUMNS: tl.constexpr, BLOCK: tl.constexpr
) -> "Any":
    """Return the largest logit and the sum of exp((logit - largest) * inverse_temperature), in one pass."""
    lane_max = tl.full((BLOCK,), -3e38, tl.float32)
    lane_sum = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, COLUMNS, BLOCK):
        values = _load_logits(logits, start + tl.arange(0, BLOCK), COLUMNS)
        ratio = tl.exp(-tl.abs(values - lane_max) * inverse_temperature)
        lane_sum = tl.where(values > lane_max, lane_sum * ratio + 1, lane_sum + ratio)
        lane_max = tl.maximum(lane_max, values)
    row_max = tl.max(lane_max)
    return row_max, tl.sum(lane_sum * tl.exp((lane_max - row_max) * inverse_temperature))


@triton.jit
def _sum_above(
    logits: "Any", threshold: "Any", row_max: "Any", inverse_temperature: "Any", COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> "Any":  # fmt: skip
    """Return the unnormalized mass of the logits above `threshold`; if `row_max` is None, their count."""
    sums = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, COLUMNS, BLOCK):
        values = _load_logits(logits, start + tl.arange(0, BLOCK), COLUMNS)
        terms = 1.0 if row_max is None else tl.exp((values - row_max) * inverse_temperature)
        sums += tl.where(values > threshold, terms, 0.0)
    return tl.sum(sums)


@triton.jit
def _convert_ordinal_to_float(ordinal: "Any") -> "Any":
    """Map integers to float32 values in the same order."""
    magnitude = tl.abs(ordinal).to(tl.int32).to(tl.float32, bitcast=True)
    return tl.where(ordinal < 0, -magnitude, magnitude)


@triton.jit
def _find_top_k_threshold(logits: "Any", top_k: "Any", COLUMNS: tl.constexpr, BLOCK: tl.constexpr) -> "Any":
    """Return a threshold that leaves the `top_k` largest logits, and their ties, above it."""
    low = tl.full((), -_INFINITY_BITS, tl.int64)
    high = tl.full((), _INFINITY_BITS, tl.int64)
    while high - low > 1:
        middle = (low + high) >> 1
        count = _sum_above(logits, _convert_ordinal_to_float(middle), None, None, COLUMNS, BLOCK)
        low = tl.where(count >= top_k, middle, low)
        high = tl.where(count <= top_k, middle, high)
    return _convert_ordinal_to_float(low)


@triton.jit
def _hash_token(seed: "Any", token_ids: "Any") -> "Any":
    bits = seed + (token_ids + 1).to(tl.uint32).to(tl.uint64) * _INCREMENT
    bits = (bits ^ (bits >> 30)) * _MULTIPLIER_1
    return (bits ^ (bits >> 27)) * _MULTIPLIER_2


@triton.jit
def _compute_fast_log(x: "Any") -> "Any":
    return tl.log(x) if _IS_INTERPRETED else libdevice.fast_logf(x)


@triton.jit
def _compute_gumbel_noise(bits: "Any") -> "Any":
    """In float32. The winners have a uniform value near 1, so its complement is used there, through a series."""
    high_bits = (bits >> 32).to(tl.uint32)
    uniform = (high_bits.to(tl.float32) + 0.5) * 2.3283064365386963e-10
    complement = ((high_bits ^ 0xFFFFFFFF).to(tl.float32) + 0.5) * 2.3283064365386963e-10
    series = complement * (1 + complement * (0.5 + complement * (0.33333334 + complement * 0.25)))
    return -_compute_fast_log(tl.where(complement < 0.03125, series, -_compute_fast_log(uniform)))


@triton.jit
def _find_best_key(
    logits: "Any", token_ids: "Any", temperature: "Any", seed: "Any", threshold: "Any", previous_key: "Any",
    previous_column: "Any", SAMPLES: tl.constexpr, COLUMNS: tl.constexpr, BLOCK: tl.constexpr,
) -> "Any":  # fmt: skip
    """Return the best key, logit + temperature * noise, that follows the previous winner's, and its column."""
    lane_keys = tl.full((BLOCK,), float("-inf"), tl.float32)
    lane_starts = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, COLUMNS, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = _load_logits(logits, columns, COLUMNS)
        keys = values
        if SAMPLES:
            ids = columns if token_ids is None else tl.load(token_ids + columns, columns < COLUMNS, 0)
            noisy_values = values + temperature * _compute_gumbel_noise(_hash_token(seed, ids))
            keys = tl.where(values > threshold, noisy_values, float("-inf"))
        follows_previous = (keys < previous_key) | ((keys == previous_key) & (columns > previous_column))
        is_better = (keys > lane_keys) & follows_previous
        lane_keys = tl.where(is_better, keys, lane_keys)
        lane_starts = tl.where(is_better, start, lane_starts)
    best_key = tl.max(lane_keys)
    return best_key, tl.min(tl.where(lane_keys == best_key, lane_starts + tl.arange(0, BLOCK), COLUMNS - 1))


@triton.jit(do_not_specialize=["count"])
def sample_top_k(
    logits: "Any", logits_stride: "Any", token_ids: "Any", token_ids_stride: "Any", row_params: "Any",
    out_columns: "Any", out_keys: "Any", count: "Any", HAS_FILTERS: tl.constexpr, COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """`row_params` is [rows, the fields of SamplingRow] in float64, or None if all rows are greedy."""
    row = tl.program_id(0).to(tl.int64)
    logits += row * logits_stride
    if token_ids is not None:
        token_ids += row * token_ids_stride
    threshold = tl.full((), float("-inf"), tl.float32)  # a token's logit must exceed it
    temperature = tl.full((), 0, tl.float32)
    seed = tl.full((), 0, tl.uint64)
    if row_params is not None:
        row_params += row * _PARAM_COUNT
        temperature = tl.load(row_params + _TEMPERATURE).to(tl.float32)
        seed = tl.load(row_params + _SEED).to(tl.uint64)
    if HAS_FILTERS:
        top_k = tl.load(row_params + _TOP_K).to(tl.float32)
        top_p = tl.load(row_params + _TOP_P).to(tl.float32)
        min_p = tl.load(row_params + _MIN_P).to(tl.float32)
        min_keep = tl.load(row_params + _MIN_KEEP).to(tl.float32)
        inverse_temperature = tl.minimum(1 / temperature, 1e38)
        row_max, total_mass = _compute_softmax_statistics(logits, inverse_temperature, COLUMNS, BLOCK)
        if (top_k > 0) & (top_k < COLUMNS):
            threshold = _find_top_k_threshold(logits, top_k, COLUMNS, BLOCK)
            total_mass = _sum_above(logits, threshold, row_max, inverse_temperature, COLUMNS, BLOCK)
        if (min_p > 0) & (row_max < float("inf")):
            min_p_logit = row_max + temperature * tl.log(min_p)
            threshold = tl.maximum(threshold, min_p_logit - tl.maximum(tl.abs(min_p_logit) * 1.2e-7, 1e-30))
        keep_threshold = tl.full((), float("inf"), tl.float32)  # tokens above it pass every filter
        if min_keep > 1:
            keep_threshold = _find_top_k_threshold(logits, min_keep, COLUMNS, BLOCK)
            threshold = tl.minimum(threshold, keep_threshold)

    previous_key = tl.full((), float("inf"), tl.float32)
    previous_column = tl.full((), -1, tl.int32)
    is_valid = tl.full((), 1, tl.int1)
    candidate_index = tl.full((), 0, tl.int32)
    while candidate_index < count:
        key, column = _find_best_key(
            logits, token_ids, temperature, seed, threshold, previous_key, previous_column, row_params is not None,
            COLUMNS, BLOCK,
        )  # fmt: skip
        logit = tl.load(logits + column)
        is_valid &= tl.abs(key) < float("inf")
        is_accepted = tl.full((), 1, tl.int1)
        if HAS_FILTERS:  # noqa: SIM102  # this condition is evaluated at compile time, and the next at run time
            if is_valid & (top_p < 1) & (logit < row_max) & (logit <= keep_threshold):
                mass_above = _sum_above(logits, logit, row_max, inverse_temperature, COLUMNS, BLOCK)
                is_accepted = mass_above < top_p * total_mass
        if is_accepted:
            exact_key = logit.to(tl.float64)
            if row_params is not None:  # noqa: SIM102
                if tl.load(row_params + _TEMPERATURE) > 0:
                    bits = _hash_token(seed, column if token_ids is None else tl.load(token_ids + column))
                    uniform = ((bits >> 12).to(tl.float64) + 0.5) * 2.220446049250313e-16
                    exact_key = exact_key / tl.load(row_params + _TEMPERATURE) - tl.log(-tl.log(uniform))
            tl.store(out_columns + row * count + candidate_index, tl.where(is_valid, column, -1))
            tl.store(out_keys + row * count + candidate_index, tl.where(is_valid, exact_key, float("-inf")))
            previous_key = key
            previous_column = column
            candidate_index += 1
        else:
            threshold = logit


@triton.jit
def compute_logsumexp(logits: "Any", stride: "Any", out: "Any", COLUMNS: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row_max, total_mass = _compute_softmax_statistics(
        logits + tl.program_id(0).to(tl.int64) * stride, 1.0, COLUMNS, BLOCK
    )
    tl.store(out + tl.program_id(0), row_max + tl.log(total_mass))


@triton.jit
def compute_chunk_maxima(
    logits: "Any", stride: "Any", out: "Any", COLUMNS: tl.constexpr, CHUNK: tl.constexpr, BLOCK_CHUNKS: tl.constexpr
) -> None:
    """The grid is (rows, blocks of chunks). `out` is [rows, chunks]: the maximum of each run of CHUNK columns."""
    CHUNK_COUNT: tl.constexpr = (COLUMNS + CHUNK - 1) // CHUNK
    row = tl.program_id(0).to(tl.int64)
    chunks = tl.program_id(1) * BLOCK_CHUNKS + tl.arange(0, BLOCK_CHUNKS)
    values = _load_logits(logits + row * stride, chunks[:, None] * CHUNK + tl.arange(0, CHUNK)[None, :], COLUMNS)
    tl.store(out + row * CHUNK_COUNT + chunks, tl.max(values, 1), chunks < CHUNK_COUNT)
