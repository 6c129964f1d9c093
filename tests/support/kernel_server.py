"""The other end of `targets.in_process`: it reads pickled calls, and writes their results."""

import pickle
import sys
import traceback
from contextlib import suppress

from workbench.runtime.kernels import compiling


def ask(kind, content):
    sys.stdout.buffer.write(pickle.dumps((kind, content)))
    sys.stdout.flush()
    return pickle.load(sys.stdin.buffer)


compiling.machine_code = lambda *arguments: ask("compile", arguments)
with suppress(EOFError):
    function, *arguments = pickle.load(sys.stdin.buffer)
    while True:
        try:
            answer = "result", function(*arguments)
        except Exception:
            answer = "error", traceback.format_exc()
        function, *arguments = ask(*answer)
