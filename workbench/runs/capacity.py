"""`capacity`: how many requests a second a saved folder answers within a limit on their p95 latency."""

import math
import os
import random
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import torch

from workbench.capacity_records import Layout, LoadPoint
from workbench.data import samples
from workbench.data.inputs import raw_items
from workbench.errors import BadArgument, WorkbenchError, check_watch, optional_count
from workbench.files import as_path, finish_swap, parse_json
from workbench.measure import environment
from workbench.measure.timing.noise import BUSY, NoiseMonitor
from workbench.measure.timing.queueing import HALVINGS, LIGHTER, NEAR_TRIALS, RateSearch, Served, p95_of, serve
from workbench.report import capacity_words
from workbench.report.api import Capacity
from workbench.runs.measurement import Cancelled, CheckCancelled, cancel_checker
from workbench.runs.optimized import Optimized
from workbench.runs.saved_files import MANIFEST
from workbench.runs.trial import LONG_S
from workbench.runs.work import Progress, Watch, warn_of_long_runs
from workbench.runtime import folder as runtime_folder
from workbench.runtime.cores import usable_cores
from workbench.shipping.workers import Workers
from workbench.tasks import Task
from workbench.units import counted, number

MOST_BATCH, MOST_GENERATED = 32, 8  # waiting requests that a process takes at once; the second where it writes text
MOST_INPUTS = 5000  # that the processes are given. From more, a seeded sample keeps how often each occurs.


def capacity(
    folder: str | os.PathLike[str] | Optimized,
    inputs: Any = None,
    *,
    p95_ms: float,
    threads: int | None = None,
    max_new_tokens: int | None = None,
    watch: Callable[[Progress], None] | None = None,
    stop: threading.Event | None = None,
) -> Capacity:
    """The highest rate of random requests at which 95% are answered within `p95_ms`, their wait in the queue included.

    `folder` is a saved one, or a result of `optimize`. Requests are drawn from `inputs` as often as they occur there.
    `threads` is how many cores to use, by default all. `max_new_tokens` limits a generator's answers.
    After `stop`, Ctrl-C or the death of a process, the result holds what was measured.
    """
    if not (isinstance(p95_ms, Real) and 0 < p95_ms < math.inf):
        raise BadArgument(f"p95_ms must be a number of milliseconds above 0, not {p95_ms!r}.")
    if (cores := optional_count("threads", threads) or usable_cores()) > usable_cores():
        raise BadArgument(f"threads is {cores}, and this process may use {counted(usable_cores(), 'core')}.")
    options = {"max_new_tokens": limit} if (limit := optional_count("max_new_tokens", max_new_tokens)) else {}
    check_watch(watch)
    watch, check_cancelled = watch or warn_of_long_runs, cancel_checker(stop)
    with ExitStack() as stack:
        stack.enter_context(environment.exclusive(torch.device("cpu")))
        if isinstance(folder, Optimized):
            watch(Progress("Saving the model in a temporary folder", 0.0, None))
            folder = replace(folder).save(stack.enter_context(tempfile.TemporaryDirectory()))
        settings, device = _read(path := as_path(folder))
        if options and settings["pipeline"] != "generate":
            raise BadArgument(f"max_new_tokens is for a model that writes text from text, and {path} has none.")
        source, items = _requests(path, settings, inputs)
        hardware, about = environment.hardware(device), (environment.versions(), environment.now())
        blank = Capacity(settings["title"], str(device), hardware, *about, float(p95_ms), source, len(items), options)
        items = items if len(items) <= MOST_INPUTS else random.Random(0).sample(items, MOST_INPUTS)
        shapes = dict.fromkeys([(1, cores), (cores, 1)][: 1 + (device.type == "cpu")])
        return _Run(path, settings, items, blank, watch, check_cancelled).over(list(shapes))


def _read(folder: Path) -> tuple[dict[str, Any], torch.device]:
    """Its bundle's settings, and the device that it runs on."""
    finish_swap(folder / MANIFEST)
    if not (folder / runtime_folder.MANIFEST).is_file():
        raise BadArgument(f"{folder} has no run.py to measure. Give a folder that optimize or export has saved.")
    settings = runtime_folder.Folder(folder).settings()
    is_on_gpu = settings.get("provider", "").startswith("CUDA") or settings.get("device", "").startswith("cuda")
    if is_on_gpu and not torch.cuda.is_available():
        raise BadArgument(f"{folder} was saved for a GPU, and there is none here.")
    return settings, torch.device("cuda" if is_on_gpu else "cpu")


def _requests(folder: Path, settings: Mapping[str, Any], inputs: Any) -> tuple[str, list[Any]]:
    """Where the inputs are from, and a list of them."""
    takes: Any = "images" if "image_steps" in settings else "text" if "pairs" in settings else "audio"
    takes = "pairs" if settings.get("pairs") == "always" else takes
    if inputs is None and "mask_token" in settings:
        return "the folder's example", parse_json((folder / "example.json").read_bytes())["arguments"][-1:]
    if inputs is None:
        return samples.NAME, samples.pictures() if takes == "images" else samples.for_task(Task("", takes))
    source, _, items = raw_items(inputs, takes)
    if isinstance(items, Mapping):
        raise BadArgument(f"A folder takes raw inputs, and not tensors. Each is {settings['takes']}.")
    return source, items


@dataclass
class _Run:
    folder: Path
    settings: Mapping[str, Any]
    items: list[Any]
    found: Capacity
    watch: Watch
    check_cancelled: CheckCancelled

    def over(self, shapes: list[tuple[int, int]]) -> Capacity:
        """Each shape is a number of processes, and the threads of each."""
        monitor = NoiseMonitor(torch.device("cpu"))
        try:
            for _ in monitor.during(self._measure(*shape, index, len(shapes)) for index, shape in enumerate(shapes)):
                pass
        except (Cancelled, KeyboardInterrupt):
            self.found = replace(self.found, stopped=True)
        except WorkbenchError as error:  # a process died, or met an input that it cannot use
            if not any(layout.points for layout in self.found.layouts):
                raise
            self.found = replace(self.found, stopped=True, failure=str(error))
        busy = monitor.others_share if monitor.others_share > BUSY and sys.platform == "linux" else 0.0
        return replace(self.found, complete=not self.found.stopped, others_share=min(busy, 1.0))

    def _measure(self, processes: int, threads: int, index: int, count: int) -> float:
        """Returns the share of the run that is then done."""
        generates, earlier = self.settings["pipeline"] == "generate", self.found.layouts
        name = capacity_words.layout_name(layout := Layout(processes, threads))
        self.watch(Progress(f"Starting {name}", index / count, None))
        with Workers(self.folder, self.items, processes, threads, self.check_cancelled) as workers:
            workers.options, most = self.found.options, MOST_GENERATED if generates else MOST_BATCH
            search = RateSearch(workers, len(self.items), self.found.p95_ms / 1e3, most)
            for share in search.steps():
                layout = _layout(processes, threads, search)
                self.found = replace(self.found, layouts=(*earlier, layout))
                if not share and (warning := _warning(search, layout, count - index)):
                    self.watch(Progress(warning, index / count, None, is_estimate=True))
                tried = f"tried {number(search.trials[-1].rate)} requests a second" if share else "timed while idle"
                self.watch(Progress(f"With {name}: {tried}", (index + share) / count, None, capacity=self.found))
            if generates and layout.requests_per_s:
                nearest = min(search.trials, key=lambda trial: abs(trial.rate - layout.requests_per_s))
                layout = replace(layout, first_token_p95_ms=1e3 * _first_token_p95(workers, nearest))
                self.found = replace(self.found, layouts=(*earlier, layout))
        return (index + 1) / count


def _warning(search: RateSearch, layout: Layout, layouts_left: int) -> str:
    if search.misses_when_idle:
        return capacity_words.idle_miss(layout, 1e3 * search.budget)
    seconds = layouts_left * (HALVINGS + NEAR_TRIALS + len(LIGHTER)) * search.trial_s
    return f"The trials will take about {math.ceil(seconds / 60):,} min." if seconds > LONG_S else ""


def _layout(processes: int, threads: int, search: RateSearch) -> Layout:
    def point(trial: Served) -> LoadPoint:
        count, p50_ms = len(trial.latencies), 1e3 * float(np.median(trial.latencies))
        return LoadPoint(trial.rate, count, p50_ms, 1e3 * trial.p95, count / len(trial.batches), trial.gave_up)

    points = tuple(map(point, search.trials))
    return Layout(processes, threads, *search.answer(), 1e3 * p95_of(search.idle), search.saturation, points)


def _first_token_p95(workers: Workers, trial: Served) -> float:
    """Each request's wait in the trial, and then the time that its batch takes when it is asked for one token."""
    workers.options, firsts = {"max_new_tokens": 1}, list[float]()
    workers.count = 1  # so that a batch is not divided
    for batch in trial.batches:
        firsts += serve(workers, math.inf, np.zeros(len(batch)), batch, len(batch)).latencies.tolist()
    return p95_of(trial.waits + firsts)
