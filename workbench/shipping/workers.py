"""Processes that run a saved folder, as the servers of a queue."""

import os
import pickle
import queue
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Any, Self

from workbench.errors import BadArgument, WorkbenchError
from workbench.shipping import worker
from workbench.shipping.proof import child_environment

_POLL_S = 0.1  # between two looks at whether the run was stopped


class Workers:
    """Each has `threads`. They start as the block is entered, and none outlives it. `options` go with each batch."""

    def __init__(
        self, folder: Path, inputs: Sequence[Any], count: int, threads: int, check_cancelled: Callable[[], None]
    ) -> None:
        self.count, self._inputs, self._check_cancelled = count, inputs, check_cancelled
        self._command = [sys.executable, "-P", worker.__file__, str(folder.absolute() / "run.py"), str(threads)]
        self._environment = child_environment() | {"OMP_NUM_THREADS": str(threads)}
        self._processes: list[tuple[subprocess.Popen[bytes], IO[bytes]]] = []  # each with what it has printed
        self._replies = queue.SimpleQueue[tuple[int, float, str | None]]()
        self.options: Mapping[str, Any] = {}

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            for number in range(self.count):
                self._start(number, stack)
            for number in range(self.count):
                self._write(number, list(self._inputs))
            for _ in range(self.count):
                while not self.wait(self.now() + _POLL_S):
                    pass
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def now(self) -> float:
        return time.perf_counter()

    def send(self, server: int, inputs: Sequence[int]) -> None:
        self._write(server, (inputs, self.options))

    def wait(self, until: float) -> tuple[int, float] | None:
        self._check_cancelled()
        try:
            number, when, error = self._replies.get(timeout=min(_POLL_S, max(0, until - self.now())))
        except queue.Empty:
            return None
        if error is None:
            raise WorkbenchError(f"A process that ran the folder {self._ending(number)}")
        if error:
            raise BadArgument(f"The folder's run.py fails. {error}")
        return number, when

    def _start(self, number: int, stack: ExitStack) -> None:
        """In a session of its own, so that Ctrl-C reaches this process alone."""
        printed = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": printed}
        process = subprocess.Popen(self._command, env=self._environment, start_new_session=True, **pipes)
        self._processes.append((process, printed))
        reader = threading.Thread(target=self._read, args=(number, process.stdout), name="workbench-load", daemon=True)
        reader.start()

        def end() -> None:
            process.kill()
            reader.join()
            with suppress(OSError), process:  # it closes the pipes, and waits
                pass
            process.wait()

        stack.callback(end)

    def _read(self, number: int, replies: IO[bytes]) -> None:
        with suppress(EOFError, pickle.UnpicklingError):
            while True:
                error = pickle.load(replies)
                self._replies.put((number, self.now(), error))
        self._replies.put((number, self.now(), None))

    def _write(self, number: int, message: Any) -> None:
        stream: Any = self._processes[number][0].stdin
        with suppress(OSError):  # the process has ended, which its reader tells
            stream.write(pickle.dumps(message))
            stream.flush()

    def _ending(self, number: int) -> str:
        process, printed = self._processes[number]
        status = process.wait()
        printed.seek(max(0, printed.seek(0, os.SEEK_END) - 1000))
        said = printed.read().decode(errors="replace").strip().rpartition("\n")[2]
        how = f"was ended by signal {-status}" if status < 0 else f"exited with the code {status}"
        return f"{how}{', as happens when memory runs out' * (status == -9)}. {said}".strip()
