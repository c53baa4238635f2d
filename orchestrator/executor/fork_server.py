"""The process that imports the libraries once, forks the workers, and kills them when the driver disconnects."""

from __future__ import annotations

import ctypes
import faulthandler
import multiprocessing
import os
import resource
import shutil
import signal
import socket
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path

import msgspec
import torch

from orchestrator.distributed.shared_memory import ShmChannel, WaitTimer, create_memory_file
from orchestrator.errors import JobError
from orchestrator.executor.channel import WorkerConnection
from orchestrator.executor.cluster.launcher_environment import RankInfo
from orchestrator.executor.machine_info import get_machine_info
from orchestrator.executor.messages import PrepareForkServer, StartWorkers, WorkerFailure
from orchestrator.executor.native_worker import NativeWorker, preload_gpu_modules
from orchestrator.executor.topology import CommunicatorFactory
from orchestrator.executor.worker_process import (
    Worker,
    WorkerProcess,
    format_traceback,
    forward_warnings,
    prepare_job_kernels,
)
from orchestrator.kernels.registry import prepare_kernels
from orchestrator.model.formats.lazy_tensors import get_weight_files
from orchestrator.model.formats.weight_file import describe_changed_files
from orchestrator.utils.hardware import count_usable_cores, list_gpu_device_files

_PR_SET_PDEATHSIG = 1
_SPIN_SECONDS = 0.005
_MAX_CRASH_LOG_BYTES = 1 << 20
# The kernel sends SIGHUP when the driver dies while a worker is stopped, which orphans the process group.
_TERMINATION_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)

WorkerLoader = Callable[[WorkerProcess], Worker]


class ForkServer:
    """`connection` carries messages. `descriptor_socket` delivers each worker's socket to the driver."""

    def __init__(self, connection: WorkerConnection, descriptor_socket: socket.socket) -> None:
        self._connection = connection
        self._descriptor_socket = descriptor_socket
        self._processes: dict[int, BaseProcess] = {}
        self._cleanup_stack = ExitStack()
        self._crash_log_descriptor = create_memory_file()  # where faulthandler writes on a fatal signal
        self._start_message: StartWorkers | None = None
        self._debug = False

    def serve_driver(self) -> None:
        """Run until the driver disconnects or a worker exits."""
        torch.set_num_threads(1)  # OpenMP's thread pool does not survive a fork
        forward_warnings(self._connection)
        try:
            self._supervise_workers()
        except (EOFError, ConnectionError, SystemExit):
            pass
        except Exception as error:
            is_job_error = isinstance(error, JobError)
            cause = str(error) if is_job_error else f"{type(error).__name__}: {error}"
            traceback_text = format_traceback("the fork server", error) if self._debug or not is_job_error else None
            failure = WorkerFailure(f"starting the ranks failed: {cause}", traceback_text=traceback_text)
            with suppress(OSError):
                self._connection.send_message(failure)
        finally:
            self._release_resources()

    def _supervise_workers(self) -> None:
        with self._connection.run_heartbeat_thread():
            config: PrepareForkServer = self._connection.receive_message()
            rank_info: RankInfo | None = self._connection.receive_message()
            self._prepare_process(config, rank_info)
            start_message: StartWorkers = self._connection.receive_message()
            self._start_message = start_message
            prepare_job_kernels(start_message)
            if start_message.external_config:
                load_worker = self._create_external_loader(start_message, config)
            else:
                load_worker = self._create_native_loader(start_message)
        for rank in [rank_info.rank] if rank_info else range(start_message.plan.world):
            self._processes[rank] = self._fork_worker(start_message, rank, load_worker)
            self._connection.send_heartbeat()  # no thread may run during a fork
        for signal_number in _TERMINATION_SIGNALS:
            signal.signal(signal_number, lambda *_: sys.exit())
        with self._connection.run_heartbeat_thread():
            ready_descriptors = wait(
                [self._connection.fileno(), *(process.sentinel for process in self._processes.values())]
            )
        for rank, process in self._processes.items():
            if process.sentinel in ready_descriptors:
                process.join()
                message = _describe_exit_status(start_message, rank, process.exitcode or 0)
                self._connection.send_message(WorkerFailure(message, traceback_text=self._read_crash_log(rank)))

    def _prepare_process(self, config: PrepareForkServer, rank_info: RankInfo | None) -> None:
        self._debug = config.debug
        if config.device == "cpu":
            prepare_kernels(config.dtype, config.weight_dtype)
        machine = get_machine_info(config, rank_info)
        self._connection.send_message(msgspec.structs.replace(machine, gpu_device_files=tuple(list_gpu_device_files())))
        # These imports overlap with the driver's planning.
        if config.engine != "native":
            _preload_external_engine(config.engine, config)
        elif config.device == "cuda":
            preload_gpu_modules()
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError):  # the channels need about stages * ranks descriptors
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))

    def _create_native_loader(self, start_message: StartWorkers) -> WorkerLoader:
        factory = CommunicatorFactory(start_message, self._create_scratch_directory)

        def load_worker(process: WorkerProcess) -> Worker:
            return NativeWorker(
                start_message, process.rank, factory.create_communicators(process.rank, process.wait_timer)
            )

        return load_worker

    def _create_external_loader(self, start_message: StartWorkers, config: PrepareForkServer) -> WorkerLoader:
        # A native job must not import transformers' modeling code.
        from orchestrator.executor.external_worker import ExternalWorker, remove_engine_resources

        assert start_message.external_config is not None
        if start_message.external_config.engine != config.engine:
            _preload_external_engine(start_message.external_config.engine, config)
        scratch_directory = self._create_scratch_directory()
        self._cleanup_stack.callback(remove_engine_resources, scratch_directory)
        arrangement = start_message.plan.arrangement
        # One channel from each replica's scheduler rank to each of its other ranks.
        descriptors_by_receiver = {
            rank: ShmChannel.create_files(slot_count=1)
            for rank in range(start_message.plan.world)
            if rank % arrangement.ranks != arrangement.scheduler_rank
        }

        def load_worker(process: WorkerProcess) -> Worker:
            if process.rank in descriptors_by_receiver:
                receivers = [process.rank]
            else:
                replica_index = process.rank // arrangement.ranks
                receivers = [rank for rank in descriptors_by_receiver if rank // arrangement.ranks == replica_index]
            channels = [ShmChannel(descriptors_by_receiver[rank], process.wait_timer) for rank in receivers]
            on_tokens = partial(process.report_progress, [])
            return ExternalWorker(start_message, process.rank, channels, scratch_directory, on_tokens)

        return load_worker

    def _create_scratch_directory(self) -> Path:
        """The fork server removes it, since workers are killed and cannot clean up."""
        directory = Path(tempfile.mkdtemp(prefix="orchestrator-"))
        self._cleanup_stack.callback(shutil.rmtree, directory, ignore_errors=True)
        return directory

    def _fork_worker(self, start_message: StartWorkers, rank: int, load_worker: WorkerLoader) -> BaseProcess:
        server_pid = os.getpid()
        _, descriptors, _, _ = socket.recv_fds(self._descriptor_socket, bufsize=1, maxfds=1)
        if not descriptors:
            raise EOFError
        worker_descriptor = descriptors[0]

        def run_worker_process() -> None:
            self._connection.close()
            self._descriptor_socket.close()
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            faulthandler.enable(self._crash_log_descriptor)
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            if os.getppid() != server_pid:  # the fork server died before the prctl call
                return
            wait_timer = WaitTimer(0 if _is_oversubscribed(start_message, rank) else _SPIN_SECONDS)
            connection = WorkerConnection(worker_descriptor)
            WorkerProcess(start_message, rank, wait_timer, connection, self._debug).run_until_killed(load_worker)

        process = multiprocessing.get_context("fork").Process(target=run_worker_process)
        process.start()
        os.close(worker_descriptor)
        return process

    def _read_crash_log(self, rank: int) -> str | None:
        crash_log = os.pread(self._crash_log_descriptor, _MAX_CRASH_LOG_BYTES, 0).decode(errors="replace")
        return f"In rank {rank}:\n{crash_log}" if crash_log else None

    def _release_resources(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, _TERMINATION_SIGNALS)
        for process in self._processes.values():
            process.kill()
        for process in self._processes.values():
            process.join()
        self._cleanup_stack.close()
        self._connection.close()
        if self._start_message and self._start_message.temporary_directory and not self._has_received_shutdown():
            shutil.rmtree(self._start_message.temporary_directory, ignore_errors=True)

    def _has_received_shutdown(self) -> bool:
        """A driver that shuts down sends one byte. A killed driver's socket only reaches end-of-file."""
        with suppress(OSError):
            return bool(self._descriptor_socket.recv(1))
        return False


def _preload_external_engine(engine: str, config: PrepareForkServer) -> None:
    from orchestrator.external_engines.process_setup import preload_engine_modules

    preload_engine_modules(engine, config.device, config.debug)


def _is_oversubscribed(start_message: StartWorkers, rank: int) -> bool:
    """Return whether the ranks that may run on `rank`'s cores have more threads than there are cores."""
    ranks = (
        start_message.rendezvous.list_ranks_sharing_cores(rank)
        if start_message.rendezvous
        else range(start_message.plan.world)
    )
    return sum(start_message.plan.ranks[other_rank].threads for other_rank in ranks) > count_usable_cores()


def _describe_exit_status(start_message: StartWorkers, rank: int, exit_code: int) -> str:
    """A negative `exit_code` is the number of the signal that killed the process."""
    if exit_code >= 0:
        return f"rank {rank} exited with status {exit_code}"
    signal_number = -exit_code
    signal_names = {member.value: member.name for member in signal.Signals}
    message = f"rank {rank} was killed by {signal_names.get(signal_number, f'signal {signal_number}')}"
    if signal_number == signal.SIGKILL:
        return f"{message}; if memory ran out, set planner.memory lower"
    if signal_number == signal.SIGBUS:  # raised on access to a memory-mapped file that has been truncated
        external_files = start_message.external_config.weight_files if start_message.external_config else ()
        file_changes = describe_changed_files([*get_weight_files(start_message.checkpoint.values()), *external_files])
        if file_changes:
            return f"{message}: {file_changes}"
    return message


if __name__ == "__main__":
    ForkServer(WorkerConnection(int(sys.argv[1])), socket.socket(fileno=int(sys.argv[2]))).serve_driver()
    os._exit(0)  # interpreter shutdown would only keep the driver waiting
