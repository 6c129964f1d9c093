"""`compare`: the one call behind the panel, the command line and scripts."""

import threading
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch

from workbench.data.inputs import Sample, rereadable
from workbench.errors import check_watch
from workbench.models.loading import ModelLike, Subject
from workbench.report.api import Report
from workbench.runs import snippets
from workbench.runs.budget import budget_notes, check_budget
from workbench.runs.catalog import Choice, resolve
from workbench.runs.measurement import Cancelled, cancel_checker
from workbench.runs.memory import MemoryPlan, plan_memory, run_on_model
from workbench.runs.model_measurement import Original
from workbench.runs.trial import Trial
from workbench.runs.work import Progress, Settings, Work, warn_of_long_runs


def compare(
    model: ModelLike,
    optimizations: Iterable[Choice] | None = None,
    inputs: Any = None,
    *,
    batch_size: int = 32,
    max_length: int | None = None,
    generate: Mapping[str, Any] | None = None,
    device: str | torch.device = "auto",
    dtype: str | torch.dtype = "auto",
    threads: int | None = None,
    budget_ms: float | None = None,
    sample: Sample = "auto",
    watch: Callable[[Progress], None] | None = None,
    stop: threading.Event | None = None,
    max_drop: float | None = None,
    sort: bool = False,
    chat_template: bool = True,
) -> Report:
    """Check each optimization's outputs against the original's, and time them side by side.

    `optimizations` lists names, or functions that take a copy of the model and return the model to measure.
    `inputs` is a list, a file, a folder or a dict of tensors; None is the task's built-in sample.
    `budget_ms` is a limit on the 95th percentile of one batch's latency, from raw inputs to outputs.
    `sample` is how many inputs to check: a number, "all", or "auto" for 1,000 texts or 100 costlier inputs.
    `max_drop` is the fall in the task's metric, from 0 to 1, that a lossy variant may cost; each task has a default.
    `sort` batches the inputs by length, as a bulk job does.
    `chat_template` puts each plain text in the checkpoint's, if it has one. A list of messages always goes through it.
    `watch` is told of each step, with the report so far. Setting `stop` ends the run at the next measurement, and the
    report holds what was measured.
    """
    chosen, inputs = resolve(optimizations), rereadable(inputs)
    settings = Settings(batch_size, max_length, generate, threads, budget_ms, sample, max_drop, sort, chat_template)
    check_watch(watch)
    tell, check_cancelled = watch or warn_of_long_runs, cancel_checker(stop)

    def run(subject: Subject, plan: MemoryPlan) -> Report:
        work = Work.prepare(Original.of(subject, generate), inputs, settings)
        for note in budget_notes(work):
            tell(Progress(note, 0.0, None, True))
            work.workload.notes.append(note)
        code = snippets.comparing(work.original.subject, chosen, inputs, work.asked)
        trial = Trial(work, work.original.builders(chosen, plan.refused), plan, tell, check_cancelled, code)
        try:
            trial.start()
            for group in trial.groups():
                trial.measurement.check(group)
                trial.measurement.time(floors=() if sort else trial.bulk.floors())
                trial.measurement.recheck()
                for share in check_budget(trial.measurement, work.settings):
                    trial.tell("Timing requests one by one, for the budget", 0.7 + 0.25 * share)
                trial.profile()
        except Cancelled:
            return trial.stopped()
        return trial.finished()

    tell(Progress("Loading the model", 0.0, None))
    return run_on_model(model, device, dtype, settings.threads, partial(plan_memory, chosen=chosen), run)
