"""Translates a job's config into the planner's inputs."""

from __future__ import annotations

from orchestrator.config.schema import JobConfig, auto_to_none
from orchestrator.errors import JobError
from orchestrator.job.planning.device_profiles import adjust_for_external_engine
from orchestrator.job.planning.resources import Resources
from orchestrator.model.spec import Spec
from orchestrator.planners.inputs import PlanningInputs, Workload


def build_planning_inputs(
    config: JobConfig, spec: Spec, workload: Workload, resources: Resources, engine: str, dtype: str
) -> PlanningInputs:
    """`engine` and `dtype` are the resolved values."""
    memory = config.planner.memory
    memory_budget = tuple(memory) if isinstance(memory, list) else auto_to_none(memory or "auto")
    if not resources.free_bytes and memory_budget is None:
        raise JobError("this machine has no GPU to take a budget from; set planner.memory, such as 80GiB")
    max_tokens = auto_to_none(config.batch.max_tokens)
    if max_tokens and workload.is_generation and max_tokens < workload.max_sequences_per_request:
        raise JobError(
            f"batch.max_tokens={max_tokens} cannot hold a row's {workload.max_sequences_per_request} sequences; "
            "raise it"
        )
    is_native = engine == "native"
    device_profile = resources.device_profile
    return PlanningInputs(
        spec=spec,
        workload=workload,
        device=device_profile if is_native else adjust_for_external_engine(device_profile),
        dtype=dtype,
        memory_budget=memory_budget or resources.memory_budgets,
        free_bytes=resources.free_bytes,
        clamp_to_free_memory=bool(resources.memory_budgets and not memory_budget),
        headroom=config.planner.headroom,
        allow_offload=config.planner.offload == "auto",
        threads_per_rank=auto_to_none(config.threads),
        max_num_requests=auto_to_none(config.batch.max_rows),
        max_num_batched_tokens=max_tokens,
        group_size=config.quantize.group_size,
        kv_cache_quantization=None if config.quantize.kv_cache == "auto" else config.quantize.kv_cache,
        enable_speculation=config.batch.speculate and is_native,
    )
