"""A model runner that replays CUDA graphs for the steps whose time would otherwise go to launching kernels.

A graph has fixed shapes and addresses. So a step, decode or mixed, is padded to one of a few sizes, and its inputs are
copied to persistent buffers. A shape is captured when it recurs, and its graph is compared once with the eager step.
"""

from __future__ import annotations

import logging
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import triton
from torch import Tensor

from orchestrator.forward_batch import AttentionMetadata, IndexArray, StackInputs
from orchestrator.kernels.cuda.attention_candidates import DeviceTiles, get_tile_sizes
from orchestrator.kernels.cuda.attention_tiles import TileColumn, TilePlan, plan_tiles
from orchestrator.kernels.cuda.backend import CudaKernels
from orchestrator.kernels.cuda.device import stage_array
from orchestrator.kernels.interface import PreparedInputs
from orchestrator.model.buffer_shapes import GRAPH_BLOCK_TABLE_ENTRIES
from orchestrator.model.loader.weight_loader import WeightLoader
from orchestrator.model.model_runner import ModelRunner
from orchestrator.model.spec import Spec
from orchestrator.model.transformer_layer import TensorGroup
from orchestrator.model.transformer_stack import TransformerStack
from orchestrator.plan import SchedulerConfig, Shard

_TOKEN_COUNTS = (1, 4, 16, 32, 48, 64, 96, *range(128, 512, 64), *range(512, 2048, 128), *range(2048, 4097, 256))
# Tokens times one layer's weights. Above this the GPU needs longer for a layer than the host does to launch it.
_MAX_GRAPH_WORK = 1.5e11
_EAGER_USES_BEFORE_CAPTURE = 2
_GRAPH_TOLERANCE = 1e-3
_TOKEN_FIELD_COUNT = 4  # token id, position, slot, token type
_logger = logging.getLogger(__name__)


class _TileCounts(NamedTuple):
    decode: int
    prefill: int
    kv_splits: int


class _GraphKey(NamedTuple):
    stack_id: int
    token_count: int
    has_token_types: bool
    tile_counts: tuple[_TileCounts, ...]  # of self-attention, and of any cross-attention


class _Graph(NamedTuple):
    inputs: PreparedInputs  # views of the persistent buffers
    replay: Callable[[], object]


class CudaGraphRunner(ModelRunner):
    kernels: CudaKernels

    def __init__(
        self,
        spec: Spec,
        shard: Shard,
        config: SchedulerConfig,
        loader: WeightLoader,
        kv_cache_dtype: torch.dtype,
        tensor_group: TensorGroup | None,
    ) -> None:
        super().__init__(spec, shard, config, loader, kv_cache_dtype, tensor_group)
        self.graphs: dict[_GraphKey, _Graph | None] = {}  # None for a shape that must run eagerly
        self._captured_graphs: list[torch.cuda.CUDAGraph] = []  # also rejected ones, which keep the shared pool alive
        self._use_counts: Counter[_GraphKey] = Counter()
        self._max_token_count = 0
        # A host-staged group's all-reduce waits for the device. Under the interpreter, a "replay" is an eager run.
        is_on_gpu = self.kernels.device.type == "cuda"
        is_capturable = not is_on_gpu or tensor_group is None or tensor_group.is_capturable
        tile_sizes = get_tile_sizes(self.stacks[-1].attention_config, self.stacks[-1].kv_cache)
        if self._agree_across_ranks(is_capturable and not shard.offloaded_modules, *tile_sizes):
            layer_weights = spec.hidden * (4 * spec.hidden + 3 * spec.inner) / shard.tensor_rank.size
            self._max_token_count = min(int(_MAX_GRAPH_WORK / layer_weights), _TOKEN_COUNTS[-1])
        padded_token_count = min(_TOKEN_COUNTS[-1], max(config.max_num_batched_tokens, config.max_num_encoder_tokens))
        # Each of two attentions has decode and prefill tiles, at most one for each token, padded to a power of two.
        entries_per_token = _TOKEN_FIELD_COUNT + 2 * 2 * 2 * len(TileColumn)
        self._index_buffer = self.kernels.allocate_tensor([padded_token_count * entries_per_token], torch.int64)
        table_entries = GRAPH_BLOCK_TABLE_ENTRIES if self._max_token_count else 0
        self._block_tables = self.kernels.allocate_tensor([len(spec.stacks), table_entries], torch.int32)
        self._memory_pool = torch.cuda.graph_pool_handle() if is_on_gpu else None
        self._capture_stream = torch.cuda.Stream() if is_on_gpu else None

    def _agree_across_ranks(self, condition: bool, *values: int) -> bool:
        """Return whether `condition` holds on all tensor ranks, and `values` are equal. They must capture together."""
        if self.tensor_group is None:
            return condition
        local = torch.tensor([[condition, *values]], dtype=torch.float32, device=self.kernels.device)
        gathered = self.tensor_group.all_gather(local)
        return bool((gathered == local).all()) and condition

    def _run_stack(
        self,
        stack: TransformerStack,
        inputs: StackInputs,
        cross_metadata: AttentionMetadata | None,
        states_buffer: Tensor,
        output_indices: Tensor | None,
        has_placeholders: bool,
    ) -> tuple[Tensor, Tensor]:
        run_eagerly = partial(
            super()._run_stack, stack, inputs, cross_metadata, states_buffer, output_indices, has_placeholders
        )
        token_count = len(inputs.token_ids)
        attentions = [inputs.attention_metadata, *([cross_metadata] if cross_metadata else [])]
        table_entries = max(len(metadata.block_tables) for metadata in attentions)
        if token_count > self._max_token_count or table_entries > GRAPH_BLOCK_TABLE_ENTRIES:
            return run_eagerly()
        tile_sizes = get_tile_sizes(stack.attention_config, stack.kv_cache)
        plans = [plan_tiles(metadata, tile_sizes) for metadata in attentions]
        padded_count = min(_TOKEN_COUNTS[bisect_left(_TOKEN_COUNTS, token_count)], states_buffer.shape[0])
        tile_counts = tuple(_pad_tile_counts(plan, padded_count) for plan in plans)
        key = _GraphKey(id(stack), padded_count, inputs.token_type_ids is not None, tile_counts)
        if key not in self.graphs:
            self._use_counts[key] += 1
            if self._use_counts[key] <= _EAGER_USES_BEFORE_CAPTURE:
                return run_eagerly()
            if not self._agree_across_ranks(self.kernels.is_capturable):
                self.graphs[key] = None
        if self.graphs.get(key, True) is None:
            return run_eagerly()

        self._copy_inputs(key, inputs, attentions, plans)
        graph = self.graphs.get(key)
        prepared = graph.inputs if graph else self._view_inputs(key, attentions)
        if has_placeholders:
            self._resolve_placeholders(prepared.token_ids)
        hidden_states = states_buffer[:token_count]
        if graph:
            graph.replay()
        else:
            run_layers = partial(self._run_layers, stack, prepared, states_buffer, None)
            replay = self._capture_and_check(key, run_layers, hidden_states)
            self.graphs[key] = _Graph(prepared, replay) if replay else None
        if output_indices is not None:
            hidden_states = hidden_states.index_select(0, output_indices)
        return hidden_states, prepared.token_ids[:token_count]

    def _copy_inputs(
        self, key: _GraphKey, inputs: StackInputs, attentions: list[AttentionMetadata], plans: list[TilePlan]
    ) -> None:
        """The index buffer holds the token fields, and then the decode and prefill tiles of each attention."""
        token_count = len(inputs.token_ids)
        token_fields = np.zeros((_TOKEN_FIELD_COUNT, key.token_count), np.int64)
        token_fields[:3, :token_count] = inputs.token_ids, inputs.positions, inputs.slot_mapping
        token_fields[2, token_count:] = -1
        if inputs.token_type_ids is not None:
            token_fields[3, :token_count] = inputs.token_type_ids
        parts = [token_fields.ravel()]
        for plan, counts in zip(plans, key.tile_counts, strict=True):
            parts += _pad_tiles(plan.decode_tiles, counts.decode)
            parts += _pad_tiles(plan.prefill_tiles, counts.prefill)
        self._copy_array(np.concatenate(parts), self._index_buffer)
        for metadata, block_tables in zip(attentions, self._block_tables, strict=False):
            self._copy_array(metadata.block_tables, block_tables)

    def _copy_array(self, array: np.ndarray, buffer: Tensor) -> None:
        buffer[: len(array)].copy_(stage_array(array, buffer.device), non_blocking=True)

    def _view_inputs(self, key: _GraphKey, attentions: list[AttentionMetadata]) -> PreparedInputs:
        tile_sizes = [
            count * len(TileColumn) for counts in key.tile_counts for count in (counts.decode, counts.prefill)
        ]
        sizes = [key.token_count] * _TOKEN_FIELD_COUNT + tile_sizes
        token_ids, positions, slot_mapping, token_type_ids, *flat_tiles = self._index_buffer[: sum(sizes)].split(sizes)
        tiles = (part.view(-1, len(TileColumn)) for part in flat_tiles)
        self_tiles, *cross_tiles = (
            DeviceTiles(next(tiles), next(tiles), counts.kv_splits, block_tables, metadata)
            for counts, block_tables, metadata in zip(key.tile_counts, self._block_tables, attentions, strict=False)
        )
        token_types = token_type_ids if key.has_token_types else None
        return PreparedInputs(
            token_ids, positions, token_types, slot_mapping, self_tiles, next(iter(cross_tiles), None)
        )

    def _capture_and_check(
        self, key: _GraphKey, run_layers: Callable[[], object], hidden_states: Tensor
    ) -> Callable[[], object] | None:
        """Run the step eagerly and from a new graph. Return the graph's replay function, if the results agree.

        A step can run twice, since it writes the same keys and values to the same slots.
        """
        input_states = hidden_states.clone()
        run_layers()
        expected = hidden_states.clone()
        if not self._agree_across_ranks(self.kernels.is_capturable):
            return None
        replay = self._capture_graph(run_layers)
        hidden_states.copy_(input_states)
        replay()
        tolerance = _GRAPH_TOLERANCE * float(expected.nan_to_num(0, 0, 0).abs().max())
        is_correct = torch.allclose(hidden_states, expected, rtol=0, atol=tolerance, equal_nan=True)
        if self._agree_across_ranks(is_correct):
            return replay
        _logger.warning(
            f"the CUDA graph for {key.token_count} tokens differs from the eager step on {self.kernels.device}; "
            "steps of that shape run eagerly"
        )
        hidden_states.copy_(input_states)
        run_layers()  # restores the KV cache as well
        return None

    def _capture_graph(self, run_layers: Callable[[], object]) -> Callable[[], object]:
        if self._capture_stream is None:
            return run_layers
        graph = torch.cuda.CUDAGraph()
        self._captured_graphs.append(graph)
        # Unlike torch.cuda.graph, this neither waits for the device nor empties the allocator's cache.
        with torch.cuda.stream(self._capture_stream):
            graph.capture_begin(self._memory_pool, capture_error_mode="thread_local")
            try:
                run_layers()
            finally:
                graph.capture_end()
        return graph.replay


def _pad_tile_counts(plan: TilePlan, token_count: int) -> _TileCounts:
    """Padding tiles exit at once, so coarse counts cost little."""
    decode_count = min(triton.next_power_of_2(len(plan.decode_tiles)), token_count) if len(plan.decode_tiles) else 0
    prefill_count = max(triton.next_power_of_2(len(plan.prefill_tiles)), 8) if len(plan.prefill_tiles) else 0
    return _TileCounts(decode_count, min(prefill_count, token_count), plan.split_count)


def _pad_tiles(tiles: IndexArray, tile_count: int) -> list[IndexArray]:
    return [tiles.ravel(), np.zeros((tile_count - len(tiles)) * len(TileColumn), np.int64)]
