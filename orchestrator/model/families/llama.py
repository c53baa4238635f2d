"""Llama, and the model types with the same layer structure: Mistral, Ministral, Qwen2 and Qwen3."""

from typing import Any

from orchestrator.errors import JobError
from orchestrator.model.families.fields import activation, decoder_head, rotary
from orchestrator.model.spec import Attention, FeedForward, Projection, Spec, Stack


def build_llama_spec(config: Any, head_task: str) -> Spec:
    has_bias = config.attention_bias
    return _build_spec(config, head_task, qkv_bias=has_bias, output_bias=has_bias, mlp_bias=config.mlp_bias)


def build_mistral_spec(config: Any, head_task: str) -> Spec:
    sliding_windows = (config.sliding_window or 0,) * config.num_hidden_layers
    return _build_spec(config, head_task, sliding_windows=sliding_windows)


def build_ministral_spec(config: Any, head_task: str) -> Spec:
    """transformers also loads a "mistral" config as this type if it has `layer_types`."""
    return _build_spec(config, head_task, sliding_windows=_get_sliding_windows(config))


def build_qwen2_spec(config: Any, head_task: str) -> Spec:
    return _build_spec(config, head_task, qkv_bias=True, sliding_windows=_get_sliding_windows(config))


def build_qwen3_spec(config: Any, head_task: str) -> Spec:
    return _build_spec(
        config,
        head_task,
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        sliding_windows=_get_sliding_windows(config),
        qk_norms=("self_attn.q_norm", "self_attn.k_norm"),
    )


def _get_sliding_windows(config: Any) -> tuple[int, ...]:
    """Return each layer's sliding window from `config.layer_types`; 0 means full attention."""
    window_by_layer_type = {"full_attention": 0, "sliding_attention": config.sliding_window}
    for layer_type in config.layer_types:
        if window_by_layer_type.get(layer_type) is None:
            raise JobError(
                f"layer_types has {layer_type!r}, which is unsupported with sliding_window={config.sliding_window}"
            )
    return tuple(window_by_layer_type[layer_type] for layer_type in config.layer_types)


def _build_spec(
    config: Any,
    head_task: str,
    *,
    qkv_bias: bool = False,
    output_bias: bool = False,
    mlp_bias: bool = False,
    sliding_windows: tuple[int, ...] = (),
    qk_norms: tuple[str, str] | None = None,
) -> Spec:
    partial_rotary_factor = config.rope_parameters.get("partial_rotary_factor", 1)
    if partial_rotary_factor != 1:
        raise JobError(f"config.json sets partial_rotary_factor={partial_rotary_factor}, and only 1 is supported")
    prefix = "" if head_task == "embed" else "model."
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    # Bidirectional attention is implemented only for prefill-only heads, and only without a sliding window.
    supports_bidirectional = head_task != "generate" and not any(sliding_windows)
    is_bidirectional = supports_bidirectional and not getattr(config, "is_causal", True)
    decoder = Stack(
        blocks=f"{prefix}layers",
        layers=config.num_hidden_layers,
        causal=not is_bidirectional,
        attention=Attention(
            norm="input_layernorm",
            query=Projection("self_attn.q_proj", qkv_bias),
            key=Projection("self_attn.k_proj", qkv_bias),
            value=Projection("self_attn.v_proj", qkv_bias),
            output=Projection("self_attn.o_proj", output_bias),
            head_norms=qk_norms,
        ),
        feed_forward=FeedForward(
            norm="post_attention_layernorm",
            up=Projection("mlp.up_proj", mlp_bias),
            down=Projection("mlp.down_proj", mlp_bias),
            gate=Projection("mlp.gate_proj", mlp_bias),
        ),
        final_norm=f"{prefix}norm",
        windows=sliding_windows,
    )
    return Spec(
        stacks=(decoder,),
        embedding=f"{prefix}embed_tokens",
        head=decoder_head(config, head_task),
        vocabulary=config.vocab_size,
        hidden=config.hidden_size,
        inner=config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        activation=activation(config.hidden_act),
        layer_norm=False,
        epsilon=config.rms_norm_eps,
        attention_scale=head_dim**-0.5,
        context=config.max_position_embeddings,
        rotary=rotary(config, head_dim),
        base_prefix="model.",
    )
