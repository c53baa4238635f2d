"""Test data for the self-check and timing of each GPU operation, with the dtypes and shapes of its first real call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from orchestrator.forward_batch import (
    KV_BLOCK_SIZE,
    AttentionMetadata,
    SamplingRow,
    count_blocks,
    expand_ranges,
    has_filters,
)
from orchestrator.kernels.cuda.attention_candidates import AttentionCall, DeviceTiles
from orchestrator.kernels.cuda.attention_tiles import MIN_SHARED_PREFIX_LEN
from orchestrator.kernels.cuda.device import count_multiprocessors
from orchestrator.kernels.cuda.quantization import read_activations
from orchestrator.kernels.interface import AttentionConfig, RopeInputs
from orchestrator.kernels.reference import ReferenceKernels, read_kv_blocks
from orchestrator.kernels.selection import Kernel, KernelTrial, get_tolerance

PrepareAttention = Callable[[AttentionMetadata, AttentionConfig, Tensor], DeviceTiles]

_REFERENCE = ReferenceKernels()
_TOKEN_COUNT = 37
_SAMPLED_ROWS = 3
_BENCHMARK_TOKENS_PER_MULTIPROCESSOR = 8  # the length of the timed sequences


def _create_random_tensor(tensor: Tensor, row_count: int) -> Tensor:
    """Return random rows with the dtype, width and row stride of `tensor`."""
    storage = torch.randn(row_count, tensor.stride(0), device=tensor.device).to(tensor.dtype)
    return storage[:, : tensor.shape[1]]


def create_norm_trial(x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float, out: Tensor) -> KernelTrial:
    test_x = _create_random_tensor(x, _TOKEN_COUNT)
    expected = torch.empty_like(test_x, dtype=torch.float32)
    _REFERENCE.apply_norm(test_x, weight, bias, epsilon, expected)

    def compute_norm(kernel: Kernel) -> Tensor:
        test_out = torch.full_like(test_x, torch.nan, dtype=out.dtype)
        kernel(test_x, weight, bias, epsilon, test_out)
        return read_activations(test_out)

    return KernelTrial(compute_norm, expected, get_tolerance(out.dtype))


def create_kv_write_trial(
    qkv: Tensor, config: AttentionConfig, slot_mapping: Tensor, kv_cache: Tensor, rope: RopeInputs | None
) -> KernelTrial:
    block_count = count_blocks(_TOKEN_COUNT)
    test_qkv = _create_random_tensor(qkv, _TOKEN_COUNT)
    test_slots = torch.randperm(block_count * KV_BLOCK_SIZE, device=qkv.device)[:_TOKEN_COUNT]
    test_rope = rope and rope._replace(cos_sin=_create_random_tensor(rope.cos_sin, _TOKEN_COUNT))

    def compute_cache(kernel: Kernel) -> Tensor:
        rotated = _create_random_tensor(qkv, _TOKEN_COUNT).copy_(test_qkv)
        test_cache = kv_cache.new_zeros(block_count, *kv_cache.shape[1:])
        kernel(rotated, config, test_slots, test_cache, test_rope)
        cached = read_kv_blocks(test_cache, list(range(block_count)), config.head_dim)
        return torch.cat([rotated.float().flatten(), cached.flatten()])

    return KernelTrial(compute_cache, compute_cache(_REFERENCE.write_kv_cache), get_tolerance(kv_cache.dtype))


def create_block_copy_trial(kv_cache: Tensor, blocks_to_copy: NDArray[np.int64]) -> KernelTrial:
    byte_shape = 2, 4, *kv_cache.view(torch.int8).shape[2:]
    blocks = torch.randint(64, byte_shape, dtype=torch.int8, device=kv_cache.device)

    def compute_copies(kernel: Kernel) -> Tensor:
        copied = blocks.clone()
        kernel(copied.view(kv_cache.dtype).transpose(0, 1), np.array([[0, 3], [2, 1]]))
        return copied

    return KernelTrial(compute_copies, compute_copies(_REFERENCE.copy_blocks), 0.0)


def _create_seeded_logits(logits: Tensor) -> Tensor:
    """They are seeded, so that no near tie can reject a correct kernel by chance."""
    values = 3 * torch.randn(_SAMPLED_ROWS, logits.shape[1], generator=torch.Generator().manual_seed(0))
    return _create_random_tensor(logits, _SAMPLED_ROWS).copy_(values)


def create_logsumexp_trial(logits: Tensor) -> KernelTrial:
    test_logits = _create_seeded_logits(logits)
    return KernelTrial(lambda kernel: kernel(test_logits), _REFERENCE.compute_logsumexp(test_logits), 1e-5)


def create_top_columns_trial(logits: Tensor, count: int) -> KernelTrial:
    test_logits = _create_seeded_logits(logits)
    return KernelTrial(
        lambda kernel: kernel(test_logits, count), _REFERENCE.select_top_columns(test_logits, count), 0.0
    )


def create_sampling_trial(
    logits: Tensor, params: NDArray[np.float64] | None, count: int, token_ids: Tensor | None
) -> KernelTrial:
    test_logits = _create_seeded_logits(logits)
    rows = [SamplingRow(), SamplingRow(0.7, seed=1), SamplingRow(1.5, seed=2**52)]
    if has_filters(params):
        rows[1:] = SamplingRow(0.7, top_p=0.5, seed=1), SamplingRow(1.5, top_k=20, top_p=0.9, min_p=0.05, seed=2**52)
    test_params = None if params is None else np.array(rows, np.float64)
    test_ids = None if token_ids is None else (7 + torch.arange(logits.shape[1]).to(token_ids)).expand_as(test_logits)

    def compute_candidates(kernel: Kernel) -> Tensor:
        columns, keys = kernel(test_logits, test_params, count, test_ids)
        selected_logits = test_logits.gather(1, columns.clamp(min=0))
        return torch.stack([selected_logits, keys.float()]).masked_fill_(columns < 0, 0)

    return KernelTrial(compute_candidates, compute_candidates(_REFERENCE.sample_top_k), 1e-5)


def _create_metadata(query_lens: Any, seq_lens: Any, block_count: int, shared_length: int = 0) -> AttentionMetadata:
    """The block tables are scattered over `block_count` blocks. All share their first `shared_length` keys."""
    query_lens = np.array(query_lens)
    seq_lens = np.array(seq_lens)
    table_lengths = count_blocks(seq_lens)
    offsets = table_lengths.cumsum() - table_lengths
    block_tables = np.random.default_rng(0).permutation(table_lengths.sum()).astype(np.int32) % block_count
    shared_blocks = shared_length // KV_BLOCK_SIZE
    for offset in offsets:
        block_tables[offset : offset + shared_blocks] = block_tables[:shared_blocks]
    shared_prefix_lens = np.where(offsets > 0, shared_length, 0)
    query_start_loc = query_lens.cumsum() - query_lens
    return AttentionMetadata(query_start_loc, query_lens, seq_lens, offsets, shared_prefix_lens, block_tables)


def _create_call(
    call: AttentionCall, metadata: AttentionMetadata, kv_cache: Tensor, prepare: PrepareAttention
) -> AttentionCall:
    token_count = int(metadata.query_lens.sum())
    position_bias = None
    if call.position_bias is not None:
        bias_shape = call.config.num_heads, 2 * int(metadata.seq_lens.max()) + 1
        position_bias = torch.randn(bias_shape, device=kv_cache.device)
    return call._replace(
        qkv=_create_random_tensor(call.qkv, token_count),
        tiles=prepare(metadata, call.config, kv_cache),
        kv_cache=kv_cache,
        position_bias=position_bias,
        out=_create_random_tensor(call.out, token_count),
        prefix_logsumexp=call.prefix_logsumexp.new_empty(token_count, call.config.num_heads),
    )


def _create_checked_call(
    call: AttentionCall, query_lens: Any, seq_lens: Any, prepare: PrepareAttention, shared_length: int = 0
) -> tuple[AttentionCall, Tensor]:
    """Return a call over a small random KV cache, and the reference's output for it."""
    config = call.config
    block_count = int(count_blocks(np.array(seq_lens)).sum())
    metadata = _create_metadata(query_lens, seq_lens, block_count, shared_length)
    kv_cache = call.kv_cache.new_empty(block_count, *call.kv_cache.shape[1:])
    slots = torch.arange(block_count * KV_BLOCK_SIZE, device=kv_cache.device)
    kv = torch.randn(len(slots), 2 * config.num_kv_heads * config.head_dim, device=kv_cache.device)
    _REFERENCE.write_kv_cache(kv, config, slots, kv_cache)
    test_call = _create_call(call, metadata, kv_cache, prepare)
    test_call.qkv[:, : call.out.shape[1]] *= config.head_dim**-0.5 / config.scale  # for scores of unit variance

    positions = expand_ranges(metadata.seq_lens - metadata.query_lens, metadata.query_lens)
    blocks = metadata.block_tables[
        metadata.block_table_offsets.repeat(metadata.query_lens) + positions // KV_BLOCK_SIZE
    ]
    query_slots = torch.as_tensor(blocks * KV_BLOCK_SIZE + positions % KV_BLOCK_SIZE, device=kv_cache.device)
    _REFERENCE.write_kv_cache(test_call.qkv, config, query_slots, kv_cache)
    expected = torch.empty_like(test_call.out, dtype=torch.float32)
    _REFERENCE.compute_paged_attention(
        test_call.qkv, config, metadata, kv_cache, call.causal, test_call.position_bias, expected
    )
    return test_call, expected


def create_attention_trial(
    call: AttentionCall, prepare: PrepareAttention, prefill_kernel: Kernel | None
) -> KernelTrial:
    """Return the trial of decode candidates if `prefill_kernel` has been selected, else of prefill candidates."""
    multiprocessor_count = count_multiprocessors(call.kv_cache.device)
    length = _BENCHMARK_TOKENS_PER_MULTIPROCESSOR * multiprocessor_count
    if prefill_kernel is None:
        checks = [_create_checked_call(call, [150, 21, 33, 140], [290, 160, 33, 140], prepare)]
        sequence_count = 2
        query_len = length
    else:
        checks = [
            _create_checked_call(call, [1], [300], prepare),
            _create_checked_call(call, [1] * 3, [1, 16, 60], prepare),
        ]
        if call.causal and call.position_bias is None and not call.config.sliding_window:
            lengths = MIN_SHARED_PREFIX_LEN + 1 + np.arange(max(multiprocessor_count // 3, 6))
            checks.append(_create_checked_call(call, [1] * len(lengths), lengths, prepare, MIN_SHARED_PREFIX_LEN))
        sequence_count = 2 * multiprocessor_count
        length //= 2
        query_len = 1
    # The benchmark only reads the KV cache, so it uses the real one, whatever that holds.
    metadata = _create_metadata([query_len] * sequence_count, [length] * sequence_count, len(call.kv_cache))
    benchmark_call = _create_call(call, metadata, call.kv_cache, prepare)

    def compute_outputs(kernel: Kernel) -> Tensor:
        for test_call, _ in checks:
            test_call.out.fill_(torch.nan)
            if prefill_kernel and len(test_call.tiles.prefill_tiles):
                prefill_kernel(test_call)
            kernel(test_call)
        return torch.cat([test_call.out for test_call, _ in checks])

    expected = torch.cat([output for _, output in checks])
    tolerance = get_tolerance(call.out.dtype, torch.float16 if call.kv_cache.itemsize == 1 else call.kv_cache.dtype)
    return KernelTrial(compute_outputs, expected, tolerance, lambda kernel: kernel(benchmark_call))
