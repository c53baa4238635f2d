"""The tensor slices that each rank loads. The weight loader, the planner and checkpoint validation share them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from orchestrator.model.spec import Attention, Projection, Spec, Stack
from orchestrator.plan import TensorParallelRank

_LOAD_CHUNK_ELEMENTS = 1 << 20
QUANTIZATION_CHUNK_ELEMENTS = 1 << 17  # keeps the temporaries of CPU quantization in cache and the heap small
_ROW_ALIGNMENT = 64


class WeightSlice(NamedTuple):
    """A submatrix of a checkpoint's weight, in [out_features, in_features] order regardless of `transposed`."""

    module: str
    full_shape: tuple[int, int]
    rows: range
    columns: range
    transposed: bool = False  # the checkpoint stores [in_features, out_features]
    bias_name: str | None = None


WeightSlices = tuple[WeightSlice, ...]


class LinearSpec(NamedTuple):
    """One GEMM. Its `slices` are concatenated along out_features; if `gated`, they are the gate and up weights."""

    slices: WeightSlices
    activation: str = "none"
    gated: bool = False
    needs_fp32_range: bool = False  # its inputs may overflow float16

    @property
    def weight_row_count(self) -> int:
        return sum(len(weight_slice.rows) for weight_slice in self.slices)

    @property
    def out_features(self) -> int:
        return self.weight_row_count // 2 if self.gated else self.weight_row_count

    @property
    def in_features(self) -> int:
        return len(self.slices[0].columns)

    @property
    def element_count(self) -> int:
        return self.weight_row_count * self.in_features


class _AttentionSlices(NamedTuple):
    query: WeightSlices
    key: WeightSlices
    value: WeightSlices
    output: WeightSlices


def iterate_row_chunks(linear: LinearSpec, max_elements: int = _LOAD_CHUNK_ELEMENTS) -> Iterator[range]:
    """Yield the ranges of out_features in which `linear` is loaded, which bounds the temporary memory."""
    elements_per_output = 2 * linear.in_features if linear.gated else linear.in_features
    chunk_size = max(max_elements // elements_per_output // _ROW_ALIGNMENT, 1) * _ROW_ALIGNMENT
    out_features = linear.out_features
    for start in range(0, out_features, chunk_size):
        yield range(start, min(start + chunk_size, out_features))


def get_shard_range(size: int, tensor_rank: TensorParallelRank) -> range:
    """Return the rank's part of an axis of length `size`, aligned as far as that keeps the parts nearly equal."""
    if size >= 4 * _ROW_ALIGNMENT * tensor_rank.size:
        alignment = _ROW_ALIGNMENT
    elif size >= 4 * tensor_rank.size:
        alignment = 2
    else:
        alignment = 1
    aligned_units = _split_evenly(math.ceil(size / alignment), tensor_rank)
    return range(aligned_units.start * alignment, min(aligned_units.stop * alignment, size))


def get_query_head_range(spec: Spec, tensor_rank: TensorParallelRank) -> range:
    return _split_evenly(spec.heads, tensor_rank)


def get_kv_head_range(spec: Spec, tensor_rank: TensorParallelRank) -> range:
    """Return the KV heads that the rank's query heads attend to. Adjacent ranks may both load one."""
    query_heads = get_query_head_range(spec, tensor_rank)
    num_queries_per_kv = spec.heads // spec.kv_heads
    return range(query_heads[0] // num_queries_per_kv, query_heads[-1] // num_queries_per_kv + 1)


def get_vocab_linears(
    spec: Spec, tensor_rank: TensorParallelRank, is_first_stage: bool, is_last_stage: bool
) -> dict[str, LinearSpec]:
    """Return the stage's vocabulary-parallel embedding and LM head, by module. A tied pair is one entry."""

    def shard_vocabulary(module: str, bias_name: str | None) -> LinearSpec:
        full_shape = (spec.vocabulary, spec.embedding_size)
        rows = get_shard_range(spec.vocabulary, tensor_rank)
        return LinearSpec((WeightSlice(module, full_shape, rows, range(spec.embedding_size), bias_name=bias_name),))

    head = spec.head
    linears = {}
    if is_first_stage or (is_last_stage and head.tied):
        linears[spec.embedding] = shard_vocabulary(spec.embedding, head.bias if head.tied else None)
    if is_last_stage and head.kind == "vocabulary" and not head.tied:
        linears[head.module] = shard_vocabulary(head.module, head.bias)
    return linears


def get_replicated_linears(spec: Spec, is_first_stage: bool, is_last_stage: bool) -> dict[str, LinearSpec]:
    """Return the linears outside the transformer layers, which every rank of the stage loads unsharded."""
    head = spec.head
    linears = {}
    if is_first_stage and spec.widening:
        project_in_module, _ = spec.widening
        linears["project_in"] = LinearSpec(_make_full_slice(project_in_module, spec.hidden, spec.embedding_size, None))
    if is_last_stage and head.dense:
        bias_name = f"{head.dense}.bias" if head.dense_bias else None
        dense_slices = _make_full_slice(head.dense, spec.embedding_size, spec.hidden, bias_name)
        linears["dense"] = LinearSpec(dense_slices, head.activation)
    if is_last_stage and head.kind == "labels":
        linears["labels"] = LinearSpec(_make_full_slice(head.module, head.labels, spec.embedding_size, head.bias))
    return linears


def get_replicated_tensor_shapes(spec: Spec, is_first_stage: bool, is_last_stage: bool) -> dict[str, tuple[int, ...]]:
    """Return the shapes of the stage's norms, position embeddings and token type embeddings outside the layers."""
    shapes: dict[str, tuple[int, ...]] = {}
    norm_modules = []
    if is_first_stage:
        for stack in spec.stacks:
            if stack.positions and spec.context:
                shapes[f"{stack.positions.module}.weight"] = (spec.context + stack.positions.offset, spec.hidden)
            if stack.token_types:
                token_type_module, type_count = stack.token_types
                shapes[f"{token_type_module}.weight"] = (type_count, spec.hidden)
            norm_modules.append(stack.first_norm)
    if is_last_stage:
        norm_modules += [stack.final_norm for stack in spec.stacks]
        norm_modules.append(spec.head.norm)
    return shapes | _get_norm_shapes(spec, filter(None, norm_modules))


def get_layer_linears(
    spec: Spec, stack: Stack, layer_index: int, tensor_rank: TensorParallelRank
) -> dict[str, LinearSpec]:
    """Return the rank's GEMMs of one transformer layer, by role."""
    sharder = _LayerSharder(spec, stack.get_layer_name(layer_index), tensor_rank)
    attention = sharder.shard_attention(stack.attention)
    linears = {
        "qkv": LinearSpec(attention.query + attention.key + attention.value),
        "output": LinearSpec(attention.output),
    }
    if stack.cross:
        cross_attention = sharder.shard_attention(stack.cross)
        linears["cross_query"] = LinearSpec(cross_attention.query)
        linears["cross_kv"] = LinearSpec(cross_attention.key + cross_attention.value)
        linears["cross_output"] = LinearSpec(cross_attention.output)

    mlp = stack.feed_forward
    local_range = get_shard_range(spec.inner, tensor_rank)
    up_slices = sharder.shard_column_parallel(mlp.up, spec.inner, local_range)
    gate_slices = sharder.shard_column_parallel(mlp.gate, spec.inner, local_range) if mlp.gate else ()
    down_slices = sharder.shard_row_parallel(mlp.down, spec.inner, local_range)
    linears["up"] = LinearSpec(gate_slices + up_slices, spec.activation, gated=mlp.gate is not None)
    linears["down"] = LinearSpec(down_slices, needs_fp32_range=spec.wide_inner)
    return linears


def iterate_layer_linears(spec: Spec) -> Iterator[LinearSpec]:
    """Yield the unsharded GEMMs of all transformer layers."""
    for stack in spec.stacks:
        for layer_index in range(stack.layers):
            yield from get_layer_linears(spec, stack, layer_index, TensorParallelRank()).values()


def get_layer_norm_modules(stack: Stack, layer_index: int) -> dict[str, str]:
    """Return the norm module of each sublayer of one transformer layer, by role."""
    layer_name = stack.get_layer_name(layer_index)
    sublayers = {"attention": stack.attention, "cross": stack.cross, "feed_forward": stack.feed_forward}
    return {role: f"{layer_name}.{sublayer.norm}" for role, sublayer in sublayers.items() if sublayer}


def get_qk_norm_weight_names(stack: Stack, layer_index: int) -> list[str]:
    """Return the weight names of the query norm and the key norm, or an empty list without QK norm."""
    return [f"{stack.get_layer_name(layer_index)}.{module}.weight" for module in stack.attention.head_norms or ()]


def get_tensor_shapes(spec: Spec) -> dict[str, tuple[int, ...]]:
    """Return the stored shape of every tensor of the unsharded model."""
    shapes = get_replicated_tensor_shapes(spec, is_first_stage=True, is_last_stage=True)
    linears = [
        *get_vocab_linears(spec, TensorParallelRank(), is_first_stage=True, is_last_stage=True).values(),
        *get_replicated_linears(spec, is_first_stage=True, is_last_stage=True).values(),
        *iterate_layer_linears(spec),
    ]
    for linear in linears:
        for weight_slice in linear.slices:
            full_shape = weight_slice.full_shape
            shapes[f"{weight_slice.module}.weight"] = full_shape[::-1] if weight_slice.transposed else full_shape
            if weight_slice.bias_name:
                shapes[weight_slice.bias_name] = full_shape[:1]
    for stack in spec.stacks:
        for layer_index in range(stack.layers):
            shapes |= _get_norm_shapes(spec, get_layer_norm_modules(stack, layer_index).values())
            shapes |= dict.fromkeys(get_qk_norm_weight_names(stack, layer_index), (spec.head_dim,))
        if stack.relative_bias:
            shapes[f"{stack.relative_bias.module}.weight"] = (stack.relative_bias.buckets, spec.heads)
    return shapes


def count_parameters(spec: Spec) -> int:
    if spec.external_sizes:
        return spec.external_sizes.parameter_count
    return sum(math.prod(shape) for shape in get_tensor_shapes(spec).values())


class _LayerSharder(NamedTuple):
    """Shards the projections of one layer. "Column-parallel" and "row-parallel" are Megatron's terms."""

    spec: Spec
    layer_name: str
    tensor_rank: TensorParallelRank

    def shard_column_parallel(self, projection: Projection, out_features: int, local_range: range) -> WeightSlices:
        """Return the slices for `local_range` of the projection's `out_features`: one per head if it is interleaved."""
        fused_index, fused_count = projection.fused
        module = f"{self.layer_name}.{projection.module}"
        full_shape = (fused_count * out_features, self.spec.hidden)
        bias_name = f"{module}.bias" if projection.bias else None
        # The stored rows are [groups, fused_count, group_size].
        group_size = self.spec.head_dim if projection.by_head else out_features
        slice_size = self.spec.head_dim if projection.by_head else len(local_range)
        slices = []
        for output_index in local_range[::slice_size]:
            group_index, offset = divmod(output_index, group_size)
            start = (group_index * fused_count + fused_index) * group_size + offset
            rows = range(start, start + slice_size)
            columns = range(self.spec.hidden)
            slices.append(WeightSlice(module, full_shape, rows, columns, projection.transposed, bias_name))
        return tuple(slices)

    def shard_row_parallel(self, projection: Projection, in_features: int, local_range: range) -> WeightSlices:
        """Return the slice for `local_range` of `in_features`. Outputs are all-reduced, so only rank 0 has the bias."""
        module = f"{self.layer_name}.{projection.module}"
        full_shape = (self.spec.hidden, in_features)
        bias_name = f"{module}.bias" if projection.bias and self.tensor_rank.rank == 0 else None
        rows = range(self.spec.hidden)
        return (WeightSlice(module, full_shape, rows, local_range, projection.transposed, bias_name),)

    def shard_attention(self, attention: Attention) -> _AttentionSlices:
        head_dim = self.spec.head_dim
        query_heads = get_query_head_range(self.spec, self.tensor_rank)
        kv_heads = get_kv_head_range(self.spec, self.tensor_rank)
        query_range = range(query_heads.start * head_dim, query_heads.stop * head_dim)
        kv_range = range(kv_heads.start * head_dim, kv_heads.stop * head_dim)
        query_size = self.spec.heads * head_dim
        kv_size = self.spec.kv_heads * head_dim
        return _AttentionSlices(
            query=self.shard_column_parallel(attention.query, query_size, query_range),
            key=self.shard_column_parallel(attention.key, kv_size, kv_range),
            value=self.shard_column_parallel(attention.value, kv_size, kv_range),
            output=self.shard_row_parallel(attention.output, query_size, query_range),
        )


def _split_evenly(count: int, tensor_rank: TensorParallelRank) -> range:
    return range(count * tensor_rank.rank // tensor_rank.size, count * (tensor_rank.rank + 1) // tensor_rank.size)


def _make_full_slice(module: str, out_features: int, in_features: int, bias_name: str | None) -> WeightSlices:
    full_shape = (out_features, in_features)
    return (WeightSlice(module, full_shape, range(out_features), range(in_features), bias_name=bias_name),)


def _get_norm_shapes(spec: Spec, modules: Iterable[str]) -> dict[str, tuple[int, ...]]:
    parameter_names = ("weight", "bias") if spec.layer_norm else ("weight",)
    return {f"{module}.{name}": (spec.hidden,) for module in modules for name in parameter_names}
