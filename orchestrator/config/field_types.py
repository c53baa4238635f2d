"""Field types that the config sections share, and the formatting of their validation errors."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ByteSize, ConfigDict, Field, ValidationError

AutoLiteral = Literal["auto"]
PositiveInt = Annotated[int, Field(ge=1)]
NonNegativeInt = Annotated[int, Field(ge=0)]
NonEmptyString = Annotated[str, Field(min_length=1)]
ByteCount = Annotated[ByteSize, Field(gt=0), AfterValidator(int)]

_MESSAGE_PREFIX_PATTERN = re.compile(r"^(Input|Value error,|\w+) should ")


class ConfigSection(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False, defer_build=True)


def format_unknown_key(key: str, known_keys: Iterable[str]) -> str:
    close_matches = difflib.get_close_matches(key, list(known_keys), n=1, cutoff=0.75)
    hint = f"did you mean {close_matches[0]}?" if close_matches else "`--cfg job` lists the keys"
    return f"unknown config key {key}; {hint}"


def format_validation_error(
    error: ValidationError, values: dict[str, Any], known_keys: Iterable[str] = (), key_prefix: str = ""
) -> str:
    """Return one line for each invalid key. pydantic reports each member of a union separately; these are merged."""
    lines = []
    invalid_values: dict[str, Any] = {}
    requirements_by_key: dict[str, list[str]] = {}
    for details in error.errors():
        key, invalid_value = _resolve_location(details["loc"], values)
        key = key_prefix + key
        if details["type"] == "extra_forbidden":
            lines.append(format_unknown_key(key, known_keys))
            continue
        if details["type"].startswith("byte_size"):
            requirement = "be a size, such as 2GiB or 500MB"
        else:
            requirement = _MESSAGE_PREFIX_PATTERN.sub("", details["msg"])
        invalid_values[key] = invalid_value
        requirements_by_key.setdefault(key, []).append(requirement)
    for key, requirements in requirements_by_key.items():
        invalid_value = invalid_values[key]
        line = f"{key} is {invalid_value!r:.80}, but should {', or '.join(dict.fromkeys(requirements))}"
        if isinstance(invalid_value, dict):
            line += " (on the command line, put text with braces or commas in quotes)"
        lines.append(line)
    return "\n".join(lines)


def _resolve_location(location: Sequence[int | str], values: dict[str, Any]) -> tuple[str, Any]:
    """Return the dotted key and the value that a pydantic `location` refers to, ignoring union member tags."""
    path = []
    value: Any = values
    for component in location:
        if not isinstance(value, dict) or component not in value:
            break
        path.append(str(component))
        value = value[component]
    return ".".join(path), value
