"""One revision of a Hugging Face Hub repository, in the local cache."""

from __future__ import annotations

__lazy_modules__ = ["huggingface_hub", "huggingface_hub.errors", "huggingface_hub.utils.tqdm"]

import glob
import threading
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import CachedRepoTreeNotFoundError, LocalEntryNotFoundError
from huggingface_hub.utils.tqdm import tqdm

from orchestrator.errors import JobError

_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt")


class HubSnapshot:
    """Distinguishes a file that the repository lacks from one that is only missing from the cache.

    Filenames are relative to the repository's root.
    """

    def __init__(self, config_key: str, repo_id: str, revision: str | None, entry_filenames: list[str]) -> None:
        """Resolve `revision` to a commit, and download those of `entry_filenames` that it has.

        `config_key` is the setting whose value is `repo_id`, for error messages.
        """
        self._config_key = config_key
        self._repo_id = repo_id
        self.directory = self._download_snapshot(entry_filenames, revision)
        self._commit_hash = self.directory.name
        # The listing is None only if the hub is unreachable and another library filled the cache file by file.
        self.listing: frozenset[str] | None
        try:
            repo_files = huggingface_hub.get_cached_repo_tree(repo_id, revision=self._commit_hash)
            self.listing = frozenset(repo_file.path for repo_file in repo_files)
        except CachedRepoTreeNotFoundError:
            self.listing = None

    def download_files(self, filenames: list[str]) -> None:
        """Download `filenames`, which are in `listing`."""
        self._download_snapshot(filenames, self._commit_hash)
        missing_filenames = [filename for filename in filenames if not (self.directory / filename).is_file()]
        if missing_filenames:
            raise self._make_not_cached_error(missing_filenames)

    def check_presence_known(self, filename: str) -> None:
        """Raise JobError unless the cache has the file, the listing, or a record that the file does not exist."""
        if self.listing is not None:
            return
        if huggingface_hub.try_to_load_from_cache(self._repo_id, filename, revision=self._commit_hash) is None:
            raise JobError(
                f"{self._config_key}: {filename} of {self._repo_id} is not cached, and the hub is offline, so it is "
                "unknown whether the file exists. Run the job once online (without HF_HUB_OFFLINE). If you know "
                f"that the model has no such file, set {self._config_key}={self.directory}"
            )

    def _download_snapshot(self, filenames: list[str], revision: str | None) -> Path:
        has_weights = any(filename.endswith(_WEIGHT_SUFFIXES) for filename in filenames)

        class WeightProgressBar(tqdm):
            """Shown on a terminal, and only for weight files."""

            def __init__(self, *args: Any, **kwargs: Any) -> None:
                kwargs["disable"] = None if has_weights else True  # None disables it if stderr is not a terminal
                kwargs["leave"] = False
                super().__init__(*args, **kwargs)

        WeightProgressBar.set_lock(threading.RLock())  # tqdm's default lock starts a resource tracker process
        is_offline = huggingface_hub.is_offline_mode()
        try:
            directory = huggingface_hub.snapshot_download(
                self._repo_id,
                revision=revision,
                allow_patterns=[glob.escape(filename) for filename in filenames],
                local_files_only=is_offline,
                tqdm_class=WeightProgressBar,
            )
        except Exception as error:  # the client also raises its HTTP library's exceptions
            if is_offline and isinstance(error, LocalEntryNotFoundError):
                raise self._make_not_cached_error(filenames) from error
            cause = str(error).strip().partition("\n")[0]
            raise JobError(
                f"{self._config_key}: {self._repo_id} is not a directory, and downloading its uncached files from "
                f"the hub failed ({cause}). Check the name, the revision and the network; for a private or gated "
                "model, run `hf auth login`"
            ) from error
        return Path(str(directory))

    def _make_not_cached_error(self, filenames: list[str]) -> JobError:
        return JobError(
            f"{self._config_key}: the hub is offline, and files of {self._repo_id} are not cached (requested: "
            f"{', '.join(filenames)}). Run the job once online (without HF_HUB_OFFLINE), or set {self._config_key} "
            "to a local directory"
        )
