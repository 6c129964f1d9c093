"""The one call behind the panel, the command line and scripts."""

import gc
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch

from workbench.errors import BadArgument
from workbench.measure.environment import exclusive
from workbench.measure.parity import Overflow
from workbench.models.loading import OVERFLOW_NOTE, ModelLike, Subject, load
from workbench.study.catalog import Choice, resolve
from workbench.study.report import Report
from workbench.study.run import Progress, Study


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
    watch: Callable[[Progress], None] | None = None,
    stop: threading.Event | None = None,
) -> Report:
    """Check each optimization's outputs against the untouched model's, and time them side by side.

    `optimizations` lists names, or functions that take a copy of the model and return the model to measure.
    `inputs` is a list, a file, a folder or a dict of tensors; None is the task's built-in sample.
    `watch` is told of each step, with the report so far. Setting `stop` ends the run at the next measurement, and the
    report holds what was measured.
    """
    chosen = resolve(optimizations)
    for name, value in {"batch_size": batch_size, "max_length": max_length, "threads": threads}.items():
        if not (isinstance(value, int) and value >= 1) and (value is not None or name == "batch_size"):
            raise BadArgument(f"{name} must be a whole number from 1 up, not {value!r}.")
    watch, stop = watch or (lambda _: None), stop or threading.Event()

    def study(subject: Subject) -> Report:
        with exclusive(subject.device, threads):
            return Study(subject, inputs, batch_size, max_length, generate, watch, stop).run(chosen)

    watch(Progress("Loading the model", 0.0, None))
    try:
        return study(load(model, device=device, dtype=dtype))
    except Overflow:
        if dtype != "auto" or isinstance(model, Subject | torch.nn.Module):
            raise
        subject = load(model, device=device, dtype="float32")
        return study(replace(subject, notes=(*subject.notes, OVERFLOW_NOTE)))
    finally:
        gc.collect()  # a converted model refers to itself, so only this frees its memory
        torch.cuda.empty_cache()
