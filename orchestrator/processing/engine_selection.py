"""Selects the engine that runs a job, and limits the parallel layouts to those that the engine supports."""

from __future__ import annotations

from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any, NamedTuple

from orchestrator.config.schema import JobConfig
from orchestrator.errors import JobError
from orchestrator.model.families import FAMILIES, build_model_spec, find_family
from orchestrator.model.spec import Spec
from orchestrator.plan import Arrangement
from orchestrator.planners.plan_search import PlanSearch
from orchestrator.processing.tasks import ResolvedTask
from orchestrator.strategies import Auto, PipelineParallel, Sequential, Strategy, TensorParallel
from orchestrator.utils.hardware import has_gpu

_ENGINE_BY_OPTION = {
    "no_split_module_classes": "transformers",
    "injection_policy": "deepspeed",
    "replace_with_kernel_inject": "deepspeed",
    "max_tokens": "deepspeed",
}
_SUPPORT_SUMMARY = (
    f"engine=native runs these model types under every strategy: {', '.join(FAMILIES)}. Any other runs with "
    "engine=transformers (strategy=sequential, or strategy=pipeline for any task but generate) "
    "or engine=deepspeed (strategy=tensor)"
)


class EngineSelection(NamedTuple):
    name: str
    unsupported_reason: str | None = None  # why the native engine cannot run the model
    native_spec: Spec | None = None


def select_engine(
    config: JobConfig, strategy: Strategy, task: ResolvedTask, config_json: dict[str, Any], hf_config: Any = None
) -> EngineSelection:
    """Select the engine, or raise JobError if no permitted engine supports the job.

    Args:
        config_json: The contents of config.json.
        hf_config: transformers' parsed config. Without it, transformers is not imported and the result is only a
            prediction: the native engine may still turn out not to support one of the config's fields.
    """
    unsupported_reason = _find_unsupported_architecture(config, config_json, task)
    engine_name = _get_engine_name(config, strategy, is_native_supported=unsupported_reason is None)
    native_spec = None
    if engine_name == "native" and not unsupported_reason and hf_config is not None:
        try:
            native_spec = _build_native_spec(hf_config, task, config.model.family)
        except JobError as error:
            unsupported_reason = str(error)
            engine_name = _get_engine_name(config, strategy, is_native_supported=False)
    selection = EngineSelection(engine_name, unsupported_reason, native_spec)
    _validate_selection(config, strategy, task, selection)
    return selection


def get_engine_options(config: JobConfig) -> dict[str, Any]:
    """Return the `engine.*` options that the user set."""
    values = {key: getattr(config.engine, key) for key in _ENGINE_BY_OPTION}
    return {key: value for key, value in values.items() if value}


def make_export_required_error(config: JobConfig, selection: EngineSelection, weight_source: str) -> JobError:
    """Return the error for weights in a format (`weight_source`) that only the native engine reads."""
    setting = "mode=verify" if config.mode == "verify" else f"engine={selection.name}"
    return JobError(
        f"{setting} loads through transformers, which does not read {weight_source}{_format_reason(selection)}; "
        "write a plain checkpoint with mode=export output.dir=DIRECTORY, and use model.name=DIRECTORY"
    )


def _find_unsupported_architecture(config: JobConfig, config_json: dict[str, Any], task: ResolvedTask) -> str | None:
    """Return why the native engine does not implement the model's class, or None if it does."""
    model_type = config_json.get("model_type")
    family = find_family(model_type, config.model.family)
    if family is None:
        return f"model_type={model_type!r} has no native implementation"
    native_class = family.classes.get(task.head_task)
    if native_class is None:
        architecture = task.architecture or f"task={task.name} for model_type={model_type!r}"
        return f"{architecture} has no native implementation"
    native_classes = (native_class, native_class.replace("Model", "EncoderModel"))
    if config.model.architecture and task.architecture and task.architecture not in native_classes:
        return f"{task.architecture} has no native implementation"
    if config.model.trust_remote_code and config_json.get("auto_map") and not config.model.family:
        return "the checkpoint has custom modeling code (auto_map)"
    return None


def _build_native_spec(hf_config: Any, task: ResolvedTask, family_path: str | None) -> Spec:
    spec = build_model_spec(hf_config, task.head_task, family_path)
    if task.is_encoder_only:
        return replace(spec, stacks=spec.stacks[:1])
    if spec.is_encoder_decoder != bool(hf_config.is_encoder_decoder):
        raise JobError(
            f"config.json sets is_encoder_decoder={hf_config.is_encoder_decoder}, "
            f"which contradicts model_type={hf_config.model_type!r}"
        )
    return spec


def _get_engine_name(config: JobConfig, strategy: Strategy, is_native_supported: bool) -> str:
    if config.engine.name != "auto":
        return config.engine.name
    if config.model.family:
        return "native"
    options = get_engine_options(config)
    if options:
        return _ENGINE_BY_OPTION[next(iter(options))]
    if is_native_supported:
        return "native"
    return "deepspeed" if isinstance(strategy, TensorParallel) else "transformers"


def _validate_selection(config: JobConfig, strategy: Strategy, task: ResolvedTask, selection: EngineSelection) -> None:
    engine_name = selection.name
    if config.model.family and engine_name != "native":
        raise JobError(f"model.family is for engine=native, not engine={engine_name}; remove one of them")
    for option in get_engine_options(config):
        if _ENGINE_BY_OPTION[option] != engine_name:
            raise JobError(
                f"engine.{option} is an option of engine={_ENGINE_BY_OPTION[option]}, "
                f"not of engine={engine_name}; remove it"
            )
    if engine_name != "native":
        _validate_external_engine(config, strategy, task, selection)
    elif selection.unsupported_reason:
        raise JobError(f"engine=native cannot run this model: {selection.unsupported_reason}. {_SUPPORT_SUMMARY}")

    runs_external_engine = engine_name != "native" and config.mode != "export"
    if runs_external_engine:
        _validate_external_precision(config, selection)
    if runs_external_engine or config.mode == "verify":
        for key in ("checkpoint", "adapter"):
            if getattr(config.model, key):
                raise make_export_required_error(config, selection, f"model.{key}")


def _validate_external_engine(
    config: JobConfig, strategy: Strategy, task: ResolvedTask, selection: EngineSelection
) -> None:
    if config.world != 1 and not isinstance(strategy, Auto):
        # Probe the strategy with the smallest number of ranks over which it splits the model.
        rank_count = 2 * strategy.tensor if isinstance(strategy, PipelineParallel) else 2
        arrangements = strategy.propose(rank_count)
        is_parallel = bool(arrangements) and arrangements[0].strategy != "sequential"
        if is_parallel and not ExternalEngineStrategy(strategy, selection.name, task).propose(rank_count):
            raise JobError(
                f"engine={selection.name} does not support task={task.name} under this strategy"
                f"{_format_reason(selection)}. {_SUPPORT_SUMMARY}"
            )
    if selection.name == "deepspeed" and not find_spec("deepspeed"):
        raise JobError(f"this job needs DeepSpeed; install orchestrator's [deepspeed] extra. {_SUPPORT_SUMMARY}")


def _validate_external_precision(config: JobConfig, selection: EngineSelection) -> None:
    prefix = f"engine={selection.name} cannot run"
    reason = _format_reason(selection)
    if config.dtype in ("int8", "float8"):
        raise JobError(f"{prefix} dtype={config.dtype}{reason}; use bfloat16")
    if config.dtype == "float16" and config.device != "cuda" and (config.device == "cpu" or not has_gpu()):
        raise JobError(f"{prefix} dtype=float16 on a CPU{reason}; use bfloat16")
    if config.quantize.kv_cache != "auto":
        raise JobError(f"{prefix} quantize.kv_cache={config.quantize.kv_cache}{reason}; remove it")


def _format_reason(selection: EngineSelection) -> str:
    reason = selection.unsupported_reason
    return f" (the native engine cannot run this model, as {reason})" if reason else ""


@dataclass
class ExternalEngineStrategy(Strategy):
    """The user's strategy, restricted to the arrangements that the external engine can run."""

    base_strategy: Strategy
    engine: str
    task: ResolvedTask
    device: str = "cpu"

    def __post_init__(self) -> None:
        self.chooses_replicas = self.base_strategy.chooses_replicas

    def can_offload(self, arrangement: Arrangement) -> bool:
        return self.engine == "transformers" and (arrangement.ranks == 1 or arrangement.strategy == "sequential")

    def propose(self, ranks: int) -> list[Arrangement]:
        arrangements = self.base_strategy.propose(ranks)
        if ranks == 1:
            return arrangements
        if self.engine == "deepspeed":
            return [arrangement for arrangement in arrangements if arrangement.stages == 1]
        supported: list[Arrangement] = []
        if self.task.name != "generate":
            supported += filter(_is_pipeline_only, arrangements)
        if self.device == "cuda" and isinstance(self.base_strategy, Sequential | Auto):
            supported += Sequential().propose(ranks)  # accelerate's device map over the ranks' GPUs
        return supported


def _is_pipeline_only(arrangement: Arrangement) -> bool:
    """Return whether `arrangement` uses pipeline parallelism without tensor parallelism."""
    return arrangement.tensor == 1 and arrangement.steps_in_flight > 1


def merge_replica_ranks(search: PlanSearch) -> PlanSearch:
    """Give each replica one rank with the threads and memory budgets of all its ranks.

    accelerate runs all stages of a replica in one process.
    """
    replica_count = search.replica_count or 1
    if not search.world_size or search.world_size % replica_count:
        return search
    ranks_per_replica = search.world_size // replica_count
    budget = search.inputs.memory_budget
    if isinstance(budget, tuple):
        starts = range(0, len(budget), ranks_per_replica)
        budget = tuple(sum(budget[start : start + ranks_per_replica]) for start in starts)
    elif budget:
        budget *= ranks_per_replica
    thread_count = search.inputs.threads_per_rank
    if thread_count:
        thread_count *= ranks_per_replica
    inputs = replace(search.inputs, memory_budget=budget, threads_per_rank=thread_count)
    return replace(search, inputs=inputs, world_size=replica_count)
