"""The pass over the input that precedes weight loading: it counts the rows, and measures their workload."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from orchestrator.data.rows import InputRow
from orchestrator.data.template import get_field
from orchestrator.engine.request import Request
from orchestrator.errors import JobError, RowError
from orchestrator.job.planning.workload import measure_workload
from orchestrator.job.progress import track_rows
from orchestrator.planners.inputs import Workload
from orchestrator.processing.input_processor import InputProcessor

EXHAUSTIVE_SCAN_ROWS = 4096
_SAMPLE_STRIDE = 31  # a prime, so that inputs which alternate between kinds of rows are sampled evenly
_LENGTH_GROWTH_FACTOR = 1.05


@dataclass
class InputStatistics:
    row_count: int = 0
    pending_row_count: int = 0  # rows that are not stored yet
    is_sampled: bool = False  # whether `workload` was measured on only some of the pending rows
    workload: Workload | None = None  # None if no pending row is valid


def scan_input(
    task: str,
    iterate_rows: Callable[[], Iterable[InputRow]],
    input_processor: InputProcessor,
    is_row_stored: Callable[[int], bool] = lambda _: False,
) -> InputStatistics:
    """Count the rows and measure the pending ones. Raise JobError for a problem that all rows share.

    Tokenizing a large input would delay the first result, so only a sample of it is measured. The caller must then
    expect requests that exceed the workload's maxima.
    """
    scan = _InputScan(task, input_processor, is_row_stored, allow_sampling=True)
    try:
        statistics = scan.compute_statistics(iterate_rows())
        if statistics.workload or not statistics.is_sampled:
            return statistics
    except JobError:
        if not scan.statistics.is_sampled:
            raise
    # A sample cannot show that something holds for every row.
    return _InputScan(task, input_processor, is_row_stored, allow_sampling=False).compute_statistics(iterate_rows())


class _InputScan:
    def __init__(
        self, task: str, input_processor: InputProcessor, is_row_stored: Callable[[int], bool], allow_sampling: bool
    ) -> None:
        self._task = task
        self._input_processor = input_processor
        self._is_row_stored = is_row_stored
        self._allow_sampling = allow_sampling
        self._first_error = ""
        self.statistics = InputStatistics()

    def compute_statistics(self, rows: Iterable[InputRow]) -> InputStatistics:
        statistics = self.statistics
        with track_rows(rows, "Scanning the input") as tracked_rows:
            workload = measure_workload(self._task, self._iterate_requests(self._select_rows(tracked_rows)))
        if not statistics.row_count:
            raise JobError("the input has no rows; set input.path to a file with some, or give input.prompts")
        if statistics.pending_row_count == statistics.row_count:
            if not workload:
                raise JobError(f"no row can be run: {self._first_error}{_get_template_hint(self._first_error)}")
            self._input_processor.check_unused_settings()
        if workload and statistics.is_sampled:
            workload = replace(workload, row_count=statistics.pending_row_count)
        statistics.workload = workload
        return statistics

    def _select_rows(self, rows: Iterable[InputRow]) -> Iterator[InputRow]:
        """Count `rows`, and yield the pending ones to measure: the first, a strided sample, and each new largest."""
        statistics = self.statistics
        max_row_length = 0
        for row in rows:
            statistics.row_count += 1
            if self._is_row_stored(row.index):
                continue
            statistics.pending_row_count += 1
            row_length = sum(len(value) for value in row.fields.values() if isinstance(value, str | list))
            if (
                not self._allow_sampling
                or statistics.pending_row_count <= EXHAUSTIVE_SCAN_ROWS
                or statistics.pending_row_count % _SAMPLE_STRIDE == 0
                or row_length > _LENGTH_GROWTH_FACTOR * max_row_length
            ):
                max_row_length = max(max_row_length, row_length)
                yield row
            else:
                statistics.is_sampled = True

    def _iterate_requests(self, rows: Iterable[InputRow]) -> Iterator[Request]:
        for processed_row in self._input_processor.process_rows(rows):
            if processed_row.request:
                yield processed_row.request
            elif not self._first_error:
                self._first_error = str(processed_row.error)


def check_reference_field(rows: Iterable[InputRow], field_name: str) -> None:
    """Raise JobError if no row has `field_name`, the value of `input.reference`."""
    first_error = None
    for row in rows:
        try:
            get_field(row, field_name)
            return
        except RowError as error:
            first_error = first_error or error
    if first_error:
        raise JobError(f"no row has the field that input.reference names: {first_error}")


def _get_template_hint(error: str) -> str:
    if "has no field" not in error:
        return ""
    return ". Name the right ones in input.template: \"input.template='{field}'\""
