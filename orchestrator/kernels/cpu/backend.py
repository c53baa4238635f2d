"""The `Kernels` interface over the compiled kernels. This module converts tensors to addresses and strides."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from orchestrator.forward_batch import KV_BLOCK_SIZE, AttentionMetadata, IndexArray, SamplingRow
from orchestrator.kernels.cpu import attention, norm_rope_cache, sampling, token_seeds
from orchestrator.kernels.cpu.allocator import ArenaAllocator
from orchestrator.kernels.cpu.compiler import MIN_PARALLEL_TOKENS
from orchestrator.kernels.cpu.kernel_graph import KernelLauncher
from orchestrator.kernels.cpu.linear import PackedLinear, PrunedArgmaxHead
from orchestrator.kernels.cpu.microkernel import MR
from orchestrator.kernels.cpu.pointers import (
    BFLOAT16_PAIR_TAG,
    CACHE_LINE_FLOATS,
    DTYPE_TAGS,
    FLOAT32_TAG,
    DtypeTag,
    get_address,
)
from orchestrator.kernels.cpu.simd import HAS_BFLOAT16_DOT, LANES
from orchestrator.kernels.interface import (
    AttentionConfig,
    ChannelStats,
    Kernels,
    Linear,
    LinearShape,
    RopeInputs,
)


class PackedMetadata(NamedTuple):
    """`AttentionMetadata` in two arrays, since each array argument adds to the cost of a kernel call."""

    segments: IndexArray  # [segments, the fields of attention.Segment]
    block_tables: NDArray[np.int32]


class CpuKernels(Kernels):
    def __init__(self, thread_count: int, dtype: torch.dtype, max_model_len: int) -> None:
        self._thread_count = thread_count
        self._launcher = KernelLauncher()
        self._allocator = ArenaAllocator(on_scratch_reallocation=self._launcher.invalidate_graphs)
        self._use_bfloat16_dot = dtype in (torch.bfloat16, torch.int8) and HAS_BFLOAT16_DOT
        self._score_stride = (max_model_len // LANES + 2) * LANES + CACHE_LINE_FLOATS

    def capture_or_replay(self, key: Hashable, variables: Sequence[Any], run: Callable[[], object]) -> None:
        self._launcher.capture_or_replay(key, variables, run)

    def prepare_attention(
        self, metadata: AttentionMetadata, config: AttentionConfig, kv_cache: Tensor
    ) -> PackedMetadata:
        *segment_fields, block_tables = metadata
        return PackedMetadata(np.array(segment_fields).T.copy(), block_tables)

    def allocate_tensor(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return self._allocator.allocate_persistent(shape, dtype)

    def create_linear(self, shape: LinearShape, transient: bool = False) -> PackedLinear:
        return PackedLinear(
            shape, self._thread_count, self._allocator, self._launcher, self._use_bfloat16_dot, transient
        )

    def create_pruned_argmax_head(self, shape: LinearShape, stats: ChannelStats) -> Linear:
        exact = self.create_linear(shape)
        quantized = self.create_linear(LinearShape(shape.out_features, shape.in_features, torch.int8))
        return PrunedArgmaxHead(exact, quantized, stats)

    def apply_norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float, out: Tensor) -> None:
        token_count, hidden_size = x.shape
        self._launcher.launch_kernel(
            norm_rope_cache.apply_norm,
            self._get_thread_count(token_count),
            x.data_ptr(),
            token_count,
            hidden_size,
            weight.data_ptr(),
            get_address(bias),
            epsilon,
            out.data_ptr(),
        )

    def write_kv_cache(
        self,
        x: Tensor,
        config: AttentionConfig,
        slot_mapping: IndexArray,
        kv_cache: Tensor,
        rope: RopeInputs | None = None,
    ) -> None:
        token_count, feature_count = x.shape
        first_key_feature = feature_count - 2 * config.num_kv_heads * config.head_dim
        kv_cache_tag, block_stride = _get_cache_layout(kv_cache, config)
        self._launcher.launch_kernel(
            norm_rope_cache.write_kv_cache,
            self._get_thread_count(token_count),
            x.data_ptr() + x.itemsize * first_key_feature,
            x.stride(0),
            config.num_heads,
            config.num_kv_heads,
            config.head_dim,
            rope.cos_sin.data_ptr() if rope else 0,
            rope.cos_sin.shape[1] if rope else 0,
            get_address(rope.qk_norm_weights) if rope else 0,
            rope.epsilon if rope else 0.0,
            slot_mapping,
            kv_cache.data_ptr(),
            kv_cache_tag,
            block_stride,
        )

    def compute_paged_attention(
        self,
        x: Tensor,
        config: AttentionConfig,
        metadata: PackedMetadata,
        kv_cache: Tensor,
        causal: bool,
        bias: Tensor | None,
        out: Tensor,
    ) -> None:
        kv_cache_tag, block_stride = _get_cache_layout(kv_cache, config)
        operand_tag = BFLOAT16_PAIR_TAG if kv_cache_tag is BFLOAT16_PAIR_TAG else FLOAT32_TAG
        max_relative_distance = 0 if bias is None else bias.shape[1] // 2
        scratch_address = self._allocator.reserve_scratch(self._thread_count * MR * self._score_stride)
        self._launcher.launch_kernel(
            attention.compute_paged_attention,
            self._thread_count,
            x.data_ptr(),
            x.stride(0),
            out.data_ptr(),
            out.stride(0),
            config.num_heads,
            config.num_kv_heads,
            config.head_dim,
            config.num_queries_per_kv,
            config.head_offset,
            config.scale,
            config.sliding_window,
            kv_cache.data_ptr(),
            kv_cache_tag,
            block_stride,
            operand_tag,
            metadata.segments,
            metadata.block_tables,
            causal,
            get_address(bias),
            max_relative_distance,
            scratch_address,
            self._score_stride,
        )

    def compute_logsumexp(self, logits: Tensor) -> Tensor:
        row_count, vocab_size = logits.shape
        output = np.empty(row_count, np.float32)
        scratch_address = self._allocator.reserve_scratch(self._thread_count * (vocab_size + LANES))
        sampling.compute_logsumexp(
            self._thread_count, logits.data_ptr(), logits.stride(0), vocab_size, scratch_address, output
        )
        return torch.from_numpy(output)

    def sample_top_k(
        self, logits: Tensor, params: NDArray[np.float64] | None, count: int, token_ids: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        row_count, vocab_size = logits.shape
        columns = np.full((row_count, count), -1)
        keys = np.full((row_count, count), -np.inf)
        scratch_address = self._allocator.reserve_scratch(self._thread_count * (vocab_size + LANES))
        sampling.sample_top_k(
            self._thread_count,
            logits.data_ptr(),
            logits.stride(0),
            vocab_size,
            np.zeros((row_count, len(SamplingRow._fields))) if params is None else params,
            get_address(token_ids),
            0 if token_ids is None else token_ids.stride(0) * token_ids.itemsize,
            scratch_address,
            columns,
            keys,
        )
        return torch.from_numpy(columns), torch.from_numpy(keys)

    def _get_thread_count(self, token_count: int) -> int:
        return self._thread_count if token_count >= MIN_PARALLEL_TOKENS else 1


def _get_cache_layout(kv_cache: Tensor, config: AttentionConfig) -> tuple[DtypeTag, int]:
    """Return the dtype tag of the KV cache's elements, and its block stride in those elements."""
    if kv_cache.dtype == torch.bfloat16 and HAS_BFLOAT16_DOT and config.head_dim % 2 == 0:
        return BFLOAT16_PAIR_TAG, kv_cache.stride(0) // 2
    return DTYPE_TAGS[kv_cache.dtype].scalar, kv_cache.stride(0)


def warm_up_kernels(dtype: torch.dtype, weight_dtype: torch.dtype, kv_cache_dtype: torch.dtype) -> None:
    """Compile, or load from the disk cache, each kernel that a job with these dtypes calls."""
    kernels = CpuKernels(1, dtype, KV_BLOCK_SIZE)
    shape = LinearShape(4, 4, weight_dtype)
    x = torch.zeros(1, 4)
    out = torch.zeros(1, 4)
    indices = np.zeros(1, np.int64)
    layers: list[Linear]
    if weight_dtype == torch.int8:
        layers = [kernels.create_linear(shape), kernels.create_linear(LinearShape(4, 4, kv_cache_dtype))]
    else:
        layers = [kernels.create_pruned_argmax_head(shape, ChannelStats(torch.zeros(4), torch.ones(4)))]
    for layer in layers:
        layer.load_weight(0, torch.zeros(4, 4), None)
        layer(x, out)
        layer.compute_argmax(x, torch.zeros(1))
        layer.gather_embeddings(torch.from_numpy(indices))
    kernels.apply_norm(x, x[0], None, 1.0, out)
    config = AttentionConfig(num_heads=1, num_kv_heads=1, head_dim=2, num_queries_per_kv=1, head_offset=0, scale=1.0)
    kv_cache = torch.zeros(8, 1, 2, 2 * KV_BLOCK_SIZE, dtype=kv_cache_dtype)
    metadata = PackedMetadata(np.array([[0, 1, 1, 0, 0]]), np.zeros(1, np.int32))
    kernels.write_kv_cache(x, config, indices, kv_cache)
    kernels.compute_paged_attention(x, config, metadata, kv_cache, True, None, out)
    kernels.compute_logsumexp(x)
    kernels.sample_top_k(x, None, 1)
    token_seeds.hash_positions(np.zeros((1, 16), np.uint64), indices, indices, indices, np.zeros(1, np.uint64))
