"""What a device back end provides. Activations are [tokens, features] matrices with unit column stride."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from orchestrator.forward_batch import AttentionMetadata, IndexArray, StackInputs

# The constants of splitmix64, which maps (seed, token id) to the same Gumbel noise on every device.
SPLITMIX_INCREMENT = np.uint64(0x9E3779B97F4A7C15)
SPLITMIX_MULTIPLIER_1 = np.uint64(0xBF58476D1CE4E5B9)
SPLITMIX_MULTIPLIER_2 = np.uint64(0x94D049BB133111EB)

FLOAT8 = torch.float8_e4m3fn
FLOAT8_MAX = 448.0


def get_torch_dtype(name: str) -> torch.dtype:
    return FLOAT8 if name == "float8" else getattr(torch, name)


@dataclass(frozen=True)
class LinearShape:
    out_features: int
    in_features: int
    dtype: torch.dtype  # of the weights in memory
    activation: str = "none"
    gated: bool = False  # the output is activation(gate projection) * (up projection)
    group_size: int | None = None  # int8 weights that share a scale; None for a whole output channel
    outlier_columns: tuple[int, ...] = ()  # int8 only: input columns that are also held in bfloat16


class ChannelStats(NamedTuple):
    """Statistics of a vocabulary matrix, [in_features] each. In int8, (weight - mean) / std is stored."""

    mean: Tensor
    std: Tensor


class ArgmaxResult(NamedTuple):
    """[tokens] each. If no output is finite, or one is NaN or +inf, the index is -1 and the value is infinite."""

    indices: Tensor
    values: Tensor


class Linear(ABC):
    """A weight matrix in the device's layout, with its bias and activation."""

    @abstractmethod
    def load_weight(self, start: int, weight: Tensor, bias: Tensor | None, gate_up_index: int = 0) -> None:
        """Set the output channels from `start` on to `weight` [channels, in_features], of any strides and dtype."""

    @abstractmethod
    def __call__(self, x: Tensor, out: Tensor, add: bool = False, token_bias: Tensor | None = None) -> None:
        """Write the output for `x` [tokens, in_features] to `out` [tokens, out_features], or with `add`, add it.

        An int8 layer also takes `token_bias` [tokens].
        """

    def compute_argmax(self, x: Tensor, token_bias: Tensor | None = None) -> ArgmaxResult | None:
        """Return each token's largest output, if that is faster than to write all outputs."""
        return None

    @abstractmethod
    def gather_embeddings(self, token_ids: Tensor) -> Tensor:
        """Return the weight rows [tokens, in_features]: a tied LM head is its own embedding table."""


@dataclass(frozen=True)
class AttentionConfig:
    """A rank's heads. Local query head h reads local KV head (h + head_offset) // num_queries_per_kv."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    num_queries_per_kv: int
    head_offset: int
    scale: float
    sliding_window: int = 0  # the keys that a query attends to, its own included; 0 for all


class RopeInputs(NamedTuple):
    """The transformation of query and key heads before attention."""

    cos_sin: Tensor  # [tokens, 2n]: n cosines, then n sines. Feature i < n is rotated with feature i + n
    qk_norm_weights: Tensor | None = None  # [2, head_dim]: of the RMS norms of query and key heads, applied first
    epsilon: float = 0.0


class PreparedInputs(NamedTuple):
    """`StackInputs` on the device. The last three fields are in a back end's own format, for its own kernels."""

    token_ids: Tensor
    positions: Tensor
    token_type_ids: Tensor | None
    slot_mapping: Any
    attention_metadata: Any
    cross_attention_metadata: Any


class Kernels(ABC):
    """A layer's KV cache is [blocks, kv_heads, 2, elements]. The back end defines the order within the last axis."""

    device = torch.device("cpu")
    activation_dtype = torch.float32  # of all activations but the residual stream
    gemm_input_dtype = torch.float32  # of the activations that only the layers' GEMMs read
    selects_top_k_first = False  # `sample_top_k` is faster on the result of `select_top_columns` than on all logits

    def copy_to_device(self, array: NDArray[Any]) -> Tensor:
        """Return `array` on the device, without waiting for the copy."""
        return torch.from_numpy(array)

    def copy_to_host_async(self, *tensors: Tensor) -> Callable[[], list[NDArray[Any]]]:
        """Start to copy `tensors` to the host. The returned function waits for the arrays."""
        return lambda: [tensor.numpy() for tensor in tensors]

    def prepare_slot_mapping(self, slot_mapping: IndexArray) -> Any:
        """Return `slot_mapping` in the format that `write_kv_cache` takes."""
        return slot_mapping

    def prepare_attention(self, metadata: AttentionMetadata, config: AttentionConfig, kv_cache: Tensor) -> Any:
        """Return `metadata` in the format that `compute_paged_attention` takes."""
        return metadata

    def prepare_inputs(
        self, inputs: StackInputs, cross_metadata: AttentionMetadata | None, config: AttentionConfig, kv_cache: Tensor
    ) -> PreparedInputs:
        return PreparedInputs(
            self.copy_to_device(inputs.token_ids),
            self.copy_to_device(inputs.positions),
            None if inputs.token_type_ids is None else self.copy_to_device(inputs.token_type_ids),
            self.prepare_slot_mapping(inputs.slot_mapping),
            self.prepare_attention(inputs.attention_metadata, config, kv_cache),
            cross_metadata and self.prepare_attention(cross_metadata, config, kv_cache),
        )

    def capture_or_replay(self, key: Hashable, variables: Sequence[Any], run: Callable[[], object]) -> None:
        """Do `run`, which for one `key` always calls the same kernels, with the same arguments but `variables`."""
        run()

    @abstractmethod
    def allocate_tensor(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Return an uninitialized tensor that lives as long as the rank."""

    def allocate_kv_cache(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Return [blocks, layers, kv_heads, 2, elements], with any strides on the first two axes."""
        return self.allocate_tensor(shape, dtype)

    def copy_blocks(self, kv_cache: Tensor, blocks_to_copy: IndexArray) -> None:
        """Copy blocks in all layers of `kv_cache`. `blocks_to_copy` is [copies, 2]: source, target."""
        for source, target in blocks_to_copy.tolist():
            kv_cache[target] = kv_cache[source]

    @abstractmethod
    def create_linear(self, shape: LinearShape, transient: bool = False) -> Linear:
        """Return a layer with no weights yet. A transient layer may be overwritten by the next transient one."""

    def create_streamed_linear(self, shape: LinearShape) -> Linear | None:
        """Return a layer whose weights stay in host memory, if the device has memory of its own."""
        return None

    def create_pruned_argmax_head(self, shape: LinearShape, channel_stats: ChannelStats) -> Linear:
        """Return a layer that may also hold an int8 copy of its weights, to speed up `compute_argmax`."""
        return self.create_linear(shape)

    @abstractmethod
    def apply_norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float, out: Tensor) -> None:
        """Apply layer norm to `x` [tokens, features] if there is a `bias`, else RMS norm."""

    @abstractmethod
    def write_kv_cache(
        self, qkv: Tensor, config: AttentionConfig, slot_mapping: Any, kv_cache: Tensor, rope: RopeInputs | None = None
    ) -> None:
        """Apply `rope` to the queries and keys of `qkv` in place. Cache its last columns: keys, then values."""

    @abstractmethod
    def compute_paged_attention(
        self,
        qkv: Tensor,
        config: AttentionConfig,
        metadata: Any,
        kv_cache: Tensor,
        causal: bool,
        position_bias: Tensor | None,
        out: Tensor,
    ) -> None:
        """Attend with the queries in the first columns of `qkv`, and write `out` [tokens, heads * head_dim].

        `position_bias` is [heads, 2 * max_relative_distance + 1], indexed by key position minus query position.
        """

    @abstractmethod
    def compute_logsumexp(self, logits: Tensor) -> Tensor:
        """Return [rows] for `logits` [rows, columns]."""

    def select_top_columns(self, logits: Tensor, count: int) -> Tensor:
        """Return [rows, count]: the columns of each row's largest logits, ascending. NaN counts as the largest."""
        return logits.topk(count, sorted=False).indices.sort().values

    @abstractmethod
    def sample_top_k(
        self, logits: Tensor, params: NDArray[np.float64] | None, count: int, token_ids: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the columns and float64 ranking keys of each row's `count` best candidates, [rows, count] each.

        The column is -1 where too few tokens are allowed, or the row has a NaN or +inf. `params` is
        [rows, the fields of SamplingRow], or None if all rows are greedy. `token_ids` [rows, columns], with unit
        column stride, is given where a column is not its token id.

        A sampled row ranks by logit / temperature + Gumbel noise. Unlike a search in the cumulative distribution,
        this changes its result under rounding only when two keys nearly tie.
        """
