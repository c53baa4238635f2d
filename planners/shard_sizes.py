"""Counts the weight elements of one tensor-parallel shard, in the kernels' packed layout."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

from orchestrator.kernels.quantization_layout import count_outlier_columns, count_scale_groups, pad_in_features
from orchestrator.model import sharding
from orchestrator.model.sharding import LinearSpec
from orchestrator.model.spec import Spec
from orchestrator.plan import TensorParallelRank

PANEL_ROWS = 64
"""A packed matrix's output rows are padded to a multiple of this."""


class ShardSizes(NamedTuple):
    """Element counts, including padding. In int8, a float32 scale counts as four elements."""

    layer_matrix_elements: tuple[int, ...]  # of one layer, for each stack
    layer_vector_elements: tuple[int, ...]  # norm weights and biases of one layer, for each stack
    cross_kv_elements: int  # a decoder layer's cross-attention KV projection, which runs on the encoder's tokens
    vocab_matrix_elements: int  # the embedding, or an untied head
    max_mapped_elements: int  # the largest range of a checkpoint file that is memory-mapped at once
    max_chunk_elements: int  # the largest chunk that the loader reads at once


def _count_padded_rows(linear: LinearSpec) -> int:
    return -(-linear.weight_row_count // PANEL_ROWS) * PANEL_ROWS


def _count_packed_elements(linear: LinearSpec, is_quantized: bool, group_size: int | None) -> int:
    row_elements = linear.in_features
    if is_quantized:
        float_count = 1 + count_scale_groups(linear.in_features, group_size)
        row_elements = pad_in_features(linear.in_features) + 4 * float_count
    return _count_padded_rows(linear) * row_elements


def _count_outlier_elements(linear: LinearSpec) -> int:
    """Each bfloat16 element of an int8 layer's outlier columns counts as two."""
    return 2 * _count_padded_rows(linear) * count_outlier_columns(linear.in_features)


@cache
def compute_shard_sizes(
    spec: Spec, tensor_rank: TensorParallelRank, is_quantized: bool, group_size: int | None
) -> ShardSizes:
    embedding = sharding.get_vocab_linears(spec, tensor_rank, True, False)[spec.embedding]
    all_linears = [embedding]
    layer_matrix_elements = []
    layer_vector_elements = []
    cross_kv_elements = 0
    for stack in spec.stacks:
        linears = sharding.get_layer_linears(spec, stack, 0, tensor_rank)
        all_linears += linears.values()
        matrix_elements = sum(_count_packed_elements(linear, is_quantized, group_size) for linear in linears.values())
        if is_quantized:
            matrix_elements += sum(map(_count_outlier_elements, linears.values()))
        layer_matrix_elements.append(matrix_elements)
        vectors_per_norm = 2 if spec.layer_norm else 1
        norm_elements = len(sharding.get_layer_norm_modules(stack, 0)) * vectors_per_norm * spec.hidden
        bias_elements = sum(map(_count_padded_rows, linears.values()))
        layer_vector_elements.append(norm_elements + bias_elements)
        if stack.cross:
            cross_kv_elements = linears["cross_kv"].element_count

    max_mapped_elements = 0
    max_chunk_elements = 0
    for linear in all_linears:
        chunk_rows = len(next(sharding.iterate_row_chunks(linear)))
        chunk_weight_rows = 2 * chunk_rows if linear.gated else chunk_rows
        max_chunk_elements = max(max_chunk_elements, chunk_weight_rows * linear.in_features)
        for weight_slice in linear.slices:
            out_features, in_features = weight_slice.full_shape
            if weight_slice.transposed:  # the chunk's rows are columns in the file, so they span the whole slice
                mapped_elements = out_features * len(weight_slice.columns)
            else:
                mapped_elements = chunk_rows * in_features
            max_mapped_elements = max(max_mapped_elements, mapped_elements)

    return ShardSizes(
        layer_matrix_elements=tuple(layer_matrix_elements),
        layer_vector_elements=tuple(layer_vector_elements),
        cross_kv_elements=cross_kv_elements,
        vocab_matrix_elements=_count_packed_elements(embedding, is_quantized, group_size),
        max_mapped_elements=max_mapped_elements,
        max_chunk_elements=max_chunk_elements,
    )
