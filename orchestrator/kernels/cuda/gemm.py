"""Triton kernels for linear layers: a GEMM with a fused epilogue, and the same epilogue alone for cuBLAS's outputs."""

from typing import Any

import triton
import triton.language as tl

from orchestrator.kernels.cuda.quantization import OUTLIER_COLUMN_COUNT, store_token

_GROUP_M = tl.constexpr(8)  # token tiles that run together, so that they share weights in the L2 cache


@triton.jit
def _apply_activation(x: "Any", ACTIVATION: tl.constexpr) -> "Any":
    if ACTIVATION == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif ACTIVATION == "silu":
        x = x * tl.sigmoid(x)
    elif ACTIVATION == "gelu_tanh":
        x = x * tl.sigmoid(x * (1.5957691216057308 + 0.07135481627260025 * x * x))
    elif ACTIVATION == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif ACTIVATION == "tanh":
        x = 2 * tl.sigmoid(2 * x) - 1
    return x


@triton.jit
def _apply_scales_and_bias(
    accumulator: "Any", tokens: "Any", channels: "Any", token_scales: "Any", channel_scales: "Any", token_bias: "Any",
    bias: "Any",
) -> "Any":  # fmt: skip
    """`tokens` and `channels` are indices that broadcast to the accumulator's shape."""
    result = accumulator.to(tl.float32)
    if token_scales is not None:
        result *= tl.load(token_scales + tokens)
    if channel_scales is not None:
        result *= tl.load(channel_scales + channels)
    if token_bias is not None:
        result += tl.load(token_bias + tokens)
    if bias is not None:
        result += tl.load(bias + channels)
    return result


@triton.jit
def _add_outliers(result: "Any", tokens: "Any", channels: "Any", outliers: "Any", outlier_weight: "Any") -> "Any":
    if outliers is not None:
        lanes = tl.arange(0, OUTLIER_COLUMN_COUNT)
        inputs = tl.load(outliers + tokens * OUTLIER_COLUMN_COUNT + lanes[None, :])
        result = tl.dot(inputs, tl.load(outlier_weight + channels * OUTLIER_COLUMN_COUNT + lanes[:, None]), result)
    return result


@triton.jit
def _accumulate_tile(accumulator: "Any", inputs: "Any", weights: "Any", group_scales: "Any", indices: "Any") -> "Any":
    if group_scales is not None:
        accumulator += tl.dot(inputs, weights, out_dtype=tl.int32).to(tl.float32) * tl.load(group_scales + indices)
    else:
        accumulator = tl.dot(inputs, weights, accumulator, input_precision="ieee", out_dtype=accumulator.dtype)
    return accumulator


@triton.jit(do_not_specialize=["token_count"])
def compute_gemm(
    x: "Any", x_stride: "Any", weight: "Any", token_scales: "Any", channel_scales: "Any", group_scales: "Any",
    token_bias: "Any", bias: "Any", outliers: "Any", outlier_weight: "Any", out: "Any", out_stride: "Any",
    token_count: "Any", out_features: "Any",
    IN_FEATURES: tl.constexpr, GROUP_SIZE: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr,
    ADD: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """`weight` is [1 or 2, out_features, IN_FEATURES], and `group_scales` [1 or 2, out_features, groups]."""
    GROUP_COUNT: tl.constexpr = (IN_FEATURES + GROUP_SIZE - 1) // GROUP_SIZE
    tiles_per_group = _GROUP_M * tl.cdiv(out_features, BLOCK_N)
    first_tile_m = tl.program_id(0) // tiles_per_group * _GROUP_M
    tile_index = tl.program_id(0) % tiles_per_group
    group_height = tl.minimum(tl.cdiv(token_count, BLOCK_M) - first_tile_m, _GROUP_M)
    out_tokens = ((first_tile_m + tile_index % group_height) * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
    out_channels = (tile_index // group_height * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]
    # Indices past the end read the last row again, so the loop needs no mask for them.
    tokens = tl.minimum(out_tokens, token_count - 1).to(tl.int64)
    channels = tl.minimum(out_channels, out_features - 1).to(tl.int64)
    up_channels = channels + out_features
    features = tl.arange(0, BLOCK_K)
    input_pointers = x + tokens * x_stride + features[None, :]
    weight_pointers = weight + channels * IN_FEATURES + features[:, None]
    up_pointers = weight + up_channels * IN_FEATURES + features[:, None]
    if weight.dtype.element_ty == tl.int8 and group_scales is None:
        accumulator = tl.zeros((BLOCK_M, BLOCK_N), tl.int32)
    else:
        accumulator = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    up_accumulator = accumulator
    for offset in range(0, IN_FEATURES, BLOCK_K):
        mask = (offset + features < IN_FEATURES) | (IN_FEATURES % BLOCK_K == 0)
        group = offset // GROUP_SIZE
        inputs = tl.load(input_pointers + offset, mask[None, :], 0.0)
        weights = tl.load(weight_pointers + offset, mask[:, None], 0.0)
        accumulator = _accumulate_tile(accumulator, inputs, weights, group_scales, channels * GROUP_COUNT + group)
        if GATED:
            weights = tl.load(up_pointers + offset, mask[:, None], 0.0)
            scale_indices = up_channels * GROUP_COUNT + group
            up_accumulator = _accumulate_tile(up_accumulator, inputs, weights, group_scales, scale_indices)
    result = _apply_scales_and_bias(accumulator, tokens, channels, token_scales, channel_scales, token_bias, bias)
    result = _apply_activation(_add_outliers(result, tokens, channels, outliers, outlier_weight), ACTIVATION)
    if GATED:
        up = _apply_scales_and_bias(up_accumulator, tokens, up_channels, token_scales, channel_scales, None, bias)
        result *= _add_outliers(up, tokens, up_channels, outliers, outlier_weight)
    out_pointers = out + tokens * out_stride + out_channels
    out_mask = (out_tokens < token_count) & (out_channels < out_features)
    if ADD:
        result += tl.load(out_pointers, out_mask)
    tl.store(out_pointers, result, out_mask)


@triton.jit
def apply_epilogue(
    product: "Any", product_stride: "Any", token_scales: "Any", channel_scales: "Any", bias: "Any",
    out: "Any", out_stride: "Any", out_scales: "Any", OUT_FEATURES: tl.constexpr, ACTIVATION: tl.constexpr,
    GATED: tl.constexpr, ADD: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is (tokens, channel blocks). With `out_scales`, `out` is float8, and one block must cover a token."""
    token = tl.program_id(0).to(tl.int64)
    out_channels = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    mask = out_channels < OUT_FEATURES
    channels = out_channels % OUT_FEATURES
    product += token * product_stride
    result = tl.load(product + out_channels, mask, 0.0)
    result = _apply_scales_and_bias(result, token, channels, token_scales, channel_scales, None, bias)
    result = _apply_activation(result, ACTIVATION)
    if GATED:
        up = tl.load(product + OUT_FEATURES + out_channels, mask, 0.0)
        result *= _apply_scales_and_bias(up, token, OUT_FEATURES + channels, token_scales, channel_scales, None, bias)
    out += token * out_stride + out_channels
    if ADD:
        result += tl.load(out, mask, 0.0)
    store_token(out, out_scales, result, mask)
