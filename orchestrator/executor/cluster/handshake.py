"""Checks that a launcher's processes have the same versions and config."""

from __future__ import annotations

import hashlib
import socket
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple, TypedDict

from orchestrator.executor.cluster.launcher_environment import get_node_id
from orchestrator.utils.differences import describe_differences


class ConfigFingerprint(NamedTuple):
    """The values that must equal rank 0's."""

    settings: dict[str, str]
    file_digests: dict[str, str]  # of config files; compared only where both processes have the file


class Handshake(TypedDict):
    hostname: str
    node_id: str
    settings: dict[str, str]
    file_digests: dict[str, str]


def build_handshake(fingerprint: ConfigFingerprint) -> Handshake:
    return Handshake(
        hostname=socket.gethostname(),
        node_id=get_node_id(),
        settings=_get_versions() | fingerprint.settings,
        file_digests=fingerprint.file_digests,
    )


def describe_first_mismatch(handshakes: list[Handshake]) -> str | None:
    """Return an error message for the first rank that differs from rank 0. `handshakes` is indexed by rank."""
    for rank, handshake in enumerate(handshakes):
        common_files = handshakes[0]["file_digests"].keys() & handshake["file_digests"].keys()
        expected = _select_values(handshakes[0], common_files)
        actual = _select_values(handshake, common_files)
        differences = describe_differences(actual, expected, "{key} ({first}, against {second})")
        if differences:
            return (
                f"rank {rank} on {handshake['hostname']} disagrees with rank 0 on {', '.join(differences)}; "
                "install the same versions on every host, and give every rank the same config"
            )
    return None


def _select_values(handshake: Handshake, file_keys: set[str]) -> dict[str, str]:
    return handshake["settings"] | {key: handshake["file_digests"][key] for key in file_keys}


@cache
def _get_versions() -> dict[str, str]:
    """This package's version is a digest of its source, since different checkouts share a version number."""
    package_directory = Path(__file__).parents[2]
    paths = [directory / name for directory, _, names in package_directory.walk(follow_symlinks=True) for name in names]
    digest = hashlib.sha256()
    for path in sorted(paths):
        if path.suffix in (".py", ".yaml"):
            digest.update(path.read_bytes())
    library_versions = {f"the version of {name}": version(name).partition("+")[0] for name in ("torch", "transformers")}
    return {"the version of orchestrator": digest.hexdigest()[:12], **library_versions}
