"""Contestants in a process each, timed in turns. In one process, their thread pools would slow each other."""

import logging
import multiprocessing
import random
import statistics
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch
from common import Times

SETTLE_S = 0.05  # for the last contestant's threads to stop spinning


class Contestant(NamedTuple):
    calls: Mapping[str, list[Callable[[], Any]]]  # the steps of each kind of work
    outputs: Any
    floor: Callable[[Callable[[], Any]], float] | None = None  # the share of a call that is in matrix products
    times_itself: bool = False  # whether each step returns its own seconds


def memory_speed(work: str) -> Contestant:
    """Its time is that of reading one byte, in a sum over far more of them than the caches hold."""
    values = torch.rand(2**26)

    def read() -> float:
        start = time.perf_counter()
        values.sum()
        return (time.perf_counter() - start) / values.nbytes

    return Contestant({work: [lambda: min(read() for _ in range(3))]}, {}, times_itself=True)


def _serve(build: Callable[[], Contestant], pipe: Connection) -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    try:
        contestant = build()
    except Exception as error:
        pipe.send(RuntimeError(f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"))
        return
    pipe.send((contestant.outputs, {work: len(calls) for work, calls in contestant.calls.items()}))
    while request := pipe.recv():
        work, step = request
        if step is None:
            pipe.send(contestant.floor and contestant.floor(lambda: [call() for call in contestant.calls[work]]))  # noqa: B023
            continue
        start = time.perf_counter()
        result = contestant.calls[work][step]()
        pipe.send(1e3 * (result if contestant.times_itself else time.perf_counter() - start))


class Processes:
    """One that cannot be built is named, with the cause, and left out."""

    def __init__(self, builders: Mapping[str, Callable[[], Contestant]]) -> None:
        self.outputs, self._pipes, self._steps = dict[str, Any](), dict[str, Connection](), dict[str, int]()
        names = list(builders)
        for pair in (names[start : start + 2] for start in range(0, len(names), 2)):
            for name in pair:
                self._pipes[name], theirs = multiprocessing.Pipe()
                spawn = multiprocessing.get_context("spawn")
                spawn.Process(target=_serve, args=(builders[name], theirs), daemon=True).start()
                theirs.close()
            for name in pair:
                if isinstance(found := self._pipes[name].recv(), Exception):
                    print(f"  {name} is left out. {found}", flush=True)
                    del self._pipes[name]
                else:
                    self.outputs[name], self._steps = found[0], self._steps | found[1]

    def times(self, work: str, rounds: int, names: Iterable[str] | None = None) -> Times:
        """Milliseconds for the whole work, in each round. Every step of it is taken in a new order."""
        order, times = random.Random(0), defaultdict(lambda: [0.0] * rounds)
        names = [name for name in names or self._pipes if name in self._pipes]
        for number in range(rounds):
            for step in range(self._steps[work]):
                for name in order.sample(names, len(names)):
                    time.sleep(SETTLE_S)
                    times[name][number] += self._ask(name, work, step)
        return {name: times[name] for name in names}

    def floor_ms(self, name: str, work: str, times: Times) -> float | None:
        """The time of its matrix products alone, where its profile tells."""
        share = self._ask(name, work, None)
        return share and share * statistics.median(times[name])

    def close(self) -> None:
        for pipe in self._pipes.values():
            pipe.send(None)

    def _ask(self, name: str, *request: Any) -> Any:
        self._pipes[name].send(request)
        return self._pipes[name].recv()
