"""BERT and RoBERTa."""

from typing import Any

from orchestrator.errors import JobError
from orchestrator.model.families.fields import activation, classifier, mask_head, require
from orchestrator.model.spec import Attention, FeedForward, Head, Positions, Projection, Spec, Stack


def get_encoder_class_names(name: str) -> dict[str, str]:
    """Return the transformers class names of the encoder-only model `name`, keyed by head task."""
    return {"fill_mask": f"{name}ForMaskedLM", "classify": f"{name}ForSequenceClassification", "embed": f"{name}Model"}


def build_bert_spec(config: Any, head_task: str) -> Spec:
    head = Head("none")
    if head_task == "classify":
        head = classifier(config, "bert.pooler.dense", "tanh", "classifier")
    elif head_task == "fill_mask":
        transform = "cls.predictions.transform"
        head = mask_head(
            config, f"{transform}.dense", config.hidden_act, f"{transform}.LayerNorm", "cls.predictions.decoder"
        )
    return _build_spec(config, "bert.", head, padding_idx=None)


def build_roberta_spec(config: Any, head_task: str) -> Spec:
    if config.pad_token_id is None:
        raise JobError("config.json has no pad_token_id, from which RoBERTa computes its positions")
    head = Head("none")
    if head_task == "classify":
        head = classifier(config, "classifier.dense", "tanh", "classifier.out_proj")
    elif head_task == "fill_mask":
        head = mask_head(config, "lm_head.dense", "gelu", "lm_head.layer_norm", "lm_head.decoder")
    return _build_spec(config, "roberta.", head, padding_idx=config.pad_token_id)


def _build_spec(config: Any, base_prefix: str, head: Head, padding_idx: int | None) -> Spec:
    """RoBERTa's positions start after `padding_idx`; BERT passes None."""
    require(config, is_decoder=False, add_cross_attention=False, position_embedding_type="absolute")
    prefix = "" if head.kind == "none" else base_prefix
    position_offset = 0 if padding_idx is None else padding_idx + 1
    head_dim = config.hidden_size // config.num_attention_heads
    encoder = Stack(
        blocks=f"{prefix}encoder.layer",
        layers=config.num_hidden_layers,
        causal=False,
        attention=Attention(
            norm="attention.output.LayerNorm",
            query=Projection("attention.self.query", bias=True),
            key=Projection("attention.self.key", bias=True),
            value=Projection("attention.self.value", bias=True),
            output=Projection("attention.output.dense", bias=True),
        ),
        feed_forward=FeedForward(
            norm="output.LayerNorm",
            up=Projection("intermediate.dense", bias=True),
            down=Projection("output.dense", bias=True),
        ),
        positions=Positions(f"{prefix}embeddings.position_embeddings", position_offset, padding_idx),
        token_types=(f"{prefix}embeddings.token_type_embeddings", config.type_vocab_size),
        first_norm=f"{prefix}embeddings.LayerNorm",
    )
    return Spec(
        stacks=(encoder,),
        embedding=f"{prefix}embeddings.word_embeddings",
        head=head,
        vocabulary=config.vocab_size,
        hidden=config.hidden_size,
        inner=config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_attention_heads,
        head_dim=head_dim,
        activation=activation(config.hidden_act),
        layer_norm=True,
        post_norm=True,
        epsilon=config.layer_norm_eps,
        attention_scale=head_dim**-0.5,
        context=config.max_position_embeddings - position_offset,
        base_prefix=base_prefix,
        aliases=((head.bias, head.bias.replace(".decoder", "")),) if head.bias else (),
    )
