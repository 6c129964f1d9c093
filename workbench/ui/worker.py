"""A background thread that does jobs in order."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future


class Worker:
    """The thread lives only while there are jobs, so a forgotten panel leaves none behind."""

    def __init__(self) -> None:
        self._jobs: deque[tuple[Callable[[], object], Future[None]]] = deque()
        self._lock = threading.Lock()
        self._busy = False

    def submit(self, job: Callable[[], object]) -> "Future[None]":
        """The job's error, if it has one, is in the result."""
        done: Future[None] = Future()
        with self._lock:
            self._jobs.append((job, done))
            if not self._busy:
                self._busy = True
                threading.Thread(target=self._work, name="workbench", daemon=True).start()
        return done

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._jobs:
                    self._busy = False
                    return
                job, done = self._jobs.popleft()
            try:
                job()
                done.set_result(None)
            except BaseException as error:  # such as SystemExit, which would end this thread and leave it marked busy
                done.set_exception(error)
