"""Progress bars, on standard error."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

_TERMINAL_INTERVAL_SECONDS = 0.2
_LOG_FILE_INTERVAL_SECONDS = 30
_SCAN_LOG_FILE_INTERVAL_SECONDS = 5
_SCAN_DELAY_SECONDS = 1


class _ProgressBar(tqdm):
    monitor_interval = 0  # disables tqdm's monitor thread


# tqdm's default is a multiprocessing lock, which starts a resource tracker process.
_ProgressBar.set_lock(threading.RLock())


def track_rows(rows: Iterable[Any], description: str) -> tqdm:
    """Wrap `rows` in a context manager and iterable that shows a row counter if the pass takes over a second."""
    return _ProgressBar(
        rows,
        desc=description,
        bar_format="{desc}: {n:,} rows, {elapsed}",
        delay=_SCAN_DELAY_SECONDS,
        mininterval=_TERMINAL_INTERVAL_SECONDS if sys.stderr.isatty() else _SCAN_LOG_FILE_INTERVAL_SECONDS,
        miniters=1,
    )


class JobProgressBar(_ProgressBar):
    """Shows the completed rows, the throughput and the remaining time."""

    def __init__(self, row_count: int, resumed_row_count: int) -> None:
        super().__init__(
            total=row_count,
            initial=resumed_row_count,
            bar_format="{percentage:3.0f}%|{bar:20}| {n}/{total} rows{postfix}, {remaining} left",
            mininterval=_TERMINAL_INTERVAL_SECONDS if sys.stderr.isatty() else _LOG_FILE_INTERVAL_SECONDS,
            miniters=0,
            smoothing=0,
        )
        self._token_count = 0
        self._start_time = time.perf_counter()

    def add_tokens(self, token_count: int) -> None:
        self._token_count += token_count
        tokens_per_second = self._token_count / (time.perf_counter() - self._start_time)
        self.set_postfix_str(f"{tokens_per_second:,.0f} tokens/s", refresh=False)
        self.update(0)
