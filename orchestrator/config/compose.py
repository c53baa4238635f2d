"""Composes a config with Hydra, validates it into a `JobConfig`, and serializes it back to YAML."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError

from orchestrator.config.field_types import format_unknown_key, format_validation_error
from orchestrator.config.generation import format_unsupported_key
from orchestrator.config.schema import JobConfig
from orchestrator.config.search_path import prepend_config_directory
from orchestrator.config.text_values import (
    TEXT_KEYS,
    decode_text_escapes,
    escape_interpolations,
    unescape_interpolations,
)
from orchestrator.errors import JobError

CONFIG_PATH = "pkg://orchestrator.conf"
CONFIG_NAME = "orchestrator"
CONFIG_ERRORS = (HydraException, OmegaConfBaseException, yaml.YAMLError)

_DEFAULT_VALUES = JobConfig().model_dump(by_alias=True)
_KNOWN_KEYS = [
    *_DEFAULT_VALUES,
    *(f"{name}.{key}" for name, section in _DEFAULT_VALUES.items() if isinstance(section, dict) for key in section),
]
# The defaults list of a saved config.yaml. The null groups keep `strategy=`, `planner=` and `engine=` overridable.
_SAVED_DEFAULTS_LIST = [
    "orchestrator_base",
    "_self_",
    {"strategy": None},
    {"planner": None},
    {"engine": None},
    {"override hydra/job_logging": "none"},
    {"override hydra/hydra_logging": "none"},
]


def _register_schema() -> None:
    schema = OmegaConf.create(_DEFAULT_VALUES)
    OmegaConf.set_struct(schema.input.chat_template_kwargs, False)  # any key can be set without Hydra's `+` prefix
    ConfigStore.instance().store("orchestrator_schema", schema)


_register_schema()


def compose_config(overrides: Sequence[str], config_dir: str | os.PathLike[str] | None = None) -> DictConfig:
    """Compose without Hydra's public `compose`, whose global state may belong to the caller's own Hydra app."""
    search_path = create_config_search_path(CONFIG_PATH)
    if config_dir is not None:
        prepend_config_directory(search_path, config_dir)
    loader = ConfigLoaderImpl(search_path)
    try:
        composed_config = loader.load_configuration(CONFIG_NAME, list(overrides), RunMode.RUN, from_shell=False)
        decode_text_escapes(composed_config, overrides)
    except CONFIG_ERRORS as error:
        raise JobError(format_hydra_error(error)) from None
    return composed_config


def validate_config(composed_config: DictConfig) -> JobConfig:
    try:
        values = _resolve_interpolations(composed_config)
        config = JobConfig.model_validate(values)
    except OmegaConfBaseException as error:
        raise JobError(format_hydra_error(error)) from None
    except ValidationError as error:
        raise JobError(format_validation_error(error, values, _KNOWN_KEYS)) from None
    _check_key_combinations(config)
    return config


def make_portable_config(config: JobConfig, output_directory: Path) -> JobConfig:
    """Return the config to save in `output_directory`, with paths that are valid from any working directory."""
    portable_config = config.model_copy(deep=True)
    portable_config.output.dir = str(output_directory.absolute())
    portable_config.output.overwrite = False
    if portable_config.input.path and portable_config.input.path != "-":
        portable_config.input.path = os.path.abspath(os.path.expanduser(portable_config.input.path))
    model = portable_config.model
    model.name = _resolve_local_directory(model.name)
    if model.adapter:
        model.adapter = _resolve_local_directory(model.adapter)
    if model.checkpoint and os.path.exists(os.path.expanduser(model.checkpoint)):
        model.checkpoint = os.path.abspath(os.path.expanduser(model.checkpoint))
    return portable_config


def serialize_config(config: JobConfig) -> str:
    """Return `config` as the YAML of a Hydra primary config."""
    values = escape_interpolations(config.model_dump(by_alias=True))
    return OmegaConf.to_yaml({"defaults": _SAVED_DEFAULTS_LIST} | values)


def format_hydra_error(error: BaseException) -> str:
    message = str(error).strip()
    if isinstance(error, MissingConfigException) and error.options:
        group, _, option = str(error.missing_cfg_file).rpartition("/")
        hint = " For any other model, set model.name to a hub name or a directory." if group == "model" else ""
        return f"unknown {group} {option!r}; choose from: {', '.join(error.options)}.{hint}"
    unknown_key_match = re.match(r"Could not override '([^']+)'\.\s+To append", message)
    if unknown_key_match:
        key = unknown_key_match[1]
        section_name, _, name = key.partition(".")
        return format_unsupported_key(name) if section_name == "generation" else format_unknown_key(key, _KNOWN_KEYS)
    message = re.split(r"\s*(?:Config search path:|See https:|full_key:)", message)[0]
    if isinstance(error, OverrideParseException):
        hint = "Quote text twice, for the shell and for Hydra: \"key='a, b'\""
        return f"cannot parse {error.override!r} ({message}). {hint}"
    cause = error.__cause__ or error.__context__
    if isinstance(cause, OmegaConfBaseException) and "${" in message:
        return f"{message}: write a literal ${{ as \\${{"
    return message


def _resolve_interpolations(composed_config: DictConfig) -> dict[str, Any]:
    """Convert `composed_config` to plain containers, resolving interpolations except under `TEXT_KEYS`."""
    raw_config: Any = OmegaConf.to_container(composed_config)
    values: dict[str, Any] = {}
    for name, raw_section in raw_config.items():
        if name in ("hydra", "defaults"):
            continue
        if not isinstance(raw_section, dict):
            values[name] = _resolve_node(composed_config[name])
            continue
        values[name] = {}
        for key, raw_value in raw_section.items():
            if f"{name}.{key}" in TEXT_KEYS:
                values[name][key] = unescape_interpolations(raw_value)
            else:
                values[name][key] = _resolve_node(composed_config[name][key])
    return values


def _resolve_node(node: Any) -> Any:
    return OmegaConf.to_container(node, resolve=True) if OmegaConf.is_config(node) else node


def _check_key_combinations(config: JobConfig) -> None:
    if config.input.path and config.input.prompts is not None:
        raise JobError("input.path and input.prompts are both set; keep one")
    if bool(config.metric) != bool(config.input.reference):
        raise JobError("metric and input.reference (the field with the reference output) require each other; set both")
    if config.quantize.group_size and config.dtype != "int8":
        raise JobError("quantize.group_size applies only to dtype=int8; set that, or remove it")
    if config.export.sharded and config.mode != "export":
        raise JobError("export.sharded applies only to mode=export; set that, or remove it")


def _resolve_local_directory(name: str) -> str:
    """Return the real path of `name` if it is a directory. A hub name is returned unchanged."""
    path = os.path.expanduser(name)
    return os.path.realpath(path) if os.path.isdir(path) else name
