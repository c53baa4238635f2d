"""The maximum sequence length of a model with RoPE scaling."""

from __future__ import annotations

from typing import Any


def get_extended_context_length(config: dict[str, Any]) -> int | None:
    """Return the length to which RoPE scaling extends `max_position_embeddings`, or None if it does not.

    A config with "yarn" or "linear" scaling may keep the pretraining length in `max_position_embeddings`.

    Args:
        config: The contents of config.json.
    """
    parameters = config.get("rope_scaling") or config.get("rope_parameters")
    max_positions = config.get("max_position_embeddings")
    if not isinstance(parameters, dict) or not isinstance(max_positions, int):
        return None
    factor = parameters.get("factor")
    rope_type = parameters.get("rope_type", parameters.get("type"))
    if rope_type not in ("yarn", "linear") or not isinstance(factor, int | float):
        return None
    key = "original_max_position_embeddings"
    original_length = config.get(key) or parameters.get(key) or max_positions
    extended_length = int(original_length * factor)
    return extended_length if extended_length > max_positions else None
