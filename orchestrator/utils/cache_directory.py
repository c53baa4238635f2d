"""The per-user cache of compiled kernels and other data that can be recomputed."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import platformdirs

from orchestrator.utils.atomic_file import write_atomically


def get_cache_directory() -> Path:
    return platformdirs.user_cache_path("orchestrator")


def read_or_compute(path: Path, compute: Callable[[], str]) -> str:
    """Return the text cached at `path`, or call `compute` and cache its result. An unwritable cache is not an error."""
    with suppress(OSError, UnicodeDecodeError):
        cached_text = path.read_text(encoding="utf-8")
        if cached_text:
            return cached_text
    text = compute()
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, [text.encode()])
    return text
