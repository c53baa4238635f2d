"""The implementations of a linear layer on a GPU, among which kernel selection chooses.

Each is called as `candidate(layer, weight, x, out, add, token_bias)`, where `weight` is the layer's, on the device.
"""

from __future__ import annotations

import math
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from orchestrator.kernels.cuda import gemm, quantization
from orchestrator.kernels.cuda.device import MAX_REGISTERS, translate_resource_errors
from orchestrator.kernels.cuda.quantization import get_token_scales, read_activations, write_activations
from orchestrator.kernels.interface import FLOAT8
from orchestrator.kernels.quantize import get_hadamard_matrix
from orchestrator.kernels.reference import ReferenceLinear
from orchestrator.kernels.selection import Kernel

TOKEN_BUCKETS = (16, 64, 256, 1024, 4096)
"""A choice is made for each of these token counts, and holds for smaller ones. The last also holds for larger ones."""

_HADAMARD_BLOCKS_PER_PASS = 32
_EPILOGUE_BLOCK = 2048
_FLOAT8_ALIGNMENT = 16  # torch._scaled_mm needs it of in_features and out_features


class GemmConfig(NamedTuple):
    block_m: int
    block_n: int  # over both projections of a gated layer
    block_k_bytes: int
    num_warps: int
    num_stages: int


# The first of each bucket is the default: it takes under 100 KiB of shared memory, which every GPU from sm_80 on has.
_GEMM_CONFIGS = {
    16: (GemmConfig(16, 32, 512, 4, 4), GemmConfig(16, 64, 256, 4, 5)),
    64: (GemmConfig(64, 64, 256, 4, 3), GemmConfig(64, 32, 256, 4, 5)),
    256: (GemmConfig(128, 128, 128, 8, 3), GemmConfig(64, 64, 256, 4, 3)),
    1024: (GemmConfig(128, 128, 128, 8, 3),),
    4096: (GemmConfig(128, 128, 128, 8, 3),),
}


def list_gemm_candidates(layer: ReferenceLinear, token_bucket: int) -> dict[str, Kernel]:
    shape = layer.shape
    candidates: dict[str, Kernel] = {
        "triton_{}x{}".format(*config): partial(run_triton_gemm, config) for config in _GEMM_CONFIGS[token_bucket]
    }
    if layer.device.type != "cuda" or layer.is_int8:
        return candidates
    if not layer.is_float8:
        candidates["cublas"] = run_cublas_gemm
    elif shape.in_features % _FLOAT8_ALIGNMENT == 0 and shape.out_features % _FLOAT8_ALIGNMENT == 0:
        candidates["cublas_unscaled"] = run_unscaled_float8_gemm
        candidates["cublas_rowwise"] = run_rowwise_float8_gemm
    return candidates


def run_reference_gemm(
    layer: ReferenceLinear, weight: Tensor, x: Tensor, out: Tensor, add: bool, token_bias: Tensor | None
) -> None:
    result = layer.compute_reference(weight, read_activations(x), token_bias)
    write_activations(out + result if add else result, out)


def run_triton_gemm(
    config: GemmConfig,
    layer: ReferenceLinear,
    weight: Tensor,
    x: Tensor,
    out: Tensor,
    add: bool,
    token_bias: Tensor | None,
) -> None:
    shape = layer.shape
    projection_count, out_features, in_features = weight.shape
    token_count = x.shape[0]
    token_scales: Tensor | None
    outliers = None
    if layer.is_int8:
        x, token_scales, outliers = _quantize_int8(layer, x, in_features)
    else:
        x = _convert_input(x, weight.dtype)
        token_scales = get_token_scales(x)
    group_size = shape.group_size if layer.is_int8 else None
    product = _allocate_temporary(x, out_features, torch.bfloat16) if out.dtype == FLOAT8 else out
    block_n = config.block_n // projection_count
    block_k = math.gcd(config.block_k_bytes // weight.itemsize, group_size or 0)
    grid = (triton.cdiv(token_count, config.block_m) * triton.cdiv(out_features, block_n),)
    with translate_resource_errors():
        gemm.compute_gemm[grid](
            x, x.stride(0), weight, token_scales,
            channel_scales=None if token_scales is None or group_size else layer.scales,
            group_scales=layer.scales if group_size else None,
            token_bias=token_bias, bias=layer.bias if layer.has_bias else None,
            outliers=outliers, outlier_weight=None if outliers is None else layer.outlier_weight,
            out=product, out_stride=product.stride(0), token_count=token_count, out_features=out_features,
            IN_FEATURES=in_features, GROUP_SIZE=group_size or in_features, ACTIVATION=shape.activation,
            GATED=shape.gated, ADD=add, BLOCK_M=config.block_m, BLOCK_N=block_n, BLOCK_K=block_k,
            num_warps=config.num_warps, num_stages=config.num_stages, maxnreg=MAX_REGISTERS,
        )  # fmt: skip
    if product is not out:
        launch_epilogue(product, out)


def run_cublas_gemm(
    layer: ReferenceLinear, weight: Tensor, x: Tensor, out: Tensor, add: bool, token_bias: Tensor | None
) -> None:
    x = _convert_input(x, weight.dtype)
    matrix = weight.view(-1, weight.shape[2]).T
    is_direct = not _has_epilogue(layer) and out.dtype in (x.dtype, torch.float32)
    product = out
    if not is_direct:  # float16 inputs may give a product beyond float16's range
        is_narrow = x.dtype == torch.bfloat16 or x.dtype == out.dtype
        product = _allocate_temporary(x, matrix.shape[1], x.dtype if is_narrow else torch.float32)
    options: dict[str, Any] = {} if product.dtype == x.dtype else {"out_dtype": product.dtype}
    if is_direct and add:
        torch.addmm(out, x, matrix, **options, out=out)
    else:
        torch.mm(x, matrix, **options, out=product)
    if not is_direct:
        launch_epilogue(product, out, layer, add)


def run_unscaled_float8_gemm(
    layer: ReferenceLinear, weight: Tensor, x: Tensor, out: Tensor, add: bool, token_bias: Tensor | None
) -> None:
    """cuBLASLt's fastest float8 kernels take one scale for each matrix, so the epilogue applies the real ones."""
    x = _convert_input(x, FLOAT8)
    one = _get_unit_scale(x.device)
    matrix = weight.view(-1, weight.shape[2]).T
    product = _allocate_temporary(x, matrix.shape[1], torch.bfloat16)
    torch._scaled_mm(x, matrix, one, one, out_dtype=torch.bfloat16, use_fast_accum=True, out=product)
    launch_epilogue(product, out, layer, add, get_token_scales(x))


def run_rowwise_float8_gemm(
    layer: ReferenceLinear, weight: Tensor, x: Tensor, out: Tensor, add: bool, token_bias: Tensor | None
) -> None:
    x = _convert_input(x, FLOAT8)
    token_scales = get_token_scales(x)
    assert token_scales is not None
    matrix = weight.view(-1, weight.shape[2]).T
    is_direct = out.dtype == torch.bfloat16 and out.is_contiguous() and not add and not _has_epilogue(layer)
    product = out if is_direct else _allocate_temporary(x, matrix.shape[1], torch.bfloat16)
    scales = token_scales.view(-1, 1), layer.scales.view(1, -1)
    torch._scaled_mm(x, matrix, *scales, out_dtype=torch.bfloat16, use_fast_accum=True, out=product)
    if not is_direct:
        launch_epilogue(product, out, layer, add)


def _allocate_temporary(x: Tensor, feature_count: int, dtype: torch.dtype) -> Tensor:
    """Return [tokens of `x`, feature_count]. Sizes are rounded up, so that the allocator caches few large blocks."""
    token_count = x.shape[0]
    return x.new_empty((triton.next_power_of_2(token_count), feature_count), dtype=dtype)[:token_count]


@cache
def _get_unit_scale(device: torch.device) -> Tensor:
    return torch.ones((), device=device)


def _has_epilogue(layer: ReferenceLinear) -> bool:
    return layer.has_bias or layer.shape.gated or layer.shape.activation != "none"


def _convert_input(x: Tensor, dtype: torch.dtype) -> Tensor:
    if x.dtype == dtype:
        return x
    if dtype != FLOAT8:
        return x.to(dtype)
    quantized = _allocate_temporary(x, x.shape[1], FLOAT8)
    launch_epilogue(x, quantized)
    return quantized


def launch_epilogue(
    product: Tensor,
    out: Tensor,
    layer: ReferenceLinear | None = None,
    add: bool = False,
    token_scales: Tensor | None = None,
) -> None:
    """With no `layer`, only convert `product`. With `token_scales`, apply them and the layer's channel scales."""
    token_count, out_features = out.shape
    out_scales = get_token_scales(out)
    block_n = triton.next_power_of_2(out_features)
    if out_scales is None:
        block_n = min(block_n, _EPILOGUE_BLOCK)
    gemm.apply_epilogue[token_count, triton.cdiv(out_features, block_n)](
        product, product.stride(0), token_scales,
        channel_scales=layer.scales if layer and token_scales is not None else None,
        bias=layer.bias if layer and layer.has_bias else None,
        out=out, out_stride=out.stride(0), out_scales=out_scales, OUT_FEATURES=out_features,
        ACTIVATION=layer.shape.activation if layer else "none", GATED=bool(layer and layer.shape.gated), ADD=add,
        BLOCK_N=block_n, num_warps=min(max(block_n // 512, 4), 32),
    )  # fmt: skip


def _quantize_int8(layer: ReferenceLinear, x: Tensor, padded_features: int) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return the int8 values, their scales [tokens], and any outliers [tokens, outlier columns]."""
    token_count, in_features = x.shape
    values = _allocate_temporary(x, padded_features, torch.int8)
    scales = x.new_empty(token_count, dtype=torch.float32)
    outliers = outlier_mask = None
    if layer.shape.outlier_columns:
        outliers = x.new_empty((token_count, len(layer.outlier_columns)), dtype=torch.bfloat16)
        outlier_mask = _get_column_mask(layer.shape.outlier_columns, in_features, x.device)
    quantization.quantize_int8[(token_count,)](
        x, x.stride(0), get_hadamard_matrix(x.device), None if outliers is None else layer.outlier_columns,
        outlier_mask, values, scales, outliers, in_features, padded_features, _HADAMARD_BLOCKS_PER_PASS,
    )  # fmt: skip
    return values, scales, outliers


@cache
def _get_column_mask(columns: tuple[int, ...], in_features: int, device: torch.device) -> Tensor:
    mask = torch.zeros(in_features, dtype=torch.int8)
    mask[list(columns)] = 1
    return mask.to(device)
