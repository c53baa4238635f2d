"""BLOOM and GPT-NeoX, which both use Megatron's layer structure."""

from dataclasses import replace
from typing import Any

from orchestrator.model.families.fields import activation, decoder_head, require, rotary
from orchestrator.model.spec import Attention, FeedForward, Projection, Spec, Stack


def build_bloom_spec(config: Any, head_task: str) -> Spec:
    prefix = "" if head_task == "embed" else "transformer."
    require(config, apply_residual_connection_post_layernorm=False, slow_but_exact=False)
    stack = _build_stack(config, f"{prefix}h", "self_attention", f"{prefix}ln_f", attention_bias=True)
    stack = replace(stack, first_norm=f"{prefix}word_embeddings_layernorm", alibi=True)
    return _build_spec(
        config,
        head_task,
        stack,
        embedding=f"{prefix}word_embeddings",
        inner=4 * config.hidden_size,
        activation="gelu_tanh",
        epsilon=config.layer_norm_epsilon,
        context=None,
        base_prefix="transformer.",
    )


def build_gpt_neox_spec(config: Any, head_task: str) -> Spec:
    prefix = "" if head_task == "embed" else "gpt_neox."
    return _build_spec(
        config,
        head_task,
        _build_stack(config, f"{prefix}layers", "attention", f"{prefix}final_layer_norm", config.attention_bias),
        embedding=f"{prefix}embed_in",
        inner=config.intermediate_size,
        activation=activation(config.hidden_act),
        epsilon=config.layer_norm_eps,
        context=config.max_position_embeddings,
        base_prefix="gpt_neox.",
        aliases=(("lm_head.weight", "embed_out.weight"),),
        parallel=config.use_parallel_residual,
        rotary=rotary(config, config.hidden_size // config.num_attention_heads),
    )


def _build_stack(
    config: Any, layers_module: str, attention_module: str, final_norm: str, attention_bias: bool
) -> Stack:
    qkv_module = f"{attention_module}.query_key_value"
    return Stack(
        blocks=layers_module,
        layers=config.num_hidden_layers,
        causal=True,
        attention=Attention(
            norm="input_layernorm",
            query=Projection(qkv_module, attention_bias, fused=(0, 3), by_head=True),
            key=Projection(qkv_module, attention_bias, fused=(1, 3), by_head=True),
            value=Projection(qkv_module, attention_bias, fused=(2, 3), by_head=True),
            output=Projection(f"{attention_module}.dense", attention_bias),
        ),
        feed_forward=FeedForward(
            norm="post_attention_layernorm",
            up=Projection("mlp.dense_h_to_4h", bias=True),
            down=Projection("mlp.dense_4h_to_h", bias=True),
        ),
        final_norm=final_norm,
    )


def _build_spec(config: Any, head_task: str, stack: Stack, **spec_fields: Any) -> Spec:
    head_dim = config.hidden_size // config.num_attention_heads
    return Spec(
        stacks=(stack,),
        head=decoder_head(config, head_task),
        vocabulary=config.vocab_size,
        hidden=config.hidden_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_attention_heads,
        head_dim=head_dim,
        layer_norm=True,
        attention_scale=head_dim**-0.5,
        **spec_fields,
    )
