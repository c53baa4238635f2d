"""The command line under torchrun, srun or submitit: rank 0 is the driver, and other processes are rank agents."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from orchestrator.config.schema import JobConfig
from orchestrator.executor.cluster.handshake import ConfigFingerprint
from orchestrator.executor.cluster.launcher_environment import RankInfo
from orchestrator.executor.cluster.rank_agent import RankAgent
from orchestrator.executor.messages import ShutdownAgent
from orchestrator.job.remote_model import RemoteModelFiles, dump_config_for_agents

_DRIVER_ONLY_KEY_PREFIXES = ("input", "output", "metric", "hydra")


def fingerprint_command_line(
    overrides: Sequence[str], config_directory: str | None, config_name: str | None
) -> ConfigFingerprint:
    """Rank agents compose no config: a sweeper may choose jobs as it runs, and only rank 0 has a saved job's files."""
    settings = {"--config-name": config_name} if config_name else {}
    for override in overrides:
        key, _, value = override.partition("=")
        if not key.lstrip("+~").startswith(_DRIVER_ONLY_KEY_PREFIXES):
            settings[key.lstrip("+")] = value
    file_digests = {}
    if config_directory:
        for path in Path(config_directory).rglob("*.yaml"):
            if path.is_file() and path.name != "config.yaml":  # rank 0 rewrites a saved job's config.yaml
                digest = hashlib.sha256(path.read_bytes()).hexdigest()[:12]
                file_digests[f"the config file {path.relative_to(config_directory)}"] = digest
    return ConfigFingerprint(settings, file_digests)


def fingerprint_config(config: JobConfig) -> ConfigFingerprint:
    return ConfigFingerprint(_flatten_settings(dump_config_for_agents(config)), file_digests={})


def get_rendezvous_timeout(fingerprint: ConfigFingerprint) -> float:
    """Return the `timeout` override or its default. The rendezvous precedes config composition."""
    with suppress(KeyError, ValueError):
        return JobConfig(timeout=float(fingerprint.settings["timeout"])).timeout
    return JobConfig().timeout


def run_rank_agent(rank_info: RankInfo, fingerprint: ConfigFingerprint, timeout_seconds: float) -> ShutdownAgent:
    return RankAgent(rank_info, fingerprint, timeout_seconds, RemoteModelFiles).serve_driver()


def _flatten_settings(settings: Mapping[str, Any], prefix: str = "") -> dict[str, str]:
    flattened: dict[str, str] = {}
    for key, value in settings.items():
        if isinstance(value, Mapping):
            flattened |= _flatten_settings(value, f"{prefix}{key}.")
        else:
            flattened[f"{prefix}{key}"] = str(value)
    return flattened
