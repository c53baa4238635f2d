"""Each job's output directory under a sweep's output.dir."""

from __future__ import annotations

import hashlib
import os
import re
from functools import lru_cache
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from orchestrator.config.compose import CONFIG_ERRORS, make_portable_config, validate_config
from orchestrator.config.schema import JobConfig
from orchestrator.errors import JobError
from orchestrator.storage.manifest import CONFIG_FILENAME, Manifest

_MAX_NAME_LENGTH = 120


def find_job_directory(sweep_directory: Path, swept_overrides: list[str], config: JobConfig) -> Path:
    """Return the directory named after `swept_overrides`, unless the job is stored under a name with other keys.

    That happens when `seed=1` becomes `seed=1,2`, which adds a key to the first job's name.
    """
    default_directory = sweep_directory / _build_directory_name(swept_overrides)
    swept_keys = _parse_swept_keys(default_directory.name)
    directories = sorted(path.parent for path in sweep_directory.glob(f"*/{CONFIG_FILENAME}"))
    candidates = [default_directory, *(path for path in directories if _parse_swept_keys(path.name) != swept_keys)]
    return next((directory for directory in candidates if _contains_job(directory, config)), default_directory)


def _build_directory_name(swept_overrides: list[str]) -> str:
    """Join the overrides. A digest keeps the name unique if characters were replaced or dropped."""
    name = ",".join(sorted(swept_overrides))
    sanitized_name = re.sub(r"[^\w.,=+-]", "_", name, flags=re.ASCII)[:_MAX_NAME_LENGTH]
    if name and sanitized_name == name:
        return name
    return f"{sanitized_name or 'job'}-{hashlib.sha256(os.fsencode(name)).hexdigest()[:8]}"


def _parse_swept_keys(directory_name: str) -> list[str]:
    return re.findall(r"(?:^|,)([\w.+]+)=", directory_name)


def _contains_job(directory: Path, config: JobConfig) -> bool:
    try:
        saved_config = _parse_saved_config((directory / CONFIG_FILENAME).read_text())
        manifest = Manifest.load_from(directory)
    except (*CONFIG_ERRORS, JobError, OSError, ValueError):
        return False
    is_legacy = manifest is not None and manifest.is_legacy
    return _dump_config(saved_config, directory, is_legacy) == _dump_config(config, directory, is_legacy)


def _dump_config(config: JobConfig, directory: Path, is_legacy: bool) -> dict[str, Any]:
    """Dump `config` for comparison. With `is_legacy`, two defaults take the values that older releases saved."""
    values = make_portable_config(config, directory).model_dump()
    if is_legacy and values["input"]["template"] is None:
        values["input"]["template"] = "{prompt}"
    if is_legacy and values["input"]["truncate"] == "auto":
        values["input"]["truncate"] = "none"
    return values


@lru_cache(4096)
def _parse_saved_config(text: str) -> JobConfig:
    composed_config = OmegaConf.create(text)
    if not isinstance(composed_config, DictConfig):
        raise ValueError("config.yaml is not a mapping")
    return validate_config(composed_config)
