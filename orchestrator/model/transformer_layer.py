"""The one transformer layer, for every architecture, parallel layout and device."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Protocol

from torch import Tensor

from orchestrator.kernels.interface import AttentionConfig, Kernels, PreparedInputs, RopeInputs
from orchestrator.model.loader.weight_loader import LinearOp, WeightLoader
from orchestrator.model.spec import Spec


class TensorGroup(Protocol):
    """The tensor-parallel ranks of one stage. All of them make each call, in the same order."""

    rank: int
    is_capturable: bool  # its all-reduce can run inside a CUDA graph

    def get_all_reduce_buffer(self, token_count: int) -> Tensor:
        """Return [tokens, hidden], for this rank's partial sum."""

    def all_reduce_into(self, hidden_states: Tensor) -> None:
        """Add all ranks' partial sums to `hidden_states`."""

    def all_gather(self, values: Tensor) -> Tensor:
        """Return [ranks, rows, columns] from each rank's float32 `values`. It is valid until the next call."""

    def get_logits_buffer(self, row_count: int) -> Tensor:
        """Return [rows, vocabulary], of which each rank writes its own columns."""

    def gather_logits(self, vocab_range: range) -> None:
        """Give rank 0 all columns of the logits buffer. `vocab_range` is this rank's columns."""


class Norm:
    def __init__(self, spec: Spec, loader: WeightLoader, module: str, scale: float = 1.0) -> None:
        self._kernels = loader.kernels
        self._epsilon = spec.epsilon
        self._weight = loader.load_vector(f"{module}.weight") * scale
        self._bias = loader.load_vector(f"{module}.bias") * scale if spec.layer_norm else None

    def __call__(self, x: Tensor, out: Tensor) -> None:
        self._kernels.apply_norm(x, self._weight, self._bias, self._epsilon, out)


@dataclass(frozen=True)
class ForwardContext:
    """One stack's inputs in one step, and [tokens, features] views of the rank's activation buffers."""

    inputs: PreparedInputs
    causal: bool
    cos_sin: Tensor | None
    position_bias: Tensor | None
    hidden_states: Tensor
    normalized_states: Tensor
    qkv: Tensor
    attention_output: Tensor
    mlp_intermediate: Tensor

    def select_tokens(self, token_indices: Tensor) -> ForwardContext:
        """Move the hidden states of `token_indices` to the front, and return the context for an MLP over them."""
        token_count = token_indices.shape[0]
        if token_count == self.hidden_states.shape[0]:
            return self
        return replace(
            self,
            hidden_states=self.hidden_states[:token_count].copy_(self.hidden_states.index_select(0, token_indices)),
            normalized_states=self.normalized_states[:token_count],
            mlp_intermediate=self.mlp_intermediate[:token_count],
        )


@dataclass
class TransformerLayer:
    spec: Spec
    kernels: Kernels
    tensor_group: TensorGroup | None
    attention_config: AttentionConfig
    linears: dict[str, LinearOp]
    norms: dict[str, Norm]
    qk_norm_weights: Tensor | None
    kv_cache: Tensor

    def __call__(self, context: ForwardContext, output_indices: Tensor | None = None) -> ForwardContext:
        """If only the tokens `output_indices` are needed after this layer, the others may skip its MLP."""
        linears = self.linears
        inputs = context.inputs
        linears["qkv"](self._apply_pre_norm("attention", context), context.qkv)
        rope = None if context.cos_sin is None else RopeInputs(context.cos_sin, self.qk_norm_weights, self.spec.epsilon)
        self.kernels.write_kv_cache(context.qkv, self.attention_config, inputs.slot_mapping, self.kv_cache, rope)
        self._compute_attention(context, inputs.attention_metadata, context.causal, context.position_bias)
        if self.spec.parallel:
            linears["up"](self._apply_pre_norm("feed_forward", context), context.mlp_intermediate)
        self._add_residual("attention", linears["output"], context.attention_output, context.hidden_states)

        if inputs.cross_attention_metadata is not None:
            queries = context.qkv[:, : context.attention_output.shape[1]]
            linears["cross_query"](self._apply_pre_norm("cross", context), queries)
            self._compute_attention(context, inputs.cross_attention_metadata, False, None)
            self._add_residual("cross", linears["cross_output"], context.attention_output, context.hidden_states)

        if not self.spec.parallel:
            if output_indices is not None:
                context = context.select_tokens(output_indices)
                if not context.hidden_states.shape[0]:
                    return context
            linears["up"](self._apply_pre_norm("feed_forward", context), context.mlp_intermediate)
        self._add_residual("feed_forward", linears["down"], context.mlp_intermediate, context.hidden_states)
        return context

    def write_cross_kv_cache(self, encoder_output: Tensor, slot_mapping: Any, qkv: Tensor) -> None:
        """Cache the keys and values that cross-attention reads. `qkv` is a buffer with a row for each token."""
        config = self.attention_config
        kv = qkv[:, config.num_heads * config.head_dim :]
        self.linears["cross_kv"](encoder_output, kv)
        self.kernels.write_kv_cache(kv, config, slot_mapping, self.kv_cache)

    def _compute_attention(self, context: ForwardContext, metadata: Any, causal: bool, bias: Tensor | None) -> None:
        self.kernels.compute_paged_attention(
            context.qkv, self.attention_config, metadata, self.kv_cache, causal, bias, context.attention_output
        )

    def _apply_pre_norm(self, sublayer: str, context: ForwardContext) -> Tensor:
        if self.spec.post_norm:
            return context.hidden_states
        self.norms[sublayer](context.hidden_states, context.normalized_states)
        return context.normalized_states

    def _add_residual(self, sublayer: str, projection: LinearOp, x: Tensor, hidden_states: Tensor) -> None:
        """Add `projection(x)`, all-reduced over the tensor ranks, to the residual stream."""
        if self.tensor_group is None:
            projection(x, hidden_states, add=True)
        else:
            projection(x, self.tensor_group.get_all_reduce_buffer(hidden_states.shape[0]))
            self.tensor_group.all_reduce_into(hidden_states)
        if self.spec.post_norm:
            self.norms[sublayer](hidden_states, hidden_states)
