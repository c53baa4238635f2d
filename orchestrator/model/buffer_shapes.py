"""The shapes of what a rank allocates beside its weights. The model runner and the planner both use them."""

from __future__ import annotations

from typing import NamedTuple

from orchestrator.forward_batch import KV_BLOCK_SIZE, count_blocks, get_float_dtype
from orchestrator.model.sharding import get_kv_head_range, get_query_head_range, get_shard_range
from orchestrator.model.spec import Spec, Stack
from orchestrator.plan import SchedulerConfig, TensorParallelRank

Shape = tuple[int, ...]

GRAPH_BLOCK_TABLE_ENTRIES = 1 << 21
"""The size of the persistent block tables that CUDA graphs read, for each stack."""

_SCALE_BYTES = 4


class ActivationShapes(NamedTuple):
    """[tokens, features] each."""

    decoder_states: Shape
    encoder_states: Shape
    encoder_output: Shape
    normalized_states: Shape
    qkv: Shape
    attention_output: Shape
    mlp_intermediate: Shape


def _get_max_tokens(config: SchedulerConfig) -> int:
    return max(config.max_num_batched_tokens, config.max_num_encoder_tokens)


def get_activation_shapes(spec: Spec, tensor_rank: TensorParallelRank, config: SchedulerConfig) -> ActivationShapes:
    token_count = _get_max_tokens(config)
    query_features = len(get_query_head_range(spec, tensor_rank)) * spec.head_dim
    key_features = len(get_kv_head_range(spec, tensor_rank)) * spec.head_dim
    return ActivationShapes(
        decoder_states=(config.max_num_batched_tokens, spec.hidden),
        encoder_states=(config.max_num_encoder_tokens, spec.hidden),
        encoder_output=(config.max_num_encoder_tokens, spec.hidden),
        normalized_states=(token_count, spec.hidden),
        qkv=(token_count, query_features + 2 * key_features),
        attention_output=(token_count, query_features),
        mlp_intermediate=(token_count, len(get_shard_range(spec.inner, tensor_rank))),
    )


def get_logits_shape(spec: Spec, config: SchedulerConfig) -> Shape:
    return config.max_num_seqs + config.max_num_draft_tokens, spec.output_size


def get_all_reduce_shape(spec: Spec, tensor_parallel_size: int, config: SchedulerConfig) -> Shape:
    """There are two buffers, so that a rank may start the next all-reduce while another still reads the last."""
    return 2, tensor_parallel_size, _get_max_tokens(config), spec.hidden


def select_kv_cache_dtype(spec: Spec, dtype: str, kv_cache_quantization: str | None) -> str:
    if kv_cache_quantization:
        return kv_cache_quantization
    # With RoPE, a constant component of the keys does not cancel in the softmax, and neither does its rounding error.
    has_key_bias = any(stack.attention.key.bias for stack in spec.stacks)
    needs_float16 = spec.rotary and (dtype == "int8" or (dtype == "float8" and has_key_bias))
    return "float16" if needs_float16 else get_float_dtype(dtype)


def get_kv_cache_shape(
    spec: Spec,
    tensor_rank: TensorParallelRank,
    config: SchedulerConfig,
    stack: Stack,
    layer_count: int,
    is_quantized: bool = False,
) -> Shape:
    """Return [blocks, layers, kv_heads, 2, elements]. The layers of a bidirectional stack reuse one layer's cache."""
    block_count = config.num_kv_blocks
    if stack is not spec.stacks[-1]:
        block_count = count_blocks(config.max_num_encoder_tokens) + config.max_num_requests
    cached_layer_count = layer_count if stack.causal else min(layer_count, 1)
    element_count = KV_BLOCK_SIZE * (spec.head_dim + _SCALE_BYTES if is_quantized else spec.head_dim)
    return block_count, cached_layer_count, len(get_kv_head_range(spec, tensor_rank)), 2, element_count
