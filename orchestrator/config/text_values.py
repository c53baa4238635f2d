"""Config values that are the user's text: they are not interpolated, and take escapes on the command line."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig, OmegaConf

TEXT_KEYS = (
    "input.prompts",
    "input.template",
    "input.chat_template_kwargs",
    "model.samples",
    "generation.stop_strings",
)

_INTERPOLATION_START_PATTERN = re.compile(r"(\\*)\$\{")
_ESCAPE_PATTERN = re.compile(r"(\\+)([nt])")
_CONTROL_CHARACTERS = {"n": "\n", "t": "\t"}


def decode_text_escapes(composed_config: DictConfig, overrides: Iterable[str]) -> None:
    r"""Decode `\n` and `\t`, in place, in the text values that `overrides` set. `\\n` becomes a literal `\n`.

    Values from YAML files are unchanged, because YAML has its own escapes.
    """
    escaped_overrides = [override for override in overrides if _ESCAPE_PATTERN.search(override)]
    if not escaped_overrides:
        return
    assigned_keys = set()
    for override in OverridesParser.create().parse_overrides(escaped_overrides):
        if not override.is_delete():
            assigned_keys.update(_list_leaf_keys(override.key_or_group, override.value()))
    raw_config = OmegaConf.to_container(composed_config)  # unresolved: `${...}` may be the user's text
    for key in assigned_keys:
        if any(key == text_key or key.startswith((f"{text_key}.", f"{text_key}[")) for text_key in TEXT_KEYS):
            value = _select_value(raw_config, key)
            if value is not None:
                OmegaConf.update(composed_config, key, _map_strings(value, _decode_escapes), merge=False)


def escape_interpolations(value: Any) -> Any:
    """Escape `${` in every string of `value`, so that OmegaConf reads it back as text."""

    def escape_match(match: re.Match[str]) -> str:
        return 2 * match[1] + "\\${"

    return _map_strings(value, lambda text: _INTERPOLATION_START_PATTERN.sub(escape_match, text))


def unescape_interpolations(value: Any) -> Any:
    """Invert `escape_interpolations`. An unescaped `${` is kept as text."""

    def unescape_match(match: re.Match[str]) -> str:
        return "\\" * (len(match[1]) // 2) + "${"

    return _map_strings(value, lambda text: _INTERPOLATION_START_PATTERN.sub(unescape_match, text))


def _decode_escapes(text: str) -> str:
    def decode_match(match: re.Match[str]) -> str:
        backslashes, letter = match.groups()
        is_escape = len(backslashes) % 2 == 1
        return "\\" * (len(backslashes) // 2) + (_CONTROL_CHARACTERS[letter] if is_escape else letter)

    return _ESCAPE_PATTERN.sub(decode_match, text)


def _list_leaf_keys(key: str, value: Any) -> list[str]:
    """Return the dotted keys that an override assigns. A dict is merged key by key, and a list is replaced whole."""
    if not isinstance(value, dict):
        return [key]
    return [leaf_key for name, item in value.items() for leaf_key in _list_leaf_keys(f"{key}.{name}", item)]


def _select_value(container: Any, key: str) -> Any:
    """Return the value at the dotted `key`, or None if a later override removed it."""
    for component in re.findall(r"[^.\[\]]+", key):
        try:
            container = container[int(component) if isinstance(container, list) else component]
        except (LookupError, TypeError, ValueError):
            return None
    return container


def _map_strings(value: Any, transform: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: _map_strings(item, transform) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_strings(item, transform) for item in value]
    return transform(value) if isinstance(value, str) else value
