"""Locks and thread pools that a forked worker, such as a web server's, can go on using."""

import ctypes
import os
import threading
from collections.abc import Callable
from typing import Any
from weakref import WeakSet


def at_fork(**hooks: Callable[[], object]) -> None:
    """`os.register_at_fork`, which Windows lacks."""
    if os.name == "posix":
        os.register_at_fork(**hooks)


def fork_safe_lock() -> Any:
    """A reentrant lock that is free in a forked child if another thread held it, since that thread is not there."""
    lock: Any = threading.RLock()
    at_fork(after_in_child=lambda: lock._is_owned() or lock._at_fork_reinit())
    return lock


def never_free(owner: object) -> None:
    """Keep an object until the process ends, even while Python shuts down."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))


def never_free_after_fork(owner: object) -> None:
    """For an object with a native thread pool. Freed in a child, it would wait for threads that are not there."""
    _POOL_OWNERS.add(owner)


_POOL_OWNERS: WeakSet[object] = WeakSet()
at_fork(after_in_child=lambda: list(map(never_free, _POOL_OWNERS)))
