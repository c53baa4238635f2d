"""The append-only file of result records, in completion order."""

import json
import os
import re
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from orchestrator.errors import JobError
from orchestrator.storage.strict_json import encode_json
from orchestrator.utils.atomic_file import sync_descriptor

_SYNC_INTERVAL_SECONDS = 1.0
_INDEX_PATTERN = re.compile(rb'\{"index": (\d+)[,}]')


class IndexSet:
    """A set of row indices. Rows complete nearly in order, so only the indices after the first gap use memory."""

    def __init__(self, first_gap: int = 0) -> None:
        self._first_gap = first_gap
        self._indices_after_gap: set[int] = set()

    def add_index(self, index: int) -> None:
        if index >= self._first_gap:
            self._indices_after_gap.add(index)
        while self._first_gap in self._indices_after_gap:
            self._indices_after_gap.remove(self._first_gap)
            self._first_gap += 1

    @property
    def end_index(self) -> int:
        """The highest index plus one."""
        return max(self._indices_after_gap, default=self._first_gap - 1) + 1

    def __contains__(self, index: int) -> bool:
        return index < self._first_gap or index in self._indices_after_gap

    def __len__(self) -> int:
        return self._first_gap + len(self._indices_after_gap)


class _LineExtent(NamedTuple):
    row_index: int
    offset: int
    length: int


class Journal:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptor: int | None = None
        self._last_sync_time = 0.0
        self._torn_line_offset: int | None = None  # of a partially written last line
        self._corrupt_line_offsets: set[int] = set()  # of complete lines that do not parse, as after a power failure

    def scan_indices(self) -> IndexSet:
        """Return the indices of the intact records. The file is not modified."""
        indices = IndexSet()
        for offset, line in self._iterate_lines():
            match = _INDEX_PATTERN.match(line)
            if not line.endswith(b"\n"):
                self._torn_line_offset = offset
            elif match and _is_valid_json(line):
                indices.add_index(int(match[1]))
            else:
                self._corrupt_line_offsets.add(offset)
        return indices

    def open_for_append(self) -> None:
        self._descriptor = os.open(self.path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
        self._last_sync_time = time.monotonic()
        self._truncate_torn_line(self._descriptor)

    def append_records(self, records: Sequence[dict]) -> None:
        descriptor = self._descriptor
        if descriptor is None:
            raise RuntimeError("append_records() requires open_for_append()")
        unwritten = memoryview(b"".join(encode_json({"index": record["index"], **record}) for record in records))
        self._truncate_torn_line(descriptor)
        self._torn_line_offset = os.fstat(descriptor).st_size  # remains set if a write fails
        while unwritten:  # a single write, unless the disk is full
            unwritten = unwritten[os.write(descriptor, unwritten) :]
        self._torn_line_offset = None
        if time.monotonic() - self._last_sync_time >= _SYNC_INTERVAL_SECONDS:
            self.check_not_removed()
            sync_descriptor(descriptor)
            self._last_sync_time = time.monotonic()

    def check_not_removed(self) -> None:
        """Raise JobError if `path` no longer names the open file. Writes to an unlinked file succeed, and are lost."""
        assert self._descriptor is not None
        file_status = os.fstat(self._descriptor)
        if self.path.exists() and os.path.samestat(file_status, self.path.stat()):
            return
        raise JobError(
            f"{self.path} was deleted or moved while the job was writing to it, so the job stopped. If output.dir was "
            "moved, run the job with the new output.dir to resume. Otherwise its rows are lost: run the job again."
        )

    def close(self) -> None:
        descriptor = self._descriptor
        if descriptor is None:
            return
        self._descriptor = None
        try:
            sync_descriptor(descriptor)
        finally:
            os.close(descriptor)

    def iterate_stored_lines(self) -> Iterator[bytes]:
        """Yield the lines that `scan_indices` found intact, sorted by row index. Rows may be missing."""
        with self.path.open("rb", buffering=0) as file:
            for extent in sorted(self._iterate_extents()):
                yield os.pread(file.fileno(), extent.length, extent.offset)

    def iterate_all_rows_in_order(self, row_count: int) -> Iterator[bytes]:
        """Yield the lines of rows 0 to `row_count` - 1 in order. The reorder buffer holds only file offsets."""
        reorder_buffer: dict[int, _LineExtent] = {}
        next_index = 0
        with self.path.open("rb", buffering=0) as file:
            for extent in self._iterate_extents():
                index = extent.row_index
                if index >= row_count:
                    raise self._make_extra_row_error(f"row {index}, but the job has only {row_count} rows")
                if index < next_index or index in reorder_buffer:
                    raise self._make_extra_row_error(f"row {index} twice")
                reorder_buffer[index] = extent
                while next_index in reorder_buffer:
                    next_extent = reorder_buffer.pop(next_index)
                    yield os.pread(file.fileno(), next_extent.length, next_extent.offset)
                    next_index += 1
        if next_index < row_count:
            raise JobError(f"{self.path} is missing row {next_index}. Run the job again to compute the missing rows.")

    def _make_extra_row_error(self, description: str) -> JobError:
        return JobError(f"{self.path} holds {description}. Remove that line, and run the job again.")

    def _truncate_torn_line(self, descriptor: int) -> None:
        if self._torn_line_offset is not None:
            os.ftruncate(descriptor, self._torn_line_offset)
            self._torn_line_offset = None

    def _iterate_extents(self) -> Iterator[_LineExtent]:
        for offset, line in self._iterate_lines():
            match = _INDEX_PATTERN.match(line)
            if match and offset not in self._corrupt_line_offsets and offset != self._torn_line_offset:
                yield _LineExtent(int(match[1]), offset, len(line))

    def _iterate_lines(self) -> Iterator[tuple[int, bytes]]:
        """Yield each line's byte offset and content."""
        offset = 0
        with self.path.open("rb") as file:
            for line in file:
                yield offset, line
                offset += len(line)


def _is_valid_json(line: bytes) -> bool:
    try:
        json.loads(line.decode())
    except ValueError:
        return False
    return True
