"""T5, including the gated MLP and the untied head of T5 1.1 and FLAN."""

from typing import Any

from orchestrator.model.families.fields import activation, require
from orchestrator.model.spec import Attention, FeedForward, Head, Projection, RelativeBias, Spec, Stack

CLASS_NAMES = {"generate": "T5ForConditionalGeneration", "embed": "T5Model"}


def _build_attention(sublayer: str, module: str) -> Attention:
    return Attention(
        norm=f"{sublayer}.layer_norm",
        query=Projection(f"{sublayer}.{module}.q"),
        key=Projection(f"{sublayer}.{module}.k"),
        value=Projection(f"{sublayer}.{module}.v"),
        output=Projection(f"{sublayer}.{module}.o"),
    )


def _build_feed_forward(sublayer: str, is_gated: bool) -> FeedForward:
    module = f"{sublayer}.DenseReluDense"
    return FeedForward(
        norm=f"{sublayer}.layer_norm",
        up=Projection(f"{module}.wi_1" if is_gated else f"{module}.wi"),
        down=Projection(f"{module}.wo"),
        gate=Projection(f"{module}.wi_0") if is_gated else None,
    )


def _build_stack(config: Any, name: str, layer_count: int) -> Stack:
    is_decoder = name == "decoder"
    return Stack(
        blocks=f"{name}.block",
        layers=layer_count,
        causal=is_decoder,
        attention=_build_attention("layer.0", "SelfAttention"),
        cross=_build_attention("layer.1", "EncDecAttention") if is_decoder else None,
        feed_forward=_build_feed_forward("layer.2" if is_decoder else "layer.1", config.is_gated_act),
        final_norm=f"{name}.final_layer_norm",
        relative_bias=RelativeBias(
            f"{name}.block.0.layer.0.SelfAttention.relative_attention_bias",
            config.relative_attention_num_buckets,
            config.relative_attention_max_distance,
        ),
    )


def _build_lm_head(config: Any) -> Head:
    # transformers sets tie_word_embeddings=True for every T5, and keeps the stored value in scale_decoder_outputs.
    if config.scale_decoder_outputs:
        return Head("vocabulary", "lm_head", tied=True, scale=config.d_model**-0.5)
    return Head("vocabulary", "lm_head")


def build_t5_spec(config: Any, head_task: str) -> Spec:
    if head_task == "embed":
        require(config, is_decoder=False)  # it would make T5EncoderModel causal
    return Spec(
        stacks=(
            _build_stack(config, "encoder", config.num_layers),
            _build_stack(config, "decoder", config.num_decoder_layers),
        ),
        embedding="shared",
        aliases=tuple(("shared.weight", f"{stack}.embed_tokens.weight") for stack in ("encoder", "decoder")),
        head=_build_lm_head(config) if head_task == "generate" else Head("none"),
        optional=("lm_head.weight",),
        vocabulary=config.vocab_size,
        hidden=config.d_model,
        inner=config.d_ff,
        heads=config.num_heads,
        kv_heads=config.num_heads,
        head_dim=config.d_kv,
        activation=activation(config.dense_act_fn),
        layer_norm=False,
        epsilon=config.layer_norm_epsilon,
        attention_scale=1.0,
        context=None,
        wide_inner=True,
    )
