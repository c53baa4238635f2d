"""Describes the differences between two sets of settings, for error messages."""

import json
import re
from collections.abc import Mapping
from typing import Any

_DIGEST_PATTERN = re.compile(r"[0-9a-f]{32,}")
_MAX_VALUE_LENGTH = 300


def describe_differences(
    first: Mapping[str, Any], second: Mapping[str, Any], template: str = "{key} was {first} and is now {second}"
) -> list[str]:
    """Return `template`, filled in, for each key whose values differ. An absent key equals None."""
    return [
        template.format(key=key, first=_format_setting(first.get(key)), second=_format_setting(second.get(key)))
        for key in {**first, **second}
        if first.get(key) != second.get(key)
    ]


def _format_setting(value: Any) -> str:
    """Format `value` as JSON, abbreviating digests and eliding the middle of a long value."""
    if value is None:
        return "unset"
    text = _DIGEST_PATTERN.sub(lambda match: f"{match[0][:8]}…", json.dumps(value, ensure_ascii=False))
    if len(text) <= _MAX_VALUE_LENGTH:
        return text
    half_length = _MAX_VALUE_LENGTH // 2
    return f"{text[:half_length]}…{text[-half_length:]}"
