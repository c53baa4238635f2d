"""Finds each token's largest logit from int8 approximations, rescoring only the panels that can contain it.

By the Cauchy-Schwarz inequality, an approximation's error is at most |x| |w - ŵ| + |x - x̂| |ŵ|. A panel is pruned if
its largest approximation plus that bound is below an exact logit.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from orchestrator.kernels.cpu.activation_quantization import (
    QUANT_PARAM_COUNT,
    TOKEN_BIAS,
    TOKEN_ERROR_NORM,
    TOKEN_NORM,
    AOperand,
)
from orchestrator.kernels.cpu.compiler import get_thread_range, jit_entry_point, jit_function, parallel_for
from orchestrator.kernels.cpu.gemm import STORE_OUTPUT, BOperand, COperand, RowBlock, prepare_operands, run_macrokernel
from orchestrator.kernels.cpu.microkernel import TILE_FLOATS
from orchestrator.kernels.cpu.pointers import (
    FLOAT32_TAG,
    DtypeTag,
    Pointer,
    allocate_on_stack,
    make_pointer,
    offset_pointer,
)
from orchestrator.kernels.cpu.simd import LANES, load_vector, reduce_max_masked

_RELATIVE_TOLERANCE = 1e-5  # covers float32 rounding error


class _Approximation(NamedTuple):
    panel_maxima: Pointer  # [tokens, panels]; overwritten with upper bounds
    quant_params: Pointer  # [tokens, QUANT_PARAM_COUNT]
    weight_error_norms: Pointer  # [panels]: the largest |w - ŵ| of a panel's rows
    weight_norms: Pointer  # [panels]: the largest |ŵ|


@jit_function
def _rescore_thread_main(
    thread_index: int,
    thread_count: int,
    a: AOperand,
    b: BOperand,
    approximation: _Approximation,
    argmax_indices: Any,
    max_logits: Any,
    rescored_counts: Any,
) -> None:
    out_features = b.descriptor.out_features
    panel_count = -(-out_features // LANES)
    accumulators = allocate_on_stack(TILE_FLOATS, FLOAT32_TAG)
    panel_logits = allocate_on_stack(LANES, FLOAT32_TAG)
    start, stop = get_thread_range(thread_index, thread_count, len(argmax_indices))
    for token in range(start, stop):
        params = offset_pointer(approximation.quant_params, token * QUANT_PARAM_COUNT)
        upper_bounds = offset_pointer(approximation.panel_maxima, token * panel_count)
        top_panel = 0
        for panel_index in range(panel_count):
            weight_error = approximation.weight_error_norms[panel_index] * params[TOKEN_NORM]
            activation_error = approximation.weight_norms[panel_index] * params[TOKEN_ERROR_NORM]
            upper_bounds[panel_index] += weight_error + activation_error
            if upper_bounds[panel_index] > upper_bounds[top_panel]:
                top_panel = panel_index
        block = RowBlock(first_row=token, row_count=1, tile_count=1)
        argmax_index = -1
        max_logit = -np.inf
        pruning_threshold = -np.inf
        for iteration in range(-1, panel_count):  # `top_panel` is rescored first, to raise the threshold
            panel_index = top_panel if iteration < 0 else iteration
            if upper_bounds[panel_index] < pruning_threshold or iteration == top_panel:
                continue
            first_column = panel_index * LANES
            c = COperand(offset_pointer(panel_logits, -first_column), stride=0, output_mode=STORE_OUTPUT)
            run_macrokernel(a, b, c, panel_index, block, np.int64(0), np.int64(1), accumulators)
            rescored_counts[token] += 1
            panel_max = reduce_max_masked(load_vector(panel_logits, 0), min(out_features - first_column, LANES))
            if panel_max > max_logit or (panel_max == max_logit and first_column < argmax_index):
                max_logit = panel_max
                pruning_threshold = panel_max - _RELATIVE_TOLERANCE * (abs(panel_max) + abs(params[TOKEN_BIAS]))
                argmax_index = first_column
                while panel_logits[argmax_index - first_column] < panel_max:
                    argmax_index += 1
            if max_logit == np.inf:
                break
        max_logits[token] = max_logit
        argmax_indices[token] = argmax_index if abs(max_logit) < np.inf else -1


@jit_entry_point
def rescore_panels(
    thread_count: int,
    x_address: int,
    x_stride: int,
    token_bias_address: int,
    scratch_address: int,
    a_tag: DtypeTag,
    b_tag: DtypeTag,
    descriptor_address: int,
    panel_maxima_address: int,
    quant_params_address: int,
    weight_error_norms_address: int,
    weight_norms_address: int,
    argmax_indices: Any,
    max_logits: Any,
    rescored_counts: Any,
) -> None:
    """Write the exact layer's argmax and maximum for each token, and add its rescored panels to `rescored_counts`.

    The arguments up to `descriptor_address` are the exact layer's, as for `run_gemm`. The three arrays are [tokens].
    """
    token_count = len(argmax_indices)
    a, b = prepare_operands(
        thread_count,
        x_address,
        x_stride,
        token_count,
        token_bias_address,
        scratch_address,
        a_tag,
        b_tag,
        descriptor_address,
    )
    approximation = _Approximation(
        make_pointer(panel_maxima_address, FLOAT32_TAG),
        make_pointer(quant_params_address, FLOAT32_TAG),
        make_pointer(weight_error_norms_address, FLOAT32_TAG),
        make_pointer(weight_norms_address, FLOAT32_TAG),
    )
    parallel_for(_rescore_thread_main, thread_count, (a, b, approximation, argmax_indices, max_logits, rescored_counts))
