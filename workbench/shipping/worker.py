"""The program that answers a capacity run's requests, in a process of its own: `python worker.py RUN_PY THREADS`.

It imports nothing of ours, since the folder may not have that. It reads pickles from standard input: first all the
inputs, and then for each batch the numbers of its inputs, with its options. To each it replies with an error, or "".
"""

import os
import pickle
import runpy
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial


def main(script: str, threads: int) -> None:
    requests, replies = sys.stdin.buffer, os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # whatever the model prints must not get among the replies

    def reply_to(call: Callable[[], object]) -> None:
        try:
            call()
            pickle.dump("", replies)
        except Exception as error:
            pickle.dump(str(error) or repr(error), replies)

    def answer(batch: list[object], options: dict[str, object]) -> None:
        try:
            run["answers"](batch, **options)
        except ValueError as error:
            if len(batch) == 1:
                raise ValueError(f"It cannot use the input {batch[0]!r:.80}. {error}") from error
            for given in batch:
                answer([given], options)
            raise

    inputs, run = pickle.load(requests), runpy.run_path(script)
    reply_to(partial(run["load"], threads))
    with suppress(EOFError):  # it ends with the process that started it
        while True:
            numbers, options = pickle.load(requests)
            reply_to(partial(answer, [inputs[number] for number in numbers], options))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
