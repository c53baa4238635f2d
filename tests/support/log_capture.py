"""Captures the package's warnings, whether or not the command line has configured its logger."""

import logging
from contextlib import contextmanager
from logging.handlers import BufferingHandler


@contextmanager
def capture_warnings():
    """Yield a list that holds the messages logged in the block, once the block has ended."""
    handler = BufferingHandler(capacity=1000)
    package_logger = logging.getLogger("orchestrator")
    package_logger.addHandler(handler)
    messages = []
    try:
        yield messages
    finally:
        package_logger.removeHandler(handler)
        messages += [record.getMessage() for record in handler.buffer]
