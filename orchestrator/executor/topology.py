"""Creates each native rank's point-to-point channels and tensor-parallel group, and selects their transports."""

from __future__ import annotations

import json
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import torch
import torch.distributed as dist

from orchestrator.distributed.pipeline_runner import P2PChannel, get_p2p_pairs
from orchestrator.distributed.shared_memory import ShmChannel, WaitTimer
from orchestrator.distributed.tensor_groups import HostStagedTensorGroup, ShmTensorGroup
from orchestrator.distributed.timeouts import COLLECTIVE_TIMEOUT
from orchestrator.distributed.torch_distributed import (
    GlooBatchChannel,
    TorchDistributedChannel,
    TorchDistributedGroup,
    create_process_group,
    init_process_group,
)
from orchestrator.executor.cluster.launcher_environment import LOOPBACK_ADDRESS
from orchestrator.executor.messages import RendezvousInfo, StartWorkers
from orchestrator.model.buffer_shapes import get_all_reduce_shape, get_logits_shape
from orchestrator.plan import Plan

logger = logging.getLogger(__name__)

AnyTensorGroup = ShmTensorGroup | HostStagedTensorGroup | TorchDistributedGroup


@dataclass(frozen=True)
class Communicators:
    inbound: P2PChannel | None
    outbound: list[P2PChannel]
    tensor_group: AnyTensorGroup | None


class GroupSpec(NamedTuple):
    kind: Literal["channel", "tensor_group"]
    ranks: tuple[int, ...]  # global ranks; for a channel, the sender and then the receiver


class CommunicatorFactory:
    """Constructed in the fork server, so that a local job's ranks inherit its shared-memory files."""

    def __init__(self, start_message: StartWorkers, create_scratch_directory: Callable[[], Path]) -> None:
        plan = start_message.plan
        self._start_message = start_message
        self._plan = plan
        self._uses_nccl = should_use_nccl(plan, start_message.rendezvous)
        self._channel_specs = _list_channel_specs(plan)
        self._tensor_group_specs = _list_tensor_group_specs(plan)

        node_indices = start_message.rendezvous.node_indices if start_message.rendezvous else [0] * plan.world
        self._shm_specs = [
            spec for spec in self._channel_specs if len({node_indices[rank] for rank in spec.ranks}) == 1
        ]
        self._needs_process_group = self._uses_nccl or len(self._shm_specs) < len(self._channel_specs)
        if not self._uses_nccl:
            self._shm_specs += self._tensor_group_specs

        self._shm_descriptors: dict[GroupSpec, list[int]] = {}
        self._file_store_path = ""
        if start_message.rendezvous is None:
            self._shm_descriptors = {spec: self._create_shm_files(spec) for spec in self._shm_specs}
            if self._uses_nccl:
                self._file_store_path = str(create_scratch_directory() / "store")

    def create_communicators(self, rank: int, wait_timer: WaitTimer) -> Communicators:
        """A collective call: every rank makes it, in its own process."""
        self._connect_ranks(rank)
        inbound = None
        outbound = []
        for spec in self._channel_specs:
            channel = self._create_channel(spec, rank, wait_timer)
            if channel is None:
                continue
            if rank == spec.ranks[0]:
                outbound.append(channel)
            else:
                inbound = channel
        groups = [self._create_tensor_group(spec, rank, wait_timer) for spec in self._tensor_group_specs]
        return Communicators(inbound, outbound, next(filter(None, groups), None))

    def _connect_ranks(self, rank: int) -> None:
        rendezvous = self._start_message.rendezvous
        world_size = self._plan.world
        if rendezvous:
            tcp_store = dist.TCPStore(*rendezvous.store_address, timeout=COLLECTIVE_TIMEOUT)
            store = dist.PrefixStore(rendezvous.store_prefix, tcp_store)
            self._exchange_shm_descriptors(rank, store)
            if self._needs_process_group:
                init_process_group(store, rank, world_size, rendezvous.addresses[rank])
        elif self._needs_process_group:  # a TCPStore would listen on every interface
            init_process_group(dist.FileStore(self._file_store_path, world_size), rank, world_size, LOOPBACK_ADDRESS)

    def _create_shm_files(self, spec: GroupSpec) -> list[int]:
        if spec.kind == "channel":
            return ShmChannel.create_files(self._plan.arrangement.steps_in_flight)
        return ShmTensorGroup.create_files(len(spec.ranks))

    def _exchange_shm_descriptors(self, rank: int, store: dist.Store) -> None:
        """A launcher's ranks share no parent, so each group's first rank creates the files and the rest open /proc."""
        for spec in self._shm_specs:  # publish first, since `store.get` blocks
            if rank == spec.ranks[0]:
                self._shm_descriptors[spec] = self._create_shm_files(spec)
                store.set(repr(spec), json.dumps([os.getpid(), *self._shm_descriptors[spec]]))
        for spec in self._shm_specs:
            if rank in spec.ranks[1:]:
                owner_pid, *descriptors = json.loads(store.get(repr(spec)))
                paths = [f"/proc/{owner_pid:d}/fd/{descriptor:d}" for descriptor in descriptors]
                self._shm_descriptors[spec] = [os.open(path, os.O_RDWR) for path in paths]

    def _create_channel(self, spec: GroupSpec, rank: int, wait_timer: WaitTimer) -> P2PChannel | None:
        """Return None if `rank` is neither end. It must still take part in creating the process groups."""
        sender, receiver = spec.ranks
        arrangement = self._plan.arrangement
        # The scheduler rank's channels close the pipeline's ring. NCCL sends can block, and would deadlock it.
        uses_nccl = self._uses_nccl and sender % arrangement.ranks != arrangement.scheduler_rank
        device = torch.device(self._plan.ranks[rank].device if uses_nccl else "cpu")
        gloo_group = None if spec in self._shm_specs else create_process_group(spec.ranks, "gloo")
        activation_group = create_process_group(spec.ranks, "nccl", device) if uses_nccl else gloo_group
        if rank not in spec.ranks:
            return None

        peer_rank = receiver if rank == sender else sender
        batch_channel: P2PChannel
        if gloo_group is None:
            batch_channel = ShmChannel(self._shm_descriptors[spec], wait_timer)
        else:
            batch_channel = GlooBatchChannel(gloo_group, peer_rank, arrangement.steps_in_flight, wait_timer)
        if activation_group is None:
            return batch_channel
        return TorchDistributedChannel(
            batch_channel, device, activation_group, peer_rank, arrangement.steps_in_flight, wait_timer
        )

    def _create_tensor_group(self, spec: GroupSpec, rank: int, wait_timer: WaitTimer) -> AnyTensorGroup | None:
        """Return None if `rank` is not a member. It must still take part in creating the process group."""
        rank_plan = self._plan.ranks[rank]
        device = torch.device(rank_plan.device)
        nccl_group = create_process_group(spec.ranks, "nccl", device) if self._uses_nccl else None
        if rank not in spec.ranks:
            return None

        model_spec = self._start_message.spec
        all_reduce_shape = get_all_reduce_shape(model_spec, len(spec.ranks), self._plan.scheduler_config)
        partial_sum_shape = all_reduce_shape[-2:]  # [max_tokens, hidden]
        logits_shape = get_logits_shape(model_spec, self._plan.scheduler_config)
        if nccl_group is not None:
            return TorchDistributedGroup(nccl_group, partial_sum_shape, logits_shape, device)

        tensor_rank = rank_plan.shard.tensor_rank
        descriptors = self._shm_descriptors[spec]
        host_group = ShmTensorGroup(descriptors, tensor_rank.rank, all_reduce_shape, logits_shape, wait_timer)
        if device.type == "cpu":
            return host_group
        return HostStagedTensorGroup(host_group, partial_sum_shape, logits_shape, device)


def should_use_nccl(plan: Plan, rendezvous: RendezvousInfo | None) -> bool:
    """NCCL requires a distinct GPU for each rank, and that ranks on one node can open each other's GPUs."""
    if plan.arrangement.ranks == 1:
        return False
    if rendezvous is None:
        return len({rank_plan.device for rank_plan in plan.ranks} - {"cpu"}) == plan.world
    if len({gpu.uuid for machine in rendezvous.machines for gpu in machine.gpus}) != plan.world:
        return False
    if _has_isolated_gpus(rendezvous):
        logger.warning(
            "ranks on one node cannot open each other's GPUs, as under srun --gpus-per-task, so they communicate "
            "through host memory; to use NCCL, which is faster, add --gpu-bind=none to srun"
        )
        return False
    return True


def _has_isolated_gpus(rendezvous: RendezvousInfo) -> bool:
    """Return whether device cgroups give two ranks on one node different GPU device files."""
    node_device_files = {
        (node_index, tuple(machine.gpu_device_files))
        for node_index, machine in zip(rendezvous.node_indices, rendezvous.machines, strict=True)
    }
    return len(node_device_files) > len(set(rendezvous.node_indices))


def _list_channel_specs(plan: Plan) -> list[GroupSpec]:
    return [
        GroupSpec("channel", (first_rank + sender, first_rank + receiver))
        for first_rank in range(0, plan.world, plan.arrangement.ranks)
        for sender, receiver in get_p2p_pairs(plan.arrangement)
    ]


def _list_tensor_group_specs(plan: Plan) -> list[GroupSpec]:
    group_size = plan.arrangement.tensor
    if group_size == 1:
        return []
    return [
        GroupSpec("tensor_group", tuple(range(first_rank, first_rank + group_size)))
        for first_rank in range(0, plan.world, group_size)
    ]
