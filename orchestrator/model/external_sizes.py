"""Exact sizes of a model that an external engine runs, counted from its modules."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class ExternalModelSizes:
    """Element counts. A tied parameter is counted once, in the first module that holds it."""

    layer_parameter_counts: tuple[int, ...]
    # The part of each layer that tensor parallelism shards: its 2-D matrices. Fused 3-D expert tensors are replicated.
    shardable_parameter_counts: tuple[int, ...]
    input_parameter_count: int  # in the modules before the first layer
    output_parameter_count: int  # in all other modules outside the layers
    embedding_parameter_count: int  # of the token embedding, which is also the size of a vocabulary head
    activation_elements_per_token: int  # an estimate of the peak within one layer
    # Means over the layers, since a hybrid model has attention layers and recurrent layers.
    kv_elements_per_token: float
    state_elements_per_sequence: float  # of float32 convolution and recurrent state

    @property
    def outer_parameter_count(self) -> int:
        return self.input_parameter_count + self.output_parameter_count

    @property
    def parameter_count(self) -> int:
        return self.outer_parameter_count + sum(self.layer_parameter_counts)

    def count_local_layer_parameters(self, tensor_parallel_size: int = 1) -> list[int]:
        """Return the number of parameters of each layer that one tensor-parallel rank holds."""
        local_counts = []
        for total_count, shardable_count in zip(
            self.layer_parameter_counts, self.shardable_parameter_counts, strict=True
        ):
            replicated_count = total_count - shardable_count
            local_counts.append(replicated_count + math.ceil(shardable_count / tensor_parallel_size))
        return local_counts

    def count_stage_parameters(
        self, layer_count: Any, is_first_stage: bool, is_last_stage: bool, tensor_parallel_size: int = 1
    ) -> Any:
        """Return the number of parameters that a rank holds in a stage of `layer_count` consecutive layers.

        `layer_count` is an integer or an integer array. The result is exact for the first and the last stage. For any
        other stage the first layer is unknown, so the result is the maximum over all positions.
        """
        parameter_counts = self.count_local_layer_parameters(tensor_parallel_size)
        prefix_sums = np.cumsum([0, *parameter_counts])
        if is_first_stage:
            return prefix_sums[layer_count]
        if is_last_stage:
            suffix_sums = np.cumsum([0, *reversed(parameter_counts)])
            return suffix_sums[layer_count]
        window_maxima = [0]
        for length in range(1, len(prefix_sums)):
            window_maxima.append((prefix_sums[length:] - prefix_sums[:-length]).max())
        return np.array(window_maxima)[layer_count]
