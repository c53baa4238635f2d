"""The memory model: a rank's bytes of weights, KV cache and activations, and its budget."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from orchestrator.forward_batch import MAX_CAPTURE_TOKENS, PREFETCH_BUFFER_BYTES
from orchestrator.model import buffer_shapes, sharding
from orchestrator.model.formats.lazy_tensors import ITEM_SIZES
from orchestrator.plan import Arrangement, SchedulerConfig, TensorParallelRank
from orchestrator.planners.inputs import PlanningInputs
from orchestrator.planners.shard_sizes import PANEL_ROWS, compute_shard_sizes

ScalarOrArray = Any
"""A number, or a NumPy array of numbers when many splits are evaluated at once."""

LayerCounts = Sequence[ScalarOrArray]
"""The number of layers of each stack."""

_FLOAT32_BYTES = 4
_SCHEDULER_BYTES_PER_TOKEN = 64  # in the requests' token lists and the persistent batch
_MMAP_OVERHEAD_BYTES = 4 << 20  # the kernel maps neighboring pages on a page fault
_QUANTIZATION_BYTES_PER_ELEMENT = 32  # temporaries of the chunk being quantized
_KERNEL_GRAPH_BYTES_PER_LAYER = 3000  # one layer's captured CPU kernel calls
_CUDA_GRAPH_POOL_BYTES = 64 << 20  # apart from the temporaries of a step
_CUBLAS_WORKSPACE_BYTES = 3 * (33 << 20)  # one for each stream that has run a GEMM
_SELF_CHECK_BYTES = 256 << 20  # test data, and the buffer that flushes the L2 cache
_BLOCK_ID_BYTES = 4
_HOST_RUNTIME_BYTES = 200 << 20  # the interpreter and libraries of an idle rank


class RankMemory:
    """The memory model of one rank of a replica, as a function of its layer counts and the scheduler config."""

    def __init__(
        self, inputs: PlanningInputs, arrangement: Arrangement, rank: int, thread_count: int, budget_bytes: int
    ) -> None:
        spec = inputs.spec
        self.inputs = inputs
        self.arrangement = arrangement
        self.rank = rank
        self.thread_count = thread_count
        self.stage = rank // arrangement.tensor
        self.tensor_rank = TensorParallelRank(rank % arrangement.tensor, arrangement.tensor)
        self.is_first_stage = self.stage == 0
        self.is_last_stage = self.stage == arrangement.stages - 1
        self.is_scheduler_rank = rank == arrangement.scheduler_rank
        self.usable_bytes = int(budget_bytes / (1 + inputs.headroom))
        self.sizes = compute_shard_sizes(spec, self.tensor_rank, inputs.dtype == "int8", inputs.group_size)
        vocab_linears = sharding.get_vocab_linears(spec, self.tensor_rank, self.is_first_stage, self.is_last_stage)
        self.vocab_modules = list(vocab_linears)
        replicated_linears = sharding.get_replicated_linears(spec, self.is_first_stage, self.is_last_stage)
        self.replicated_matrix_elements = sum(linear.element_count for linear in replicated_linears.values())
        replicated_shapes = sharding.get_replicated_tensor_shapes(spec, self.is_first_stage, self.is_last_stage)
        self._replicated_vector_elements = sum(map(math.prod, replicated_shapes.values()))

    def count_layer_matrix_elements(self, stack_index: int, layer_index: int) -> int:
        return self.sizes.layer_matrix_elements[stack_index]

    def count_sharded_matrix_bytes(self, layer_counts: LayerCounts) -> ScalarOrArray:
        """Count the matrices that can be offloaded: those of the layers, the embedding and the vocabulary head."""
        layer_elements = _sum_over_layers(layer_counts, self.sizes.layer_matrix_elements)
        vocab_elements = len(self.vocab_modules) * self.sizes.vocab_matrix_elements
        return layer_elements * self.inputs.weight_itemsize + vocab_elements * self.inputs.vocab_itemsize

    def count_weight_bytes(self, layer_counts: LayerCounts) -> ScalarOrArray:
        """Count all weights, with none offloaded."""
        vocab_elements = len(self.vocab_modules) * self.sizes.vocab_matrix_elements
        vocab_bias_elements = vocab_elements // self.inputs.spec.embedding_size
        vector_elements = _sum_over_layers(layer_counts, self.sizes.layer_vector_elements)
        vector_elements += vocab_bias_elements + self._replicated_vector_elements
        replicated_bytes = self.replicated_matrix_elements * self.inputs.float_itemsize
        return self.count_sharded_matrix_bytes(layer_counts) + replicated_bytes + _FLOAT32_BYTES * vector_elements

    def count_pruned_argmax_bytes(self) -> int:
        """Count the int8 copy of the head that the pruned argmax adds."""
        if not self.is_last_stage:
            return 0
        int8_sizes = compute_shard_sizes(self.inputs.spec, self.tensor_rank, is_quantized=True, group_size=None)
        return int8_sizes.vocab_matrix_elements + self._count_quantization_bytes()

    def count_kv_cache_bytes(self, layer_counts: LayerCounts, config: SchedulerConfig) -> ScalarOrArray:
        spec = self.inputs.spec
        element_count = 0
        for stack, layer_count in zip(spec.stacks, layer_counts, strict=True):
            is_quantized = self.inputs.kv_cache_quantization is not None
            layer_shape = buffer_shapes.get_kv_cache_shape(spec, self.tensor_rank, config, stack, 1, is_quantized)
            layer_elements = math.prod(layer_shape)
            # The layers of a bidirectional stack reuse one layer's cache.
            cached_layer_count = layer_count if stack.causal else np.minimum(layer_count, 1)
            element_count = element_count + layer_elements * cached_layer_count
        return element_count * self.inputs.kv_cache_itemsize

    def count_activation_bytes(
        self, config: SchedulerConfig, kv_cache_bytes: ScalarOrArray, is_offloading: bool
    ) -> ScalarOrArray:
        """Count everything but weights and KV cache: activations, logits, messages, staging and runtime overhead."""
        inputs = self.inputs
        buffer_elements = self._count_output_elements(config) + self._count_communication_elements(config)
        buffer_bytes = self._count_forward_bytes(config) + _FLOAT32_BYTES * buffer_elements
        if not inputs.is_cpu:
            return buffer_bytes + self._count_gpu_overhead_bytes(config, is_offloading) + inputs.device.runtime_bytes

        working_bytes = buffer_bytes + self._count_bookkeeping_bytes(config)
        if inputs.dtype == "int8":
            working_bytes += self._count_quantization_bytes()  # the allocator does not return them to the system
        staging_bytes: ScalarOrArray = self._count_staging_bytes()
        if not is_offloading:
            # Loading ends before the KV cache and activations are paged in, so only the difference adds to the peak.
            staging_bytes = np.maximum(staging_bytes - working_bytes - kv_cache_bytes, 0)
        return working_bytes + staging_bytes + inputs.device.runtime_bytes

    def count_excess_bytes(
        self, layer_counts: LayerCounts, config: SchedulerConfig, is_offloading: bool = False
    ) -> ScalarOrArray:
        """Return the rank's bytes, with all weights resident, minus `usable_bytes`.

        `is_offloading` adds the buffers that offloading needs, and does not subtract any weights.
        """
        kv_cache_bytes = self.count_kv_cache_bytes(layer_counts, config)
        activation_bytes = self.count_activation_bytes(config, kv_cache_bytes, is_offloading)
        return self.count_weight_bytes(layer_counts) + kv_cache_bytes + activation_bytes - self.usable_bytes

    def _count_forward_bytes(self, config: SchedulerConfig) -> int:
        """Count the forward pass's activation buffers and temporaries."""
        inputs = self.inputs
        spec = inputs.spec
        shapes = buffer_shapes.get_activation_shapes(spec, self.tensor_rank, config)
        narrow_shapes = shapes.normalized_states, shapes.qkv, shapes.attention_output, shapes.mlp_intermediate
        float32_count = sum(map(math.prod, (shapes.decoder_states, shapes.encoder_states, shapes.encoder_output)))
        if self.is_first_stage:
            float32_count += 2 * math.prod(shapes.normalized_states)  # gathered embeddings
        if self.is_last_stage:
            float32_count += config.max_num_seqs * spec.hidden  # the head's input
        if inputs.is_cpu and inputs.dtype in ("bfloat16", "int8"):
            float32_count += math.prod(shapes.mlp_intermediate) // 2  # a GEMM's downcast input
        float32_count += self.thread_count * (spec.vocabulary + 8 * config.max_model_len)  # kernel workspaces
        for stack in spec.stacks:
            if stack.relative_bias or stack.alibi:
                float32_count += 2 * config.max_model_len * spec.heads
        return _FLOAT32_BYTES * float32_count + inputs.activation_itemsize * sum(map(math.prod, narrow_shapes))

    def _count_communication_elements(self, config: SchedulerConfig) -> int:
        """Count the pipeline messages in flight and the all-reduce buffers, in float32 elements."""
        spec = self.inputs.spec
        element_count = 0
        if self.arrangement.stages > 1:
            message_tokens = config.max_num_batched_tokens + 2 * config.max_num_encoder_tokens
            element_count += self.arrangement.steps_in_flight * message_tokens * spec.hidden
        if self.arrangement.tensor > 1:
            element_count += math.prod(buffer_shapes.get_all_reduce_shape(spec, self.arrangement.tensor, config))
        return element_count

    def _count_output_elements(self, config: SchedulerConfig) -> int:
        """Count the logits and the pooled outputs, in float32 elements."""
        spec = self.inputs.spec
        workload = self.inputs.workload
        element_count = 0
        if self.is_last_stage and spec.head.kind != "none":
            element_count = math.prod(buffer_shapes.get_logits_shape(spec, config))
            if self.inputs.is_cpu and not self.is_scheduler_rank:  # it touches only its columns of shared memory
                element_count //= self.arrangement.tensor
        if self.is_scheduler_rank and workload.task in ("forward", "embed"):
            # Three copies: gathered, concatenated and serialized.
            element_count += 3 * (workload.max_sequences_per_request + config.max_num_seqs) * spec.output_size
        return element_count

    def _count_bookkeeping_bytes(self, config: SchedulerConfig) -> int:
        """Count the scheduler's token lists and the captured kernel graphs."""
        workload = self.inputs.workload
        sequence_count = config.max_num_seqs if workload.is_generation else config.max_num_requests
        graph_count = min(sequence_count + config.max_num_draft_tokens, MAX_CAPTURE_TOKENS)
        layers_per_stage = self.inputs.spec.num_layers // self.arrangement.stages
        byte_count = layers_per_stage * graph_count * _KERNEL_GRAPH_BYTES_PER_LAYER
        if self.is_scheduler_rank:
            mean_length = workload.mean_encoder_tokens + workload.mean_prompt_tokens + workload.mean_max_new_tokens
            token_count = 2 * sequence_count * self.arrangement.steps_in_flight * mean_length
            byte_count += int(token_count * _SCHEDULER_BYTES_PER_TOKEN)
        return byte_count

    def _count_gpu_overhead_bytes(self, config: SchedulerConfig, is_offloading: bool) -> int:
        """Count library workspaces, the CUDA graphs' pool and inputs, temporaries, and the weight prefetch buffers."""
        spec = self.inputs.spec
        shapes = buffer_shapes.get_activation_shapes(spec, self.tensor_rank, config)
        # A gated GEMM's product is twice the intermediate. The allocator keeps one for each power of two of tokens.
        product_bytes = 2 * 2 * math.prod(shapes.mlp_intermediate) * self.inputs.activation_itemsize
        table_bytes = len(spec.stacks) * buffer_shapes.GRAPH_BLOCK_TABLE_ENTRIES * _BLOCK_ID_BYTES
        prefetch_bytes = 2 * PREFETCH_BUFFER_BYTES if is_offloading else 0
        fixed_bytes = _CUDA_GRAPH_POOL_BYTES + _CUBLAS_WORKSPACE_BYTES + _SELF_CHECK_BYTES
        return fixed_bytes + product_bytes + table_bytes + prefetch_bytes

    def _count_quantization_bytes(self) -> int:
        chunk_elements = max(sharding.QUANTIZATION_CHUNK_ELEMENTS, PANEL_ROWS * self.inputs.spec.inner)
        return _QUANTIZATION_BYTES_PER_ELEMENT * min(chunk_elements, self.sizes.max_chunk_elements)

    def _count_staging_bytes(self) -> int:
        """Count the mapped file range and the copies that reading one chunk of weights needs."""
        stored_itemsize = ITEM_SIZES[self.inputs.spec.stored_dtype]
        mapped_bytes = self.sizes.max_mapped_elements * stored_itemsize
        chunk_bytes = self.sizes.max_chunk_elements * self.inputs.float_itemsize
        copy_count = 1 if stored_itemsize == self.inputs.float_itemsize else 2  # packed, and converted
        return mapped_bytes + min(mapped_bytes, _MMAP_OVERHEAD_BYTES) + copy_count * chunk_bytes


def _sum_over_layers(layer_counts: LayerCounts, elements_per_layer: Sequence[int]) -> ScalarOrArray:
    return sum(count * elements for count, elements in zip(layer_counts, elements_per_layer, strict=True))


def compute_rank_budgets(inputs: PlanningInputs, world_size: int) -> tuple[int, ...]:
    """Return each rank's memory budget in bytes: the user's, or else its part of the free memory."""
    budget = inputs.memory_budget
    if budget is None:
        return _divide_free_memory(inputs, world_size)
    rank_budgets = budget if isinstance(budget, tuple) else (budget,) * world_size
    if not inputs.clamp_to_free_memory:
        return rank_budgets
    scale = min(sum(_divide_free_memory(inputs, world_size)) / sum(rank_budgets), 1)
    return tuple(int(rank_budget * scale) for rank_budget in rank_budgets)


def _divide_free_memory(inputs: PlanningInputs, world_size: int) -> tuple[int, ...]:
    if inputs.is_cpu:
        return (max(inputs.free_bytes[0] // world_size - _HOST_RUNTIME_BYTES, 0),) * world_size
    gpu_count = len(inputs.free_bytes)
    rank_budgets = []
    for rank in range(world_size):
        gpu_index = rank % gpu_count
        ranks_on_gpu = range(gpu_index, world_size, gpu_count)
        rank_budgets.append(inputs.free_bytes[gpu_index] // len(ranks_on_gpu))
    return tuple(rank_budgets)
