"""Rank 0's connections to the launcher's other processes, which stay open across the jobs of a sweep."""

from __future__ import annotations

import ipaddress
import socket
import time
from typing import Any

import msgspec

from orchestrator.distributed.serialization import MessageCodec
from orchestrator.executor.channel import DisconnectReason, MonitoredChannel
from orchestrator.executor.cluster.handshake import ConfigFingerprint
from orchestrator.executor.cluster.launcher_environment import LOOPBACK_ADDRESS, RankInfo
from orchestrator.executor.cluster.rendezvous import accept_members, start_tcp_store
from orchestrator.executor.local_workers import MessageCallback, make_timeout_failure
from orchestrator.executor.messages import (
    Envelope,
    InitWorker,
    LoadModel,
    MachineInfo,
    RendezvousInfo,
    ShutdownAgent,
    StartWorkers,
    StopWorker,
    WorkerFailure,
)

ENVELOPE_CODEC = MessageCodec(Envelope)
LINGER_SECONDS = 2


class RemoteWorkerHandle:
    """Controls one rank agent's worker, through the same methods as `LocalWorkerGroup`."""

    def __init__(self, rank: int, hostname: str, agent_socket: socket.socket, timeout_seconds: float) -> None:
        self.rank = rank
        self.session_id = 0
        self._hostname = hostname
        self._on_message: MessageCallback = lambda rank, message: None
        self._disconnect_failure: WorkerFailure | None = None
        self.channel = MonitoredChannel(
            agent_socket, self._on_agent_message, timeout_seconds, ENVELOPE_CODEC, sends_heartbeats=True
        )

    def init_worker(self, command: InitWorker, on_message: MessageCallback) -> None:
        self.session_id += 1
        self._on_message = on_message
        self.channel.timeout_seconds = command.timeout_seconds
        self.send_message(self.rank, command)
        if self._disconnect_failure:
            on_message(self.rank, self._disconnect_failure)

    def start_workers(self, start_message: StartWorkers) -> None:
        assert start_message.rendezvous is not None
        self.send_message(self.rank, LoadModel(start_message.plan, start_message.rendezvous))

    def send_message(self, rank: int, message: Any) -> None:
        self.channel.send_message(Envelope(self.session_id, message))

    def stop_workers(self) -> None:
        self._on_message = lambda rank, message: None
        self.send_message(self.rank, StopWorker())

    def _on_agent_message(self, envelope: Envelope | DisconnectReason) -> None:
        if isinstance(envelope, DisconnectReason):
            process_name = f"rank {self.rank} on {self._hostname}"
            self._disconnect_failure = make_disconnect_failure(process_name, envelope, self.channel.timeout_seconds)
            self._on_message(self.rank, self._disconnect_failure)
        elif envelope.session_id == self.session_id:
            message = envelope.message
            if isinstance(message, WorkerFailure):
                message = msgspec.structs.replace(message, message=f"on {self._hostname}, {message.message}")
            self._on_message(self.rank, message)


class ClusterCoordinator:
    """The constructor blocks until every rank agent has connected."""

    def __init__(self, rank_info: RankInfo, fingerprint: ConfigFingerprint, timeout_seconds: float) -> None:
        members = accept_members(rank_info, fingerprint, timeout_seconds)
        agent_sockets = {rank: member.agent_socket for rank, member in enumerate(members) if member.agent_socket}
        self.rank_info = rank_info
        self.node_indices = [member.node_index for member in members]
        self._addresses = _list_rank_addresses(list(agent_sockets.values()))
        self._store = start_tcp_store(self._addresses[0])
        self.remote_workers = [
            RemoteWorkerHandle(rank, members[rank].hostname, agent_socket, timeout_seconds)
            for rank, agent_socket in agent_sockets.items()
        ]

    def make_rendezvous_info(self, machines: list[MachineInfo]) -> RendezvousInfo:
        return RendezvousInfo(
            store_address=(self._addresses[0], self._store.port),
            store_prefix=f"job-{self.remote_workers[0].session_id}",
            node_indices=self.node_indices,
            addresses=self._addresses,
            machines=machines,
        )

    def broadcast_message(self, message: Any) -> None:
        for handle in self.remote_workers:
            handle.send_message(handle.rank, message)

    def shutdown_agents(self, exit_status: int, error: str | None = None) -> None:
        if not self.remote_workers:
            return
        self.broadcast_message(ShutdownAgent(exit_status, error))
        deadline = time.monotonic() + LINGER_SECONDS
        while self.remote_workers:
            self.remote_workers.pop().channel.close(max(deadline - time.monotonic(), 0))
        del self._store  # closes its port


def make_disconnect_failure(process_name: str, reason: DisconnectReason, timeout_seconds: float) -> WorkerFailure:
    if reason is DisconnectReason.TIMEOUT:
        return make_timeout_failure(process_name, timeout_seconds, "it is unresponsive, or the network is down")
    if reason is DisconnectReason.CLOSED:
        return WorkerFailure(f"{process_name} disconnected: its process was killed, or its connection was reset")
    return WorkerFailure(f"{process_name} sent a message that cannot be decoded")


def _list_rank_addresses(agent_sockets: list[socket.socket]) -> list[str]:
    """Return each rank's IP address, taken from the open connections: a hostname often resolves to loopback."""
    local_addresses = [_normalize_address(agent_socket.getsockname()[0]) for agent_socket in agent_sockets]
    peer_addresses = [_normalize_address(agent_socket.getpeername()[0]) for agent_socket in agent_sockets]
    driver_address = next((address for address in local_addresses if address != LOOPBACK_ADDRESS), LOOPBACK_ADDRESS)
    return [driver_address, *(driver_address if address == LOOPBACK_ADDRESS else address for address in peer_addresses)]


def _normalize_address(host: str) -> str:
    address = ipaddress.ip_address(host)
    address = getattr(address, "ipv4_mapped", None) or address
    return LOOPBACK_ADDRESS if address.is_loopback else str(address)
