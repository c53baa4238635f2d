"""Reads JSON Lines and JSON documents.

Both readers parse with the standard library, so a row has the same value in either format. Event parsers such as
ijson report no line numbers, and do not bound the size of a string.
"""

import json
import re
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import IO, Any

from orchestrator.data.checksummed_file import ChecksummedFile
from orchestrator.data.columnar import split_columns, split_pandas_envelope
from orchestrator.data.rows import (
    INTEGER_SIZE_ERROR,
    MAX_ROW_CHARS,
    NESTING_DEPTH_ERROR,
    ROW_SIZE_ERROR,
    NumberedValues,
    ParseError,
)
from orchestrator.data.template import PROMPT_ALTERNATIVES, normalize_field_name
from orchestrator.data.text_reader import BYTE_ORDER_MARK, CHUNK_CHARS, open_text_stream, read_text
from orchestrator.errors import JobError

_DECODER = json.JSONDecoder(strict=False)  # a raw tab inside a string is unambiguous
_TOKEN_START_PATTERN = re.compile(rf"[^\s{BYTE_ORDER_MARK}]")
_LOOKAHEAD_CHARS = 16  # a number that is split by the end of a chunk would still parse


def read_json_lines(file: ChecksummedFile) -> NumberedValues:
    for line_number, text in read_text(file):
        if line_number == 1 and text == "[":
            raise JobError(f"{file.name} contains one JSON array, not a row on each line. Rename it to end in .json.")
        try:
            value = text if isinstance(text, ParseError) else _DECODER.decode(text)
        except (ValueError, RecursionError) as error:
            value = ParseError(_describe_decode_error(error))
        yield line_number, value


def read_json(file: ChecksummedFile) -> NumberedValues:
    """Read one array of rows, or a sequence of top-level rows, which is what `datasets` saves as .json."""
    with open_text_stream(file) as stream:
        scanner = _JsonScanner(stream, file.name)
        if not scanner.consume_character("["):
            while scanner.peek_character():
                yield scanner.line_number, scanner.read_value()
            return
        while not scanner.consume_character("]"):
            if not scanner.peek_character():
                raise scanner.make_error("ends the file before the array's closing ']'")
            yield scanner.line_number, scanner.read_value()
            if not scanner.consume_character(",") and scanner.peek_character() not in ("]", ""):
                raise scanner.make_error("is not valid JSON: expected ',' or ']' after a row")
        if scanner.peek_character():
            raise scanner.make_error("has more text after the array's closing ']'")


def read_json_table(file: ChecksummedFile, required_fields: Sequence[str], is_json_lines: bool) -> list[Any] | None:
    """Return the records of a file that is a single object holding a whole table. Return None for any other file."""
    with open_text_stream(file) as stream:
        if _JsonScanner(stream, file.name).peek_character() != "{":
            return None
    read_values = read_json_lines if is_json_lines else read_json
    values = [value for _, value in islice(read_values(file), 2)]
    if len(values) != 1 or not isinstance(values[0], dict):
        return None
    document = values[0]
    records = split_pandas_envelope(document)
    if records is not None:
        return records
    if is_json_lines and not all(map(_has_integer_keys, document.values())):
        return None  # by the format's definition a line is one row, unless it is clearly pandas' default orientation
    return _split_document(document, required_fields, file.name)


def _split_document(document: dict[str, Any], required_fields: Sequence[str], filename: str) -> list[Any] | None:
    required_names = set(map(normalize_field_name, required_fields))

    def has_prompt_fields(field_names: Iterable[str]) -> bool:
        normalized_names = set(map(normalize_field_name, field_names))
        return required_names <= normalized_names or bool(PROMPT_ALTERNATIVES & normalized_names)

    if not has_prompt_fields(document):
        values = list(document.values())
        if values and all(isinstance(value, dict) and has_prompt_fields(value) for value in values):
            return values  # pandas' `index` orientation
        return None
    records = split_columns(document)
    if records is not None:
        return records
    required_values = [value for name, value in document.items() if normalize_field_name(name) in required_names]
    if required_values and all(isinstance(value, list | dict) and len(value) > 1 for value in required_values):
        raise JobError(
            f"{filename} is ambiguous: it contains one object, whose field {required_fields[0]!r} has several values. "
            "Write it as an array with an object for each row; if it is one row, enclose it in [ and ]."
        )
    return None


def _has_integer_keys(value: Any) -> bool:
    return isinstance(value, dict) and bool(value) and all(map(str.isdigit, value))


def _describe_decode_error(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"is not valid JSON: {error.msg.removesuffix(' at')} at character {error.pos + 1} of the row"
    return NESTING_DEPTH_ERROR if isinstance(error, RecursionError) else INTEGER_SIZE_ERROR


class _JsonScanner:
    """Reads JSON values from a stream, buffering little more than one value."""

    def __init__(self, stream: IO[str], filename: str) -> None:
        self.line_number = 1
        self._stream = stream
        self._filename = filename
        self._buffer = ""
        self._position = 0

    def peek_character(self) -> str:
        """Skip whitespace and byte-order marks. Return the next character, or '' at the end of the stream."""
        while True:
            match = _TOKEN_START_PATTERN.search(self._buffer, self._position)
            if match:
                self._advance_position(match.start())
                return match[0]
            self._advance_position(len(self._buffer))
            if not self._fill_buffer():
                return ""

    def consume_character(self, character: str) -> bool:
        if self.peek_character() != character:
            return False
        self._position += 1
        return True

    def read_value(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._position)
            except json.JSONDecodeError as error:
                is_oversized = len(self._buffer) - self._position > MAX_ROW_CHARS
                if not is_oversized and self._fill_buffer():
                    continue
                is_incomplete = error.msg.startswith("Unterminated") or error.pos > len(self._buffer) - _LOOKAHEAD_CHARS
                if is_oversized and is_incomplete:
                    raise self.make_error(ROW_SIZE_ERROR) from None
                error.pos -= self._position
                raise self.make_error(_describe_decode_error(error)) from None
            except (ValueError, RecursionError) as error:
                raise self.make_error(_describe_decode_error(error)) from None
            if end - self._position > MAX_ROW_CHARS:
                raise self.make_error(ROW_SIZE_ERROR)
            if len(self._buffer) - end >= _LOOKAHEAD_CHARS or not self._fill_buffer():
                self._advance_position(end)
                return value

    def make_error(self, description: str) -> JobError:
        return JobError(
            f"{self._filename}: line {self.line_number} {description}. A .json file cannot be read past an invalid "
            "row. Fix it, or use a .jsonl file with a row on each line, where only that row would fail."
        )

    def _advance_position(self, position: int) -> None:
        self.line_number += self._buffer.count("\n", self._position, position)
        self._position = position

    def _fill_buffer(self) -> bool:
        """Append the next chunk to the unread part of the buffer. Return False at the end of the stream."""
        # Doubling the buffer keeps the total cost of reparsing a long row linear in its size.
        chunk = self._stream.read(max(CHUNK_CHARS, len(self._buffer) - self._position))
        if chunk:
            self._buffer = self._buffer[self._position :] + chunk
            self._position = 0
        return bool(chunk)
