"""The Python API in a caller's process group: rank 0 runs each call, and broadcasts its results to the other ranks."""

from __future__ import annotations

import threading
from collections import defaultdict, deque
from collections.abc import Iterator
from itertools import islice
from typing import Any

from orchestrator.config.schema import JobConfig
from orchestrator.data.rows import InputRow
from orchestrator.entrypoints.distributed_cli import fingerprint_config
from orchestrator.errors import JobError
from orchestrator.executor.cluster.launcher_environment import RankInfo
from orchestrator.executor.cluster.rank_agent import RankAgent
from orchestrator.executor.messages import BroadcastResult
from orchestrator.job.remote_model import RemoteModelFiles


class AgentThread:
    """Runs a `RankAgent` on a thread, so that its worker makes progress while the caller does other work."""

    def __init__(self, rank_info: RankInfo, config: JobConfig) -> None:
        self._rank = rank_info.rank
        self._condition = threading.Condition()
        self._results_by_call: dict[int | None, deque[Any]] = defaultdict(deque)
        self._exit_reason: str | None = None
        self._agent = RankAgent(rank_info, fingerprint_config(config), config.timeout, RemoteModelFiles)
        self._thread = threading.Thread(target=self._run_agent, daemon=True)
        self._thread.start()

    def receive_plan(self) -> dict[str, Any]:
        return self._wait_for_result(call_id=None)

    def receive_batches(self, call_id: int, rows: Iterator[InputRow]) -> Iterator[list[dict[str, Any]]]:
        """Yield rank 0's result records. `rows` must be empty or equal rank 0's, so that results match their inputs."""
        row_checker = _RowChecker(self._rank, rows)
        while (batch := self._wait_for_result(call_id)) is not None:
            for record in batch:
                row_checker.check_record(record)
            yield batch
        row_checker.check_exhausted()
        del self._results_by_call[call_id]

    def close(self, error: BaseException | None) -> None:
        """Wait for rank 0 to close too, unless this rank is closing because of `error`."""
        if error:
            self._agent.abort_job(f"left the job with {error!r}")
        self._thread.join()

    def _run_agent(self) -> None:
        exit_reason = f"the rank agent of rank {self._rank} failed"
        try:
            shutdown = self._agent.serve_driver(self._store_result)
            exit_reason = shutdown.error or "rank 0 closed its Orchestrator before this call"
        except JobError as error:
            exit_reason = str(error)
        finally:
            with self._condition:
                self._exit_reason = exit_reason
                self._condition.notify_all()

    def _store_result(self, result: BroadcastResult) -> None:
        with self._condition:
            self._results_by_call[result.call_id].append(result.value)
            self._condition.notify_all()

    def _wait_for_result(self, call_id: int | None) -> Any:
        with self._condition:
            results = self._results_by_call[call_id]
            self._condition.wait_for(lambda: results or self._exit_reason)
            if not results:
                raise JobError(str(self._exit_reason))
            return results.popleft()


class _RowChecker:
    """Raises JobError unless a rank's `rows` are empty or equal the inputs of rank 0's result records."""

    def __init__(self, rank: int, rows: Iterator[InputRow]) -> None:
        self._rank = rank
        self._rows = rows
        self._read_count = 0
        self._unmatched_rows: dict[int, InputRow] = {}

    def check_record(self, record: dict[str, Any]) -> None:
        """Records may arrive in any order."""
        for row in islice(self._rows, max(record["index"] + 1 - self._read_count, 0)):
            self._unmatched_rows[row.index] = row
            self._read_count += 1
        local_row = self._unmatched_rows.pop(record["index"], None)
        if self._read_count and (local_row is None or local_row.fields != record["input"]):
            raise self._make_mismatch_error()

    def check_exhausted(self) -> None:
        if next(self._rows, None):
            raise self._make_mismatch_error()

    def _make_mismatch_error(self) -> JobError:
        return JobError(
            f"rank {self._rank} passed different rows than rank 0; pass the same rows or none, "
            "or set world=1 for each process to run its own"
        )
