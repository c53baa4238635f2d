"""Selects a job's device, and describes its machines to the planner."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from orchestrator.config.schema import JobConfig
from orchestrator.errors import JobError
from orchestrator.executor.messages import MachineInfo, RendezvousInfo
from orchestrator.job.planning.device_profiles import create_cpu_profile, create_cuda_profile
from orchestrator.plan import Plan
from orchestrator.planners.inputs import DeviceProfile
from orchestrator.utils.formatting import format_bytes, format_ranges
from orchestrator.utils.hardware import get_free_host_bytes, has_gpu

_PINNED_MEMORY_OVERHEAD = 1.3  # PyTorch rounds pinned allocations up to powers of two
_MAX_HOMOGENEOUS_MEMORY_RATIO = 1.1  # nodes whose free memory differs by less are planned as one machine


class RankDevice(NamedTuple):
    name: str
    core_count: int


@dataclass(frozen=True)
class Resources:
    device_profile: DeviceProfile
    free_bytes: tuple[int, ...]  # of the host, or of each GPU
    # These are set only under a launcher, and have one entry for each rank.
    memory_budgets: tuple[int, ...] | None = None  # only if the nodes' free memory differs
    rank_devices: tuple[RankDevice, ...] = ()

    def assign_devices(self, plan: Plan, thread_count: int | None) -> Plan:
        """Give each rank its own machine's device and cores. The planner assumes that all ranks share one machine."""
        if not self.rank_devices:
            return plan
        ranks = [
            replace(rank, device=device.name, threads=thread_count or device.core_count)
            for rank, device in zip(plan.ranks, self.rank_devices, strict=False)
        ]
        return replace(plan, ranks=tuple(ranks))


def select_device(config: JobConfig) -> str:
    """Resolve `config.device`. With mode=plan, device=cuda does not need a GPU."""
    if config.device == "auto":
        return "cuda" if config.mode != "export" and has_gpu() else "cpu"
    if config.device == "cuda" and config.mode != "plan" and not has_gpu():
        raise JobError("device=cuda, but PyTorch sees no GPU here; use device=cpu, or mode=plan for only the plan")
    return config.device


def get_nominal_gpu_resources(dtype: str) -> Resources:
    """Return the resources for planning device=cuda on a machine without a GPU."""
    return Resources(create_cuda_profile(0, dtype), free_bytes=())


def get_machine_resources(machine: MachineInfo, dtype: str) -> Resources:
    if machine.core_throughput:
        return Resources(create_cpu_profile(machine.core_count, *machine.core_throughput), (get_free_host_bytes(),))
    device_profile = create_cuda_profile(len(machine.gpus), dtype, machine.gpus)
    return Resources(device_profile, tuple(gpu.free_bytes for gpu in machine.gpus))


def get_cluster_resources(rendezvous: RendezvousInfo, dtype: str) -> Resources:
    if any(machine.core_throughput for machine in rendezvous.machines):
        return _get_cpu_cluster_resources(rendezvous)
    ranks_without_gpu = [rank for rank, machine in enumerate(rendezvous.machines) if not machine.gpus]
    if ranks_without_gpu:
        raise JobError(f"rank {format_ranges(ranks_without_gpu)} sees no GPU; give every rank one, or use device=cpu")
    gpus = [machine.gpus[0] for machine in rendezvous.machines]
    gpu_uuids = [gpu.uuid for gpu in gpus]
    return Resources(
        create_cuda_profile(len(gpus), dtype, gpus),
        free_bytes=tuple(gpu.free_bytes // gpu_uuids.count(gpu.uuid) for gpu in gpus),
        rank_devices=tuple(RankDevice(gpu.device, core_count=1) for gpu in gpus),
    )


def _get_cpu_cluster_resources(rendezvous: RendezvousInfo) -> Resources:
    """Divide each node's cores and memory among its ranks. The slowest rank determines the profile."""
    machines = rendezvous.machines
    node_indices = rendezvous.node_indices
    world_size = len(node_indices)
    core_counts = [
        max(machine.core_count // len(rendezvous.list_ranks_sharing_cores(rank)), 1)
        for rank, machine in enumerate(machines)
    ]
    rank_free_bytes = tuple(
        machine.free_bytes // node_indices.count(node_index)
        for machine, node_index in zip(machines, node_indices, strict=True)
    )
    is_homogeneous = max(rank_free_bytes) <= _MAX_HOMOGENEOUS_MEMORY_RATIO * min(rank_free_bytes)
    min_throughput = min(machine.core_throughput for machine in machines if machine.core_throughput)
    return Resources(
        create_cpu_profile(min(core_counts) * world_size, *min_throughput),
        free_bytes=(min(rank_free_bytes) * world_size if is_homogeneous else sum(rank_free_bytes),),
        memory_budgets=None if is_homogeneous else rank_free_bytes,
        rank_devices=tuple(RankDevice("cpu", core_count) for core_count in core_counts),
    )


def check_pinned_memory(plan: Plan) -> None:
    """Raise JobError if the host cannot pin the weights that `plan` offloads from the GPUs."""
    required_bytes = int(_PINNED_MEMORY_OVERHEAD * sum(rank.offloaded_bytes for rank in plan.ranks))
    free_bytes = get_free_host_bytes()
    if required_bytes > free_bytes:
        raise JobError(
            f"the weights that do not fit on the GPUs need {format_bytes(required_bytes)} of host memory, and "
            f"{format_bytes(free_bytes)} is free; use more GPUs, a higher planner.memory, "
            "or on the native engine dtype=int8"
        )
