"""How many threads a process should compute on."""

import os

from . import cgroups
from .errors import BadArgument


def usable_cores() -> int:
    """Those that the process may run on, and no more than its container's quota pays for."""
    given = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return int(max(1, min(given, cgroups.cpu_quota())))


def thread_count(asked: int | None = None) -> int:
    """The number that was asked for, or else that in `OMP_NUM_THREADS`, or else one for each usable core."""
    if asked is None:
        named = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
        return int(named) if named.isdecimal() and int(named) else usable_cores()
    if not isinstance(asked, int) or asked < 1:
        raise BadArgument(f"threads must be a whole number from 1 up, not {asked!r}.")
    return asked
