"""Runs requests on the native engine in the test's own process, with the reference kernels and no ranks."""

import torch

from orchestrator.distributed.pipeline_runner import PipelineRunner
from orchestrator.engine.engine import EngineCore
from orchestrator.engine.scheduler import Scheduler
from orchestrator.kernels.reference import ReferenceKernels
from orchestrator.model.loader.weight_loader import WeightLoader
from orchestrator.model.model_runner import ModelRunner
from orchestrator.plan import SchedulerConfig, Shard, TensorParallelRank


def run_native_requests(model, requests):
    """Return the `RequestOutput` of each of `requests`, in order. `model` is a `ResolvedModel`."""
    spec = model.spec
    max_length = max(request.max_length for request in requests)
    scheduler_config = SchedulerConfig(
        max_num_requests=1,
        max_num_seqs=max_length,
        max_num_batched_tokens=max_length,
        max_num_encoder_tokens=max_length if spec.is_encoder_decoder else 0,
        num_kv_blocks=max(request.count_kv_blocks(request.max_new_tokens) for request in requests) + 1,
        max_model_len=max_length,
        is_bidirectional=not spec.is_causal,
    )
    layers = tuple(range(stack.layers) for stack in spec.stacks)
    shard = Shard(layers, is_first_stage=True, is_last_stage=True, tensor_rank=TensorParallelRank())
    kernels = ReferenceKernels()
    weight_loader = WeightLoader(model.checkpoint, kernels, "float32", None)
    model_runner = ModelRunner(spec, shard, scheduler_config, weight_loader, torch.float32, None)
    engine = EngineCore(Scheduler(scheduler_config, 1), PipelineRunner(model_runner, None, []), kernels)
    outputs = []
    for request in requests:
        engine.add_request(request)
        finished = []
        while not finished:
            finished, _ = engine.step()
        outputs += finished
    return outputs
