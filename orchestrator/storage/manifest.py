"""orchestrator.json: the job that a directory holds, and fingerprints of the files that orchestrator manages there."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from orchestrator.errors import JobError
from orchestrator.storage.strict_json import encode_json
from orchestrator.utils.atomic_file import rename_durably, stage_file

FORMAT_VERSION = 1
RESULTS_VERSION = 2
"""Incremented by a release that gives different results for some job with an unchanged identity."""

MANIFEST_FILENAME = "orchestrator.json"
LOCK_FILENAME = "orchestrator.lock"
JOURNAL_FILENAME = "results.partial.jsonl"
RESULTS_FILENAME = "results.jsonl"
REPORT_FILENAME = "report.json"
PLAN_FILENAME = "plan.json"
CONFIG_FILENAME = "config.yaml"


@dataclass
class Manifest:
    identity: dict[str, Any]
    row_count: int = 0  # in results.jsonl
    covers_whole_input: bool = False  # whether those rows are known to reach the end of the input
    # A file's next fingerprint is saved before the file is replaced, so it is recognized before and after a crash.
    fingerprints: dict[str, list[str]] = field(default_factory=dict)
    results_version: int = RESULTS_VERSION
    unflagged_truncated_rows: int = 0  # truncated rows of results version 1, which had no `truncated` field

    @property
    def is_legacy(self) -> bool:
        """Whether the stored rows come from an older release, and have not been checked against this one."""
        return self.results_version < RESULTS_VERSION

    @staticmethod
    def load_from(directory: Path) -> Manifest | None:
        path = directory / MANIFEST_FILENAME
        if not os.path.lexists(path):
            return None
        try:
            content = json.loads(path.read_bytes())
            if content["format"] > FORMAT_VERSION:
                raise JobError(
                    f"{directory} holds a job in format {content['format']}, and this version of orchestrator reads "
                    f"format {FORMAT_VERSION}. Upgrade it, or choose another output.dir."
                )
            results_version = content.get("results_version", 1)
            if results_version > RESULTS_VERSION:
                raise JobError(
                    f"{directory} holds results_version={results_version}, and this version of orchestrator writes "
                    f"results_version={RESULTS_VERSION}. Upgrade it, or choose another output.dir."
                )
            return Manifest(
                identity=dict(content["identity"]),
                row_count=content["rows"],
                covers_whole_input=content["whole_input"],
                fingerprints=content["fingerprints"],
                results_version=results_version,
                unflagged_truncated_rows=content.get("unflagged_truncated_rows", 0),
            )
        except (ValueError, TypeError, KeyError):
            raise make_unmanaged_file_error(path) from None

    def save_to(self, directory: Path) -> None:
        content = {
            "format": FORMAT_VERSION,
            "results_version": self.results_version,
            "identity": self.identity,
            "rows": self.row_count,
            "whole_input": self.covers_whole_input,
            "unflagged_truncated_rows": self.unflagged_truncated_rows,
            "fingerprints": self.fingerprints,
        }
        path = directory / MANIFEST_FILENAME
        with stage_file(_get_temporary_path(path), [encode_json(content, indent=True)]) as temporary_path:
            rename_durably(temporary_path, path)

    def check_file_managed(self, path: Path) -> None:
        """Raise JobError if `path` exists and does not have a recorded fingerprint."""
        if os.path.lexists(path) and _compute_fingerprint(path, path.name) not in self.fingerprints.get(path.name, ()):
            raise make_unmanaged_file_error(path)

    def register_file(self, path: Path) -> None:
        """Record the current content of `path` as managed."""
        self.fingerprints[path.name] = [_compute_fingerprint(path, path.name)]

    def write_file(self, path: Path, chunks: Iterable[bytes]) -> None:
        """Replace the managed file `path` atomically, saving the manifest with its new fingerprint first."""
        with stage_file(_get_temporary_path(path), chunks) as temporary_path:
            self.check_file_managed(path)
            current_fingerprints = [_compute_fingerprint(path, path.name)] if path.exists() else []
            self.fingerprints[path.name] = [*current_fingerprints, _compute_fingerprint(temporary_path, path.name)]
            self.save_to(path.parent)
            rename_durably(temporary_path, path)


def make_unmanaged_file_error(path: Path) -> JobError:
    return JobError(
        f"{path} was not written by orchestrator, or was changed since, and such a file is never replaced. "
        "Move it away, or choose another output.dir."
    )


def _get_temporary_path(path: Path) -> Path:
    """The directory is locked, so the name can be fixed. The next run then reuses a file that a crash left."""
    return path.with_name(f".{path.name}.orchestrator-tmp")


def _compute_fingerprint(path: Path, filename: str) -> str:
    """Fingerprint `path`, which is or will become the managed file `filename`."""
    if not path.is_file():
        return "not a file"
    if filename == RESULTS_FILENAME:  # too large to hash each time that a finished job is run
        return f"{path.stat().st_size} bytes"
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
