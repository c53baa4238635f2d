"""Assigns requests to the replicas from one queue, and collects their outputs.

The driver tokenizes, detokenizes and writes while the ranks compute: each replica has a second batch waiting.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import count, takewhile
from typing import Any

from orchestrator.data.rows import InputRow
from orchestrator.engine.request import Request
from orchestrator.errors import DeviceOutOfMemoryError
from orchestrator.executor.executor import Executor
from orchestrator.executor.messages import SetTokenBytes
from orchestrator.job.planning.plan_reuse import fits_plan
from orchestrator.job.request_order import order_requests
from orchestrator.plan import Plan
from orchestrator.processing.input_processor import ProcessedRow
from orchestrator.processing.output_processor import OutputProcessor, build_error_record

_WINDOW_ROWS = 2048
_WINDOW_TOKENS = 1 << 20
_FIRST_WINDOW_ROWS = 256  # the ranks wait while it is tokenized
_MIN_REORDER_BUFFER = 2048  # results that may wait for an earlier row before reading pauses

RestartRanks = Callable[[DeviceOutOfMemoryError], tuple[Executor, Plan]]
"""Loads the ranks again with a smaller batch, or raises if the batch cannot shrink."""


@dataclass
class _RunState:
    """One pass over rows. It may be suspended at any point, and resumed after other passes."""

    on_tokens: Callable[[int], None]
    queue: deque[Request] = field(default_factory=deque)
    input_rows: dict[int, InputRow] = field(default_factory=dict)  # of queued and assigned requests, by index
    in_flight_by_replica: dict[int, dict[int, Request]] = field(default_factory=dict)  # by scheduler rank, then id
    finished_records: dict[int, dict[str, Any]] = field(default_factory=dict)  # not yet yielded, by index
    next_index: int = 0

    @property
    def has_requests_in_flight(self) -> bool:
        return any(self.in_flight_by_replica.values())

    def pop_records(self, in_order: bool) -> list[dict[str, Any]]:
        finished = self.finished_records
        indices = list(takewhile(finished.__contains__, count(self.next_index)) if in_order else finished)
        self.next_index += len(indices)
        return [finished.pop(index) for index in indices]


class Dispatcher:
    def __init__(
        self,
        executor: Executor,
        plan: Plan,
        output_processor: OutputProcessor,
        restart_ranks: RestartRanks | None = None,
    ) -> None:
        self.plan = plan
        self._executor = executor
        self._output_processor = output_processor
        self._restart_ranks = restart_ranks
        self._has_sent_token_bytes = False
        self._active_run: _RunState | None = None  # whose requests the ranks have

    def run(
        self, rows: Iterator[ProcessedRow], on_tokens: Callable[[int], None], in_order: bool = False
    ) -> Iterator[list[dict[str, Any]]]:
        """Yield result records as they finish. `in_order` is for rows whose indices count from 0 with no gap."""
        run = _RunState(on_tokens)
        has_more_rows = True
        window_rows = _FIRST_WINDOW_ROWS
        while has_more_rows or run.input_rows or run.finished_records:
            if has_more_rows and self._can_read_window(run):
                has_more_rows = self._read_window(run, rows, window_rows)
                window_rows = _FIRST_WINDOW_ROWS if in_order else _WINDOW_ROWS
            self._drain_previous_run(run)
            self._assign_requests(run)
            if run.has_requests_in_flight and not (has_more_rows and self._can_read_window(run)):
                self._collect_outputs(run, refill=True)
            if records := run.pop_records(in_order):
                yield records

    def _can_read_window(self, run: _RunState) -> bool:
        reorder_limit = max(_MIN_REORDER_BUFFER, 4 * self.plan.rows_at_once * self.plan.replicas)
        return not run.queue and len(run.finished_records) < reorder_limit

    def _drain_previous_run(self, run: _RunState) -> None:
        """Request ids are not unique across runs, so another run's requests must first leave the ranks."""
        previous = self._active_run
        while previous and previous is not run and previous.has_requests_in_flight:
            self._collect_outputs(previous, refill=False)
        self._active_run = run

    def _collect_outputs(self, run: _RunState, refill: bool) -> None:
        busy_ranks = [rank for rank, requests in run.in_flight_by_replica.items() if requests]
        try:
            messages = self._executor.receive_messages(busy_ranks)
        except DeviceOutOfMemoryError as error:
            self._recover_from_out_of_memory(run, error)
            return
        finished = []
        for rank, progress in messages:
            run.on_tokens(progress.token_count)
            finished += [(run.in_flight_by_replica[rank].pop(output.request_id), output) for output in progress.outputs]
        if refill:
            self._assign_requests(run)
        for request, output in finished:
            row = run.input_rows.pop(request.request_id)
            run.finished_records[row.index] = self._output_processor.build_record(row, request, output)

    def _recover_from_out_of_memory(self, run: _RunState, error: DeviceOutOfMemoryError) -> None:
        if self._restart_ranks is None:
            raise error
        self._executor, self.plan = self._restart_ranks(error)
        self._has_sent_token_bytes = False
        for requests in run.in_flight_by_replica.values():
            run.queue.extendleft(reversed(requests.values()))
        run.in_flight_by_replica = {}

    def _read_window(self, run: _RunState, rows: Iterator[ProcessedRow], row_limit: int) -> bool:
        """Queue the requests of the next rows, and return whether more rows may follow."""
        requests = []
        token_count = 0
        is_window_full = False
        for row_count, (row, request, error) in enumerate(rows, start=1):
            error = error if request is None else self._check_plan_limits(row, request)
            if request is None or error:
                run.finished_records[row.index] = build_error_record(row, str(error))
            else:
                requests.append(request)
                run.input_rows[request.request_id] = row
                token_count += len(request.encoder_token_ids) + len(request.prompt_token_ids)
            is_window_full = row_count >= row_limit or token_count >= _WINDOW_TOKENS
            if is_window_full:
                break
        run.queue += order_requests(requests)
        return is_window_full

    def _assign_requests(self, run: _RunState) -> None:
        in_flight = run.in_flight_by_replica
        for rank in self._executor.scheduler_ranks:
            in_flight.setdefault(rank, {})
        assignments: dict[int, list[Request]] = {}
        while run.queue:
            rank = min(in_flight, key=lambda rank: len(in_flight[rank]))
            if len(in_flight[rank]) >= 2 * self.plan.rows_at_once:
                break
            request = run.queue.popleft()
            in_flight[rank][request.request_id] = request
            assignments.setdefault(rank, []).append(request)
        for rank, requests in assignments.items():
            if not self._has_sent_token_bytes and any(request.sampling_params.stop_strings for request in requests):
                self._send_token_bytes()
            self._executor.send_message(rank, requests)

    def _send_token_bytes(self) -> None:
        for rank in self._executor.scheduler_ranks:
            self._executor.send_message(rank, SetTokenBytes(self._output_processor.token_bytes))
        self._has_sent_token_bytes = True

    def _check_plan_limits(self, row: InputRow, request: Request) -> str | None:
        """Return an error message if the request exceeds the loaded plan's limits, as one from the Python API may."""
        if fits_plan(request, self.plan):
            return None
        max_model_len = self.plan.scheduler_config.max_model_len
        if request.max_length > max_model_len:
            return (
                f"line {row.line} may reach {request.max_length} tokens, but the model was loaded for "
                f"{max_model_len}; raise planner.max_length, or lower generation.max_new_tokens"
            )
        return (
            f"line {row.line} needs more memory for its {request.max_logits_rows} sequences than the model was "
            "loaded for; set its generation.num_beams and max_new_tokens for the whole job"
        )
