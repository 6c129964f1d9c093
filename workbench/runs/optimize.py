"""`optimize`: a search among all that can pay on this machine, and the model that wins it."""

import copy
import os
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from workbench.data.inputs import Sample, rereadable
from workbench.errors import BadArgument, check_watch, explain, named
from workbench.measure.environment import exclusive
from workbench.models.copies import model_in, shared_copy
from workbench.models.devices import dtype_name
from workbench.models.generation import decoding_for
from workbench.models.loading import ModelLike, Subject, adapters, config_of, load
from workbench.optimizations.base import Optimization
from workbench.optimizations.external import Plugin
from workbench.optimizations.onnx.export import is_traced
from workbench.optimizations.onnx.variant import Onnx
from workbench.optimizations.packed.conversion import Conversion, original_of
from workbench.records import BASELINE
from workbench.report.api import Report
from workbench.report.verdict import instead_of_winner
from workbench.runs import catalog
from workbench.runs.fingerprint import weight_digests
from workbench.runs.measurement import cancel_checker
from workbench.runs.memory import Cached, placement, plan_memory, run_on_model
from workbench.runs.optimized import Optimized
from workbench.runs.selection import Selection
from workbench.runs.shelf import Shelf
from workbench.runs.work import Progress, Settings, warn_of_long_runs
from workbench.shipping import bundle, proof
from workbench.variants import VARIANTS

GOALS = ("throughput", "latency")
BULK_ROWS = 32


def optimize(
    model: ModelLike,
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

    `max_drop` is the fall in the task's metric, from 0 to 1, that it may cost. With None or 0, it is lossless.
    `goal` is "throughput", for batches sorted by length, or "latency", for one input at a time.
    `optimizations` names the variants to try, which are then all checked. None is all that can pay here.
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
    if optimizations is None:
        chosen, notes = _candidates(model, device, dtype, settings.max_drop)
    else:
        chosen, notes = _listed(model, optimizations), []
    watch, shelf, is_listed = watch or warn_of_long_runs, Shelf(chosen), optimizations is not None
    selection = Selection(chosen, rereadable(inputs), settings, goal, watch, cancel_checker(stop), shelf, is_listed)
    selection.watch(Progress("Loading the model", 0.0, None))
    given, plan = Cached(model, cache) if cache else model, partial(plan_memory, chosen=chosen)
    report, subject, made = run_on_model(given, device, dtype, settings.threads, plan, selection)

    report = replace(report, notes=(*said, *report.notes, *notes))
    original = subject.origin if subject.origin and isinstance(model, str | os.PathLike) else subject
    wrapper = model if _is_wrapper(model) else None
    run = _Run(
        report, replace(settings, generate=report.generate), chosen, shelf, original, wrapper, weight_digests(subject)
    )
    return run.result(report.winner.name if report.winner else BASELINE, subject, made, report.verdict)


@dataclass(frozen=True)
class _Run:
    """What it takes to hand over any variant that passed. It holds no weights that its user does not hold anyway."""

    report: Report
    settings: Settings
    chosen: Mapping[str, Optimization]
    shelf: Shelf
    original: Subject | str  # or the name that loads it again
    wrapper: Any  # the object that held the model, if any
    digests: list[str]  # of the original's weights

    def result(self, name: str, subject: Subject, model: Any, verdict: str) -> Optimized:
        optimization, processor = self.chosen.get(name), subject.processor
        file = model.session.about if isinstance(optimization, Onnx) else None
        if isinstance(model, nn.Module):  # or a call outside `torch.no_grad()` would fall back
            model.requires_grad_(False)
        if self.wrapper is not None:
            model = shared_copy(self.wrapper, {id(model_in(self.wrapper)): model})
        if processor is not None and (longest := subject.sentences.longest):
            processor = copy.copy(processor)
            processor.model_max_length = longest
        planned = self._bundle(subject, file)
        return Optimized(model, name, self.report, verdict, processor, optimization, planned, _other=self.other)

    def other(self, name: str) -> Optimized:
        """One that did not win."""
        report, passed = self.report, [result.name for result in self.report if result.kept_parity]
        if name in self.chosen and (name not in report or report.stopped):
            raise BadArgument(
                f"{name} was not checked to the end, so it cannot be saved. Run optimize with optimizations=[{name!r}]."
            )
        if name not in passed:
            why = f"did not pass. {report[name].reason}" if name in report else "was not tried."
            raise BadArgument(f"{name} {why} These can be saved: {', '.join(passed)}.")
        subject = self.original
        if isinstance(subject, str):
            subject = original_of(load(subject, device=report.device, dtype=report.dtype))
        if weight_digests(subject) != self.digests:
            raise BadArgument(f"{report.model} has changed since it was measured. Run optimize again.")
        model = subject.model if name == BASELINE else self.shelf.take(name, subject.model)
        return self.result(name, subject, model, instead_of_winner(report, report[name]))

    def _bundle(self, subject: Subject, file: Mapping[str, Any] | None) -> bundle.Bundle | str:
        """Or why the model answers no raw inputs. It is made now, while the original is at hand."""
        settings = self.settings
        try:
            with exclusive(subject.device, settings.threads):
                decoding = decoding_for(subject, settings.generate)
                planned = bundle.plan(subject, decoding, settings.max_length, settings.chat_template, file, True)
                return proof.with_expected(planned, subject)
        except Exception as error:  # whatever a tokenizer or a processor raises, the run keeps its result
            return explain(error)


def _is_wrapper(model: Any) -> bool:
    """Such as a `SentenceTransformer`."""
    return isinstance(model, nn.Module) and not isinstance(model, PreTrainedModel)


def _listed(model: Any, optimizations: Any) -> dict[str, Optimization]:
    chosen = catalog.resolve(optimizations)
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
