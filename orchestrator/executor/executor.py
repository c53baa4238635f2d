"""The driver's interface to the job's workers, local or remote."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, NoReturn

from orchestrator.errors import DeviceOutOfMemoryError, JobError
from orchestrator.executor.channel import HEARTBEAT_INTERVAL_SECONDS
from orchestrator.executor.cluster.coordinator import ClusterCoordinator, RemoteWorkerHandle
from orchestrator.executor.local_workers import LocalWorkerGroup
from orchestrator.executor.messages import (
    InitWorker,
    MachineInfo,
    PrepareForkServer,
    RendezvousInfo,
    StartWorkers,
    UsageRequest,
    WorkerFailure,
    WorkerProgress,
    WorkerUsage,
    WorkerWarning,
)
from orchestrator.utils.fork_safety import register_finalizer
from orchestrator.utils.formatting import format_ranges

logger = logging.getLogger(__name__)

_ROOT_CAUSE_TIMEOUT_SECONDS = 2  # how long to wait for a primary failure after a secondary one
_MAX_POLL_GAP_SECONDS = 2

WorkerHandle = LocalWorkerGroup | RemoteWorkerHandle


class Executor:
    """The constructor starts the fork servers, so that their imports overlap with the driver's own start-up."""

    def __init__(
        self,
        fork_server_config: PrepareForkServer,
        timeout_seconds: float,
        cluster: ClusterCoordinator | None = None,
        agent_config: dict[str, Any] | None = None,
    ) -> None:
        """`agent_config` is the job config for `cluster`'s rank agents."""
        message_queue: SimpleQueue[tuple[int, Any]] = SimpleQueue()
        self.scheduler_ranks: list[int] = []  # each replica's scheduler rank
        self._timeout_seconds = timeout_seconds
        self._cluster = cluster
        self._message_queue = message_queue
        self._machines: list[MachineInfo] = []
        self._world_size = 0
        self._stall_seconds_by_rank: dict[int, float] = {}
        self._last_poll_time = time.monotonic()
        self._logged_warnings: set[str] = set()
        self._is_shut_down = False

        def enqueue_message(rank: int, message: Any) -> None:  # holds no reference to `self`, so it can be collected
            message_queue.put((rank, message))

        rank_info = cluster.rank_info if cluster else None
        local_workers = LocalWorkerGroup(fork_server_config, timeout_seconds, enqueue_message, rank_info)
        self._handles: list[WorkerHandle] = [local_workers]  # under a launcher, indexed by rank
        self._finalizer = register_finalizer(self, _stop_workers, self._handles)
        for handle in cluster.remote_workers if cluster else ():
            handle.init_worker(InitWorker(agent_config or {}, fork_server_config, timeout_seconds), enqueue_message)
            self._handles.append(handle)

    def shutdown(self) -> None:
        self._is_shut_down = True
        self._finalizer()

    def get_machines(self) -> list[MachineInfo]:
        """Return this machine's hardware, or under a launcher each rank's."""
        if not self._machines:  # compiling kernels and downloading may take longer than the timeout
            self._machines = self._gather_replies(len(self._handles), detect_stalls=False)
        return self._machines

    def get_rendezvous_info(self) -> RendezvousInfo | None:
        machines = self.get_machines()
        return self._cluster.make_rendezvous_info(machines) if self._cluster else None

    def start_workers(self, start_message: StartWorkers) -> None:
        """Return once every rank has loaded its weights."""
        arrangement = start_message.plan.arrangement
        self._world_size = start_message.plan.world
        self.scheduler_ranks = list(range(arrangement.scheduler_rank, self._world_size, arrangement.ranks))
        start_message = start_message._replace(rendezvous=self.get_rendezvous_info())
        for handle in self._handles:
            handle.start_workers(start_message)
        self._gather_replies(self._world_size)

    def send_message(self, rank: int, message: Any) -> None:
        self._handles[rank if self._cluster else 0].send_message(rank, message)

    def receive_messages(self, awaited_ranks: Iterable[int]) -> list[tuple[int, Any]]:
        """Wait for at least one (rank, message) pair.

        Raises JobError if any rank fails, or if one of `awaited_ranks` sends no message within the timeout.
        """
        self._stall_seconds_by_rank = {rank: self._stall_seconds_by_rank.get(rank, 0.0) for rank in awaited_ranks}
        messages: list[tuple[int, Any]] = []
        while not messages:
            if self._is_shut_down:
                raise JobError("the ranks were stopped before they returned all results")
            messages = self._poll_messages()
            failures = [message for _, message in messages if isinstance(message, WorkerFailure)]
            if failures:
                self._raise_root_cause(failures)
            self._check_stalled_ranks(active_ranks={rank for rank, _ in messages})
        return messages

    def collect_usage(self) -> list[WorkerUsage]:
        for rank in self.scheduler_ranks:
            self.send_message(rank, UsageRequest())
        return self._gather_replies(self._world_size)

    def _poll_messages(self) -> list[tuple[int, Any]]:
        """Return the queued messages, waiting one heartbeat interval at most. Warnings are logged, not returned."""
        try:
            queued_messages = [self._message_queue.get(timeout=HEARTBEAT_INTERVAL_SECONDS)]
        except Empty:
            return []
        queued_messages += [self._message_queue.get() for _ in range(self._message_queue.qsize())]
        messages = []
        for rank, message in queued_messages:
            if not isinstance(message, WorkerWarning):
                messages.append((rank, message))
            elif message.message not in self._logged_warnings:
                self._logged_warnings.add(message.message)
                logger.warning("%s", message.message)
        return messages

    def _gather_replies(self, rank_count: int, detect_stalls: bool = True) -> list[Any]:
        """Return one message from each of the first `rank_count` ranks."""
        replies: dict[int, Any] = {}
        while len(replies) < rank_count:
            pending_ranks = [rank for rank in range(rank_count) if rank not in replies]
            messages = self.receive_messages(pending_ranks if detect_stalls else ())
            # A step that was in flight when the last request finished can still report progress.
            replies.update((rank, message) for rank, message in messages if not isinstance(message, WorkerProgress))
        return [replies[rank] for rank in range(rank_count)]

    def _check_stalled_ranks(self, active_ranks: set[int]) -> None:
        now = time.monotonic()
        # A long gap between polls means that the caller was busy or the whole job was suspended, so it is capped.
        elapsed_seconds = min(now - self._last_poll_time, _MAX_POLL_GAP_SECONDS, self._timeout_seconds / 2)
        self._last_poll_time = now
        stall_seconds = self._stall_seconds_by_rank
        for rank in stall_seconds:
            stall_seconds[rank] = 0.0 if rank in active_ranks else stall_seconds[rank] + elapsed_seconds
        stalled_ranks = [rank for rank, seconds in stall_seconds.items() if seconds > self._timeout_seconds]
        if stalled_ranks:
            message = (
                f"rank {format_ranges(stalled_ranks)} made no progress within timeout={self._timeout_seconds:g} s; "
                "if loading or one step takes that long, raise timeout"
            )
            self._raise_root_cause([WorkerFailure(message, is_secondary=True)])

    def _raise_root_cause(self, failures: list[WorkerFailure]) -> NoReturn:
        """Raise the first primary failure, waiting briefly for one. The exception carries every rank's traceback."""
        deadline = time.monotonic() + _ROOT_CAUSE_TIMEOUT_SECONDS
        with suppress(Empty):
            while all(failure.is_secondary for failure in failures) and time.monotonic() < deadline:
                _, message = self._message_queue.get(timeout=max(deadline - time.monotonic(), 0))
                if isinstance(message, WorkerFailure):
                    failures.append(message)
        failures.sort(key=lambda failure: (not failure.is_out_of_memory, failure.is_secondary))
        root_cause = failures[0]
        traceback_text = "\n".join(failure.traceback_text for failure in failures if failure.traceback_text)
        error_type = DeviceOutOfMemoryError if root_cause.is_out_of_memory else JobError
        raise error_type(root_cause.message, traceback_text or None)


def _stop_workers(handles: Sequence[WorkerHandle]) -> None:
    for handle in reversed(handles):  # remote workers first: stopping them does not block
        handle.stop_workers()
