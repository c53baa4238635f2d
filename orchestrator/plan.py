"""A plan: which rank holds what, and how large a step may be. It is plain data that every package reads."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

MAX_WORLD = 1024

Split = tuple[tuple[int, ...], ...]
"""For each stage, the number of layers of each stack that it holds."""


@dataclass(frozen=True)
class Arrangement:
    """The parallel layout of one replica."""

    strategy: str
    stages: int  # the pipeline-parallel size
    tensor: int  # the tensor-parallel size
    steps_in_flight: int  # microbatches

    @property
    def ranks(self) -> int:
        return self.stages * self.tensor

    @property
    def scheduler_rank(self) -> int:
        """It is on the last stage, so that logits never leave that stage."""
        return self.ranks - self.tensor


@dataclass(frozen=True)
class TensorParallelRank:
    rank: int = 0
    size: int = 1


@dataclass(frozen=True)
class Shard:
    """The part of the model that one rank holds."""

    layers: tuple[range, ...]  # of each stack
    is_first_stage: bool  # holds the embeddings
    is_last_stage: bool  # holds the final norms and the head
    tensor_rank: TensorParallelRank
    offloaded_modules: frozenset[str] = frozenset()  # whose weights are fetched at each use
    has_pruned_argmax_head: bool = False  # the LM head has an int8 copy, to find the argmax faster


@dataclass(frozen=True)
class SchedulerConfig:
    """The limits of one step, and of the KV cache."""

    max_num_requests: int
    max_num_seqs: int  # logits rows; a request has one for each beam or sample
    max_num_batched_tokens: int  # decoder tokens
    max_num_encoder_tokens: int  # an encoder input is never chunked, so this holds the longest
    num_kv_blocks: int
    max_model_len: int  # of the longest request, input and output
    is_bidirectional: bool = False  # tokens attend to later ones, so a prompt is never chunked or shared
    max_num_draft_tokens: int = 0  # further logits rows, for speculative decoding
    step_overhead: float = 0.0  # a step's fixed cost, in units of one token's arithmetic
    kv_read_overhead: float = 0.0  # the cost of reading one token's keys and values, in the same units


@dataclass(frozen=True)
class RankPlan:
    rank: int
    device: str
    threads: int
    shard: Shard
    budget_bytes: int
    weight_bytes: int
    cache_bytes: int  # of the KV cache
    activation_bytes: int  # includes logits, messages, workspaces and staging buffers
    offloaded_bytes: int = 0

    @property
    def planned_bytes(self) -> int:
        return self.weight_bytes + self.cache_bytes + self.activation_bytes


@dataclass(frozen=True)
class Plan:
    arrangement: Arrangement
    replicas: int
    dtype: str
    headroom: float
    split_points: tuple[str, ...]
    device_map: dict[str, int | list[int] | str]
    ranks: tuple[RankPlan, ...]
    scheduler_config: SchedulerConfig
    rows_at_once: int  # concurrent requests of the job's mean length, in each replica
    prefault_block_count: int  # KV cache blocks that a CPU rank pages in at start-up
    estimated_seconds: float  # start-up included
    estimated_tokens_per_second: float
    group_size: int | None = None  # int8 weights that share a scale
    kv_cache_quantization: str | None = None  # "float8" or "int8"

    @property
    def world(self) -> int:
        return len(self.ranks)

    def to_json(self) -> dict[str, Any]:
        rank_keys = ("rank", "device", "threads", "budget_bytes", "weight_bytes", "cache_bytes", "activation_bytes")
        return {
            "format": 1,
            "strategy": self.arrangement.strategy,
            "world": self.world,
            "replicas": self.replicas,
            "stages": self.arrangement.stages,
            "tensor": self.arrangement.tensor,
            "dtype": self.dtype,
            "headroom": self.headroom,
            "split_points": list(self.split_points),
            "device_map": self.device_map,
            "ranks": [{key: getattr(rank, key) for key in (*rank_keys, "planned_bytes")} for rank in self.ranks],
            "rows_at_once": self.rows_at_once * self.replicas,
            "max_length": self.scheduler_config.max_model_len,
            "estimated_tokens_per_second": round(self.estimated_tokens_per_second, 1),
        }
