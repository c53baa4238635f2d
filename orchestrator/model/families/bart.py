"""BART."""

from typing import Any

from orchestrator.model.families.fields import activation, classifier, require
from orchestrator.model.spec import Attention, FeedForward, Head, Positions, Projection, Spec, Stack

CLASS_NAMES = {
    "generate": "BartForConditionalGeneration",
    "classify": "BartForSequenceClassification",
    "embed": "BartModel",
}


def _build_attention(module: str) -> Attention:
    return Attention(
        norm=f"{module}_layer_norm",
        query=Projection(f"{module}.q_proj", bias=True),
        key=Projection(f"{module}.k_proj", bias=True),
        value=Projection(f"{module}.v_proj", bias=True),
        output=Projection(f"{module}.out_proj", bias=True),
    )


def _build_stack(module: str, layer_count: int, is_decoder: bool) -> Stack:
    return Stack(
        blocks=f"{module}.layers",
        layers=layer_count,
        causal=is_decoder,
        attention=_build_attention("self_attn"),
        cross=_build_attention("encoder_attn") if is_decoder else None,
        feed_forward=FeedForward("final_layer_norm", Projection("fc1", bias=True), Projection("fc2", bias=True)),
        positions=Positions(f"{module}.embed_positions", offset=2),
        first_norm=f"{module}.layernorm_embedding",
    )


def _build_head(config: Any, head_task: str) -> Head:
    if head_task == "classify":
        return classifier(config, "classification_head.dense", "tanh", "classification_head.out_proj", "last_end")
    if head_task == "generate":
        return Head("vocabulary", "lm_head", bias="final_logits_bias", tied=True)
    return Head("none")


def build_bart_spec(config: Any, head_task: str) -> Spec:
    head_count = config.encoder_attention_heads
    head_dim = config.d_model // head_count
    require(
        config,
        decoder_attention_heads=head_count,
        decoder_ffn_dim=config.encoder_ffn_dim,
        tie_word_embeddings=True,
    )
    prefix = "" if head_task == "embed" else "model."
    return Spec(
        stacks=(
            _build_stack(f"{prefix}encoder", config.encoder_layers, is_decoder=False),
            _build_stack(f"{prefix}decoder", config.decoder_layers, is_decoder=True),
        ),
        embedding=f"{prefix}shared",
        aliases=(
            (f"{prefix}shared.weight", f"{prefix}encoder.embed_tokens.weight"),
            (f"{prefix}shared.weight", f"{prefix}decoder.embed_tokens.weight"),
        ),
        embedding_scale=config.d_model**0.5 if config.scale_embedding else 1.0,
        head=_build_head(config, head_task),
        optional=("final_logits_bias",),
        vocabulary=config.vocab_size,
        hidden=config.d_model,
        inner=config.encoder_ffn_dim,
        heads=head_count,
        kv_heads=head_count,
        head_dim=head_dim,
        activation=activation(config.activation_function),
        layer_norm=True,
        post_norm=True,
        epsilon=1e-5,
        attention_scale=head_dim**-0.5,
        context=config.max_position_embeddings,
        base_prefix="model.",
    )
