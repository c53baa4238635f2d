"""Reads CSV and TSV files."""

import csv
import logging
import re
from collections.abc import Iterator
from itertools import dropwhile

from orchestrator.data.checksummed_file import ChecksummedFile
from orchestrator.data.csv_header import CsvHeader, parse_record
from orchestrator.data.rows import MAX_ROW_CHARS, ROW_SIZE_ERROR, NumberedValues, ParseError
from orchestrator.data.text_reader import BYTE_ORDER_MARK, NumberedLine, read_lines
from orchestrator.errors import JobError

MAX_ROW_LINES = 100_000
_MAX_WARNINGS = 5
_DIGITS_PATTERN = re.compile(r"\d+")
_NO_DELIMITER = "\ud800"  # decoded UTF-8 never contains a surrogate
_UNBALANCED_QUOTE_ERROR = (
    "has an unbalanced quote, or a quoted cell that spans what appear to be other rows; "
    'put the whole cell in quotes, and write each quote inside it as ""'
)

logger = logging.getLogger(__name__)

_ParsedRecord = dict[str, str] | ParseError


class CsvReader:
    """Reads the rows below `header`."""

    def __init__(self, file: ChecksummedFile, header: CsvHeader) -> None:
        self._file = file
        self._header = header
        self._column_names = list(header.column_names)
        self._column_count = len(header.column_names)
        self._has_unnamed_columns = len(header.nonblank_names) < self._column_count
        self._delimiter = header.delimiter if self._column_count > 1 else _NO_DELIMITER
        # A comma or semicolon that is followed by a space is punctuation, unless the header uses that style.
        lookahead = "" if header.skip_initial_space or self._delimiter == "\t" else "(?! )"
        self._unquoted_delimiter_pattern = re.compile(re.escape(self._delimiter) + lookahead)
        self._last_warned_line = 0
        self._remaining_warnings = _MAX_WARNINGS

    def read_values(self) -> NumberedValues:
        return self._parse_lines(self._read_data_lines())

    def has_repeated_header(self) -> bool:
        return any(self._is_repeated_header(line) for line in self._read_data_lines())

    def _read_data_lines(self) -> Iterator[NumberedLine]:
        return dropwhile(lambda line: line.number <= self._header.last_line, read_lines(self._file))

    def _parse_lines(self, lines: Iterator[NumberedLine]) -> NumberedValues:
        line = next(lines, None)
        while line is not None:
            consumed_lines = [line]
            is_blank = line.text is not None and not line.text.replace(self._delimiter, "").strip()
            if not is_blank and not self._is_repeated_header(line):
                yield line.number, self._parse_record(consumed_lines, lines)
            if len(consumed_lines) == 1:
                line = next(lines, None)
                continue
            # An unbalanced quote consumed these lines. The last may open a quoted cell of its own; the others are
            # parsed individually, which keeps the time linear for any distribution of quotes.
            for consumed_line in consumed_lines[1:-1]:
                yield from self._parse_lines(iter([consumed_line]))
            line = consumed_lines[-1]

    def _is_repeated_header(self, line: NumberedLine) -> bool:
        """Return whether `line` is the header of another file that was concatenated to the first."""
        if line.text is None:
            return False
        has_byte_order_mark = line.text.startswith(BYTE_ORDER_MARK)
        # With one column, only a byte-order mark distinguishes a header from a cell with the same text.
        if not has_byte_order_mark and (self._column_count == 1 or self._column_names[-1] not in line.text):
            return False
        try:
            cells = parse_record([line.text.lstrip(BYTE_ORDER_MARK)], self._delimiter, self._header.skip_initial_space)
        except csv.Error:
            return False
        names = [cell.strip() for cell in cells]
        expected_names = [name.strip() for name in self._column_names]
        if names != expected_names and sorted(names) == sorted(expected_names):
            raise JobError(
                f"{self._file.name}: line {line.number} is another header, with the columns in a different order. "
                "Give the concatenated files the same column order."
            )
        return names == expected_names

    def _parse_record(self, consumed_lines: list[NumberedLine], lines: Iterator[NumberedLine]) -> _ParsedRecord:
        """Parse the record that starts at `consumed_lines[0]`.

        Lines that were read from `lines` but are not part of the record remain appended to `consumed_lines`.
        """
        line_number, text = consumed_lines[0]
        if text is None:
            return ParseError(ROW_SIZE_ERROR)
        record_lines = _iterate_record_lines(text, consumed_lines, lines)
        try:
            cells = parse_record(record_lines, self._delimiter, self._header.skip_initial_space)
        except csv.Error:
            return self._handle_unbalanced_quote(text)
        if len(consumed_lines) > 1:
            if len(cells) < self._column_count or any(cells[self._column_count :]):
                return self._handle_unbalanced_quote(text)
            # Two unbalanced quotes form a valid cell. Its lines are split into rows only if `_are_separate_rows`;
            # if they merely have a row's cell count, they stay one cell, with a warning.
            candidate_rows = self._split_continuation_lines(consumed_lines)
            if candidate_rows:
                if self._are_separate_rows(candidate_rows, cells):
                    return self._handle_unbalanced_quote(text)
                self._warn_joined_lines(line_number, consumed_lines[-1].number)
            del consumed_lines[1:]
        return self._build_fields(cells)

    def _split_continuation_lines(self, record_lines: list[NumberedLine]) -> list[list[str]]:
        """Return the cells of those continuation lines that have a full row's cell count, if most of them do."""
        first_cells, *continuation_cells = [
            self._unquoted_delimiter_pattern.split(line.text.rstrip("\r\n"))
            for line in record_lines
            if line.text and not line.text.isspace()
        ]
        full_rows = [cells for cells in continuation_cells if len(cells) == self._column_count]
        if len(first_cells) >= self._column_count and 2 * len(full_rows) > len(continuation_cells):
            return full_rows
        return []

    def _are_separate_rows(self, candidate_rows: list[list[str]], record_cells: list[str]) -> bool:
        """Return whether the lines have tab delimiters, or all start or end with a value shaped like the row's id."""
        if self._delimiter == "\t" and all(cells[0] for cells in candidate_rows):
            return True
        for column_index in (0, self._column_count - 1):
            shapes = {_DIGITS_PATTERN.sub("0", cells[column_index]) for cells in [record_cells, *candidate_rows]}
            if record_cells[column_index] and len(shapes) == 1:
                return True
        return False

    def _warn_joined_lines(self, first_line: int, last_line: int) -> None:
        if first_line <= self._last_warned_line or not self._remaining_warnings:  # a later pass repeats no warning
            return
        self._last_warned_line = first_line
        self._remaining_warnings -= 1
        suffix = "" if self._remaining_warnings else " (further cases are not reported)"
        logger.warning("%s: quotes join lines %d to %d into one row%s", self._file.name, first_line, last_line, suffix)

    def _handle_unbalanced_quote(self, text: str) -> _ParsedRecord:
        # Most TSV files use no quoting, so in them an invalid quote is literal text.
        cells = text.rstrip("\r\n").split("\t")
        if self._delimiter == "\t" and len(cells) == self._column_count:
            return self._build_fields(cells)
        return ParseError(_UNBALANCED_QUOTE_ERROR)

    def _build_fields(self, cells: list[str]) -> _ParsedRecord:
        if len(cells) > self._column_count and any(map(str.strip, cells[self._column_count :])):
            return ParseError(
                f"has {len(cells)} cells, but the header has {self._column_count}; "
                f"put a cell that contains {self._delimiter!r} in quotes"
            )
        named_cells = zip(self._column_names, cells, strict=False)  # a short row lacks its last fields
        if not self._has_unnamed_columns:
            return dict(named_cells)
        return {
            name if name.strip() else f"column {column_number}": cell
            for column_number, (name, cell) in enumerate(named_cells, start=1)
            if name.strip() or cell
        }


def _iterate_record_lines(
    first_text: str, consumed_lines: list[NumberedLine], lines: Iterator[NumberedLine]
) -> Iterator[str]:
    """Yield the lines of one record up to the size limits, appending each line read to `consumed_lines`."""
    yield first_text.lstrip(BYTE_ORDER_MARK)
    char_count = len(first_text)
    for line in lines:
        consumed_lines.append(line)
        if line.text is None:
            return
        char_count += len(line.text)
        if char_count > MAX_ROW_CHARS or len(consumed_lines) > MAX_ROW_LINES:
            return
        yield line.text
