"""The main loop of one rank's process: load the engine's worker, then schedule requests or execute batches."""

from __future__ import annotations

import gc
import logging
import re
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import NoReturn, Protocol

import torch

from orchestrator.distributed.shared_memory import WaitTimer
from orchestrator.distributed.torch_distributed import PeerConnectionError
from orchestrator.engine.request import Request, RequestOutput, TokenBytes
from orchestrator.errors import JobError
from orchestrator.executor.channel import WorkerConnection
from orchestrator.executor.messages import (
    SetTokenBytes,
    StartWorkers,
    UsageRequest,
    WorkerFailure,
    WorkerProgress,
    WorkerUsage,
    WorkerWarning,
)
from orchestrator.kernels.registry import prepare_kernels

_PROGRESS_INTERVAL_SECONDS = 0.2


class Worker(Protocol):
    """An engine's state on one rank. The scheduler rank uses every member except `run_worker_loop`."""

    token_bytes: TokenBytes

    @property
    def is_idle(self) -> bool: ...

    def add_request(self, request: Request) -> None: ...

    def step(self) -> tuple[list[RequestOutput], int]:
        """Run one step. Return the finished requests and the number of tokens processed."""

    def request_usage(self) -> None:
        """Make `run_worker_loop` return on the replica's other ranks."""

    def run_worker_loop(self) -> None:
        """Execute the scheduler rank's batches until it calls `request_usage`."""


class WorkerProcess:
    def __init__(
        self, start_message: StartWorkers, rank: int, wait_timer: WaitTimer, connection: WorkerConnection, debug: bool
    ) -> None:
        self.rank = rank
        self.wait_timer = wait_timer
        self._start_message = start_message
        self._connection = connection
        self._debug = debug
        self._device = start_message.plan.ranks[rank].device
        self._baseline_rss_bytes = 0
        self._last_usage_time = time.perf_counter()
        self._last_progress_time = 0.0
        self._unreported_token_count = 0

    def run_until_killed(self, load_worker: Callable[[WorkerProcess], Worker]) -> None:
        forward_warnings(self._connection)
        with self._connection.run_heartbeat_thread():
            try:
                worker = self._initialize_worker(load_worker)
                self._report_usage()
                arrangement = self._start_message.plan.arrangement
                if self.rank % arrangement.ranks == arrangement.scheduler_rank:
                    self._run_scheduler_loop(worker)
                while True:
                    worker.run_worker_loop()
                    self._report_usage()
            except Exception as error:
                with suppress(OSError):
                    self._connection.send_message(self._describe_failure(error))
            # Exiting now would cause failures on other ranks, which could reach the driver before this one.
            threading.Event().wait()

    def report_progress(self, outputs: list[RequestOutput], token_count: int) -> None:
        """Send `outputs` immediately. Token counts alone are sent at most once per interval."""
        self._unreported_token_count += token_count
        if outputs or time.perf_counter() - self._last_progress_time > _PROGRESS_INTERVAL_SECONDS:
            self._connection.send_message(WorkerProgress(outputs, self._unreported_token_count))
            self._unreported_token_count = 0
            self._last_progress_time = time.perf_counter()

    def _initialize_worker(self, load_worker: Callable[[WorkerProcess], Worker]) -> Worker:
        prepare_job_kernels(self._start_message)  # faults in code pages, so that the baseline includes them
        self._baseline_rss_bytes = _read_memory_status_bytes("VmRSS")
        torch.set_num_threads(self._start_message.plan.ranks[self.rank].threads)
        if self._device != "cpu":
            torch.cuda.set_device(self._device)
        worker = load_worker(self)
        gc.freeze()
        return worker

    def _run_scheduler_loop(self, worker: Worker) -> NoReturn:
        message_queue = self._start_receiver_thread()
        while True:
            while worker.is_idle or not message_queue.empty():
                with self.wait_timer.measure_wait():
                    message = message_queue.get()
                if isinstance(message, SetTokenBytes):
                    worker.token_bytes[:] = message.token_bytes
                elif isinstance(message, UsageRequest):
                    worker.request_usage()
                    self._report_usage()
                else:
                    for request in message:
                        worker.add_request(request)
            outputs, token_count = worker.step()
            self.report_progress(outputs, token_count)

    def _start_receiver_thread(self) -> SimpleQueue:
        """Return a queue of the driver's messages. A thread fills it, so that neither side's send can block."""
        message_queue: SimpleQueue = SimpleQueue()

        def receive_messages() -> None:
            with suppress(EOFError, OSError):
                while True:
                    message_queue.put(self._connection.receive_message())

        threading.Thread(target=receive_messages, daemon=True).start()
        return message_queue

    def _report_usage(self) -> None:
        now = time.perf_counter()
        if self._device == "cpu":
            peak_bytes = _read_memory_status_bytes("VmHWM") - self._baseline_rss_bytes
        else:
            peak_bytes = torch.cuda.max_memory_reserved()
        busy_seconds = now - self._last_usage_time - self.wait_timer.wait_seconds
        self._connection.send_message(WorkerUsage(peak_bytes, busy_seconds))
        self._last_usage_time = now
        self.wait_timer.wait_seconds = 0.0

    def _describe_failure(self, error: Exception) -> WorkerFailure:
        traceback_text = format_traceback(f"rank {self.rank}", error)
        if any(isinstance(cause, torch.OutOfMemoryError) for cause in (error, error.__cause__)):
            message = f"rank {self.rank} ran out of memory on {self._device}; lower planner.memory or batch.max_tokens"
            return WorkerFailure(message, traceback_text=traceback_text, is_out_of_memory=True)
        if isinstance(error, JobError):
            return WorkerFailure(str(error), traceback_text=traceback_text if self._debug else None)
        if isinstance(error, PeerConnectionError):
            message = f"rank {self.rank} lost its connection to another rank ({error})"
            return WorkerFailure(message, is_secondary=True, traceback_text=traceback_text)
        # An external engine raises a generic exception when a peer fails, so any of its failures may be secondary.
        is_secondary = self._start_message.external_config is not None
        return WorkerFailure(f"rank {self.rank} failed: {type(error).__name__}: {error}", is_secondary, traceback_text)


class _WarningForwarder(logging.Handler):
    def __init__(self, connection: WorkerConnection) -> None:
        super().__init__(logging.WARNING)
        self._connection = connection

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):
            self._connection.send_message(WorkerWarning(record.getMessage()))


def forward_warnings(connection: WorkerConnection) -> None:
    """Send this process's warnings from the "orchestrator" logger to the driver, replacing any inherited handler."""
    package_logger = logging.getLogger("orchestrator")
    package_logger.handlers = [_WarningForwarder(connection)]
    package_logger.setLevel(logging.WARNING)
    package_logger.propagate = False


def format_traceback(process_name: str, error: BaseException) -> str:
    return f"In {process_name}:\n{''.join(traceback.format_exception(error))}"


def prepare_job_kernels(start_message: StartWorkers) -> None:
    if start_message.plan.ranks[0].device == "cpu":
        prepare_kernels(start_message.plan.dtype, start_message.spec.get_weight_dtype(start_message.plan.dtype, "cpu"))


def _read_memory_status_bytes(field_name: str) -> int:
    return 1024 * int(re.findall(rf"{field_name}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0])
