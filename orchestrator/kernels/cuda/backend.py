"""The GPU back end: each operation runs the kernel that passed its self-check on this device, and was fastest."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from orchestrator.forward_batch import AttentionMetadata, IndexArray, has_filters
from orchestrator.kernels.cuda import attention_candidates, launchers, trials
from orchestrator.kernels.cuda.attention_candidates import AttentionCall, DeviceTiles
from orchestrator.kernels.cuda.attention_tiles import plan_tiles
from orchestrator.kernels.cuda.device import copy_array_to_device
from orchestrator.kernels.cuda.linear import CudaLinear
from orchestrator.kernels.cuda.quantization import write_activations
from orchestrator.kernels.cuda.streaming import StreamedLinear, WeightPrefetcher
from orchestrator.kernels.interface import FLOAT8, AttentionConfig, Kernels, Linear, LinearShape, RopeInputs
from orchestrator.kernels.reference import ReferenceKernels
from orchestrator.kernels.selection import Kernel, KernelSelector, KernelTrial

_REFERENCE = ReferenceKernels()
_MIN_CHUNKED_TOP_K_COLUMNS = 8192


class CudaKernels(Kernels):
    selects_top_k_first = True

    def __init__(self, selector: KernelSelector, dtype: torch.dtype) -> None:
        self.device = selector.device
        self.activation_dtype = torch.bfloat16 if dtype.itemsize == 1 else dtype
        self.gemm_input_dtype = FLOAT8 if dtype == FLOAT8 else self.activation_dtype
        self.is_capturable = True  # until an operation falls back to the reference, which waits for the device
        self._selector = selector
        self._kernels: dict[tuple[Any, ...], Kernel] = {}
        self._attention_kernels: dict[tuple[Any, ...], tuple[Kernel, Kernel] | None] = {}
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
        torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False

    def copy_to_device(self, array: NDArray[Any]) -> Tensor:
        return copy_array_to_device(array, self.device)

    def copy_to_host_async(self, *tensors: Tensor) -> Callable[[], list[NDArray[Any]]]:
        copies = [tensor.to("cpu", non_blocking=True, copy=True) for tensor in tensors]
        copy_event = torch.get_device_module(self.device).Event()
        copy_event.record()

        def wait_for_arrays() -> list[NDArray[Any]]:
            copy_event.synchronize()
            return [copy.numpy() for copy in copies]

        return wait_for_arrays

    def prepare_slot_mapping(self, slot_mapping: IndexArray) -> Tensor:
        return self.copy_to_device(slot_mapping)

    def prepare_attention(self, metadata: AttentionMetadata, config: AttentionConfig, kv_cache: Tensor) -> DeviceTiles:
        sizes = attention_candidates.get_tile_sizes(config, kv_cache)
        plan = plan_tiles(metadata, sizes)
        return DeviceTiles(
            self.copy_to_device(plan.decode_tiles),
            self.copy_to_device(plan.prefill_tiles),
            plan.split_count,
            self.copy_to_device(metadata.block_tables),
            metadata,
            attention_candidates.find_uncached_prefills(metadata, plan, sizes, self.device),
        )

    def allocate_tensor(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def allocate_kv_cache(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Each layer is contiguous, so that one attention kernel touches few pages."""
        block_count, layer_count, *block_shape = shape
        return self.allocate_tensor((layer_count, block_count, *block_shape), dtype).transpose(0, 1)

    def copy_blocks(self, kv_cache: Tensor, blocks_to_copy: IndexArray) -> None:
        if kv_cache.shape[1]:
            key = "copy_blocks", kv_cache.dtype, kv_cache.shape[2:]
            self._run_checked(key, trials.create_block_copy_trial, kv_cache, blocks_to_copy)

    def create_linear(self, shape: LinearShape, transient: bool = False) -> Linear:
        return CudaLinear(shape, self._selector)

    def create_streamed_linear(self, shape: LinearShape) -> Linear:
        return StreamedLinear(shape, self._prefetcher)

    @cached_property
    def _prefetcher(self) -> WeightPrefetcher:
        return WeightPrefetcher(self._selector)

    def apply_norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float, out: Tensor) -> None:
        key = "apply_norm", x.shape[1], x.dtype, out.dtype, bias is None
        self._run_checked(key, trials.create_norm_trial, x, weight, bias, epsilon, out, fallback=_apply_reference_norm)

    def write_kv_cache(
        self, qkv: Tensor, config: AttentionConfig, slot_mapping: Any, kv_cache: Tensor, rope: RopeInputs | None = None
    ) -> None:
        rope_key = rope and (rope.cos_sin.shape[1], rope.qk_norm_weights is None)
        key = "write_kv_cache", config, qkv.shape[1], qkv.dtype, kv_cache.dtype, rope_key
        self._run_checked(key, trials.create_kv_write_trial, qkv, config, slot_mapping, kv_cache, rope)

    def compute_paged_attention(
        self,
        qkv: Tensor,
        config: AttentionConfig,
        metadata: DeviceTiles,
        kv_cache: Tensor,
        causal: bool,
        position_bias: Tensor | None,
        out: Tensor,
    ) -> None:
        prefix_logsumexp = self.allocate_tensor((qkv.shape[0], config.num_heads), torch.float32)
        call = AttentionCall(qkv, config, metadata, kv_cache, causal, position_bias, out, prefix_logsumexp)
        key = config, qkv.dtype, kv_cache.dtype, causal, position_bias is None
        if key not in self._attention_kernels:
            self._attention_kernels[key] = self._select_attention_kernels(key, call)
        kernels = self._attention_kernels[key]
        if kernels is None:
            self.is_capturable = False
            _REFERENCE.compute_paged_attention(
                qkv, config, metadata.host_metadata, kv_cache, causal, position_bias, out
            )
            return
        prefill_kernel, decode_kernel = kernels
        if metadata.prefill_tiles.shape[0]:
            prefill_kernel(call)
        if metadata.decode_tiles.shape[0]:
            decode_kernel(call)

    def _select_attention_kernels(self, key: tuple[Any, ...], call: AttentionCall) -> tuple[Kernel, Kernel] | None:
        def select_kernel(kind: str, candidates: dict[str, Kernel], prefill_kernel: Kernel | None) -> Kernel | None:
            def create_trial() -> KernelTrial:
                return trials.create_attention_trial(call, self.prepare_attention, prefill_kernel)

            return self._selector.select_kernel(f"{kind} attention {key}", candidates, create_trial)

        prefill_kernel = select_kernel("prefill", attention_candidates.list_prefill_candidates(call), None)
        if prefill_kernel is None:
            return None
        decode_kernel = select_kernel("decode", attention_candidates.list_decode_candidates(), prefill_kernel)
        return None if decode_kernel is None else (prefill_kernel, decode_kernel)

    def compute_logsumexp(self, logits: Tensor) -> Tensor:
        return self._run_checked(("compute_logsumexp", logits.shape[1]), trials.create_logsumexp_trial, logits)

    def select_top_columns(self, logits: Tensor, count: int) -> Tensor:
        if logits.shape[1] < _MIN_CHUNKED_TOP_K_COLUMNS:
            return super().select_top_columns(logits, count)
        return self._run_checked(
            ("select_top_columns", logits.shape[1]), trials.create_top_columns_trial, logits, count
        )

    def sample_top_k(
        self, logits: Tensor, params: NDArray[np.float64] | None, count: int, token_ids: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        variant = params is None, has_filters(params), count > 1, token_ids is None
        key = "sample_top_k", logits.shape[1], variant
        return self._run_checked(key, trials.create_sampling_trial, logits, params, count, token_ids)

    def _run_checked(
        self,
        key: tuple[Any, ...],
        create_trial: Callable[..., KernelTrial],
        *arguments: Any,
        fallback: Kernel | None = None,
    ) -> Any:
        """Run the launcher that `key` names first, or the reference if the launcher fails its self-check."""
        if key not in self._kernels:
            name = key[0]
            candidates = {f"triton_{name}": getattr(launchers, name)}
            kernel = self._selector.select_kernel(str(key), candidates, lambda: create_trial(*arguments))
            self.is_capturable &= kernel is not None
            self._kernels[key] = kernel or fallback or getattr(_REFERENCE, name)
        return self._kernels[key](*arguments)


def _apply_reference_norm(x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float, out: Tensor) -> None:
    normalized = torch.empty_like(x, dtype=torch.float32)
    _REFERENCE.apply_norm(x, weight, bias, epsilon, normalized)
    write_activations(normalized, out)
