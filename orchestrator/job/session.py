"""A model from its config to loaded workers. The command line and the Python API both use it."""

from __future__ import annotations

__lazy_modules__ = ["orchestrator.kernels.registry"]

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

from orchestrator.config.plugins import instantiate_plugin
from orchestrator.config.schema import JobConfig, auto_to_none
from orchestrator.errors import DeviceOutOfMemoryError, JobError
from orchestrator.executor.executor import Executor
from orchestrator.executor.messages import PrepareForkServer
from orchestrator.job.dispatcher import Dispatcher
from orchestrator.job.identity import build_identity
from orchestrator.job.planning import plan_reuse, resources
from orchestrator.job.planning.node_constraints import apply_node_constraints
from orchestrator.job.planning.out_of_memory import BatchSize, RequestMaxima, select_smaller_plan
from orchestrator.job.planning.planning_inputs import build_planning_inputs
from orchestrator.job.planning.workload import add_length_margin, estimate_workload
from orchestrator.job.remote_model import build_start_message, check_remote_model_files, dump_config_for_agents
from orchestrator.kernels.registry import uses_triton
from orchestrator.model.spec import resolve_weight_dtype
from orchestrator.plan import Plan
from orchestrator.planners import Planner
from orchestrator.planners.inputs import Workload
from orchestrator.planners.plan_search import PlanSearch
from orchestrator.processing.engine_selection import ExternalEngineStrategy, merge_replica_ranks
from orchestrator.processing.input_processor import InputProcessor, ProcessedRow
from orchestrator.processing.model_resolver import ResolvedModel
from orchestrator.processing.output_processor import OutputProcessor
from orchestrator.strategies import Sequential, Strategy
from orchestrator.utils.hardware import has_gpu

if TYPE_CHECKING:  # it imports torch
    from orchestrator.executor.cluster.coordinator import ClusterCoordinator

logger = logging.getLogger(__name__)


class Session:
    """The constructor makes only the fast checks. Imports, planning and loading are deferred to the methods."""

    def __init__(
        self, config: JobConfig, cluster: ClusterCoordinator | None = None, overprovision: bool = False
    ) -> None:
        """With `overprovision`, plans have spare capacity for later jobs on the same workers."""
        self.config = config
        self.cluster = cluster
        self._overprovision = overprovision
        self._strategy = instantiate_plugin("strategy", config.strategy, Strategy, ["tensor"])  # type: ignore[type-abstract]
        self._planner = instantiate_plugin("planner", config.planner, Planner, ["split_points"])  # type: ignore[type-abstract]
        self.model = ResolvedModel(config, self._strategy)
        self._job_model = self.model  # the same files, resolved with the current job's generation settings
        self._files_identity: dict[str, Any] | None = None
        self._is_engine_resolved = False
        self._input_processor: InputProcessor | None = None
        self._executor: Executor | None = None
        self._dispatcher: Dispatcher | None = None
        self._loaded_plan: Plan | None = None
        self._resources: resources.Resources | None = None
        self._workload: Workload | None = None  # that was last planned for
        self._request_maxima = RequestMaxima()
        self._batch_size_limit: BatchSize | None = None  # set when a rank runs out of memory
        self._engine = self.model.predicted_engine
        self.device = resources.select_device(config)
        self.dtype = _resolve_dtype(config.dtype, self.model.stored_dtype, self.device)
        self._is_device_available = self.device == "cpu" or has_gpu()  # mode=plan does not need the GPU
        if self.device == "cuda" and config.threads != "auto":
            raise JobError("threads is for ranks on a CPU, and this job runs on GPUs; remove it, or set device=cpu")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    def close(self) -> None:
        self.stop_workers()
        self.model.close()

    @property
    def is_started(self) -> bool:
        return self._dispatcher is not None

    @property
    def active_plan(self) -> Plan:
        """The plan that the started workers run. It changes when a rank runs out of memory."""
        assert self._dispatcher is not None
        return self._dispatcher.plan

    @property
    def input_processor(self) -> InputProcessor:
        if self._input_processor is None:
            self._input_processor = InputProcessor(self.config, self.model, self._job_model.generation_settings)
        return self._input_processor

    def try_reuse(self, config: JobConfig) -> bool:
        """Switch to the job `config` and return True, if it needs the same model files and worker settings."""
        if plan_reuse.get_worker_settings(config) != plan_reuse.get_worker_settings(self.config):
            return False
        job_model = ResolvedModel(config, self._strategy)
        if job_model.get_files_identity() != self._files_identity:
            return False
        self.config = config
        self._job_model = job_model
        self._input_processor = None
        self._request_maxima = RequestMaxima()
        self._batch_size_limit = None
        return True

    def get_identity(self) -> dict[str, Any]:
        """Return every value, other than the input, that the job's results depend on."""
        self._files_identity = self._job_model.get_files_identity()
        return self._files_identity | build_identity(self.config, self._job_model, self.dtype)

    def resolve_engine(self) -> None:
        """Import transformers and finalize the engine, while the fork server for the predicted engine imports torch."""
        if self._is_engine_resolved:
            return
        if self._is_device_available:
            self.get_executor()
        engine = self.model.resolve_engine().name
        if engine != self._engine:
            self.stop_workers()
            self._engine = engine
        self._is_engine_resolved = True

    def get_executor(self) -> Executor:
        """Return the executor, starting its fork server if it is not running."""
        if self._executor is None:
            weight_dtype = resolve_weight_dtype(self.model.stored_dtype, self.dtype, self.device)
            fork_server_config = PrepareForkServer(
                self.dtype, weight_dtype, self._engine, self.device, debug=self.config.debug
            )
            agent_config = dump_config_for_agents(self.config)
            self._executor = Executor(fork_server_config, self.config.timeout, self.cluster, agent_config)
        return self._executor

    def estimate_workload(self, row_count: int = 100_000) -> Workload:
        """Return a workload for `row_count` rows that are not known yet."""
        self.resolve_engine()
        return estimate_workload(
            self.model.spec,
            self.model.task.name,
            self.model.is_encoder_decoder,
            self.input_processor.generation_config,
            auto_to_none(self.config.planner.max_length),
            row_count,
        )

    def find_plans(self, workload: Workload, is_sampled: bool = False) -> list[Plan]:
        """Return the plans that fit, fastest first. With `is_sampled`, they allow longer rows if memory permits."""
        if is_sampled:
            max_length = auto_to_none(self.config.planner.max_length)
            with suppress(JobError):  # an error that the margin did not cause recurs below
                return self.find_plans(add_length_margin(workload, self.model.spec, max_length))
        self._workload = workload
        search = self._create_plan_search(workload)
        plans = search.find_plans()
        will_load = self.config.mode != "plan"
        if will_load and plan_reuse.exceeds_free_memory(plans[0], search.inputs):
            plans = replace(search, inputs=replace(search.inputs, clamp_to_free_memory=True)).find_plans()
        elif self._overprovision and not self._batch_size_limit:
            plans[0] = plan_reuse.enlarge_plan(plans[0], search.inputs, self.estimate_workload(workload.row_count))
        if will_load and self.device == "cuda" and not self.cluster:
            resources.check_pinned_memory(plans[0])
        thread_count = auto_to_none(self.config.threads)
        return [self._get_resources().assign_devices(plan, thread_count) for plan in plans]

    def try_reuse_plan(self, workload: Workload) -> Plan | None:
        """Return the loaded plan if it suits `workload` too. Otherwise stop any loaded workers, and return None."""
        if not self._loaded_plan or not self._dispatcher:
            return None
        new_plans = self._create_plan_search(workload).find_plans()
        plan = plan_reuse.adapt_loaded_plan(self._loaded_plan, new_plans, workload)
        if plan:
            self._dispatcher.plan = plan
            self._workload = workload
        else:
            self.stop_workers()
        return plan

    def start_workers(self, plan: Plan) -> None:
        """Load the model with `plan`, one of `find_plans`' results, or with a smaller batch if memory runs out."""
        if self.device == "cpu":
            _warn_about_emulation(self.config)
        self.model.tokenizer.ensure_loaded()
        plan = self._load_model(plan)
        self._dispatcher = Dispatcher(self.get_executor(), plan, OutputProcessor(self.model), self._restart_workers)

    def stop_workers(self) -> None:
        if self._executor:
            self._executor.shutdown()
        self._executor = None
        self._dispatcher = None
        self._loaded_plan = None

    def dispatch_rows(
        self, rows: Iterable[ProcessedRow], on_tokens: Callable[[int], None] = lambda _: None, in_order: bool = False
    ) -> Iterator[list[dict[str, Any]]]:
        """Yield batches of result records in completion order, or in input order if `in_order`."""
        assert self._dispatcher is not None
        return self._dispatcher.run(self._observe_rows(rows), on_tokens, in_order)

    def _observe_rows(self, rows: Iterable[ProcessedRow]) -> Iterator[ProcessedRow]:
        for row in rows:
            self._request_maxima.observe_row(row, self.active_plan)
            yield row

    def _load_model(self, plan: Plan) -> Plan:
        """Return the plan that was loaded."""
        while True:
            start_message = build_start_message(self.config, self.model, plan)
            executor = self.get_executor()
            if self.cluster:
                check_remote_model_files(self.model, executor.get_machines())
            try:
                executor.start_workers(start_message)
            except DeviceOutOfMemoryError as error:
                plan = self._find_smaller_plan(plan, error)
            else:
                self._loaded_plan = plan
                return plan

    def _restart_workers(self, error: DeviceOutOfMemoryError) -> tuple[Executor, Plan]:
        """Load the model again with a smaller batch. The dispatcher is kept, and resubmits its requests."""
        dispatcher = self._dispatcher
        plan = self._load_model(self._find_smaller_plan(self.active_plan, error))
        self._dispatcher = dispatcher
        return self.get_executor(), plan

    def _find_smaller_plan(self, failed_plan: Plan, error: DeviceOutOfMemoryError) -> Plan:
        """Stop the workers, measure the free memory again, and plan for half the batch size."""
        assert self._workload is not None
        self.stop_workers()
        failed_batch_size = BatchSize.from_plan(failed_plan)
        self._batch_size_limit = failed_batch_size.divide_by_two()
        plans = self.find_plans(self._request_maxima.extend_workload(self._workload))
        plan = select_smaller_plan(plans, failed_plan, error)
        logger.warning(
            "a rank ran out of memory with %s; loading the model again with %s",
            failed_batch_size,
            BatchSize.from_plan(plan),
        )
        return plan

    def _get_resources(self) -> resources.Resources:
        if self._resources and self.is_started:  # the loaded workers' memory is available to a plan that replaces them
            return self._resources
        if not self._is_device_available:
            self._resources = resources.get_nominal_gpu_resources(self.dtype)
            return self._resources
        executor = self.get_executor()
        rendezvous = executor.get_rendezvous_info()
        if rendezvous:
            self._resources = resources.get_cluster_resources(rendezvous, self.dtype)
        else:
            self._resources = resources.get_machine_resources(executor.get_machines()[0], self.dtype)
        return self._resources

    def _create_plan_search(self, workload: Workload) -> PlanSearch:
        self.resolve_engine()
        inputs = build_planning_inputs(
            self.config, self.model.spec, workload, self._get_resources(), self._engine, self.dtype
        )
        if self._batch_size_limit:
            inputs = self._batch_size_limit.limit_inputs(inputs)
        world_size = auto_to_none(self.config.world)
        if isinstance(inputs.memory_budget, tuple):
            budget_count = len(inputs.memory_budget)
            if world_size not in (None, budget_count):
                raise JobError(
                    f"planner.memory lists {budget_count} budgets for world={world_size}; give one for each rank"
                )
            world_size = budget_count
        search = PlanSearch(inputs, self._strategy, self._planner, world_size, auto_to_none(self.config.replicas))
        is_local_cpu_job = self.device == "cpu" and not self.cluster
        if self._engine == "transformers" and isinstance(self._strategy, Sequential) and is_local_cpu_job:
            search = merge_replica_ranks(search)
        if self._engine != "native":
            strategy = ExternalEngineStrategy(self._strategy, self._engine, self.model.task, self.device)
            search = replace(search, strategy=strategy)
        if self.cluster:
            search = apply_node_constraints(search, self.cluster.node_indices, self._engine)
        return search


def _resolve_dtype(dtype: str, stored_dtype: str, device: str) -> str:
    """dtype=auto keeps a checkpoint's 16-bit type on a GPU, and is float32 otherwise."""
    if dtype != "auto":
        return dtype
    return stored_dtype if device == "cuda" and stored_dtype in ("bfloat16", "float16") else "float32"


def _warn_about_emulation(config: JobConfig) -> None:
    if config.dtype == "float8":
        setting = "dtype=float8"
    elif config.quantize.kv_cache != "auto":
        setting = f"quantize.kv_cache={config.quantize.kv_cache}"
    else:
        return
    if uses_triton("cpu"):  # the interpreter runs the GPU's kernels, not the reference
        return
    logger.warning("a CPU emulates %s with the slow PyTorch reference kernels; use it only to check quality", setting)
