"""Detects a CSV file's header line and delimiter: the combination that yields the fields that the job requires."""

import csv
import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from orchestrator.data.checksummed_file import ChecksummedFile
from orchestrator.data.columnar import check_unique_columns
from orchestrator.data.rows import MAX_ROW_CHARS, ROW_SIZE_ERROR
from orchestrator.data.template import PROMPT_ALTERNATIVES, format_field_names, normalize_field_name
from orchestrator.data.text_reader import read_lines
from orchestrator.errors import JobError

DELIMITERS = ",;\t|"
MAX_HEADER_LINE = 50

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class CsvHeader:
    column_names: tuple[str, ...]
    delimiter: str
    skip_initial_space: bool  # a space follows each delimiter, as in "id, prompt"
    first_line: int
    last_line: int

    @property
    def nonblank_names(self) -> list[str]:
        return [name for name in self.column_names if name.strip()]

    @property
    def normalized_names(self) -> set[str]:
        return set(map(normalize_field_name, self.column_names))

    def __str__(self) -> str:
        return f"line {self.first_line} has the fields: {format_field_names(self.nonblank_names)}"


def parse_record(lines: Iterable[str], delimiter: str, skip_initial_space: bool) -> list[str]:
    """Return the cells of the first record, consuming only its lines. Invalid quoting raises `csv.Error`."""
    return next(csv.reader(lines, delimiter=delimiter, skipinitialspace=skip_initial_space, strict=True))


def find_header(file: ChecksummedFile, required_fields: Sequence[str]) -> CsvHeader | None:
    """Return the first header that has all `required_fields`, or None if the file is blank."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))  # the module has only this global setting
    leading_lines = _read_leading_lines(file)
    if not any(map(str.strip, leading_lines)):
        return None
    candidates = list(_iterate_candidates(leading_lines))
    required_names = set(map(normalize_field_name, required_fields))
    matches = [header for header in candidates if required_names <= header.normalized_names]
    if not matches:
        matches = [header for header in candidates if PROMPT_ALTERNATIVES & header.normalized_names]
    if not matches:
        raise _make_missing_header_error(file.name, required_fields, candidates)

    header = matches[0]
    conflicting_header = _find_conflicting_header(header, matches, candidates)
    if required_fields and conflicting_header:
        raise JobError(
            f"{file.name} has two possible headers: split at {header.delimiter!r}, {header}; split at "
            f"{conflicting_header.delimiter!r}, {conflicting_header}. Remove any lines above the header, "
            "put its names in quotes, and check the names in input.template."
        )
    check_unique_columns(header.nonblank_names, file.name)
    if candidates[0].first_line < header.first_line:
        logger.warning("%s: the header is on line %d; the lines above it are skipped", file.name, header.first_line)
    return header


def _read_leading_lines(file: ChecksummedFile) -> list[str]:
    lines: list[str] = []
    for line_number, text in islice(read_lines(file), MAX_HEADER_LINE):
        if text is None and not any(map(str.strip, lines)):
            raise JobError(f"{file.name} has no header: line {line_number} {ROW_SIZE_ERROR}.")
        if text is None or sum(map(len, lines)) + len(text) > MAX_ROW_CHARS:
            break
        lines.append(text)
    return lines


def _iterate_candidates(lines: list[str]) -> Iterator[CsvHeader]:
    """Yield every parse of a line as the header: in line order, and for each line the most frequent delimiter first."""
    for line_index, text in enumerate(lines):
        for delimiter in sorted(DELIMITERS, key=text.count, reverse=True):
            skip_initial_space = delimiter in text and text.count(delimiter) == text.count(delimiter + " ")
            remaining_lines = iter(lines[line_index:])
            try:
                # Names keep their leading spaces, unless a space would prevent a quote from being parsed.
                names = parse_record(remaining_lines, delimiter, skip_initial_space and '"' in text)
            except csv.Error:
                continue
            if any(name.strip(DELIMITERS + " ") for name in names):
                # A quoted name may span lines; the header ends where the parser stopped consuming them.
                last_line = len(lines) - len(list(remaining_lines))
                yield CsvHeader(tuple(names), delimiter, skip_initial_space, line_index + 1, last_line)


def _find_conflicting_header(
    header: CsvHeader, matches: list[CsvHeader], candidates: list[CsvHeader]
) -> CsvHeader | None:
    name_count = len(header.nonblank_names)
    for other_header in matches:
        is_other_delimiter = (
            other_header.first_line == header.first_line and other_header.column_names != header.column_names
        )
        header_may_be_title = name_count == 1 and len(other_header.nonblank_names) > 1
        if is_other_delimiter or header_may_be_title:
            return other_header
    # Directly below a line with as many cells, `header` may be a data row that contains a required name.
    for other_header in candidates:
        has_same_dialect = (
            other_header.delimiter == header.delimiter and other_header.skip_initial_space == header.skip_initial_space
        )
        is_previous_line = other_header.last_line + 1 == header.first_line
        has_same_name_count = len(other_header.nonblank_names) == name_count
        if name_count > 1 and is_previous_line and has_same_dialect and has_same_name_count:
            return other_header
    return None


def _make_missing_header_error(filename: str, required_fields: Sequence[str], candidates: list[CsvHeader]) -> JobError:
    required_names = set(map(normalize_field_name, required_fields))

    def score_candidate(header: CsvHeader) -> tuple[int, bool]:
        return len(required_names & header.normalized_names), len(header.nonblank_names) > 1

    if candidates:  # the first line may be a title, so the best candidate is listed too
        listed_headers = (candidates[0], max(candidates, key=score_candidate))
        details = "; ".join(dict.fromkeys(map(str, listed_headers)))
    else:
        details = "their quotes are unbalanced"
    return JobError(
        f"{filename} has no header with {' and '.join(map(repr, required_fields)) or 'a name'} in its first "
        f"{MAX_HEADER_LINE} lines: {details}. "
        "Name fields that exist in input.template and input.reference, or add a header."
    )
