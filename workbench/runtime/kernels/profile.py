"""The time that each kind of step takes, which no other profiler can see."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field


@dataclass
class KernelProfile:
    seconds: Counter[str] = field(default_factory=Counter)  # by the steps' name
    workspace_bytes: int = 0


PROFILE: ContextVar[KernelProfile | None] = ContextVar("profile", default=None)


@contextmanager
def profiled() -> Iterator[KernelProfile]:
    token = PROFILE.set(found := KernelProfile())
    try:
        yield found
    finally:
        PROFILE.reset(token)
