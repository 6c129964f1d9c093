"""The one call behind the panel, the command line and scripts."""

import math
import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from typing import Any

import torch

from workbench.errors import BadArgument
from workbench.models.loading import ModelLike
from workbench.models.sampling import Sample, checked_sample
from workbench.study.catalog import Choice, resolve
from workbench.study.report import Report
from workbench.study.room import plan
from workbench.study.run import Progress, Settings, Study
from workbench.study.trial import check_watch, count_of, optional_count, pause_for, with_subject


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
) -> Report:
    """Check each optimization's outputs against the untouched model's, and time them side by side.

    `optimizations` lists names, or functions that take a copy of the model and return the model to measure.
    `inputs` is a list, a file, a folder or a dict of tensors; None is the task's built-in sample.
    `budget_ms` is a limit on the 95th percentile of one batch's latency, from raw inputs to outputs.
    `sample` is how many inputs to check: a number, "all", or "auto" for 1,000 texts or 100 costlier inputs.
    `watch` is told of each step, with the report so far. Setting `stop` ends the run at the next measurement, and the
    report holds what was measured.
    """
    chosen = resolve(optimizations)
    if budget_ms is not None and not (isinstance(budget_ms, Real) and 0 < budget_ms < math.inf):
        raise BadArgument(f"budget_ms must be a number of milliseconds above 0, not {budget_ms!r}.")
    settings = Settings(
        count_of("batch_size", batch_size),
        optional_count("max_length", max_length),
        generate,
        optional_count("threads", threads),
        budget_ms and float(budget_ms),
        checked_sample(sample),
    )
    check_watch(watch)
    tell, pause = watch or _warn_of_long_runs, pause_for(stop)
    tell(Progress("Loading the model", 0.0, None))
    room = plan(model, device, dtype, chosen)
    return with_subject(
        model,
        device,
        dtype,
        settings.threads,
        lambda subject: Study(subject, chosen, inputs, settings, room, tell, pause).run(),
    )


def _warn_of_long_runs(progress: Progress) -> None:
    if progress.is_estimate:
        print(f"workbench: {progress.message}", file=sys.stderr, flush=True)
