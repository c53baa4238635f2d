"""The Python API."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from itertools import count, islice
from typing import Any, Self

from omegaconf import DictConfig

from orchestrator.config.compose import compose_config, validate_config
from orchestrator.config.schema import JobConfig
from orchestrator.data.rows import InputRow, iterate_rows
from orchestrator.entrypoints.distributed_api import AgentThread
from orchestrator.entrypoints.distributed_cli import fingerprint_config
from orchestrator.errors import JobError
from orchestrator.executor.cluster.coordinator import ClusterCoordinator
from orchestrator.executor.cluster.launcher_environment import read_process_group_rank
from orchestrator.executor.messages import BroadcastResult
from orchestrator.job.session import Session
from orchestrator.plan import Plan

_ASSUMED_ROW_COUNTS = {"cpu": 512, "cuda": 16_384}  # by device; this also caps the number of concurrent requests
_MAX_SLOWDOWN_FOR_LATENCY = 1.2

ResultRecord = dict[str, Any]


@dataclass
class _CallState:
    """The state of one `run` or `stream` call."""

    call_id: int
    close_count: int  # the number of `close` calls before this call
    abort_count: int | None = None  # the number of aborts before its first batch
    input_error: Exception | None = None  # raised by the caller's iterable


class Orchestrator:
    """A model loaded on its ranks, which stay loaded between calls until `close`.

    In a process group, every process creates one and makes the same calls, and each process holds one rank.
    """

    def __init__(
        self, config: Sequence[str] | DictConfig = (), config_dir: str | os.PathLike[str] | None = None
    ) -> None:
        """`config` is a whole or partial config, or command-line overrides, which may refer to `config_dir`."""
        self._config = _build_config(config, config_dir)
        rank_info = read_process_group_rank()
        self._rank_info = rank_info if rank_info and self._config.world in ("auto", rank_info.world_size) else None
        self._owner_pid = os.getpid()
        self._lock = threading.RLock()  # reentrant: one stream may be the input of another
        self._call_ids = count()
        self._close_count = 0
        self._abort_count = 0
        self._abort_reason = ""
        self._session: Session | None = None
        self._cluster: ClusterCoordinator | None = None
        self._agent_thread: AgentThread | None = None
        self._plan: Plan | None = None
        self._plan_json: dict[str, Any] = {}
        try:
            self._start_workers()
        except BaseException as error:
            self._stop_workers(error)
            raise

    @property
    def plan(self) -> dict[str, Any]:
        """The content of plan.json."""
        return deepcopy(self._plan_json)

    def run(self, rows: Iterable[str | Mapping[str, Any]]) -> list[ResultRecord]:
        """Return one result per row, in input order, as in results.jsonl. `rows` may also be a table."""
        return sorted(self._start_call(rows, in_order=False), key=lambda record: record["index"])

    def stream(self, rows: Iterable[str | Mapping[str, Any]]) -> Iterator[ResultRecord]:
        """Like `run`, but lazy. It reads a bounded number of rows ahead, so `rows` may be infinite."""
        return self._start_call(rows, in_order=True)

    def close(self) -> None:
        """Stop the ranks. A later call loads them again."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        if os.getpid() == self._owner_pid:  # a forked child leaves its parent's ranks running
            self._close_count += 1
            self._stop_workers(error)

    def _start_call(self, rows: Iterable[str | Mapping[str, Any]], in_order: bool) -> Iterator[ResultRecord]:
        self._check_owner_process()
        input_rows = islice(iterate_rows(rows), self._config.input.limit)
        call = _CallState(next(self._call_ids), self._close_count)
        batches = self._generate_batches(call.call_id, _record_input_error(input_rows, call), in_order)
        return self._iterate_results(call, batches)

    def _iterate_results(self, call: _CallState, batches: Iterator[list[ResultRecord]]) -> Iterator[ResultRecord]:
        while True:
            self._check_owner_process()  # before locking: a fork may have copied the lock while it was held
            with self._lock:
                self._check_call_is_active(call)
                try:
                    batch = next(batches, None)
                except BaseException as error:
                    # After an error in the caller's iterable, the next call drains the requests in flight. After any
                    # other, the workers' state is unknown. In a process group, the other ranks must learn of either.
                    if error is not call.input_error or self._rank_info:
                        self._abort_calls(error)
                    raise
            if batch is None:
                return
            yield from batch

    def _check_owner_process(self) -> None:
        if os.getpid() != self._owner_pid:
            raise JobError(
                f"this Orchestrator belongs to process {self._owner_pid} and cannot be used after os.fork(); "
                "create a new Orchestrator in this process"
            )

    def _check_call_is_active(self, call: _CallState) -> None:
        if call.close_count != self._close_count:
            raise JobError("the Orchestrator was closed before this call ended; read all results inside the `with`")
        if call.abort_count is None:
            call.abort_count = self._abort_count
        if call.abort_count != self._abort_count:
            raise JobError(f"the ranks were stopped because another call raised {self._abort_reason}; call again")

    def _abort_calls(self, error: BaseException) -> None:
        """End every call that has started. The next call loads the ranks again."""
        self._abort_count += 1
        self._abort_reason = repr(error)
        self._stop_workers(error)

    def _generate_batches(self, call_id: int, rows: Iterator[InputRow], in_order: bool) -> Iterator[list[ResultRecord]]:
        self._start_workers()
        if self._agent_thread:
            yield from self._agent_thread.receive_batches(call_id, rows)
            return
        assert self._session is not None
        processed_rows = self._session.input_processor.process_rows(rows)
        for batch in self._session.dispatch_rows(processed_rows, in_order=in_order):
            self._record_active_plan(self._session)
            self._broadcast_result(call_id, batch)
            yield batch
        self._broadcast_result(call_id, None)

    def _start_workers(self) -> None:
        """Do nothing if the workers are running."""
        if self._agent_thread or (self._session and self._session.is_started):
            return
        if self._rank_info and self._rank_info.rank != 0:
            self._agent_thread = AgentThread(self._rank_info, self._config)
            self._plan_json = self._agent_thread.receive_plan()
            return
        if self._rank_info:
            self._cluster = ClusterCoordinator(self._rank_info, fingerprint_config(self._config), self._config.timeout)
        if self._session is None:
            self._session = Session(self._config)
        self._session.cluster = self._cluster
        if self._plan is None:
            workload = self._session.estimate_workload(_ASSUMED_ROW_COUNTS[self._session.device])
            self._plan = _select_low_latency_plan(self._session.find_plans(workload))
        self._session.start_workers(self._plan)
        self._record_active_plan(self._session)
        self._broadcast_result(None, self._plan_json)

    def _record_active_plan(self, session: Session) -> None:
        """The session switches to a smaller plan when a rank runs out of GPU memory."""
        if session.active_plan is not self._plan or not self._plan_json:
            self._plan = session.active_plan
            self._plan_json = self._plan.to_json()

    def _broadcast_result(self, call_id: int | None, value: Any) -> None:
        if self._cluster:
            self._cluster.broadcast_message(BroadcastResult(call_id, value))

    def _stop_workers(self, error: BaseException | None) -> None:
        cluster = self._cluster
        agent_thread = self._agent_thread
        self._cluster = None
        self._agent_thread = None
        if self._session:
            self._session.close()
        if cluster and error is None:
            cluster.shutdown_agents(exit_status=0)
        elif cluster:
            cause = str(error) if isinstance(error, JobError) else f"rank 0 raised {error!r}"
            cluster.shutdown_agents(exit_status=1, error=cause)
        if agent_thread:
            agent_thread.close(error)


def _build_config(source: Sequence[str] | DictConfig, config_dir: str | os.PathLike[str] | None) -> JobConfig:
    if isinstance(source, str):
        raise JobError(f"config must be a list of overrides, such as {source.split()}")
    if isinstance(source, Mapping) and not isinstance(source, DictConfig):
        raise JobError("config must be a list of overrides or a DictConfig; use OmegaConf.create(your_dict)")
    if isinstance(source, DictConfig) and config_dir is not None:
        raise JobError("config_dir applies to a list of overrides, not to a config that is already composed")
    config = validate_config(source if isinstance(source, DictConfig) else compose_config(source, config_dir))
    command_line_settings = {
        "input.path": config.input.path,
        "input.prompts": config.input.prompts,
        "metric": config.metric,
        "output.dir": config.output.dir,
        f"mode={config.mode}": config.mode != "run",
    }
    for key, value in command_line_settings.items():
        if value:
            raise JobError(f"{key} is for the command line; in Python, pass rows to run(), which returns the results")
    return config


def _record_input_error(rows: Iterator[InputRow], call: _CallState) -> Iterator[InputRow]:
    try:
        yield from rows
    except Exception as error:
        call.input_error = error
        raise


def _select_low_latency_plan(plans: list[Plan]) -> Plan:
    """Among plans close to the fastest, `plans[0]`, return the one with the fewest replicas and stages.

    A call may have a single row, which occupies only one stage of one replica at a time.
    """
    max_seconds = _MAX_SLOWDOWN_FOR_LATENCY * plans[0].estimated_seconds
    candidates = [plan for plan in plans if plan.estimated_seconds <= max_seconds]
    return min(candidates, key=lambda plan: plan.replicas * plan.arrangement.stages)
