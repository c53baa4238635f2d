"""Starts a fork server on this machine, and exchanges messages with it and its workers."""

from __future__ import annotations

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from orchestrator.errors import JobError
from orchestrator.executor.channel import DisconnectReason, MonitoredChannel
from orchestrator.executor.cluster.launcher_environment import RankInfo, get_driver_only_signals
from orchestrator.executor.messages import PrepareForkServer, StartWorkers, WorkerFailure
from orchestrator.utils.fork_safety import close_in_forked_children

MessageCallback = Callable[[int, Any], None]
"""Receives a rank and its message, on a channel's reader thread."""

_SHUTDOWN_TIMEOUT_SECONDS = 3


class LocalWorkerGroup:
    """Holds all of the job's ranks, or under a launcher only the rank in `rank_info`."""

    def __init__(
        self,
        fork_server_config: PrepareForkServer,
        timeout_seconds: float,
        on_message: MessageCallback,
        rank_info: RankInfo | None = None,
    ) -> None:
        self._timeout_seconds = timeout_seconds
        self._on_message = on_message
        self._rank_info = rank_info
        self._worker_channels: dict[int, MonitoredChannel] = {}
        control_socket, child_control_socket = socket.socketpair()
        # Passes each worker's socket to the fork server.
        self._descriptor_socket, child_descriptor_socket = socket.socketpair()
        close_in_forked_children(self._descriptor_socket)
        with child_control_socket, child_descriptor_socket:
            descriptors = [child_control_socket.fileno(), child_descriptor_socket.fileno()]
            self._process = _spawn_fork_server(descriptors, fork_server_config.debug)
        self._control_channel = MonitoredChannel(control_socket, self._on_fork_server_message, timeout_seconds)
        self._control_channel.send_message(fork_server_config)
        self._control_channel.send_message(rank_info)

    def start_workers(self, start_message: StartWorkers) -> None:
        self._control_channel.send_message(start_message)
        self._descriptor_socket.settimeout(self._timeout_seconds)
        try:
            for rank in [self._rank_info.rank] if self._rank_info else range(start_message.plan.world):
                driver_socket, worker_socket = socket.socketpair()
                on_message = partial(self._on_worker_message, rank)
                self._worker_channels[rank] = MonitoredChannel(driver_socket, on_message, self._timeout_seconds)
                with worker_socket:
                    socket.send_fds(self._descriptor_socket, [b"."], [worker_socket.fileno()])
        except BrokenPipeError:
            pass  # the control channel reports why the fork server exited
        except (OSError, RuntimeError) as error:
            raise JobError(f"the ranks could not be started ({error}); try a smaller world") from error

    def send_message(self, rank: int, message: Any) -> None:
        self._worker_channels[rank].send_message(message)

    def stop_workers(self) -> None:
        self._on_message = lambda rank, message: None
        with suppress(OSError):
            self._descriptor_socket.send(b".")  # distinguishes an orderly shutdown from a killed driver
        self._control_channel.close()  # on end-of-file, the fork server kills and reaps the workers
        self._descriptor_socket.close()
        self._process.send_signal(signal.SIGCONT)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_SHUTDOWN_TIMEOUT_SECONDS if self._worker_channels else 0)
        self._process.kill()
        self._process.wait()
        for channel in self._worker_channels.values():
            channel.close()

    def _on_fork_server_message(self, message: Any) -> None:
        rank = self._rank_info.rank if self._rank_info else 0
        process_name = f"the fork server of rank {rank}" if self._rank_info else "the fork server"
        if message is DisconnectReason.TIMEOUT:
            message = make_timeout_failure(process_name, self._timeout_seconds)
        elif isinstance(message, DisconnectReason):
            message = WorkerFailure(f"{process_name} exited unexpectedly")
        self._on_message(rank, message)

    def _on_worker_message(self, rank: int, message: Any) -> None:
        if message is DisconnectReason.TIMEOUT:
            message = make_timeout_failure(f"rank {rank}", self._timeout_seconds)
        elif isinstance(message, DisconnectReason):  # the fork server reports the exit status
            message = WorkerFailure(f"rank {rank} exited unexpectedly", is_secondary=True)
        self._on_message(rank, message)


def make_timeout_failure(process_name: str, timeout_seconds: float, cause: str = "it is unresponsive") -> WorkerFailure:
    return WorkerFailure(
        f"{process_name} sent no heartbeat within timeout={timeout_seconds:g} s: {cause}. "
        "If it is only slow, raise timeout"
    )


def _spawn_fork_server(descriptors: list[int], debug: bool) -> subprocess.Popen[bytes]:
    environment = {
        "GOMP_SPINCOUNT": "3000",  # OpenMP's default spins too long when another job shares the cores
        "TORCH_CPP_LOG_LEVEL": "WARNING" if debug else "ERROR",  # the driver reports lost peers itself
        **os.environ,
        "PYTHONPATH": os.pathsep.join(os.path.abspath(path) for path in sys.path),
        "OPENBLAS_NUM_THREADS": "1",
    }
    warning_options = [] if debug else ["-W", "ignore"]
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, get_driver_only_signals())  # the child inherits the mask
    try:
        return subprocess.Popen(
            [sys.executable, "-P", *warning_options, "-m", "orchestrator.executor.fork_server", *map(str, descriptors)],
            env=environment,
            stdin=subprocess.DEVNULL,
            pass_fds=descriptors,
            process_group=0,  # Ctrl-C reaches only the driver, which then stops the workers
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
