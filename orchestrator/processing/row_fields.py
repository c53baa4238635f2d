"""Extracts the fields that have a meaning of their own, such as `messages` and `continuation`, from a row."""

from __future__ import annotations

import json
from functools import lru_cache
from typing import Any

from orchestrator.data.rows import InputRow
from orchestrator.data.template import resolve_field_name
from orchestrator.errors import RowError

# A CSV cell, or a column whose rows differ in structure, holds these as JSON text.
_STRUCTURED_FIELDS = frozenset(
    {
        "attention_mask",
        "chat_template_kwargs",
        "decoder_input_ids",
        "documents",
        "generation",
        "input_ids",
        "messages",
        "position_ids",
        "token_type_ids",
        "tools",
    }
)


def extract_fields(row: InputRow, names: tuple[str, ...]) -> dict[str, Any]:
    """Return the values of those `names` that `row` has, matched like a template's. Null and empty cells are absent."""
    fields = {}
    for name, actual_name in _resolve_field_names(tuple(row.fields), names):
        value = row.fields[actual_name]
        if name in _STRUCTURED_FIELDS and isinstance(value, str):
            value = parse_json_cell(value) if value else None
        if value is not None:
            fields[name] = value
    return fields


def parse_json_cell(text: str) -> Any:
    """Return the list or object that `text` encodes, or else `text` itself."""
    if not text.startswith(("[", "{")):
        return text
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def validate_id_list(value: Any, field_name: str, id_count: int) -> list[int]:
    """Return `value` if it is a list of integers in `range(id_count)`."""
    for item in value if isinstance(value, list) else [str(value)]:
        if type(item) is not int or not 0 <= item < id_count:
            raise RowError(f"has {item!r:.40} in {field_name}, which must be a list of ids from 0 to {id_count - 1}")
    return value


@lru_cache(maxsize=64)
def _resolve_field_names(row_field_names: tuple[str, ...], names: tuple[str, ...]) -> list[tuple[str, str]]:
    name_pairs = ((name, resolve_field_name(row_field_names, name)) for name in names)
    return [(name, actual_name) for name, actual_name in name_pairs if actual_name is not None]
