"""The program that proves a folder, in a process of its own: `python driver.py JOB RESULT`, from inside the folder.

It imports nothing of ours, since the folder may not have that. Both files are pickles of plain values.
"""

import contextlib
import copy
import io
import pickle
import runpy
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

_MOST_VALUES = 4096  # that are kept of one row's output


class Observed(NamedTuple):
    answers: list[dict[str, Any]]
    outputs: list[Any]  # evenly spaced values of what the back end gave for each row. A generator has none.


class _Recorder:
    """A back end that keeps a part of each output."""

    def __init__(self, backend: Any) -> None:
        self._backend, self.outputs = backend, list[Any]()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def on_tokens(self, *arguments: Any) -> Any:
        return self._kept(self._backend.on_tokens(*arguments))

    def on_pixels(self, *arguments: Any) -> Any:
        return self._kept(self._backend.on_pixels(*arguments))

    def on_waveform(self, *arguments: Any) -> Any:
        return self._kept(self._backend.on_waveform(*arguments))

    def _kept(self, rows: Any) -> Any:
        self.outputs += [row.ravel()[:: row.size // _MOST_VALUES | 1].copy() for row in rows]
        return rows


def observe(pipeline: Any, probes: Sequence[tuple[list[Any], dict[str, Any]]]) -> list[Observed]:
    """For each probe, which is the inputs and the options of one call."""
    found, watched = [], copy.copy(pipeline)
    for inputs, options in probes:
        watched.backend = recorder = _Recorder(pipeline.backend)
        found.append(Observed(watched.answers(inputs, **options), recorder.outputs))
    return found


def run(job: dict[str, Any]) -> dict[str, Any]:
    """The example goes through the command line, as a user's first input would. Then come the probes."""
    script = runpy.run_path(job["script"])
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        status = script["main"](["--threads", str(job["threads"]), *job["arguments"]])
    answered_at = time.time()
    if status:
        sys.exit(printed.getvalue().strip() or status)
    pipeline = script["MODEL"].load()
    observed = list(map(tuple, observe(pipeline, job["probes"])))
    if filling := job["filling"]:  # so that the memory is that of bulk work
        given, tokens = filling
        script["answers"]([given] * min(pipeline.at_once, max(1, pipeline.backend.batch_tokens // tokens)))
    found = {"printed": printed.getvalue(), "answered_at": answered_at, "observed": observed}
    return found | {"memory_bytes": _peak_memory(), "runs": pipeline.backend.describe()}


def _peak_memory() -> int:
    """Of this process, in bytes. On Linux, `ru_maxrss` starts at that of the process that started it."""
    if sys.platform == "linux":
        return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    if sys.platform == "win32":
        import psutil

        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # macOS counts it in bytes


if __name__ == "__main__":
    job = pickle.loads(Path(sys.argv[1]).read_bytes())
    sys.modules.update(dict.fromkeys(job["absent"]))  # None makes an import fail
    Path(sys.argv[2]).write_bytes(pickle.dumps(run(job)))
