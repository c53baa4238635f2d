"""Prints the command line's errors and warnings."""

from __future__ import annotations

__lazy_modules__ = ["tqdm"]

import logging
import sys
import traceback

from tqdm import tqdm


class _NoteHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Prints above the progress bar. tqdm's default lock would start a multiprocessing resource tracker.
        tqdm.write(f"Note: {record.getMessage()}", file=sys.stderr, nolock=True)


def configure_logging(debug: bool) -> None:
    """Print the "orchestrator" logger's warnings on standard error. With `debug`, print huggingface_hub's too."""
    package_logger = logging.getLogger("orchestrator")
    package_logger.handlers = [_NoteHandler(logging.WARNING)]
    package_logger.propagate = False
    if debug:
        from huggingface_hub.utils import logging as hub_logging

        hub_logging.set_verbosity_warning()


def print_error(message: str) -> None:
    print(f"Error: {message}", file=sys.stderr)


def print_exception(error: Exception, debug: bool) -> None:
    """With `debug`, the message follows the traceback, which includes those of failed workers."""
    if debug:
        traceback.print_exception(error)
    print_error(str(error))
