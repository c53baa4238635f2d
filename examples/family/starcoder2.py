"""StarCoder2 as a family of one's own. From this folder:

python -m orchestrator model.name=bigcode/starcoder2-3b model.family=starcoder2.FAMILY strategy=tensor world=2
"""

from typing import Any

from orchestrator.model.families import Family
from orchestrator.model.families.fields import activation, decoder_head, rotary
from orchestrator.model.spec import Attention, FeedForward, Projection, Spec, Stack


def spec(config: Any, role: str) -> Spec:
    query, key, value, output = (Projection(f"self_attn.{name}_proj", config.use_bias) for name in "qkvo")
    up, down = (Projection(f"mlp.{name}", config.use_bias) for name in ("c_fc", "c_proj"))
    head_dim = config.hidden_size // config.num_attention_heads
    decoder = Stack(
        blocks="model.layers",
        layers=config.num_hidden_layers,
        causal=True,
        attention=Attention("input_layernorm", query, key, value, output),
        feed_forward=FeedForward("post_attention_layernorm", up, down),
        final_norm="model.norm",
        windows=(config.sliding_window or 0,) * config.num_hidden_layers,
    )
    return Spec(
        stacks=(decoder,),
        embedding="model.embed_tokens",
        head=decoder_head(config, role),
        vocabulary=config.vocab_size,
        hidden=config.hidden_size,
        inner=config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        activation=activation(config.hidden_act),
        layer_norm=True,
        epsilon=config.norm_epsilon,
        attention_scale=head_dim**-0.5,
        context=config.max_position_embeddings,
        rotary=rotary(config, head_dim),
    )


FAMILY = Family(spec, {"generate": "Starcoder2ForCausalLM"})
