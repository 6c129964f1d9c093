"""The threads that kernels run on. They wait for more work for about a millisecond, and then sleep.

They are native threads, which never take Python's lock. They are started and woken through Python's C interface, which
is the same on every system.
"""

import ctypes
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from ..errors import WorkbenchError
from ..forking import at_fork, fork_safe_lock, never_free
from . import language as k
from .compiling import Kernel
from .language import CACHE_LINE, Value, Variable
from .steps import WORD, read
from .target import Target

_PAUSES = 2000  # before a waiting thread offers its core to others
_OFFERS = 2000  # of its core, before an idle thread sleeps
_IDLE, _OFFERED, _RUNNING, _ASLEEP = range(4)


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _python_function(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


_new_lock = _python_function("PyThread_allocate_lock", ctypes.c_void_p)
_acquire = _python_function("PyThread_acquire_lock", ctypes.c_int, ctypes.c_void_p, ctypes.c_int)
_release = _python_function("PyThread_release_lock", None, ctypes.c_void_p)
_start_thread = _python_function("PyThread_start_new_thread", ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p)
if sys.platform == "win32":
    OFFER_CORE = _address(ctypes.windll.kernel32.SwitchToThread)
else:
    OFFER_CORE = _address(ctypes.CDLL(None).sched_yield)


class Threads(Protocol):
    @property
    def count(self) -> int: ...

    def run(self, kernel: int, argument: int, count: int) -> None:
        """Call `kernel(argument)` on this thread and on up to `count - 1` others, and wait for them.

        A thread that wakes late may be left out, so the kernel must take its work from a shared counter.
        """


class _Mailbox(NamedTuple):
    """One for each worker. It fills a cache line."""

    state: Any
    kernel: Any
    argument: Any
    following: Any  # the address of the next worker's
    lock: Any  # it is held, and a sleeping worker waits for it
    acquire: Any  # the addresses of functions
    release: Any
    offer_core: Any


class OwnThreads:
    """All of them share the process's workers, and take turns."""

    def __init__(self, target: Target, count: int) -> None:
        self.count, self._serve, self._share = count, _SERVE.address(target), _SHARE.function(target)

    def run(self, kernel: int, argument: int, count: int) -> None:
        if count == 1:
            self._share(kernel, argument, 0, 0)
            return
        with TURN:
            while len(_WORKERS) < count - 1:
                _start_worker(self._serve)
            self._share(kernel, argument, _WORKERS[count - 2], count - 1)


def spin_while(condition: Callable[[], Value], offer_core: Value) -> None:
    """In a kernel: wait for a thread that is at work. `offer_core` is `OFFER_CORE`."""
    turns = Variable(0)
    with k.while_(condition):
        _spin(turns, offer_core)


def _spin(turns: Variable, offer_core: Value) -> None:
    k.target().pause()
    turns.set(turns + 1)
    with k.when(turns > _PAUSES):
        k.call(offer_core)


def _start_worker(serve: int) -> None:
    never_free(memory := ctypes.create_string_buffer(3 * CACHE_LINE))
    address = (ctypes.addressof(memory) // CACHE_LINE + 1) * CACHE_LINE
    _acquire(lock := _new_lock(), 1)
    following = _WORKERS[-1] if _WORKERS else 0
    mailbox = _Mailbox(_IDLE, 0, 0, following, lock, _address(_acquire), _address(_release), OFFER_CORE)
    (ctypes.c_int64 * len(mailbox)).from_address(address)[:] = list(mailbox)
    if _start_thread(serve, address) == -1:
        raise WorkbenchError(f"The system would not start more than {len(_WORKERS) + 1} threads. Ask for fewer.")
    _WORKERS.append(address)


def _serve(mailbox: Value) -> None:
    """All that a worker ever runs."""
    fixed, turns = read(_Mailbox, mailbox), Variable(0)
    with k.while_(lambda: mailbox > 0):
        with k.when(k.atomic_load(mailbox).equals(_OFFERED)), k.when(k.atomic_replace(mailbox, _OFFERED, _RUNNING)):
            job = read(_Mailbox, mailbox)
            k.call(job.kernel, job.argument)
            k.atomic_swap(mailbox, _IDLE)
            turns.set(0)
        _spin(turns, fixed.offer_core)
        with k.when(turns > _PAUSES + _OFFERS), k.when(k.atomic_replace(mailbox, _IDLE, _ASLEEP)):
            k.call(fixed.acquire, fixed.lock, 1)
            turns.set(0)


def _share(kernel: Value, argument: Value, first: Value, workers: Value) -> None:
    """Offer a job to the workers and do it too. Then take back the offers that are left, and wait for the others."""
    mailbox = Variable(first)
    for _ in k.loop(0, workers):
        fixed = read(_Mailbox, mailbox)
        k.store(mailbox + WORD, kernel)
        k.store(mailbox + 2 * WORD, argument)
        with k.when(k.atomic_swap(mailbox, _OFFERED).equals(_ASLEEP)):
            k.call(fixed.release, fixed.lock)
        mailbox.set(fixed.following)
    k.call(kernel, argument)
    mailbox.set(first)
    for _ in k.loop(0, workers):
        fixed = read(_Mailbox, mailbox)
        k.atomic_replace(mailbox, _OFFERED, _IDLE)
        spin_while(lambda: k.atomic_load(mailbox).equals(_RUNNING), fixed.offer_core)
        mailbox.set(fixed.following)


_SERVE, _SHARE = Kernel(_serve, 1), Kernel(_share, 4)
TURN = fork_safe_lock()  # whoever holds it has the workers
_WORKERS: list[int] = []  # the addresses of their mailboxes
at_fork(after_in_child=_WORKERS.clear)  # a child has none of them, and starts its own
