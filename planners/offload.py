"""Chooses the modules that a rank offloads to disk or host memory."""

from __future__ import annotations

from bisect import bisect_left
from itertools import accumulate, compress, product
from typing import NamedTuple

from orchestrator.plan import SchedulerConfig
from orchestrator.planners.memory import RankMemory


class OffloadSelection(NamedTuple):
    byte_count: int = 0
    modules: frozenset[str] = frozenset()


def choose_offload(
    memory: RankMemory, layer_ranges: tuple[range, ...], config: SchedulerConfig
) -> OffloadSelection | None:
    """Return the selection that fits the rank's budget with the fewest bytes fetched per step, or None."""
    inputs = memory.inputs
    layer_counts = [len(layer_range) for layer_range in layer_ranges]
    if memory.count_excess_bytes(layer_counts, config) <= 0:
        return OffloadSelection()
    excess_bytes = memory.count_excess_bytes(layer_counts, config, is_offloading=True)
    freed_bytes_per_element = inputs.weight_itemsize * inputs.offloadable_fraction

    # The encoder's layers are offloaded first, because most steps do not run the encoder.
    layer_names = []
    layer_bytes = []
    for stack_index, stack in enumerate(inputs.spec.stacks):
        for layer_index in reversed(layer_ranges[stack_index]):
            element_count = memory.count_layer_matrix_elements(stack_index, layer_index)
            layer_names.append(stack.get_layer_name(layer_index))
            layer_bytes.append(int(element_count * freed_bytes_per_element))
    cumulative_layer_bytes = list(accumulate(layer_bytes, initial=0))

    candidates = []
    for vocab_mask in product((False, True), repeat=len(memory.vocab_modules)):
        vocab_modules = list(compress(memory.vocab_modules, vocab_mask))
        vocab_matrix_bytes = memory.sizes.vocab_matrix_elements * inputs.vocab_itemsize
        vocab_bytes = len(vocab_modules) * int(vocab_matrix_bytes * inputs.offloadable_fraction)
        layer_count = bisect_left(cumulative_layer_bytes, excess_bytes - vocab_bytes)
        if layer_count <= len(layer_names):
            modules = frozenset(vocab_modules + layer_names[:layer_count])
            candidates.append(OffloadSelection(vocab_bytes + cumulative_layer_bytes[layer_count], modules))
    return min(candidates, key=lambda candidate: count_fetched_bytes(memory, candidate), default=None)


def count_fetched_bytes(memory: RankMemory, selection: OffloadSelection) -> int:
    """Count the offloaded bytes that each step fetches."""
    inputs = memory.inputs
    is_embedding_also_head = inputs.spec.head.tied and memory.is_last_stage
    # A CPU gathers only a few rows of an offloaded embedding. On a GPU, offloading it would disable CUDA graphs.
    if inputs.is_cpu and inputs.spec.embedding in selection.modules and not is_embedding_also_head:
        return selection.byte_count - memory.sizes.vocab_matrix_elements * inputs.vocab_itemsize
    return selection.byte_count
