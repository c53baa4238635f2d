"""Hydra's config search path. By default Hydra prefers a packaged config file to a user's file of the same name."""

from __future__ import annotations

import os
from importlib.resources import files
from pathlib import Path

from hydra.conf import HydraConf
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.plugins import Plugins
from hydra.plugins.search_path_plugin import SearchPathPlugin

from orchestrator.errors import JobError

_USER_PROVIDER = "user"


def prepend_config_directory(search_path: ConfigSearchPath, directory: str | os.PathLike[str]) -> None:
    if not os.path.isdir(directory):
        raise JobError(f"there is no config directory {directory}; pass the one that contains experiment/ or model/")
    search_path.prepend(_USER_PROVIDER, f"file://{os.path.abspath(directory)}", anchor="main")


def register_config_directory(directory: str) -> None:
    """Prepend `directory` to every search path that Hydra creates in this process."""

    class UserConfigPlugin(SearchPathPlugin):
        def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
            prepend_config_directory(search_path, directory)

    Plugins.instance().register(UserConfigPlugin)


def check_shadowed_configs(hydra_config: HydraConf) -> None:
    """Raise if a packaged file shadows a selected file in `hydra.searchpath`, whose entries cannot be prepended."""
    sources = hydra_config.runtime.config_sources
    appended_directories = [Path(source.path) for source in sources if source.provider.startswith("hydra.searchpath")]
    if not appended_directories:
        return
    prepended_directories = [Path(source.path) for source in sources if source.provider == _USER_PROVIDER]
    packaged_directory = files("orchestrator.conf")
    for group, option in hydra_config.runtime.choices.items():
        filename = f"{group}/{option}.yaml"
        is_overridden = any((directory / filename).is_file() for directory in prepended_directories)
        if is_overridden or not packaged_directory.joinpath(filename).is_file():
            continue
        for directory in appended_directories:
            if (directory / filename).is_file():
                raise JobError(
                    f"the packaged {filename} shadows {directory / filename}; rename your file, or use --config-dir"
                )
