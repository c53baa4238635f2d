"""OPT, including the embedding projections and post-norm layers of OPT-350M."""

from dataclasses import replace
from typing import Any

from orchestrator.errors import JobError
from orchestrator.model.families.fields import activation, decoder_head, require
from orchestrator.model.spec import Attention, FeedForward, Positions, Projection, Spec, Stack


def build_opt_spec(config: Any, head_task: str) -> Spec:
    prefix = "decoder." if head_task == "embed" else "model.decoder."
    require(config, layer_norm_elementwise_affine=True)
    if config.word_embed_proj_dim > config.hidden_size:
        raise JobError(
            f"word_embed_proj_dim={config.word_embed_proj_dim} exceeds hidden_size={config.hidden_size}, "
            "which is unsupported"
        )
    has_final_norm = config.do_layer_norm_before and not config._remove_final_layer_norm
    decoder = Stack(
        blocks=f"{prefix}layers",
        layers=config.num_hidden_layers,
        causal=True,
        attention=Attention(
            norm="self_attn_layer_norm",
            query=Projection("self_attn.q_proj", config.enable_bias),
            key=Projection("self_attn.k_proj", config.enable_bias),
            value=Projection("self_attn.v_proj", config.enable_bias),
            output=Projection("self_attn.out_proj", config.enable_bias),
        ),
        feed_forward=FeedForward(
            norm="final_layer_norm",
            up=Projection("fc1", config.enable_bias),
            down=Projection("fc2", config.enable_bias),
        ),
        positions=Positions(f"{prefix}embed_positions", offset=2),
        final_norm=f"{prefix}final_layer_norm" if has_final_norm else None,
    )
    head = decoder_head(config, head_task)
    input_projection = None
    if config.word_embed_proj_dim != config.hidden_size:
        input_projection = (f"{prefix}project_in", config.word_embed_proj_dim)
        head = replace(head, dense=f"{prefix}project_out", dense_bias=False)
    head_dim = config.hidden_size // config.num_attention_heads
    return Spec(
        stacks=(decoder,),
        embedding=f"{prefix}embed_tokens",
        widening=input_projection,
        head=head,
        vocabulary=config.vocab_size,
        hidden=config.hidden_size,
        inner=config.ffn_dim,
        heads=config.num_attention_heads,
        kv_heads=config.num_attention_heads,
        head_dim=head_dim,
        activation=activation(config.activation_function),
        layer_norm=True,
        epsilon=1e-5,
        attention_scale=head_dim**-0.5,
        context=config.max_position_embeddings,
        post_norm=not config.do_layer_norm_before,
        base_prefix="model.",
    )
