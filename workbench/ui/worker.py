"""A background thread that does jobs in order."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from workbench.errors import FORM_TITLES

# The fields that stand for the library's arguments, where its messages name those.
_TITLES = {"max_length": "Max length", "max_new_tokens": "“Most new tokens”", "max_drop": "a “Quality limit”"}
_TITLES |= {"length": "Lengths in tokens", "batch_size": "Batch sizes"}
T = TypeVar("T")


class Worker:
    """The thread lives only while there are jobs, so a forgotten panel leaves none behind.

    What the library says on it is worded for the person at the form.
    """

    def __init__(self) -> None:
        self._jobs: deque[tuple[Callable[[], object], Future[Any]]] = deque()
        self._lock = threading.Lock()
        self._busy = False

    def submit(self, job: Callable[[], T]) -> "Future[T]":
        """The job's error, if it has one, is in the result."""
        done: Future[T] = Future()
        with self._lock:
            self._jobs.append((job, done))
            if not self._busy:
                self._busy = True
                threading.Thread(target=self._work, name="workbench", daemon=True).start()
        return done

    def _work(self) -> None:
        FORM_TITLES.set(_TITLES)
        while True:
            with self._lock:
                if not self._jobs:
                    self._busy = False
                    return
                job, done = self._jobs.popleft()
            try:
                done.set_result(job())
            except BaseException as error:  # such as SystemExit, which would end this thread and leave it marked busy
                done.set_exception(error)
