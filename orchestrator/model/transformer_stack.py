"""Loads the part of an encoder or decoder stack that one rank holds."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from orchestrator.kernels.interface import AttentionConfig
from orchestrator.model import sharding
from orchestrator.model.buffer_shapes import get_kv_cache_shape
from orchestrator.model.embedding import InputEmbedding
from orchestrator.model.loader.weight_loader import LinearOp, WeightLoader
from orchestrator.model.position_encoding import build_alibi_bias, build_relative_position_bias
from orchestrator.model.spec import Spec, Stack
from orchestrator.model.transformer_layer import Norm, TensorGroup, TransformerLayer
from orchestrator.plan import SchedulerConfig, Shard


class TransformerStack:
    def __init__(
        self,
        spec: Spec,
        stack_index: int,
        shard: Shard,
        config: SchedulerConfig,
        loader: WeightLoader,
        kv_cache_dtype: torch.dtype,
        vocab_linears: dict[str, LinearOp],
        tensor_group: TensorGroup | None,
    ) -> None:
        stack = spec.stacks[stack_index]
        layer_range = shard.layers[stack_index]
        tensor_rank = shard.tensor_rank
        head_range = sharding.get_query_head_range(spec, tensor_rank)
        num_queries_per_kv = spec.heads // spec.kv_heads
        self.causal = stack.causal
        self.attention_config = AttentionConfig(
            num_heads=len(head_range),
            num_kv_heads=len(sharding.get_kv_head_range(spec, tensor_rank)),
            head_dim=spec.head_dim,
            num_queries_per_kv=num_queries_per_kv,
            head_offset=head_range.start % num_queries_per_kv,
            scale=spec.attention_scale,
        )
        is_quantized = kv_cache_dtype.itemsize == 1
        cache_shape = get_kv_cache_shape(spec, tensor_rank, config, stack, len(layer_range), is_quantized)
        self.kv_cache = loader.kernels.allocate_kv_cache(cache_shape, kv_cache_dtype)  # [blocks, layers, ...]

        self.layers = []
        for layer_index in layer_range:
            window = stack.windows[layer_index] if stack.windows else 0
            is_offloaded = stack.get_layer_name(layer_index) in shard.offloaded_modules
            linears = sharding.get_layer_linears(spec, stack, layer_index, tensor_rank)
            norm_modules = sharding.get_layer_norm_modules(stack, layer_index)
            qk_norm_weights = list(map(loader.load_vector, sharding.get_qk_norm_weight_names(stack, layer_index)))
            layer = TransformerLayer(
                spec,
                loader.kernels,
                tensor_group,
                replace(self.attention_config, sliding_window=window if window < config.max_model_len else 0),
                linears={role: loader.load_linear(linear, is_offloaded) for role, linear in linears.items()},
                norms={role: Norm(spec, loader, module) for role, module in norm_modules.items()},
                qk_norm_weights=torch.stack(qk_norm_weights) if qk_norm_weights else None,
                kv_cache=self.kv_cache[:, layer_index - layer_range.start if stack.causal else 0],
            )
            self.layers.append(layer)

        self.position_bias = None
        if layer_range:
            self.position_bias = _load_position_bias(spec, stack, head_range, config.max_model_len, loader)
        has_window = any(layer.attention_config.sliding_window for layer in self.layers)
        # Shared-prefix attention needs the weight of a prefix's keys not to depend on the query's position.
        self.supports_shared_prefixes = self.position_bias is None and not has_window
        self.embedding = None
        if shard.is_first_stage:
            self.embedding = InputEmbedding(
                spec, stack, tensor_rank, loader, vocab_linears[spec.embedding], tensor_group
            )
        self._final_norm = None
        if shard.is_last_stage and stack.final_norm:
            self._final_norm = Norm(spec, loader, stack.final_norm, spec.head.scale if stack.causal else 1.0)

    def apply_final_norm(self, hidden_states: Tensor, out: Tensor) -> None:
        if self._final_norm:
            self._final_norm(hidden_states, out)
        else:
            out.copy_(hidden_states)


def _load_position_bias(
    spec: Spec, stack: Stack, head_range: range, max_relative_distance: int, loader: WeightLoader
) -> Tensor | None:
    if stack.relative_bias:
        table = loader.load_vector(f"{stack.relative_bias.module}.weight", head_range).cpu()
        bias = build_relative_position_bias(table, stack.relative_bias, stack.causal, max_relative_distance)
    elif stack.alibi:
        bias = build_alibi_bias(spec.heads, head_range, max_relative_distance)
    else:
        return None
    return bias.to(loader.kernels.device)
