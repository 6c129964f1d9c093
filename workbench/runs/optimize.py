"""`optimize`: one comparison of all that can pay on this machine, and the model that wins it."""

import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from workbench.data.inputs import Sample, checked_sample, listed
from workbench.errors import BadArgument, WorkbenchError, check_watch, flag, optional_count, optional_share
from workbench.measure.environment import exclusive
from workbench.models import adapters
from workbench.models.copies import model_in, shared_copy
from workbench.models.generation import decoding_for
from workbench.models.loading import ModelLike, config_of
from workbench.optimizations.base import Optimization
from workbench.optimizations.external import Plugin
from workbench.optimizations.onnx import bundle
from workbench.optimizations.onnx.export import is_traced
from workbench.optimizations.onnx.variant import Onnx
from workbench.optimizations.packed.conversion import Conversion
from workbench.report.data import BASELINE, Objective
from workbench.runs import catalog
from workbench.runs.compare import Outcome, Progress, Settings, run_comparison
from workbench.runs.memory import Cached, placement
from workbench.runs.optimized import NO_SCRIPT, Optimized

GOALS = ("throughput", "latency")
USUAL_TEXTS, USUAL_OTHERS = 256, 32  # inputs to check; the second for audio, images and generation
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
    The other arguments are `compare`'s.
    """
    if goal not in GOALS:
        raise BadArgument(f"goal must be {' or '.join(map(repr, GOALS))}, not {goal!r}.")
    check_watch(watch)
    cache = None
    if isinstance(model, Cached):
        model, cache = model
    said = [adapters.NOTE] if isinstance(model, nn.Module) and adapters.is_adapted(model) else []
    model = adapters.merged(model)
    max_drop, (_, task) = optional_share("max_drop", max_drop), config_of(model)
    if checked_sample(sample) == "auto":
        sample = USUAL_TEXTS if task.takes_text and not task.generates else USUAL_OTHERS
    is_bulk, length, threads = (
        goal == "throughput",
        optional_count("max_length", max_length),
        optional_count("threads", threads),
    )
    settings = Settings(BULK_ROWS if is_bulk else 1, length, generate, threads, None, sample, max_drop or None, is_bulk)
    settings = replace(settings, chat_template=flag("chat_template", chat_template))
    chosen, notes = _candidates(model, device, dtype)
    inputs = listed(inputs) if isinstance(inputs, Iterator) else inputs  # they may be read twice
    objective = Objective(goal, max_drop or None)
    given: Any = Cached(model, cache) if cache else model
    outcome = run_comparison(given, chosen, inputs, settings, device, dtype, watch, stop, objective)

    best = outcome.report.winner
    report = replace(outcome.report, notes=(*said, *outcome.report.notes, *notes))
    with exclusive(outcome.subject.device, threads):
        made = outcome.models[best.name]() if best else outcome.subject.model
    if isinstance(made, nn.Module):  # or a call outside `torch.no_grad()` would fall back
        made.requires_grad_(False)
    if isinstance(model, nn.Module) and _is_holder(model):
        made = shared_copy(model, {id(model_in(model)): made})
    name = best.name if best else BASELINE
    script = _bundle_for(outcome, settings, made.provider) if isinstance(chosen.get(name), Onnx) else None
    return Optimized(made, name, report, report.verdict, outcome.subject.processor, chosen.get(name), script)


def _bundle_for(outcome: Outcome, settings: Settings, provider: str) -> bundle.Bundle:
    """Planned now, so that the result need not keep the original's weights."""
    subject, model = outcome.subject, f"variant/{bundle.MODEL}"
    try:
        decoding = decoding_for(subject, outcome.report.generate)
        return bundle.plan(subject, decoding, settings.max_length, settings.chat_template, model, provider)
    except WorkbenchError as error:
        return bundle.Bundle({}, notes=(f"{NO_SCRIPT} {error}",))


def _is_holder(model: Any) -> bool:
    """Such as a `SentenceTransformer`."""
    return isinstance(model, nn.Module) and not isinstance(model, PreTrainedModel)


def _candidates(model: Any, device: Any, dtype: Any) -> tuple[dict[str, Optimization], list[str]]:
    """Those that support the model and could pay here, with the likeliest first; and notes on those left out."""
    config, task = config_of(model)
    place, precision = placement(model, device, dtype)
    is_full = precision == torch.float32
    lower = ["jagged:int8", "jagged:bf16", "onnx:int8"] if place.type == "cpu" else ["onnx:fp16"]
    offered = catalog.resolve(["jagged", "onnx", "bettertransformer", *lower * is_full]) | catalog.plugins()
    chosen, notes = {name: each for name, each in offered.items() if each.support(config, task)}, []
    for name in [name for name, each in chosen.items() if isinstance(each, Plugin) and not each.can_save]:
        del chosen[name]
        notes.append(f"The plug-in {name} was not tried, since it cannot save its model. compare measures it.")
    if _is_holder(model):
        chosen = {name: each for name, each in chosen.items() if isinstance(each, Conversion)}
        notes.append(f"Only conversions were tried, since nothing else runs inside a {type(model).__name__}.")
    elif "jagged:int8" in chosen and "onnx" in chosen and is_traced(config, task):
        chosen = {name: each for name, each in chosen.items() if name not in ("onnx", "onnx:int8")}
        notes.append("ONNX was not tried: it would trace this model, which is slow, and keep all its padding.")
    return chosen, notes
