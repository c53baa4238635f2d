"""GPT-2."""

from functools import partial
from typing import Any

from orchestrator.model.families.fields import activation, decoder_head, require
from orchestrator.model.spec import Attention, FeedForward, Positions, Projection, Spec, Stack

CLASS_NAMES = {"generate": "GPT2LMHeadModel", "classify": "GPT2ForSequenceClassification", "embed": "GPT2Model"}


def build_gpt2_spec(config: Any, head_task: str) -> Spec:
    prefix = "" if head_task == "embed" else "transformer."
    require(config, scale_attn_by_inverse_layer_idx=False, add_cross_attention=False)
    conv1d = partial(Projection, bias=True, transposed=True)
    head_dim = config.n_embd // config.n_head
    decoder = Stack(
        blocks=f"{prefix}h",
        layers=config.n_layer,
        causal=True,
        attention=Attention(
            norm="ln_1",
            query=conv1d("attn.c_attn", fused=(0, 3)),
            key=conv1d("attn.c_attn", fused=(1, 3)),
            value=conv1d("attn.c_attn", fused=(2, 3)),
            output=conv1d("attn.c_proj"),
        ),
        feed_forward=FeedForward(norm="ln_2", up=conv1d("mlp.c_fc"), down=conv1d("mlp.c_proj")),
        final_norm=f"{prefix}ln_f",
        positions=Positions(f"{prefix}wpe"),
    )
    return Spec(
        stacks=(decoder,),
        embedding=f"{prefix}wte",
        head=decoder_head(config, head_task),
        vocabulary=config.vocab_size,
        hidden=config.n_embd,
        inner=config.n_inner or 4 * config.n_embd,
        heads=config.n_head,
        kv_heads=config.n_head,
        head_dim=head_dim,
        activation=activation(config.activation_function),
        layer_norm=True,
        epsilon=config.layer_norm_epsilon,
        attention_scale=head_dim**-0.5 if config.scale_attn_weights else 1.0,
        context=config.n_positions,
        base_prefix="transformer.",
    )
