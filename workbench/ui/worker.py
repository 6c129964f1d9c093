"""The panel's one background thread."""

import threading
from collections import deque
from collections.abc import Callable


class Worker:
    """Does jobs in order. The thread lives only while there are jobs, so a forgotten panel leaves none behind."""

    def __init__(self) -> None:
        self._jobs: deque[Callable[[], None]] = deque()
        self._lock = threading.Lock()
        self._busy = False

    def submit(self, job: Callable[[], None]) -> None:
        """The job must catch its own errors."""
        with self._lock:
            self._jobs.append(job)
            if not self._busy:
                self._busy = True
                threading.Thread(target=self._work, name="workbench", daemon=True).start()

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._jobs:
                    self._busy = False
                    return
                job = self._jobs.popleft()
            job()
