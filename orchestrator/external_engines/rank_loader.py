"""Loads the part of an external model that the plan assigns to one rank."""

from __future__ import annotations

from pathlib import Path

import torch

from orchestrator.external_engines.device_map import load_dispatched_model, load_pipeline_stage
from orchestrator.external_engines.forward_pass import ForwardPass
from orchestrator.external_engines.load_config import ExternalLoadConfig
from orchestrator.external_engines.loading import TransformersModel, load_model
from orchestrator.external_engines.process_setup import init_replica_process_group
from orchestrator.model.formats.weight_file import WeightFileMonitor, check_files_unchanged
from orchestrator.model.spec import Spec
from orchestrator.plan import Plan


class ExternalRankLoader:
    def __init__(
        self, load_config: ExternalLoadConfig, spec: Spec, plan: Plan, rank: int, scratch_directory: Path
    ) -> None:
        self._load_config = load_config
        self._spec = spec
        self._plan = plan
        self._scratch_directory = scratch_directory
        self._offload_directory = scratch_directory / f"offload-{rank}"
        arrangement = plan.arrangement
        self._replica_index, self.local_rank = divmod(rank, arrangement.ranks)
        first_rank = rank - self.local_rank
        self._rank_plans = plan.ranks[first_rank : first_rank + arrangement.ranks]
        self.is_pipeline = arrangement.stages > 1 and arrangement.steps_in_flight > 1
        # Sequential stages do not overlap, so one process executes them on all their devices.
        self.runs_in_one_process = arrangement.tensor == 1 and not self.is_pipeline
        self._weight_file_monitor = WeightFileMonitor()
        self._reopens_weight_files = any(
            rank_plan.device == "cpu" and rank_plan.shard.offloaded_modules for rank_plan in self._rank_plans
        )
        self.input_device = self._rank_plans[0 if self.runs_in_one_process else self.local_rank].device

    def load_forward_pass(self) -> ForwardPass:
        """Configure PyTorch and load the model. Unless `runs_in_one_process`, all the replica's ranks call this."""
        torch.set_grad_enabled(False)
        torch.backends.cudnn.allow_tf32 = False  # float32 convolutions would otherwise run in TF32
        if self.input_device != "cpu":
            torch.cuda.set_device(self.input_device)
        weight_files = self._load_config.weight_files
        if self.input_device == "cpu":  # where the weights may remain memory-mapped
            self._weight_file_monitor = WeightFileMonitor(weight_files)
        if self._load_config.engine == "deepspeed":
            forward_pass = self._load_deepspeed_shard()
        else:
            model = self._load_pipeline_stage() if self.is_pipeline else self._load_dispatched_model()
            forward_pass = ForwardPass(model, self._load_config.head_kind)
        check_files_unchanged(weight_files)
        return forward_pass

    def check_weight_files(self) -> None:
        """Raise JobError if a weight file that the loaded model still reads has changed."""
        self._weight_file_monitor.check_unchanged()
        if self._reopens_weight_files:
            check_files_unchanged(self._load_config.weight_files)

    def _load_dispatched_model(self) -> TransformersModel:
        assert self._spec.outer_modules is not None
        input_modules, output_modules = self._spec.outer_modules
        layer_names = self._spec.stacks[0].block_names
        module_devices = dict.fromkeys(input_modules, self._rank_plans[0].device)
        offloaded_modules: set[str] = set()
        for rank_plan in self._rank_plans:
            module_devices |= {layer_names[index]: rank_plan.device for index in rank_plan.shard.layers[0]}
            offloaded_modules |= rank_plan.shard.offloaded_modules
        module_devices |= dict.fromkeys(output_modules, self._rank_plans[-1].device)
        return load_dispatched_model(
            self._load_config, self._plan.dtype, module_devices, offloaded_modules, self._offload_directory
        )

    def _load_pipeline_stage(self) -> TransformersModel:
        local_layers = self._rank_plans[self.local_rank].shard.layers[0]
        layer_names = self._spec.stacks[0].block_names
        remote_layers = {name for index, name in enumerate(layer_names) if index not in local_layers}
        model = load_pipeline_stage(
            self._load_config, self._plan.dtype, self.input_device, remote_layers, self._offload_directory
        )
        self._init_process_group()
        return model

    def _load_deepspeed_shard(self) -> ForwardPass:
        # DeepSpeed is an optional dependency.
        from orchestrator.external_engines.deepspeed_comm import init_deepspeed_comm
        from orchestrator.external_engines.deepspeed_engine import shard_model

        # In host memory, since only a shard may fit on the GPU.
        forward_pass = ForwardPass(load_model(self._load_config, self._plan.dtype), self._load_config.head_kind)
        self._init_process_group()
        init_deepspeed_comm(self._scratch_directory.name, self._replica_index, self.input_device, self._plan.world)
        shard_model(forward_pass, self._load_config.engine_options, self._plan.dtype, self.input_device)
        return forward_pass

    def _init_process_group(self) -> None:
        store_path = self._scratch_directory / f"replica-{self._replica_index}"
        init_replica_process_group(store_path, self.local_rank, [rank_plan.device for rank_plan in self._rank_plans])
