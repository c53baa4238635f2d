"""numba's disk cache, with checksums: a corrupt entry is a cache miss, so the kernel is recompiled and stored again."""

from __future__ import annotations

import hashlib
import pickle
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from numba.core import serialize
from numba.core.caching import FunctionCache, IndexDataCacheFile


class _VerifiedCacheFile(IndexDataCacheFile):
    """Unpickling corrupt bytes can raise any exception, and corrupt object code would crash or give wrong results."""

    def save(self, key: Any, data: Any) -> None:
        payload = serialize.dumps((key, data))
        super().save(key, (hashlib.sha256(payload).digest(), payload))

    def load(self, key: Any) -> Any:
        with suppress(Exception):
            checksum, payload = super().load(key)
            if hashlib.sha256(payload).digest() == checksum:
                stored_key, data = pickle.loads(payload)
                # Two processes that compile different signatures at once can choose the same data file.
                if stored_key == key:
                    return data
        return None

    def _load_index(self) -> dict[Any, str]:
        with suppress(Exception):
            return super()._load_index()
        return {}


class VerifiedFunctionCache(FunctionCache):
    def __init__(self, kernel: Callable[..., None], source_stamp: str) -> None:
        """Entries that were stored with another `source_stamp` are stale."""
        super().__init__(kernel)
        self._cache_file = _VerifiedCacheFile(self.cache_path, self._impl.filename_base, source_stamp)

    def save_overload(self, signature: Any, compile_result: Any) -> None:
        with suppress(OSError):  # a full disk costs only a recompilation in the next job
            super().save_overload(signature, compile_result)
