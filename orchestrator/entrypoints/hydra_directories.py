"""Removes the directories that Hydra created for a job that wrote nothing."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

from orchestrator.storage.manifest import LOCK_FILENAME


class DirectorySnapshot:
    """Records which paths existed before Hydra created `root`, its run directory or sweep directory."""

    def __init__(self, root: Path) -> None:
        self.root = Path(os.path.abspath(root))
        self._existing_ancestors = {path for path in (self.root, *self.root.parents) if os.path.lexists(path)}
        self._existing_children = set(self.root.iterdir()) if self.root.is_dir() else set()

    def remove_unused_directories(self, job_directory: Path) -> None:
        """Remove `job_directory` and then its parents, while each is empty and did not exist before."""
        job_directory = Path(os.path.abspath(job_directory))
        paths = [job_directory, *job_directory.parents]
        if self.root not in paths or not self._existing_children.isdisjoint(paths):
            return  # the snapshot does not show whether `job_directory` existed
        created_directories = [path for path in paths if path not in self._existing_ancestors]
        with suppress(OSError):
            if created_directories and os.listdir(job_directory) == [LOCK_FILENAME]:
                (job_directory / LOCK_FILENAME).unlink()
            for directory in created_directories:
                directory.rmdir()
