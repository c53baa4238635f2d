"""Prevents a child created by `os.fork()` from releasing or holding its parent's resources."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable
from typing import Any

_parent_only_connections: weakref.WeakSet[Any] = weakref.WeakSet()


def register_finalizer(owner: object, function: Callable[..., object], *args: Any) -> Callable[[], None]:
    """Like `weakref.finalize`, but `function` is not called in a forked child."""
    owner_pid = os.getpid()

    def finalize_in_owner_process() -> None:
        if os.getpid() == owner_pid:
            function(*args)

    return weakref.finalize(owner, finalize_in_owner_process)


def close_in_forked_children(*connections: Any) -> None:
    """Close each child's copies of `connections`, so that their peers see end-of-file when this process dies."""
    _parent_only_connections.update(connections)


def _close_inherited_connections() -> None:
    for connection in list(_parent_only_connections):
        connection.close()


os.register_at_fork(after_in_child=_close_inherited_connections)
