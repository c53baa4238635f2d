"""The memory model of a rank of the transformers or DeepSpeed engine."""

from __future__ import annotations

import math

from orchestrator.forward_batch import KV_BLOCK_SIZE
from orchestrator.plan import Arrangement, SchedulerConfig
from orchestrator.planners.inputs import PlanningInputs
from orchestrator.planners.memory import LayerCounts, RankMemory, ScalarOrArray

_FLOAT32_BYTES = 4
_LOGITS_COPY_COUNT = 2  # the model's output, and its float32 copy for sampling or pooling


class ExternalRankMemory(RankMemory):
    """Weights are counted from `Spec.external_sizes`. They have the job's dtype, and are not padded."""

    def __init__(
        self, inputs: PlanningInputs, arrangement: Arrangement, rank: int, thread_count: int, budget_bytes: int
    ) -> None:
        super().__init__(inputs, arrangement, rank, thread_count, budget_bytes)
        spec = inputs.spec
        assert spec.external_sizes is not None
        self._model_sizes = spec.external_sizes
        self._layer_parameter_counts = self._model_sizes.count_local_layer_parameters(arrangement.tensor)
        self.sizes = self.sizes._replace(
            layer_matrix_elements=(sum(self._layer_parameter_counts) // spec.num_layers,),
            vocab_matrix_elements=self._model_sizes.embedding_parameter_count,
        )
        if arrangement.stages > 1:
            self.vocab_modules = []  # a tied head has no weights of its own to offload from the last stage
        elif spec.head.kind == "vocabulary" and not spec.head.module:
            self.vocab_modules = []  # the model reads the embedding matrix without calling a module that could fetch it

    def count_layer_matrix_elements(self, stack_index: int, layer_index: int) -> int:
        return self._layer_parameter_counts[layer_index]

    def count_sharded_matrix_bytes(self, layer_counts: LayerCounts) -> ScalarOrArray:
        vocab_elements = len(self.vocab_modules) * self.sizes.vocab_matrix_elements
        return (self._count_stage_parameters(layer_counts) + vocab_elements) * self.inputs.weight_itemsize

    def count_weight_bytes(self, layer_counts: LayerCounts) -> ScalarOrArray:
        parameter_count = self._count_stage_parameters(layer_counts) + self._count_outer_parameters()
        return parameter_count * self.inputs.weight_itemsize

    def count_kv_cache_bytes(self, layer_counts: LayerCounts, config: SchedulerConfig) -> ScalarOrArray:
        if not self.inputs.workload.is_generation:
            return 0
        kv_elements = config.num_kv_blocks * KV_BLOCK_SIZE * self._model_sizes.kv_elements_per_token
        local_kv_elements = kv_elements / min(self.arrangement.tensor, self.inputs.spec.kv_heads)
        state_elements = config.max_num_seqs * self._model_sizes.state_elements_per_sequence
        return layer_counts[0] * (local_kv_elements * self.inputs.weight_itemsize + state_elements * _FLOAT32_BYTES)

    def count_activation_bytes(
        self, config: SchedulerConfig, kv_cache_bytes: ScalarOrArray, is_offloading: bool
    ) -> ScalarOrArray:
        inputs = self.inputs
        token_count = config.max_num_batched_tokens
        byte_count = token_count * self._model_sizes.activation_elements_per_token * inputs.weight_itemsize
        byte_count += self._count_communication_elements(config) * inputs.weight_itemsize
        # Sequential stages run in one process, which returns the logits to the first stage's device.
        if self.is_last_stage or (self.is_first_stage and self.arrangement.steps_in_flight == 1):
            logits_row_count = config.max_num_seqs if inputs.workload.is_generation else token_count
            byte_count += _LOGITS_COPY_COUNT * logits_row_count * inputs.spec.output_size * _FLOAT32_BYTES
        if is_offloading:
            byte_count += self._count_max_streamed_parameters() * inputs.weight_itemsize
        return byte_count + inputs.device.runtime_bytes

    def _count_stage_parameters(self, layer_counts: LayerCounts) -> ScalarOrArray:
        return self._model_sizes.count_stage_parameters(
            layer_counts[0], self.is_first_stage, self.is_last_stage, self.arrangement.tensor
        )

    def _count_outer_parameters(self) -> int:
        """Count the parameters that this rank holds outside the layers."""
        sizes = self._model_sizes
        head = self.inputs.spec.head
        if self.arrangement.tensor > 1 and head.kind == "vocabulary" and head.module == "lm_head":
            # DeepSpeed shards a copy of the head. A tied embedding keeps the original.
            local_head_parameter_count = math.ceil(sizes.embedding_parameter_count / self.arrangement.tensor)
            freed_parameter_count = 0 if head.tied else sizes.embedding_parameter_count
            return sizes.outer_parameter_count + local_head_parameter_count - freed_parameter_count
        if self.arrangement.steps_in_flight > 1:  # each stage of a traced pipeline loads them all
            return sizes.outer_parameter_count
        input_parameter_count = sizes.input_parameter_count if self.is_first_stage else 0
        output_parameter_count = sizes.output_parameter_count if self.is_last_stage else 0
        return input_parameter_count + output_parameter_count

    def _count_max_streamed_parameters(self) -> int:
        """Count the largest offloaded module, whose weights are in memory while it runs."""
        max_layer_parameter_count = max(self._layer_parameter_counts)
        if self.inputs.is_cpu or not self.vocab_modules:
            # A CPU maps a vocabulary matrix from its file, so its pages can be reclaimed.
            return max_layer_parameter_count
        return max(max_layer_parameter_count, self.sizes.vocab_matrix_elements)
