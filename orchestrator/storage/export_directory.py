"""The output directory of an export. It is a loadable model only once config.json, which is written last, exists."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from orchestrator.errors import JobError
from orchestrator.storage.lock import hold_lock
from orchestrator.storage.manifest import LOCK_FILENAME, Manifest
from orchestrator.storage.strict_json import normalize_json

_MODEL_CONFIG_FILENAME = "config.json"
_EXPORT_IDENTITY = {"mode": "export"}


def write_export(
    directory: Path,
    files: Mapping[str, Iterable[bytes]],
    identity: dict[str, Any],
    conflicting_filenames: Collection[str],
    overwrite: bool,
) -> bool:
    """Write `files`, a map from relative path to content. Return False if `directory` already holds this export.

    `conflicting_filenames` are the files that a loader could read instead of the exported ones.
    """
    identity = normalize_json(identity | _EXPORT_IDENTITY)
    filenames = [*files, *conflicting_filenames]
    try:
        directory.mkdir(parents=True, exist_ok=True)
        if not (directory / LOCK_FILENAME).exists():
            _validate_directory(directory, filenames)  # a refused directory must not gain a lock file
        with hold_lock(directory / LOCK_FILENAME):
            stored_manifest = _validate_directory(directory, filenames)
            is_same_export = _drop_unset_values(stored_manifest.identity) == _drop_unset_values(identity)
            if is_same_export and all((directory / filename).exists() for filename in files):
                return False
            if not is_same_export and (directory / _MODEL_CONFIG_FILENAME).exists() and not overwrite:
                raise JobError(
                    f"{directory} holds a different export. Choose another output.dir, "
                    "or replace it with output.overwrite=true."
                )
            for filename in (_MODEL_CONFIG_FILENAME, *stored_manifest.fingerprints):
                (directory / filename).unlink(missing_ok=True)
            _write_files(directory, files, Manifest(identity))
    except OSError as error:
        raise JobError(f"Cannot export to {directory}: {error}. Fix that, or choose another output.dir.") from None
    return True


def _write_files(directory: Path, files: Mapping[str, Iterable[bytes]], root_manifest: Manifest) -> None:
    for filename in sorted(files, key=lambda filename: filename == _MODEL_CONFIG_FILENAME):
        path = directory / filename
        path.parent.mkdir(parents=True, exist_ok=True)
        manifest = root_manifest if path.parent == directory else _load_manifest(path.parent)
        manifest.write_file(path, files[filename])


def _validate_directory(directory: Path, filenames: Iterable[str]) -> Manifest:
    """Return the directory's manifest. Raise JobError if it holds a job, or an unmanaged file among `filenames`."""
    manifest = _load_manifest(directory)
    if manifest.identity.get("mode") != "export":
        raise JobError(f"{directory} holds a job or a plan. Choose another output.dir for the export.")
    for filename in {*filenames, *manifest.fingerprints}:
        path = directory / filename
        _load_manifest(path.parent).check_file_managed(path)
    return manifest


def _load_manifest(directory: Path) -> Manifest:
    """Each subdirectory of an export has its own manifest."""
    return Manifest.load_from(directory) or Manifest(dict(_EXPORT_IDENTITY))


def _drop_unset_values(identity: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in identity.items() if value is not None}
