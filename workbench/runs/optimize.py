"""`optimize`: a search among all that can pay on this machine, and the model that wins it."""

import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from workbench.data.inputs import Sample, rereadable
from workbench.errors import BadArgument, check_watch, named
from workbench.models.devices import dtype_name
from workbench.models.loading import ModelLike, Subject, adapters, config_of
from workbench.optimizations.base import Optimization
from workbench.optimizations.external import Plugin
from workbench.optimizations.onnx.export import is_traced
from workbench.optimizations.onnx.variant import Onnx
from workbench.optimizations.packed.conversion import Conversion
from workbench.records import BASELINE
from workbench.runs import catalog
from workbench.runs.fingerprint import weight_digests
from workbench.runs.handover import Handover
from workbench.runs.measurement import CheckCancelled, cancel_checker
from workbench.runs.memory import Cached, MemoryPlan, ModelCache, placement, plan_memory, run_on_model
from workbench.runs.model_choice import ModelChoice, check_alike
from workbench.runs.model_measurement import Original
from workbench.runs.optimized import Optimized
from workbench.runs.selection import Selection
from workbench.runs.shelf import Shelf
from workbench.runs.work import Progress, Settings, Watch, warn_of_long_runs
from workbench.variants import VARIANTS

GOALS = ("throughput", "latency")
BULK_ROWS = 32


def optimize(
    model: "ModelLike | Sequence[ModelLike]",
    inputs: Any = None,
    *,
    max_drop: float | None = None,
    goal: str = "throughput",
    optimizations: Iterable[str] | str | None = None,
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

    With a list of models for one task, the first is the original, and the winner may be a form of any of them.
    `max_drop` is the fall in the task's metric, from 0 to 1, that it may cost. With None or 0, it is lossless.
    `goal` is "throughput", for batches sorted by length, or "latency", for one input at a time.
    `optimizations` names the variants to try, which are then all checked. None is all that can pay here.
    `sample` is how many inputs to check. With "auto", more are checked until a lossy variant's quality is decided.
    The other arguments are `compare`'s.
    """
    if goal not in GOALS:
        raise BadArgument(f"goal must be {' or '.join(map(repr, GOALS))}, not {goal!r}.")
    check_watch(watch)
    settings = Settings(1, max_length, generate, threads, sample=sample, max_drop=max_drop, chat_template=chat_template)
    settings.max_drop = settings.max_drop or None
    if goal == "throughput":
        settings = replace(settings, batch_size=BULK_ROWS, sort=True)
    is_list = isinstance(model, list | tuple) and not isinstance(model, Cached)
    models: list[Any] = list(model) if is_list else [model]  # type: ignore[arg-type]
    if not models:
        raise BadArgument("The list of models is empty. Give the one that you have first, and then the others.")
    listed = None if optimizations is None else catalog.resolve(optimizations)
    search = _Search(goal, settings.max_drop, listed, device, dtype, cancel_checker(stop))
    inputs, watch = rereadable(inputs), watch or warn_of_long_runs
    watch(Progress("Loading the model", 0.0, None))
    if models[1:]:
        return search.among(models, inputs, settings, watch)
    handover, subject, made = search.on(models[0], inputs, settings, watch)
    winner = handover.report.winner
    return handover.result(winner.name if winner else BASELINE, subject, made, handover.report.verdict)


@dataclass(frozen=True)
class _Search:
    goal: str
    max_drop: float | None
    optimizations: dict[str, Optimization] | None
    device: Any
    dtype: Any
    check_cancelled: CheckCancelled

    def on(
        self, model: Any, inputs: Any, settings: Settings, watch: Watch, only_checks: bool = False
    ) -> tuple[Handover, Subject, Any]:
        """What hands over any of one model's variants, its original, and the model that won."""
        model, cache = model if isinstance(model, Cached) else (model, None)
        said, model = [adapters.NOTE] * adapters.is_adapted(model), adapters.merged(model)
        if is_listed := self.optimizations is not None:
            chosen, notes = _listed(model, self.optimizations or {}), list[str]()
        else:
            chosen, notes = _candidates(model, self.device, self.dtype, self.max_drop)
        how = self.goal, watch, self.check_cancelled, (shelf := Shelf(chosen)), is_listed, only_checks
        given, plan = Cached(model, cache) if cache else model, partial(plan_memory, chosen=chosen)
        selection = Selection(chosen, inputs, settings, *how)
        report, subject, made = run_on_model(given, self.device, self.dtype, settings.threads, plan, selection)

        report = replace(report, notes=(*said, *report.notes, *notes))
        original = subject.origin if subject.origin and isinstance(model, str | os.PathLike) else subject
        wrapper, settings = model if _is_wrapper(model) else None, replace(settings, generate=report.generate)
        return Handover(report, settings, chosen, shelf, original, wrapper, weight_digests(subject)), subject, made

    def among(self, models: list[Any], inputs: Any, settings: Settings, watch: Watch) -> Optimized:
        first = models[0] if isinstance(models[0], Cached) else Cached(models[0], ModelCache())
        models = [first.model, *models[1:]]
        check_alike(models, has_labels=getattr(inputs, "labels", None) is not None)

        def checks(model: Any, items: Any, own: Settings, watch: Watch) -> tuple[Handover, Subject]:
            generates = config_of(model.model if isinstance(model, Cached) else model)[1].generates
            return self.on(model, items, own if generates else replace(own, generate=None), watch, True)[:2]

        def choose(subject: Subject, _: MemoryPlan) -> Optimized:
            original, listed = Original.of(subject, settings.generate), self.optimizations
            choice = ModelChoice(models, original, inputs, settings, self.goal, checks, watch, self.check_cancelled)
            return choice.run(first, {"optimizations": listed and list(listed)})

        return run_on_model(first, self.device, self.dtype, settings.threads, partial(plan_memory, chosen={}), choose)


def _is_wrapper(model: Any) -> bool:
    """Such as a `SentenceTransformer`."""
    return isinstance(model, nn.Module) and not isinstance(model, PreTrainedModel)


def _listed(model: Any, chosen: dict[str, Optimization]) -> dict[str, Optimization]:
    for name, each in chosen.items():
        if not (each.can_save if isinstance(each, Plugin) else isinstance(each, Conversion | Onnx)):
            raise BadArgument(f"optimize takes only what it can save, and {name} cannot be. compare measures it.")
        if _is_wrapper(model) and not isinstance(each, Conversion):
            raise BadArgument(f"{name} does not run inside a {type(model).__name__}. Pass wb.load(model) instead.")
    return chosen


def _candidates(
    model: Any, device: Any, dtype: Any, max_drop: float | None
) -> tuple[dict[str, Optimization], list[str]]:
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
    # An encoder's lossy variants are quick to build and check, so they stay, to show what they would gain.
    lossy = [spec.name for spec in running if spec.name in chosen and spec.is_lossy(dtype_name(precision))]
    if lossy and task.generates and not max_drop:
        chosen = {name: each for name, each in chosen.items() if name not in lossy}
        notes.append(
            f"The lossy variants ({', '.join(lossy)}) were not tried: none can win where no loss is allowed, and a "
            f"generator's are slow to build and check. To try them, set {named('max_drop')}."
        )
    return chosen, notes
