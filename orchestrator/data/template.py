"""Field lookup by name, and the template that builds a prompt from a row's fields."""

import json
import re
from collections.abc import Collection
from typing import Any

from orchestrator.data.rows import MAX_DISPLAYED_NAME_CHARS, InputRow
from orchestrator.errors import JobError, RowError

DEFAULT_TEMPLATE = "{prompt}"
PROMPT_ALTERNATIVES = frozenset({"messages", "input_ids"})  # a row with one of these needs no template field

# A name has no quotes or line breaks, so that JSON pasted into a template is rejected instead of looked up.
_BRACE_PATTERN = re.compile(r'\{\{|\}\}|\{(?P<name>[^{}"\n]+)\}|[{}]')
_ESCAPED_BRACES = {"{{": "{", "}}": "}"}
_MAX_LISTED_NAMES = 40


class PromptTemplate:
    """Text with `{name}` for a field's value, and `{{` and `}}` for literal braces."""

    def __init__(self, text: str | None) -> None:
        """`text` is `input.template`; None selects `DEFAULT_TEMPLATE`."""
        if text is None:
            text = DEFAULT_TEMPLATE
        self._placeholders: list[str] = []
        self._literals = [""]  # one before each placeholder, and one after the last
        offset = 0
        for match in _BRACE_PATTERN.finditer(text):
            self._literals[-1] += text[offset : match.start()]
            offset = match.end()
            if match["name"]:
                self._placeholders.append(match["name"])
                self._literals.append("")
            elif match[0] in _ESCAPED_BRACES:
                self._literals[-1] += _ESCAPED_BRACES[match[0]]
            else:
                raise JobError(
                    f"input.template {text!r} has an unmatched {match[0]!r} at character {offset}. "
                    "Write a field as {name}, and a literal brace as {{ or }}."
                )
        self._literals[-1] += text[offset:]
        self.field_names: tuple[str, ...] = tuple(dict.fromkeys(self._placeholders))

    def render_row(self, row: InputRow) -> str:
        if row.error:
            raise RowError(row.error)
        parts = [self._literals[0]]
        for name, literal in zip(self._placeholders, self._literals[1:], strict=True):
            value = get_field(row, name)
            if value is None:
                raise RowError(f"line {row.line} has null in its field {name!r}")
            parts += (format_value(value), literal)
        return "".join(parts)


def get_field(row: InputRow, name: str) -> Any:
    """Return the value of the field that `resolve_field_name` selects. Raise `RowError` if there is none."""
    if name in row.fields:
        return row.fields[name]
    actual_name = resolve_field_name(row.fields, name)
    if actual_name is None:
        raise RowError(
            row.error or f"line {row.line} has no field {name!r}; its fields are: {format_field_names(row.fields)}"
        )
    return row.fields[actual_name]


def resolve_field_name(field_names: Collection[str], name: str) -> str | None:
    """Return `name` if it is in `field_names`, else the only one that differs just in case and surrounding spaces."""
    if name in field_names:
        return name
    normalized_name = normalize_field_name(name)
    matches = [candidate for candidate in field_names if normalize_field_name(candidate) == normalized_name]
    if len(matches) > 1:
        raise RowError(f"has several fields that could be {name!r}: {matches}; name one exactly")
    return matches[0] if matches else None


def normalize_field_name(name: str) -> str:
    return name.strip().casefold()


def format_value(value: Any) -> str:
    """Return a string unchanged, and any other value as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def format_field_names(names: Collection[str]) -> str:
    """Format `names` for an error message, whose length is bounded regardless of the input."""
    listed_names = ", ".join(name[:MAX_DISPLAYED_NAME_CHARS] for name in list(names)[:_MAX_LISTED_NAMES]) or "(none)"
    if len(names) <= _MAX_LISTED_NAMES:
        return listed_names
    return f"{listed_names} and {len(names) - _MAX_LISTED_NAMES} more"
