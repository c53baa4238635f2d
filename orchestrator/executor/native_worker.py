"""A rank of the native engine: its shard of the model and, on the scheduler's rank, the engine loop."""

from __future__ import annotations

import torch

from orchestrator.distributed.pipeline_runner import PipelineRunner
from orchestrator.engine.engine import EngineCore
from orchestrator.engine.scheduler import Scheduler
from orchestrator.executor.messages import StartWorkers
from orchestrator.executor.topology import Communicators
from orchestrator.kernels.interface import get_torch_dtype
from orchestrator.kernels.registry import create_kernels, uses_triton
from orchestrator.model.buffer_shapes import select_kv_cache_dtype
from orchestrator.model.loader.weight_loader import WeightLoader
from orchestrator.model.model_runner import ModelRunner
from orchestrator.utils.hardware import count_usable_cores

_MAX_GPU_LOADING_THREADS = 8


def preload_gpu_modules() -> None:
    """Import Triton and the GPU back end, without initializing CUDA, so that the process can still fork."""
    _import_graph_runner()


def _import_graph_runner() -> type[ModelRunner]:
    from orchestrator.model.cuda_graph_runner import CudaGraphRunner  # only PyTorch's CUDA builds bring Triton

    return CudaGraphRunner


class NativeWorker(EngineCore):
    def __init__(self, job: StartWorkers, rank: int, communicators: Communicators) -> None:
        plan = job.plan
        rank_plan = plan.ranks[rank]
        config = plan.scheduler_config
        is_gpu_backend = uses_triton(rank_plan.device)
        kv_cache_dtype = select_kv_cache_dtype(job.spec, plan.dtype, plan.kv_cache_quantization)
        kernels = create_kernels(rank_plan.threads, plan.dtype, config.max_model_len, rank_plan.device, kv_cache_dtype)
        weight_dtype = job.spec.get_weight_dtype(plan.dtype, "cuda" if is_gpu_backend else "cpu")
        loader = WeightLoader(job.checkpoint, kernels, weight_dtype, plan.group_size)
        runner_class = _import_graph_runner() if is_gpu_backend else ModelRunner
        if rank_plan.device != "cpu":  # they copy the weights from the files to pinned memory
            torch.set_num_threads(min(max(count_usable_cores() // plan.world, 1), _MAX_GPU_LOADING_THREADS))
        model_runner = runner_class(
            job.spec, rank_plan.shard, config, loader, get_torch_dtype(kv_cache_dtype), communicators.tensor_group
        )
        torch.set_num_threads(rank_plan.threads)
        if plan.prefault_block_count and rank_plan.device == "cpu":
            model_runner.prefault_memory(plan.prefault_block_count)
        self._pipeline_runner = PipelineRunner(model_runner, communicators.inbound, communicators.outbound)
        scheduler = Scheduler(config, plan.arrangement.steps_in_flight, async_scheduling=is_gpu_backend)
        super().__init__(scheduler, self._pipeline_runner, kernels)

    def request_usage(self) -> None:
        self._pipeline_runner.submit_batch(None)
        self._pipeline_runner.execute_next_batch()

    def run_worker_loop(self) -> None:
        self._pipeline_runner.run_worker_loop()
