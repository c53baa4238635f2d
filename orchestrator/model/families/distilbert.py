"""DistilBERT."""

from typing import Any

from orchestrator.model.families.fields import activation, classifier, mask_head
from orchestrator.model.spec import Attention, FeedForward, Head, Positions, Projection, Spec, Stack


def build_distilbert_spec(config: Any, head_task: str) -> Spec:
    head = Head("none")
    if head_task == "classify":
        head = classifier(config, "pre_classifier", "relu", "classifier")
    elif head_task == "fill_mask":
        head = mask_head(config, "vocab_transform", config.activation, "vocab_layer_norm", "vocab_projector")
    prefix = "" if head_task == "embed" else "distilbert."
    head_dim = config.dim // config.n_heads
    encoder = Stack(
        blocks=f"{prefix}transformer.layer",
        layers=config.n_layers,
        causal=False,
        attention=Attention(
            norm="sa_layer_norm",
            query=Projection("attention.q_lin", bias=True),
            key=Projection("attention.k_lin", bias=True),
            value=Projection("attention.v_lin", bias=True),
            output=Projection("attention.out_lin", bias=True),
        ),
        feed_forward=FeedForward(
            norm="output_layer_norm",
            up=Projection("ffn.lin1", bias=True),
            down=Projection("ffn.lin2", bias=True),
        ),
        positions=Positions(f"{prefix}embeddings.position_embeddings"),
        first_norm=f"{prefix}embeddings.LayerNorm",
    )
    return Spec(
        stacks=(encoder,),
        embedding=f"{prefix}embeddings.word_embeddings",
        head=head,
        vocabulary=config.vocab_size,
        hidden=config.dim,
        inner=config.hidden_dim,
        heads=config.n_heads,
        kv_heads=config.n_heads,
        head_dim=head_dim,
        activation=activation(config.activation),
        layer_norm=True,
        post_norm=True,
        epsilon=1e-12,
        attention_scale=head_dim**-0.5,
        context=config.max_position_embeddings,
        base_prefix="distilbert.",
    )
