"""JSON encoding that every parser and every line splitter reads identically."""

import json
from typing import Any

_ENCODER = json.JSONEncoder(ensure_ascii=False, allow_nan=False)
_INDENTING_ENCODER = json.JSONEncoder(ensure_ascii=False, allow_nan=False, indent=2)


def encode_json(value: Any, *, indent: bool = False) -> bytes:
    """Encode `value` as UTF-8 JSON with a trailing newline. NaN and infinities, which JSON lacks, become null."""
    encoder = _INDENTING_ENCODER if indent else _ENCODER
    try:
        text = encoder.encode(value)
    except ValueError:
        text = encoder.encode(json.loads(json.dumps(value), parse_constant=lambda _: None))
    if not text.isascii():
        # JSON allows these in a string, but str.splitlines() and some editors break lines at them.
        text = text.replace("\x85", "\\u0085").replace("\u2028", "\\u2028").replace("\u2029", "\\u2029")
    return text.encode(errors="backslashreplace") + b"\n"  # a lone surrogate becomes its JSON escape


def normalize_json(value: Any) -> Any:
    """Return `value` as it reads back from a file, with tuples as lists and NaN as None."""
    return json.loads(encode_json(value))
