"""Formats numbers, tables and untrusted text for the terminal."""

from __future__ import annotations

import re
from collections.abc import Sequence

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_MAX_DISPLAYED_RANGES = 12


def escape_control_characters(text: str) -> str:
    """Replace control characters with U+FFFD, so that model output or input text cannot emit escape sequences."""
    return _CONTROL_CHARACTERS.sub("\ufffd", text)


def format_table(rows: list[list[str]]) -> list[str]:
    """Return one indented line per row, with left-aligned columns."""
    column_widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, column_widths)).rstrip() for row in rows]


def format_bytes(byte_count: float) -> str:
    for unit, unit_bytes in (("GiB", 2**30), ("MiB", 2**20)):
        if byte_count >= unit_bytes:
            return f"{byte_count / unit_bytes:.1f} {unit}"
    return f"{byte_count / 2**10:.1f} KiB"


def format_ranges(numbers: Sequence[int], range_separator: str = " to ") -> str:
    """Collapse consecutive numbers: `[1, 2, 3, 8]` becomes "1 to 3, 8"."""
    ranges: list[list[int]] = []
    for number in numbers:
        if ranges and number == ranges[-1][-1] + 1:
            ranges[-1].append(number)
        else:
            ranges.append([number])
    labels = [f"{span[0]}{range_separator}{span[-1]}" if len(span) > 1 else str(span[0]) for span in ranges]
    if len(labels) > _MAX_DISPLAYED_RANGES:
        labels = [*labels[: _MAX_DISPLAYED_RANGES - 1], "...", labels[-1]]
    return ", ".join(labels)


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
