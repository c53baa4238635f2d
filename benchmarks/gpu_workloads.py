"""The GPU benchmark's workloads, their targets on one H100, and their roofline."""

import random
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from benchmarks.baselines import SEED
from benchmarks.random_models import LLAMA_1B, LLAMA_8B, QWEN3_600M, ModelFields

TokenRange = tuple[int, int]  # the least and the most tokens

_TARGET_OVER_PUBLISHED = 1.1  # of TensorRT-LLM's figures for Llama 8B on an H100
_TEMPERATURE_ONLY = {"do_sample": True, "temperature": 0.6, "top_k": 0}


@dataclass(frozen=True)
class GpuWorkload:
    name: str
    row_count: int
    input_tokens: TokenRange  # after the shared prefix
    output_tokens: TokenRange
    generation: dict[str, Any] = field(default_factory=dict)
    shared_prefix_tokens: int = 0
    target_tokens_per_second: float | None = None
    target_roofline_share: float | None = None

    @property
    def sample_count(self) -> int:
        return self.generation.get("num_return_sequences", 1)


class GpuCase(NamedTuple):
    """The workloads that run on one loaded model."""

    model: ModelFields
    dtype: str
    workloads: list[GpuWorkload]
    overrides: tuple[str, ...] = ()

    @property
    def itemsize(self) -> int:
        """Of the layers' weights and of the KV cache."""
        return 1 if self.dtype == "float8" else 2


def _create_fixed_workload(row_count: int, input_length: int, output_length: int, published: float) -> GpuWorkload:
    name = f"{input_length:,}/{output_length:,}"
    lengths = (input_length, input_length), (output_length, output_length)
    return GpuWorkload(name, row_count, *lengths, target_tokens_per_second=_TARGET_OVER_PUBLISHED * published)


CASES = {
    "llama-8b": GpuCase(
        LLAMA_8B,
        "bfloat16",
        [
            _create_fixed_workload(2048, 128, 128, 15567),
            _create_fixed_workload(192, 128, 2048, 8817),
            _create_fixed_workload(192, 2048, 128, 1852),
            GpuWorkload("one sequence", 1, (128, 128), (512, 512), target_roofline_share=0.8),
        ],
    ),
    "llama-8b-float8": GpuCase(
        LLAMA_8B,
        "float8",
        [
            _create_fixed_workload(2048, 128, 128, 28312),
            _create_fixed_workload(384, 128, 2048, 22714),
            _create_fixed_workload(256, 2048, 128, 3450),
            _create_fixed_workload(384, 1000, 1000, 15220),
        ],
        ("quantize.kv_cache=float8",),
    ),
    "qwen3-0.6b": GpuCase(
        QWEN3_600M,
        "bfloat16",
        [GpuWorkload("mixed rows", 256, (100, 1024), (100, 1024), _TEMPERATURE_ONLY, target_roofline_share=0.8)],
    ),
    "llama-1b": GpuCase(
        LLAMA_1B,
        "bfloat16",
        [
            GpuWorkload(
                "128 samples of few-shot prompts",
                64,
                (50, 150),
                (128, 128),
                _TEMPERATURE_ONLY | {"num_return_sequences": 128},
                shared_prefix_tokens=900,
                target_tokens_per_second=100_000,
            )
        ],
    ),
}


class TokenRow(NamedTuple):
    prompt_token_ids: list[int]
    output_length: int


def create_rows(workload: GpuWorkload, vocab_size: int, seed: int = SEED) -> list[TokenRow]:
    """Apart from the workload's shared prefix, no two rows or seeds have tokens in common to find in the KV cache."""
    rng = random.Random(f"{seed} {workload.name}")
    vocabulary = range(1, vocab_size)
    prefix = rng.choices(vocabulary, k=workload.shared_prefix_tokens)
    return [
        TokenRow(
            prefix + rng.choices(vocabulary, k=rng.randint(*workload.input_tokens)),
            rng.randint(*workload.output_tokens),
        )
        for _ in range(workload.row_count)
    ]


class DeviceRates(NamedTuple):
    layer_flops: float  # GEMM operations per second, in the layers' dtype
    bfloat16_flops: float
    memory_bandwidth: float  # bytes per second


def compute_roofline_seconds(case: GpuCase, workload: GpuWorkload, rows: list[TokenRow], rates: DeviceRates) -> float:
    """Return the least time for `rows`, if GEMMs and attention take turns and each runs at the device's limit.

    The GEMMs take their arithmetic, or one read of the weights for each token of the longest output if that is
    longer. Attention takes the arithmetic of the prompts, and one read of each distinct key for each output token.
    """
    model = case.model
    hidden_size = model["hidden_size"]
    layer_count = model["num_hidden_layers"]
    query_features = model["num_attention_heads"] * model["head_dim"]
    key_features = model["num_key_value_heads"] * model["head_dim"]
    layer_weights = layer_count * hidden_size * (2 * query_features + 2 * key_features + 3 * model["intermediate_size"])
    head_weights = hidden_size * model["vocab_size"]

    shared_length = workload.shared_prefix_tokens
    step_count = max(row.output_length for row in rows)
    prompt_tokens = shared_length
    output_tokens = 0
    attended_pairs = shared_length**2 / 2  # that are bound by arithmetic
    key_reads = shared_length * step_count
    for prompt_token_ids, output_length in rows:
        prompt_length = len(prompt_token_ids)
        prompt_tokens += prompt_length - shared_length
        output_tokens += workload.sample_count * output_length
        attended_pairs += (prompt_length**2 - shared_length**2) / 2
        if workload.sample_count > 1:
            attended_pairs += workload.sample_count * output_length * prompt_length
        key_reads += (prompt_length - shared_length) * output_length
        key_reads += workload.sample_count * output_length * (output_length - 1) // 2

    arithmetic_seconds = 2 * layer_weights * (prompt_tokens + output_tokens) / rates.layer_flops
    arithmetic_seconds += 2 * head_weights * output_tokens / rates.bfloat16_flops
    weight_seconds = step_count * (layer_weights * case.itemsize + 2 * head_weights) / rates.memory_bandwidth
    attention_seconds = 4 * layer_count * query_features * attended_pairs / rates.bfloat16_flops
    attention_seconds += key_reads * 2 * layer_count * key_features * case.itemsize / rates.memory_bandwidth
    return max(arithmetic_seconds, weight_seconds) + attention_seconds
