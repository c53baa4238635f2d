"""The role of each launched process except rank 0: it runs one worker, and relays messages to and from the driver."""

from __future__ import annotations

from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, Protocol

import msgspec

from orchestrator.errors import JobError
from orchestrator.executor.channel import DisconnectReason, MonitoredChannel
from orchestrator.executor.cluster.coordinator import ENVELOPE_CODEC, LINGER_SECONDS, make_disconnect_failure
from orchestrator.executor.cluster.handshake import ConfigFingerprint
from orchestrator.executor.cluster.launcher_environment import RankInfo
from orchestrator.executor.cluster.rendezvous import connect_to_driver
from orchestrator.executor.local_workers import LocalWorkerGroup
from orchestrator.executor.messages import (
    BroadcastResult,
    Envelope,
    InitWorker,
    LoadModel,
    MachineInfo,
    ShutdownAgent,
    StartWorkers,
    StopWorker,
    WorkerFailure,
)


class LocalModelFiles(Protocol):
    """This host's copy of the model."""

    def get_digests(self) -> dict[str, str]: ...

    def build_start_message(self, command: LoadModel, /) -> StartWorkers: ...

    def close(self) -> None: ...


class RankAgent:
    """The constructor blocks until the driver has accepted the connection."""

    def __init__(
        self,
        rank_info: RankInfo,
        fingerprint: ConfigFingerprint,
        timeout_seconds: float,
        open_model_files: Callable[[InitWorker], LocalModelFiles],
    ) -> None:
        self._rank_info = rank_info
        self._open_model_files = open_model_files
        self._session_id = 0
        self._message_queue: SimpleQueue[Envelope | DisconnectReason] = SimpleQueue()
        self._workers: LocalWorkerGroup | None = None
        self._model_files: LocalModelFiles | None = None
        driver_socket = connect_to_driver(rank_info, fingerprint, timeout_seconds)
        self._channel = MonitoredChannel(
            driver_socket, self._message_queue.put, timeout_seconds, ENVELOPE_CODEC, sends_heartbeats=True
        )

    def serve_driver(self, on_result: Callable[[BroadcastResult], None] = lambda result: None) -> ShutdownAgent:
        """Handle the driver's messages for all of its jobs, and return its final one."""
        rank = self._rank_info.rank
        try:
            while True:
                envelope = self._message_queue.get()
                if isinstance(envelope, DisconnectReason):
                    raise JobError(make_disconnect_failure("rank 0", envelope, self._channel.timeout_seconds).message)
                if isinstance(envelope.message, ShutdownAgent):
                    return envelope.message
                if isinstance(envelope.message, BroadcastResult):
                    on_result(envelope.message)
                    continue
                try:
                    self._handle_message(envelope.session_id, envelope.message)
                except (JobError, OSError) as error:
                    self._send_message(WorkerFailure(f"rank {rank}: {error}"))
        except KeyboardInterrupt:
            self._send_message(WorkerFailure(f"rank {rank} was stopped by SIGINT or SIGTERM"))
            raise
        finally:
            self._stop_worker()
            self._channel.close(LINGER_SECONDS)

    def abort_job(self, reason: str) -> None:
        """From another thread: report a failure to the driver, and make `serve_driver` return."""
        self._send_message(WorkerFailure(f"rank {self._rank_info.rank} {reason}"))
        self._message_queue.put(Envelope(self._session_id, ShutdownAgent(exit_status=1, error=reason)))

    def _handle_message(self, session_id: int, message: Any) -> None:
        if isinstance(message, InitWorker):
            self._init_worker(session_id, message)
        elif isinstance(message, StopWorker):
            self._stop_worker()
        elif self._workers is None or self._model_files is None or session_id != self._session_id:
            return  # a stale message from a job that failed
        elif isinstance(message, MachineInfo):
            self._send_message(msgspec.structs.replace(message, model_digests=self._model_files.get_digests()))
        elif isinstance(message, LoadModel):
            self._workers.start_workers(self._model_files.build_start_message(message))
        else:
            self._workers.send_message(self._rank_info.rank, message)

    def _init_worker(self, session_id: int, command: InitWorker) -> None:
        def relay_message(rank: int, message: Any) -> None:
            envelope = Envelope(session_id, message)
            if isinstance(message, MachineInfo):  # `_handle_message` adds the model digests first
                self._message_queue.put(envelope)
            else:
                self._channel.send_message(envelope)

        self._stop_worker()
        self._session_id = session_id
        timeout_seconds = command.timeout_seconds
        self._channel.timeout_seconds = timeout_seconds
        self._workers = LocalWorkerGroup(command.fork_server_config, timeout_seconds, relay_message, self._rank_info)
        self._model_files = self._open_model_files(command)

    def _send_message(self, message: Any) -> None:
        self._channel.send_message(Envelope(self._session_id, message))

    def _stop_worker(self) -> None:
        if self._workers:
            self._workers.stop_workers()
        if self._model_files:
            self._model_files.close()
        self._workers = None
        self._model_files = None
