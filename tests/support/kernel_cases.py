"""Checks of one back end's kernels against the PyTorch reference. Each test module supplies the back end."""

from itertools import product

import numpy as np
import torch
from torch.nn.functional import silu

from orchestrator.forward_batch import KV_BLOCK_SIZE, AttentionMetadata, SamplingRow, count_blocks, expand_ranges
from orchestrator.kernels.interface import AttentionConfig, LinearShape, RopeInputs
from orchestrator.kernels.reference import ReferenceKernels

ATTENTION_CONFIGS = [
    AttentionConfig(2, 2, 8, 1, 0, 1.0),
    AttentionConfig(5, 2, 64, 3, 1, 0.125),
    AttentionConfig(8, 1, 80, 8, 0, 0.1),
    AttentionConfig(4, 2, 16, 2, 0, 0.3, sliding_window=20),
]


def run_with_reference(kernels, compute, *tensors):
    """Return `compute(backend, *tensors)` on copies of `tensors`, for `kernels` and then for the reference."""
    results = []
    for backend in (kernels, ReferenceKernels()):
        copies = [None if tensor is None else tensor.to(backend.device, copy=True) for tensor in tensors]
        results.append(compute(backend, *copies).cpu())
    return results


def check_linear(kernels, shape, token_count, tolerance=1e-5):
    """The inputs are exact in every float dtype, so only the order of summation differs."""
    weight = (torch.randn(2, shape.in_features, shape.out_features) * 16).round().mT / 64
    bias = torch.randn(2, shape.out_features)
    split = shape.out_features // 2

    def compute_linear(backend, x, out):
        layer = backend.create_linear(shape)
        for index in range(2 if shape.gated else 1):
            layer.load_weight(0, weight[index, :split], bias[index, :split], index)
            layer.load_weight(split, weight[index, split:].contiguous(), bias[index, split:], index)
        layer(x[:, : shape.in_features], out[:, 1:-1], add=True)
        return out

    x = torch.randn(token_count, shape.in_features + 3)
    if kernels.activation_dtype != torch.float32:
        x = (x * 16).round() / 16
    actual, expected = run_with_reference(kernels, compute_linear, x, torch.randn(token_count, shape.out_features + 2))
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * float(expected.abs().max()))


def check_int8_linear(kernels, token_count, out_features, in_features, gated, group_size, tolerance=1e-3):
    """A value may round the other way, so the tolerance is relative to the norm of the whole output."""
    weight = torch.randn(2, out_features, in_features) / in_features**0.5
    bias = torch.randn(2, out_features)
    x = torch.randn(token_count, in_features + 3)
    x[:, 0] *= 10
    residual = torch.randn(token_count, out_features)
    token_bias = None if gated else torch.randn(token_count)

    def compute_linear(backend, x, out, token_bias):
        layer = backend.create_linear(LinearShape(out_features, in_features, torch.int8, "silu", gated, group_size))
        for index in range(2 if gated else 1):
            layer.load_weight(0, weight[index], bias[index], index)
        layer(x[:, :in_features], out, True, token_bias)
        if not gated:
            embeddings = layer.gather_embeddings(torch.arange(out_features, device=x.device)).cpu()
            assert (embeddings - weight[0]).norm() < 0.01 * weight[0].norm()
        return out

    actual, expected = run_with_reference(kernels, compute_linear, x, residual, token_bias)
    gate, up = x[:, :in_features] @ weight.mT + bias[:, None]
    exact = silu(gate) * up if gated else silu(gate + token_bias[:, None])
    assert (actual - expected).norm() < tolerance * exact.norm()
    assert out_features == 1 or (actual - residual - exact).norm() < 0.03 * exact.norm()


def check_int8_propagates_nan(kernels):
    layer = kernels.create_linear(LinearShape(8, 8, torch.int8))
    layer.load_weight(0, torch.randn(8, 8), None)
    x, out = torch.ones(2, 3, 8, device=kernels.device)
    x[0, 3] = torch.nan
    x[1, 3] = torch.inf
    layer(x, out)
    assert out.isfinite().any(1).tolist() == [False, False, True]


def create_metadata(query_lens, seq_lens, shared_length=0):
    """Return the metadata of segments over scattered blocks, whose first `shared_length` keys are the same blocks."""
    query_lens = np.array(query_lens)
    seq_lens = np.array(seq_lens)
    table_lengths = count_blocks(seq_lens)
    offsets = table_lengths.cumsum() - table_lengths
    block_tables = np.random.default_rng(0).permutation(table_lengths.sum()).astype(np.int32)
    shared_blocks = shared_length // KV_BLOCK_SIZE
    for offset in offsets:
        block_tables[offset : offset + shared_blocks] = block_tables[:shared_blocks]
    shared_prefix_lens = np.where(offsets > 0, shared_length, 0)
    return AttentionMetadata(
        query_lens.cumsum() - query_lens, query_lens, seq_lens, offsets, shared_prefix_lens, block_tables
    )


def list_slots(metadata):
    """Return the distinct slots of all keys."""
    entries = expand_ranges(metadata.block_table_offsets * KV_BLOCK_SIZE, metadata.seq_lens)
    blocks = metadata.block_tables[entries // KV_BLOCK_SIZE].astype(np.int64)
    return np.array(list(dict.fromkeys((blocks * KV_BLOCK_SIZE + entries % KV_BLOCK_SIZE).tolist())))


def allocate_kv_cache(backend, config, metadata, dtype):
    """All bits are set, which is NaN in a float cache or scale: unused slots must never be read."""
    element_count = KV_BLOCK_SIZE * (config.head_dim + 4 if dtype.itemsize == 1 else config.head_dim)
    kv_cache = backend.allocate_tensor((len(metadata.block_tables), config.num_kv_heads, 2, element_count), dtype)
    kv_cache.view(torch.int8).fill_(-1)
    return kv_cache


def check_norm_and_rope(kernels, half_head_dim, is_layer_norm):
    """The queries are compared in place, and the keys through the attention output."""
    config = AttentionConfig(2, 1, 2 * half_head_dim, 2, 0, 0.01)
    query_features = 2 * config.head_dim
    metadata = create_metadata([30], [30])

    def compute_attention(backend, x, weight, bias, cos_sin, qk_norm_weights):
        qkv = torch.empty_like(x)
        kv_cache = allocate_kv_cache(backend, config, metadata, torch.float32)
        backend.apply_norm(x, weight, bias, 1e-5, qkv)
        slot_mapping = backend.prepare_slot_mapping(list_slots(metadata))
        backend.write_kv_cache(qkv, config, slot_mapping, kv_cache, RopeInputs(cos_sin, qk_norm_weights, 1e-5))
        prepared = backend.prepare_attention(metadata, config, kv_cache)
        backend.compute_paged_attention(qkv, config, prepared, kv_cache, True, None, x[:, :query_features])
        return torch.cat([qkv[:, :query_features], x[:, :query_features]])

    x = torch.randn(30, 2 * query_features) + 2
    weight, bias = torch.randn(2, 2 * query_features)
    if is_layer_norm:
        tensors = x, weight, bias, torch.randn(30, config.head_dim - 2), None
    else:
        tensors = x, weight, None, torch.randn(30, config.head_dim), torch.randn(2, config.head_dim)
    torch.testing.assert_close(*run_with_reference(kernels, compute_attention, *tensors), rtol=1e-5, atol=1e-5)


def compute_attention(backend, config, metadata, causal, kv_cache_dtype, kv, queries, position_bias=None):
    kv_cache = allocate_kv_cache(backend, config, metadata, kv_cache_dtype)
    activation_dtype = backend.activation_dtype
    backend.write_kv_cache(
        kv.to(activation_dtype), config, backend.prepare_slot_mapping(list_slots(metadata)), kv_cache
    )
    qkv = torch.cat([queries, kv[:1].expand(len(queries), -1)], dim=1).to(activation_dtype)
    out = torch.full_like(queries, torch.nan, dtype=activation_dtype)
    prepared = backend.prepare_attention(metadata, config, kv_cache)
    backend.compute_paged_attention(qkv, config, prepared, kv_cache, causal, position_bias, out)
    return out.float()


def create_attention_inputs(kernels, config, metadata):
    """Return keys and values for each slot, and queries. They are exact in the back end's activation dtype."""
    kv = torch.randn(len(list_slots(metadata)), 2 * config.num_kv_heads * config.head_dim)
    queries = torch.randn(int(metadata.query_lens.sum()), config.num_heads * config.head_dim)
    return kv.to(kernels.activation_dtype).float(), queries.to(kernels.activation_dtype).float()


def check_attention(kernels, config, causal, kv_cache_dtype, tolerance, segment_count=13):
    query_lens = [2, 1, 16, 1, 120, 3, 65, 1, 1, 2, 1, 5, 7][:segment_count]
    seq_lens = [150, 1, 16, 17, 150, 64, 65, 7, 33, 2, 90, 5, 48][:segment_count]
    metadata = create_metadata(query_lens, seq_lens)
    kv, queries = create_attention_inputs(kernels, config, metadata)

    def compute_output(backend, *tensors):
        return compute_attention(backend, config, metadata, causal, kv_cache_dtype, *tensors)

    for position_bias in (None, torch.randn(config.num_heads, 301)):
        outputs = run_with_reference(kernels, compute_output, kv, queries, position_bias)
        torch.testing.assert_close(*outputs, rtol=tolerance, atol=tolerance)


def check_shared_prefix_attention(kernels, config, kv_cache_dtype, tolerance, sequence_count=15):
    """Return the outputs with the shared prefix declared, and without. One sequence has draft tokens."""
    query_lens = [3 if index == 5 else 1 for index in range(sequence_count)]
    metadata = create_metadata(
        query_lens, [150 + 7 * (index % 9) for index in range(sequence_count)], shared_length=144
    )
    metadata.shared_prefix_lens[2] = 80
    metadata.shared_prefix_lens[9] = 0
    tensors = create_attention_inputs(kernels, config, metadata)

    def compute_output(backend, *tensors):
        return compute_attention(backend, config, metadata, True, kv_cache_dtype, *tensors)

    shared_output, expected = run_with_reference(kernels, compute_output, *tensors)
    torch.testing.assert_close(shared_output, expected, rtol=tolerance, atol=tolerance)
    metadata.shared_prefix_lens[:] = 0
    return shared_output, compute_output(kernels, *(tensor.to(kernels.device) for tensor in tensors)).cpu()


def check_sampling(kernels, vocab_size, row_stride=1):
    settings = product((0.5, 2.0), (0, 1, 40, 10**6), (0.0, 0.7, 1.0), (0.0, 0.2, 1.0), (1, 2))
    rows = [SamplingRow(*values, seed=values[1] + values[4] * 2**50) for values in settings]
    params = np.array([SamplingRow(), *rows[::row_stride]], np.float64)
    logits = 3 * torch.randn(len(params), vocab_size)
    logits[:, 2] = -torch.inf
    token_ids = torch.randperm(vocab_size).expand_as(logits) + 1000
    unfiltered = np.array([SamplingRow(0.8, seed=row) for row in range(3)], np.float64)

    for row_params, row_token_ids in ((params, None), (None, None), (unfiltered, token_ids[:3])):

        def sample_rows(backend, logits, token_ids, params=row_params):
            return torch.stack(backend.sample_top_k(logits, params, 6, token_ids))

        row_logits = logits if row_params is params else logits[:3]
        actual, expected = run_with_reference(kernels, sample_rows, row_logits, row_token_ids)
        assert torch.equal(actual[0], expected[0])
        torch.testing.assert_close(actual[1], expected[1], rtol=0, atol=1e-4)
    logsumexps = run_with_reference(kernels, lambda backend, logits: backend.compute_logsumexp(logits), logits)
    torch.testing.assert_close(*logsumexps, rtol=0, atol=2e-6)


def check_nan_logits_return_invalid_token(kernels):
    logits = torch.randn(8, 70)
    logits[:2] = torch.nan
    logits[2:4, 40] = torch.nan
    logits[4:6, 69] = torch.inf
    logits[6:] = -torch.inf
    params = np.array([SamplingRow(), SamplingRow(1.0, 5, 0.5, 0.1)] * 4, np.float64)
    for token_ids in run_with_reference(kernels, lambda backend, x: backend.sample_top_k(x, params, 1)[0], logits):
        assert token_ids.tolist() == [[-1]] * 8
