"""Checks that apply to the spec of every family, including a user's."""

from __future__ import annotations

from typing import Any

from orchestrator.errors import JobError
from orchestrator.forward_batch import ACTIVATIONS, MAX_HEAD_DIM
from orchestrator.model.spec import Spec


def validate_spec(spec: Spec, config: Any) -> None:
    """Raise JobError unless the native engine can run `spec`, and `spec` agrees with the transformers `config`."""
    _validate_kernel_support(spec)
    _validate_causality(spec, config)
    if spec.is_causal and spec.head.kind == "vocabulary":
        _validate_kv_cache_fields(spec, config)


def _validate_kernel_support(spec: Spec) -> None:
    if spec.activation not in ACTIVATIONS:
        raise JobError(f"Spec.activation={spec.activation!r} is not one of: {', '.join(ACTIVATIONS)}")
    if spec.parallel and spec.post_norm:
        raise JobError("Spec.parallel and Spec.post_norm cannot both be true")
    if not spec.rotary and any(stack.attention.head_norms for stack in spec.stacks):
        raise JobError("Attention.head_norms is supported only together with Spec.rotary")
    if spec.head_dim > MAX_HEAD_DIM:
        raise JobError(f"head_dim={spec.head_dim} exceeds the attention kernels' limit of {MAX_HEAD_DIM}")
    if spec.heads % spec.kv_heads:
        raise JobError(f"the number of attention heads ({spec.heads}) is not a multiple of KV heads ({spec.kv_heads})")


def _validate_causality(spec: Spec, config: Any) -> None:
    """transformers applies `is_causal` to the attention of every model type that has the key in its config."""
    if hasattr(config, "is_causal") and any(stack.causal is not config.is_causal for stack in spec.stacks):
        raise JobError(f"config.json sets is_causal={config.is_causal}, which is unsupported for this model and task")


def _validate_kv_cache_fields(spec: Spec, config: Any) -> None:
    """transformers' KV cache evicts or shares entries by these fields, even if the model's attention ignores them."""
    for name in ("attention_chunk_size", "kv_sharing_modes", "num_kv_shared_layers"):
        if getattr(config, name, None):
            raise JobError(f"config.json sets {name}={getattr(config, name)}, which is unsupported")
    sliding_window = getattr(config, "sliding_window", None)
    if not sliding_window or (spec.context and sliding_window >= spec.context):
        return
    decoder = spec.stacks[-1]
    layer_types = getattr(config, "layer_types", None) or ["sliding_attention"] * decoder.layers
    cache_windows = tuple(0 if layer_type == "full_attention" else sliding_window for layer_type in layer_types)
    if any(cache_windows) and cache_windows != decoder.windows:
        raise JobError(f"config.json sets sliding_window={sliding_window}, which is unsupported for this model type")
