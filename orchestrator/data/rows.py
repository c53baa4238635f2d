"""`InputRow`, the record that every reader yields, and the limits that apply to each row."""

import base64
import datetime
import decimal
import math
import numbers
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from orchestrator.data.columnar import iterate_records
from orchestrator.errors import RowError

MAX_ROW_CHARS = 16_000_000
MAX_NESTING_DEPTH = 64
MAX_INTEGER_DIGITS = 4300  # Python's limit on int-to-str conversion
MAX_DISPLAYED_NAME_CHARS = 80  # of a field name in an error message

# Error descriptions are predicates: they complete the sentence "line 7 ...".
ROW_SIZE_ERROR = f"is over the limit of {MAX_ROW_CHARS:,} characters for a row"
NESTING_DEPTH_ERROR = f"is nested deeper than the limit of {MAX_NESTING_DEPTH} levels"
INTEGER_SIZE_ERROR = f"has an integer over the limit of {MAX_INTEGER_DIGITS:,} digits"

_INTEGER_UPPER_BOUND = 10**MAX_INTEGER_DIGITS


@dataclass(frozen=True, slots=True)
class InputRow:
    """One input record. `fields` is strict JSON; if `error` is set, it holds only the fields that could be read."""

    index: int
    line: int
    fields: dict[str, Any]
    error: str | None = None


@dataclass(frozen=True, slots=True)
class ParseError:
    """Yielded by a reader instead of a value that it could not parse."""

    description: str


NumberedValues = Iterator[tuple[int, Any]]
"""A reader's output: the number of the line on which each value starts, and the value."""


def iterate_rows(data: Iterable[str | Mapping]) -> Iterator[InputRow]:
    """Convert prompts, mappings, a DataFrame, an Arrow table or a dict of columns to rows, lazily."""
    return build_rows(enumerate(iterate_records(data), start=1))


def build_rows(numbered_values: NumberedValues) -> Iterator[InputRow]:
    for index, (line_number, value) in enumerate(numbered_values):
        fields, error = _convert_to_fields(value)
        yield InputRow(index, line_number, fields, f"line {line_number} {error}" if error else None)


def _convert_to_fields(value: Any) -> tuple[dict[str, Any], str | None]:
    """Return the fields of `value` as strict JSON, and a description of the first error."""
    if isinstance(value, ParseError):
        return {}, value.description
    if isinstance(value, str):
        value = {"prompt": value}
    elif not isinstance(value, dict | Mapping):  # `dict` first: it skips the slower ABC check
        description = "null" if value is None else f"a value of type {type(value).__name__}"
        return {}, f"contains {description}; a row is an object with fields, or a string"

    converter = _JsonConverter()
    fields: dict[str, Any] = {}
    first_error = None
    for name, field_value in value.items():
        try:
            fields[converter.validate_text(str(name))] = converter.convert_value(field_value, depth=1)
        except RowError as error:
            # The other fields are kept, so that the error record still carries the row's id.
            first_error = first_error or f"{error} (field {str(name)[:MAX_DISPLAYED_NAME_CHARS]!r})"
            if converter.remaining_chars < 0:
                break
    return fields, first_error


class _JsonConverter:
    """Copies one row's values into strict JSON. Raises `RowError` as soon as the row exceeds a limit."""

    __slots__ = ("remaining_chars",)

    def __init__(self) -> None:
        self.remaining_chars = MAX_ROW_CHARS

    def validate_text(self, text: str) -> str:
        self._count_characters(len(text))
        if not text.isascii():
            try:
                text.encode()
            except UnicodeEncodeError as error:
                raise RowError(f"has a lone surrogate, {text[error.start]!r}") from None
        return text

    def convert_value(self, value: Any, depth: int) -> Any:
        if isinstance(value, str):
            return self.validate_text(value)
        self._count_characters(1)
        if isinstance(value, int):
            if abs(value) >= _INTEGER_UPPER_BOUND:
                raise RowError(INTEGER_SIZE_ERROR)
            return value
        if value is None or (isinstance(value, float) and math.isfinite(value)):
            return value
        if isinstance(value, bytes) or not isinstance(value, list | Sequence | Mapping):
            return self.convert_value(_convert_non_json_value(value), depth)
        if depth >= MAX_NESTING_DEPTH:
            raise RowError(NESTING_DEPTH_ERROR)
        if isinstance(value, list | Sequence):
            return [self.convert_value(item, depth + 1) for item in value]
        return {self.validate_text(str(key)): self.convert_value(item, depth + 1) for key, item in value.items()}

    def _count_characters(self, char_count: int) -> None:
        self.remaining_chars -= char_count
        if self.remaining_chars < 0:
            raise RowError(ROW_SIZE_ERROR)


def _convert_non_json_value(value: Any) -> Any:
    if type(value).__name__ in ("NAType", "NaTType"):  # pandas' missing values
        return None
    if isinstance(value, float):
        if math.isnan(value):  # also a missing value in pandas
            return None
        return "Infinity" if value > 0 else "-Infinity"
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return {"base64": base64.b64encode(value).decode()}
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta | decimal.Decimal | uuid.UUID):
        return str(value)
    if isinstance(value, numbers.Real) and not isinstance(value, numbers.Integral):
        return float(value)
    if hasattr(value, "tolist"):  # arrays, tensors and their scalars
        python_value = value.tolist()
        if type(python_value) is not type(value):
            return python_value
    raise RowError(f"has a value of type {type(value).__name__}, which JSON cannot represent")
