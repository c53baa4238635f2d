"""The inputs of planning: the model, the workload, the device and the user's limits."""

from __future__ import annotations

from dataclasses import dataclass

from orchestrator.forward_batch import get_float_dtype
from orchestrator.kernels.quantization_layout import count_outlier_columns
from orchestrator.model.formats.lazy_tensors import ITEM_SIZES
from orchestrator.model.spec import Spec


@dataclass(frozen=True)
class Workload:
    """Statistics of a job's requests. `mean_*` and `max_*` are taken over the requests."""

    task: str
    row_count: int
    is_measured: bool  # computed from the input rows, not estimated
    mean_encoder_tokens: float
    mean_prompt_tokens: float
    mean_max_new_tokens: float
    mean_sequence_count: float  # beams or samples; for a prefill-only task, the positions with outputs
    mean_request_blocks: float  # KV cache blocks at the request's maximum length
    shared_prefix_tokens: int  # length of the prefix common to all prompts
    max_length: int
    max_encoder_tokens: int
    max_sequences_per_request: int
    max_request_blocks: int
    largest_row_index: int | None = None  # the row that needs `max_request_blocks`
    is_greedy: bool = False  # every request needs only the argmax of its logits

    @property
    def is_generation(self) -> bool:
        return self.task == "generate"

    @property
    def throughput_tokens_per_row(self) -> float:
        """Tokens per row that count toward throughput: generated tokens, or input tokens for a prefill-only task."""
        return self.expected_new_tokens if self.is_generation else self.mean_encoder_tokens + self.mean_prompt_tokens

    @property
    def expected_new_tokens(self) -> float:
        """Estimated output length: 2/3 of `max_new_tokens`, or the encoder input's length if that is smaller."""
        return max(min(self.mean_encoder_tokens or self.mean_max_new_tokens, self.mean_max_new_tokens * 2 / 3), 1)


@dataclass(frozen=True)
class DeviceProfile:
    """The cost model's hardware parameters. Rates are per CPU core or per GPU; bandwidths are in bytes per second."""

    device_type: str
    device_count: int  # available cores or GPUs; 0 when planning without the hardware
    flops: float  # GEMM operations per second
    memory_bandwidth: float
    load_bandwidth: float  # for loading weights and fetching offloaded weights
    link_bandwidth: float  # between ranks
    link_latency_seconds: float  # per message
    layer_launch_seconds: float  # kernel launch overhead of one transformer layer
    max_step_sequences: int  # more sequences per step do not increase throughput
    max_step_tokens: int
    runtime_bytes: int  # per-rank memory other than weights, KV cache and activations


@dataclass(frozen=True)
class PlanningInputs:
    spec: Spec
    workload: Workload
    device: DeviceProfile
    dtype: str
    memory_budget: int | tuple[int, ...] | None  # `planner.memory` in bytes: one for all ranks, or one per rank
    free_bytes: tuple[int, ...]  # of the host, or of each GPU
    clamp_to_free_memory: bool = False  # scale `memory_budget` down to `free_bytes`
    headroom: float = 0.1
    allow_offload: bool = True
    threads_per_rank: int | None = None
    max_num_requests: int | None = None
    max_num_batched_tokens: int | None = None
    group_size: int | None = None  # int8 weights per scale; None for one scale per output channel
    enable_speculation: bool = True
    kv_cache_quantization: str | None = None  # "float8" or "int8"; None for the activations' dtype

    @property
    def is_cpu(self) -> bool:
        return self.device.device_type == "cpu"

    @property
    def weight_dtype(self) -> str:
        return self.spec.get_weight_dtype(self.dtype, self.device.device_type)

    @property
    def weight_itemsize(self) -> int:
        """Element size of the layers' matrices."""
        return 1 if self.weight_dtype == "float8" else ITEM_SIZES[self.weight_dtype]

    @property
    def vocab_itemsize(self) -> int:
        """Element size of the embedding and the LM head, which float8 leaves in 16 bits."""
        return self.float_itemsize if self.weight_dtype == "float8" else self.weight_itemsize

    @property
    def float_itemsize(self) -> int:
        """Element size of the matrices that are not quantized: replicated and disk-offloaded ones."""
        return ITEM_SIZES[get_float_dtype(self.weight_dtype)]

    @property
    def offloadable_fraction(self) -> float:
        """Fraction of a matrix's bytes that offloading frees. int8 scales and outlier columns stay on a GPU."""
        if self.is_cpu or self.dtype != "int8":
            return 1.0
        channel_bytes = 8 + 2 * count_outlier_columns(self.spec.hidden)
        return 1 - (4 / (self.group_size or self.spec.hidden) + channel_bytes / self.spec.hidden)

    @property
    def kv_cache_itemsize(self) -> int:
        return 1 if self.kv_cache_quantization else ITEM_SIZES[get_float_dtype(self.dtype)]

    @property
    def activation_itemsize(self) -> int:
        """Element size of the activations other than the residual stream."""
        return ITEM_SIZES["float32" if self.is_cpu else get_float_dtype(self.dtype)]

    def get_threads_per_rank(self, world_size: int) -> int:
        if not self.is_cpu:
            return 1
        return self.threads_per_rank or max(self.device.device_count // world_size, 1)
