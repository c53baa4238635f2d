"""Instantiates the strategy or planner class that a config section names."""

from __future__ import annotations

import inspect
from collections.abc import Sequence

from hydra.utils import get_class

from orchestrator.config.schema import PluginSection
from orchestrator.errors import JobError


def instantiate_plugin[PluginT](
    section_name: str, section: PluginSection, base_class: type[PluginT], constructor_keys: Sequence[str]
) -> PluginT:
    """Instantiate `section._target_`, which must subclass `base_class`.

    The constructor receives the section's undeclared keys, and those of `constructor_keys` that differ from their
    schema defaults.
    """
    values = section.model_dump(by_alias=True)
    schema_fields = type(section).model_fields
    kwargs = {key: values[key] for key in constructor_keys if values[key] != schema_fields[key].default}
    kwargs |= section.model_extra or {}
    target = values["_target_"]
    try:
        plugin_class = get_class(target)
    except (ImportError, ValueError) as error:
        raise JobError(f"{section_name}._target_: cannot import {target} ({error.__cause__ or error})") from None
    if not issubclass(plugin_class, base_class):
        raise JobError(f"{section_name}._target_: {target} must subclass orchestrator's {base_class.__name__}")
    try:
        inspect.signature(plugin_class).bind(**kwargs)
    except TypeError as error:
        keys = ", ".join(f"{section_name}.{key}" for key in kwargs) or section_name
        raise JobError(
            f"{keys} does not match the constructor of the {section_name} {plugin_class.__name__} ({error}); "
            "change one of them"
        ) from None
    return plugin_class(**kwargs)
