"""The limits that Linux's control groups put on this process, as in a container, under Slurm or on JupyterHub."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_MEMBERSHIP, _MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_MEMORY_FILES = (("memory.max", "memory.current", ""), ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"))


def memory_left() -> float:
    """In bytes, under the tightest limit; infinite with none. Cached files count as free, since Linux drops them."""
    left = math.inf
    for group in _groups("memory"):
        for limit_file, usage_file, prefix in _MEMORY_FILES:  # version 2's, then version 1's
            if limit := _number(group / limit_file):
                counts = _counts(group / "memory.stat")
                cached = counts.get(f"{prefix}active_file", 0) + counts.get(f"{prefix}inactive_file", 0)
                left = min(left, limit - max(_number(group / usage_file) - cached, 0))
    return max(left, 0)


def cpu_quota() -> float:
    """How many processors' time it may use; infinite with no limit."""
    quota = math.inf
    for group in _groups("cpu"):
        words = _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        if len(words) == 2 and words[0].isdigit():  # with no limit, it is "max" or -1
            quota = min(quota, int(words[0]) / int(words[1]))
    return quota


def throttled_s() -> float:
    """For how long a CPU quota has paused its groups so far."""
    counts = [_counts(group / "cpu.stat") for group in _groups("cpu")]
    return sum(count.get("throttled_usec", 0) / 1e6 + count.get("throttled_time", 0) / 1e9 for count in counts)


def _groups(controller: str) -> Iterator[Path]:
    """The folders of its own group and of each one above. A container may have only the top one, which is its own."""
    with suppress(OSError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or controller in controllers.split(","):  # version 2 has one tree for them all
                mount, own = _MOUNT / controller if controllers else _MOUNT, Path(name.lstrip("/"))
                yield from (mount / group for group in (own, *own.parents))


def _words(file: Path) -> list[str]:
    try:
        return file.read_text().split()
    except OSError:
        return []


def _number(file: Path) -> int:
    """0 where there is none."""
    return next((int(word) for word in _words(file) if word.isdigit()), 0)


def _counts(file: Path) -> dict[str, int]:
    words = _words(file)
    return dict(zip(words[::2], map(int, words[1::2]), strict=True))
