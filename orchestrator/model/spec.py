"""A model as data: its sizes, its arithmetic, and the names of its weights."""

from __future__ import annotations

from dataclasses import dataclass, field

from orchestrator.model.external_sizes import ExternalModelSizes


@dataclass(frozen=True)
class Projection:
    """A linear module of the checkpoint."""

    module: str
    bias: bool = False
    transposed: bool = False  # the weight is stored as [in_features, out_features]
    fused: tuple[int, int] = (0, 1)  # (index, count): which of the module's equal output partitions this is
    by_head: bool = False  # the fused partitions are interleaved per attention head


@dataclass(frozen=True)
class Attention:
    """The modules of an attention sublayer."""

    norm: str
    query: Projection
    key: Projection
    value: Projection
    output: Projection
    # QK norm: the RMSNorm modules of each query head and key head, applied before RoPE.
    head_norms: tuple[str, str] | None = field(default=None, kw_only=True)


@dataclass(frozen=True)
class FeedForward:
    """The modules of an MLP sublayer."""

    norm: str
    up: Projection
    down: Projection
    gate: Projection | None = None


@dataclass(frozen=True)
class RelativeBias:
    """T5's relative position bias. The first layer stores it, and all layers use it."""

    module: str
    buckets: int
    max_distance: int


@dataclass(frozen=True)
class Positions:
    """Learned absolute position embeddings."""

    module: str
    offset: int = 0  # embedding index of position 0
    uncounted_token: int | None = None  # RoBERTa's `padding_idx`: this token id does not advance the position


@dataclass(frozen=True)
class Rotary:
    """Rotary position embeddings (RoPE)."""

    frequencies: tuple[float, ...]  # `inv_freq`, in radians per position; n values rotate a head's first 2n features
    gain: float = 1.0  # `attention_factor`, which scales the cosines and sines


@dataclass(frozen=True)
class Stack:
    """A sequence of identical transformer layers. Module names inside layer N are relative to `blocks`.N."""

    blocks: str
    layers: int
    causal: bool
    attention: Attention
    feed_forward: FeedForward
    cross: Attention | None = None
    positions: Positions | None = None
    token_types: tuple[str, int] | None = None  # (module, `type_vocab_size`) of the token type embedding
    first_norm: str | None = None  # applied to the embeddings
    final_norm: str | None = None
    relative_bias: RelativeBias | None = None
    alibi: bool = False
    windows: tuple[int, ...] = ()  # each layer's sliding window, including the query's token; 0 for full attention
    block_names: tuple[str, ...] = ()  # each layer's module name, if it is not `blocks`.N

    def get_layer_name(self, layer_index: int) -> str:
        return self.block_names[layer_index] if self.block_names else f"{self.blocks}.{layer_index}"


@dataclass(frozen=True)
class Head:
    """The modules after the last stack: an optional dense layer and norm, then the output projection."""

    kind: str  # "vocabulary", "labels", or "none" for hidden states
    module: str = ""
    labels: int = 0
    bias: str | None = None  # tensor name
    tied: bool = False  # the output projection shares the embedding's weight
    scale: float = 1.0  # multiplies the final hidden states
    dense: str | None = None
    dense_bias: bool = True
    activation: str = "none"
    norm: str | None = None
    # The token that a classifier pools: "first", "last" (non-padding) or "last_end" (the encoder input's last EOS).
    reads: str = "first"


@dataclass(frozen=True)
class Spec:
    """Everything that the native engine and the planners need to know about a model."""

    stacks: tuple[Stack, ...]  # one stack, or an encoder and a decoder
    embedding: str
    head: Head
    vocabulary: int
    hidden: int
    inner: int  # the MLP's intermediate size
    heads: int
    kv_heads: int
    head_dim: int
    activation: str
    layer_norm: bool  # LayerNorm if true, RMSNorm otherwise
    epsilon: float
    attention_scale: float
    context: int | None  # maximum sequence length; None if the position encoding sets no limit
    post_norm: bool = False  # each norm follows its residual addition
    parallel: bool = False  # parallel residual: attention and the MLP both read the layer's input
    wide_inner: bool = False  # the MLP's intermediate activations may overflow float16
    embedding_scale: float = 1.0
    widening: tuple[str, int] | None = None  # (module, embedding size) of a projection from embedding to hidden size
    rotary: Rotary | None = None
    base_prefix: str = ""  # prefix that a checkpoint may omit from its tensor names
    aliases: tuple[tuple[str, str], ...] = ()  # (tensor name, alternative name in a checkpoint)
    optional: tuple[str, ...] = ()  # tensors that may be absent: the head is then tied, and a bias is zero
    stored_dtype: str = "float32"
    # The next two are set only for a model that an external engine runs, whose spec has sizes but no arithmetic.
    outer_modules: tuple[tuple[str, ...], tuple[str, ...]] | None = None  # (before the layers, after the layers)
    external_sizes: ExternalModelSizes | None = None  # exact parameter counts

    @property
    def is_encoder_decoder(self) -> bool:
        return len(self.stacks) > 1

    @property
    def is_causal(self) -> bool:
        """Whether the last stack uses causal attention."""
        return self.stacks[-1].causal

    @property
    def num_layers(self) -> int:
        """Number of transformer layers in all stacks."""
        return sum(stack.layers for stack in self.stacks)

    @property
    def stages_with_layers(self) -> slice:
        """The pipeline stages that need at least one layer.

        The native engine can run a first stage with only the embeddings, and a last stage with only the head.
        """
        return slice(None) if self.outer_modules else slice(1, -1)

    @property
    def output_size(self) -> int:
        """Number of values that the head outputs per token."""
        sizes = {"vocabulary": self.vocabulary, "labels": self.head.labels, "none": self.embedding_size}
        return sizes[self.head.kind]

    @property
    def output_module(self) -> str:
        """The module that stores the weight of the output projection."""
        return self.embedding if self.head.tied else self.head.module

    @property
    def embedding_size(self) -> int:
        """Size of a token embedding, which is also the input size of the output projection."""
        if self.widening is None:
            return self.hidden
        _, embedding_size = self.widening
        return embedding_size

    def get_weight_dtype(self, dtype: str, device: str) -> str:
        return resolve_weight_dtype(self.stored_dtype, dtype, device)


def resolve_weight_dtype(stored_dtype: str, dtype: str, device: str) -> str:
    """Return the dtype of the loaded weight matrices in a job that computes in `dtype`.

    The CPU kernels upcast 16-bit weights exactly, so a float32 job keeps them in `stored_dtype` at half the memory.
    """
    if device == "cpu" and dtype == "float32" and stored_dtype in ("bfloat16", "float16"):
        return stored_dtype
    return dtype
