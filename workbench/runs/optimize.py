"""`optimize`: a search among all that can pay on this machine, and the model that wins it."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from workbench.data.inputs import Sample, rereadable
from workbench.errors import BadArgument, WorkbenchError, check_watch
from workbench.models.copies import model_in, shared_copy
from workbench.models.devices import dtype_name
from workbench.models.generation import decoding_for
from workbench.models.loading import ModelLike, Subject, adapters, config_of
from workbench.optimizations.base import Optimization
from workbench.optimizations.external import Plugin
from workbench.optimizations.onnx import bundle
from workbench.optimizations.onnx.export import is_traced
from workbench.optimizations.onnx.variant import Onnx
from workbench.optimizations.packed.conversion import Conversion
from workbench.records import BASELINE
from workbench.runs import catalog
from workbench.runs.measurement import cancel_checker
from workbench.runs.memory import Cached, placement, plan_memory, run_on_model
from workbench.runs.optimized import NO_SCRIPT, Optimized
from workbench.runs.selection import Selection
from workbench.runs.work import Progress, Settings, warn_of_long_runs
from workbench.variants import VARIANTS

GOALS = ("throughput", "latency")
BULK_ROWS = 32


def optimize(
    model: ModelLike,
    inputs: Any = None,
    *,
    max_drop: float | None = None,
    goal: str = "throughput",
    generate: Mapping[str, Any] | None = None,
    max_length: int | None = None,
    sample: Sample = "auto",
    device: str | torch.device = "auto",
    dtype: str | torch.dtype = "auto",
    threads: int | None = None,
    watch: Callable[[Progress], None] | None = None,
    stop: threading.Event | None = None,
    chat_template: bool = True,
) -> Optimized:
    """The fastest form of a model on these inputs and this machine; or the original, if none is faster.

    `max_drop` is the fall in the task's metric, from 0 to 1, that it may cost. With None or 0, it is lossless.
    `goal` is "throughput", for batches sorted by length, or "latency", for one input at a time.
    `sample` is how many inputs to check. With "auto", more are checked until a lossy variant's quality is decided.
    The other arguments are `compare`'s.
    """
    if goal not in GOALS:
        raise BadArgument(f"goal must be {' or '.join(map(repr, GOALS))}, not {goal!r}.")
    check_watch(watch)
    model, cache = model if isinstance(model, Cached) else (model, None)
    said = [adapters.NOTE] if adapters.is_adapted(model) else []
    model = adapters.merged(model)
    settings = Settings(1, max_length, generate, threads, sample=sample, max_drop=max_drop, chat_template=chat_template)
    settings.max_drop = settings.max_drop or None
    if goal == "throughput":
        settings = replace(settings, batch_size=BULK_ROWS, sort=True)
    chosen, notes = _candidates(model, device, dtype)
    selection = Selection(chosen, rereadable(inputs), settings, goal, watch or warn_of_long_runs, cancel_checker(stop))
    selection.watch(Progress("Loading the model", 0.0, None))
    given, plan = Cached(model, cache) if cache else model, partial(plan_memory, chosen=chosen)
    report, subject, made = run_on_model(given, device, dtype, settings.threads, plan, selection)

    report = replace(report, notes=(*said, *report.notes, *notes))
    if isinstance(made, nn.Module):  # or a call outside `torch.no_grad()` would fall back
        made.requires_grad_(False)
    if isinstance(model, nn.Module) and _is_wrapper(model):
        made = shared_copy(model, {id(model_in(model)): made})
    name = report.winner.name if report.winner else BASELINE
    settings = replace(settings, generate=report.generate)
    script = _bundle_for(subject, settings, made.provider) if isinstance(chosen.get(name), Onnx) else None
    return Optimized(made, name, report, report.verdict, subject.processor, chosen.get(name), script)


def _bundle_for(subject: Subject, settings: Settings, provider: str) -> bundle.Bundle:
    """Planned now, so that the result need not keep the original's weights."""
    try:
        decoding, model = decoding_for(subject, settings.generate), f"variant/{bundle.MODEL}"
        return bundle.plan(subject, decoding, settings.max_length, settings.chat_template, model, provider)
    except WorkbenchError as error:
        return bundle.Bundle({}, notes=(f"{NO_SCRIPT} {error}",))


def _is_wrapper(model: Any) -> bool:
    """Such as a `SentenceTransformer`."""
    return isinstance(model, nn.Module) and not isinstance(model, PreTrainedModel)


def _candidates(model: Any, device: Any, dtype: Any) -> tuple[dict[str, Optimization], list[str]]:
    """Those that support the model and could pay here, with the likeliest first; and notes on those left out."""
    config, task = config_of(model)
    place, precision = placement(model, device, dtype)
    running = [spec for spec in VARIANTS.values() if not spec.refusal(place.type, dtype_name(precision))]
    # A model in half precision has made that trade already, so it gets no variant in another precision.
    names = [x.name for x in running if place.type in x.pays_on and (precision == torch.float32 or not x.precision)]
    offered = catalog.resolve(names) | catalog.plugins()
    chosen, notes = {name: each for name, each in offered.items() if each.support(config, task)}, []
    for name in [name for name, each in chosen.items() if isinstance(each, Plugin) and not each.can_save]:
        del chosen[name]
        notes.append(f"The plug-in {name} was not tried, since it cannot save its model. compare measures it.")
    if _is_wrapper(model):
        chosen = {name: each for name, each in chosen.items() if isinstance(each, Conversion)}
        notes.append(f"Only conversions were tried, since nothing else runs inside a {type(model).__name__}.")
    elif "jagged:int8" in chosen and "onnx" in chosen and is_traced(config, task):
        chosen = {name: each for name, each in chosen.items() if not isinstance(each, Onnx)}
        notes.append("ONNX was not tried: it would trace this model, which is slow, and keep all its padding.")
    return chosen, notes
