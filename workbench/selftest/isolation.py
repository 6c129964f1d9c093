"""Running checks in other processes, so that a crash or a hang is one check's failure."""

import faulthandler
import multiprocessing
import os
import pickle
import signal
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Literal

from workbench.errors import explain

HANG_S = 150.0  # for one check, with its process's start
PATH_S = 20.0  # kept back for each path still to come, which is enough for its process and its first check
OUT_OF_TIME = "The time ran out."
_EXIT_S = 3.0
_LOG_CHARACTERS = 4000


@dataclass(frozen=True)
class Outcome:
    status: Literal["pass", "fail", "skip"]
    reason: str = ""
    ran: str = ""
    latency_ms: float | None = None
    speedups: dict[str, float] = field(default_factory=dict)  # over each peer
    details: Any = None  # all that was measured, as plain data
    log: str = ""  # of a failure: the end of what its process printed
    seconds: float = 0.0


@dataclass(frozen=True)
class Check:
    path: str
    case: str
    dtype: str
    run: Callable[[], Outcome]  # it is pickled
    skip: str = ""  # why it cannot run here


def run_checks(checks: Sequence[Check], seconds: float) -> Iterator[tuple[Check, Outcome]]:
    """Each path has a process, and gets a new one after a failure: an error on a GPU spoils all that follows it.

    Where time is short, a path's later checks are skipped, so that each later path gets its first.
    """
    deadline, worker = time.monotonic() + seconds, None
    try:
        for place, check in enumerate(checks):
            if worker and worker.path != check.path:
                worker.close()
            if check.skip:
                yield check, Outcome("skip", check.skip)
                continue
            start, outcome = time.monotonic(), None
            later = {other.path for other in checks[place:] if not other.skip} - {check.path}
            is_first = not (worker and worker.path == check.path)
            if has_time := start < deadline - (0 if is_first else PATH_S * len(later)):
                worker = worker if worker and worker.is_open else _Worker(check.path)
                outcome = worker.outcome_of(check, min(HANG_S, deadline - start))
            if outcome is None and (not has_time or time.monotonic() >= deadline):
                outcome = Outcome("skip", f"{OUT_OF_TIME} Run it with --only {check.path}.")
            outcome = outcome or Outcome("fail", f"It gave no answer in {HANG_S:.0f} s.")
            if worker and outcome.status != "pass":
                outcome = replace(outcome, log=worker.close())
            yield check, replace(outcome, seconds=round(time.monotonic() - start, 1))
    finally:
        if worker:
            worker.close()


class _Worker:
    def __init__(self, path: str) -> None:
        self.path, self.is_open = path, True
        self._folder = tempfile.TemporaryDirectory(prefix="workbench-")
        self._log = Path(self._folder.name, "log")
        self._log.touch()
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, self._log))
        with closing(theirs):
            self._process.start()

    def outcome_of(self, check: Check, seconds: float) -> Outcome | None:
        """None if it takes longer."""
        try:
            self._connection.send(check.run)
            return self._connection.recv() if self._connection.poll(seconds) else None
        except (EOFError, ConnectionError):
            self._process.join()
            code = self._process.exitcode or 0
            cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            return Outcome("fail", f"Its process died: {cause}.")

    def close(self) -> str:
        """Returns the end of what it printed."""
        if not self.is_open:
            return ""
        self.is_open = False
        self._connection.close()  # an idle process ends at this, and tidies up
        self._process.join(_EXIT_S)
        self._process.kill()
        self._process.join()
        with self._folder:
            return self._log.read_text(errors="replace")[-_LOG_CHARACTERS:]


def _serve(connection: Connection, log: Path) -> None:
    tempfile.tempdir = str(log.parent)  # so that exported files go with it, however it ends
    with log.open("ab") as file:
        for descriptor in (1, 2):  # native libraries write to these directly
            os.dup2(file.fileno(), descriptor)
    faulthandler.enable()
    with suppress(EOFError, ConnectionError):
        while connection.poll(None):
            run = connection.recv_bytes()
            try:
                outcome = pickle.loads(run)()  # loading imports, which may fail too
            except Exception as error:
                traceback.print_exc()
                outcome = Outcome("fail", explain(error))
            connection.send(outcome)
