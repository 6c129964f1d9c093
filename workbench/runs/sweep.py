"""Latency, throughput and answers over a grid of batch sizes, lengths and shares of padding."""

import itertools
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from numbers import Integral, Real
from typing import Any

import torch

from workbench.data.batches import Workload, padding_share, rows_in
from workbench.data.inputs import prepare, rereadable, sample_size
from workbench.data.preprocessing import longest_input
from workbench.data.shaping import Shaper
from workbench.errors import BadArgument, WorkbenchError, check_watch, explain, named
from workbench.measure import environment, timing
from workbench.measure.parity.checker import Finding
from workbench.models.devices import dtype_name
from workbench.models.generation import Decoding
from workbench.models.loading import ModelLike, Subject
from workbench.optimizations.base import Variant
from workbench.records import AXES, BASELINE, Point, Result, Shape
from workbench.report.api import Curves
from workbench.runs import snippets
from workbench.runs.catalog import Choice, resolve
from workbench.runs.fingerprint import fingerprint
from workbench.runs.measurement import Cancelled, Candidate, CheckCancelled, cancel_checker
from workbench.runs.memory import MemoryPlan, plan_memory, run_on_model
from workbench.runs.model_measurement import ModelMeasurement, Original
from workbench.runs.work import Settings, Work
from workbench.tasks import Batch

BATCH_SIZES, LENGTHS, PADDINGS = (1, 4, 16), (32, 128), (0.0, 0.35, 0.7)
MOST_POINTS = 500
POINT_SHARE = 1 / 15  # of a comparison's time for its rounds


def sweep(
    model: ModelLike,
    optimizations: Iterable[Choice] | None = None,
    inputs: Any = None,
    batch_size: Iterable[int] | int | None = None,
    length: Iterable[int] | int | None = None,
    padding: Iterable[float] | float | None = None,
    *,
    generate: Mapping[str, Any] | None = None,
    device: str | torch.device = "auto",
    dtype: str | torch.dtype = "auto",
    threads: int | None = None,
    watch: Callable[[Curves], None] | None = None,
    stop: threading.Event | None = None,
    max_drop: float | None = None,
) -> Curves:
    """Check and time every optimization at each combination of the values given.

    `length` is a batch's width in tokens, and `padding` the share of its positions that are padding. Batches are cut
    from the tokens of `inputs`. With no axis given, all three have a few values; otherwise one that is left out has
    one. Images and audio vary in batch size only. `watch` gets the curves so far after each point, and `stop` keeps
    the finished points. A lossy variant's quality is judged once, on `inputs` themselves, as `compare` judges it.
    """
    chosen, inputs, check_cancelled = resolve(optimizations), rereadable(inputs), cancel_checker(stop)
    settings = Settings(generate=generate, threads=threads, max_drop=max_drop)
    check_watch(watch)
    axes = list(map(_axis, AXES, (batch_size, length, padding)))

    def plan(model: ModelLike, device: Any, dtype: Any) -> MemoryPlan:
        if (found := plan_memory(model, device, dtype, chosen)).one_at_a_time or found.refused:
            raise WorkbenchError("A sweep holds all its variants at once, and they do not fit in memory. Choose fewer.")
        return found

    def run(subject: Subject, _: MemoryPlan) -> Curves:
        original = Original.of(subject, generate)
        subject = original.subject
        workload = prepare(subject, inputs, 32, None, most=sample_size("auto", subject.task), chat_template=False)
        shaper = Shaper(subject, workload)
        shapes = _grid(subject, shaper.has_tokens, original.decoding, *axes)
        place = dtype_name(subject.dtype), str(subject.device), environment.hardware(subject.device)
        notes = (*subject.notes, *(workload.notes if subject.task.takes == "audio" else ()))
        curves = Curves(subject.name, *place, tuple(shapes), points=(), notes=notes, complete=False)
        curves = replace(curves, created=environment.now(), source=workload.source, versions=environment.versions())
        curves = replace(curves, fingerprint=fingerprint(subject, workload, {"generate": original.generate}))
        asked: dict[str, Any] = {**dict(zip(AXES, axes, strict=True)), "generate": original.generate}
        asked |= {"threads": settings.threads, "max_drop": settings.max_drop}
        curves = replace(curves, code=snippets.sweeping(subject, chosen, inputs, asked))
        with suppress(Cancelled):
            built = []
            for name, optimization in chosen.items():
                check_cancelled()
                built.append(candidate := original.optimized(name, optimization))
                if not candidate.variant:
                    how = "is unsupported" if candidate.result.status == "unsupported" else "is left out"
                    curves = replace(curves, notes=(*curves.notes, f"{name} {how}. {candidate.result.reason}"))
                    curves = replace(curves, failed=(*curves.failed, *[name] * (candidate.result.status == "failed")))
            judged = None
            if lossy := {each.result.name: each for each in built if each.is_lossy}:
                work, builders = Work.prepare(original, inputs, settings), {n: each.anew for n, each in lossy.items()}
                if (
                    work.original is not original
                ):  # Whisper takes these inputs whole, so its variants are built for that
                    builders = {name: partial(work.original.optimized, name, chosen[name]) for name in lossy}
                judged = ModelMeasurement(
                    work.original, work.workload, check_cancelled, settings.max_drop, is_timed=False
                )
                judged.start(work.original.baseline())
                judged.check(builders)
                judged.release()
                curves = replace(curves, judged=tuple(map(_brief, judged.results()[1:])), chance=judged.grader.chance)
            for shape in shapes:
                batch = original.prompted(shaper.batch(*shape))
                point = _measure(_PointMeasurement(original, batch, judged, check_cancelled), built, shape)
                curves = replace(curves, points=(*curves.points, point))
                if watch:
                    watch(curves)
            return replace(curves, complete=True)
        return replace(curves, notes=(*curves.notes, "The sweep was stopped early."), stopped=True)

    return run_on_model(model, device, dtype, settings.threads, plan, run)


class _PointMeasurement(ModelMeasurement):
    """One batch of cut-up texts cannot tell a lossy variant's quality, so that is taken from the `judged` inputs.

    The variant must still show no fault at this batch's shape.
    """

    def __init__(
        self, original: Original, batch: Batch, judged: ModelMeasurement | None, check_cancelled: CheckCancelled
    ) -> None:
        workload = Workload([batch], [f"row {row + 1}" for row in range(rows_in(batch))])
        super().__init__(original, workload, check_cancelled)
        self._judged = judged

    def _judge(self, candidate: Candidate, variant: Variant, finding: Finding) -> None:
        if not (self._judged and candidate.is_lossy):
            super()._judge(candidate, variant, finding)
            return
        overall = next(result for result in self._judged.results() if result.name == candidate.result.name)
        status, reason = overall.status, overall.reason
        if overall.kept_parity and finding.status != "match":
            status, reason = self._judged.grader.judge_lossy(finding, overall.quality)
        candidate.update(status=status, reason=reason, lossy=True, quality=overall.quality)


def _brief(result: Result) -> Result:
    """A sweep keeps no heat maps, texts or searches."""
    parity = replace(result.parity, texts=None, searches=(), int8_errors=(), heat_map=None, later_heat_maps=())
    return replace(result, parity=parity, recordings=())


def _measure(measurement: ModelMeasurement, built: list[Candidate], shape: Shape) -> Point:
    padding = padding_share(measurement.batches)
    builders = {
        c.result.name: replace(c, variant=replace(c.variant, hidden_states=None)).anew for c in built if c.variant
    }
    try:
        measurement.start(measurement.original.baseline())
        measurement.check(builders)
        measurement.time(timing.BUDGET_S * POINT_SHARE)
        measurement.recheck()
    except BadArgument as error:  # the original fails, as when this batch does not fit
        return Point(*shape, padding, (Result(BASELINE, "failed", explain(environment.released(error))),))
    results = tuple(map(_brief, measurement.results()))
    noise, is_off = measurement.noise(), abs((padding or 0) - (shape[2] or 0)) > 0.1
    notes = [f"A row needs a token, so there is only {padding:.0%} padding."] if is_off else []
    notes += [*measurement.checker_notes, *noise.notes]
    return Point(*shape, padding, results, noise.noisy, noise.starved, tuple(notes))


def _axis(name: str, given: Any) -> list[Any] | None:
    if given is None:
        return None
    values: list[Any] = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if name == "padding":
        if not values or not all(isinstance(value, Real) and 0 <= float(value) < 1 for value in values):
            raise BadArgument(f"padding must list shares from 0 to under 1, such as 0.7, not {given!r}.")
        return sorted({float(value) for value in values})
    if not values or not all(isinstance(value, Integral) and int(value) >= 1 for value in values):
        raise BadArgument(f"{named(name)} must list whole numbers from 1 up, not {given!r}.")
    return sorted({int(value) for value in values})


def _grid(
    subject: Subject, has_tokens: bool, decoding: Decoding | None, batch_size: Any, length: Any, padding: Any
) -> list[Shape]:
    """The lines through the last values come first, so that each curve is whole early."""
    if not has_tokens:
        if length or padding:
            raise BadArgument(f"{subject.name} does not take tokens alone, so only {named('batch_size')} can be swept.")
        return [(size, None, None) for size in batch_size or BATCH_SIZES]
    limit = longest_input(subject)
    if decoding and not subject.model.config.is_encoder_decoder:
        limit -= decoding.new_tokens
    if length and length[-1] > limit:
        raise BadArgument(f"{named('length')} must be at most {limit} for {subject.name}, not {length[-1]}.")
    usual: list[Sequence[Any]] = [BATCH_SIZES, sorted({min(value, limit) for value in LENGTHS}), PADDINGS]
    if batch_size or length or padding:
        usual = [batch_size or (8,), length or usual[1][-1:], padding or (0.5,)]
    shapes = list(itertools.product(*usual))
    if (count := len(shapes)) > MOST_POINTS:
        raise BadArgument(f"That is {count:,} points, and a sweep takes {MOST_POINTS} at most. Give fewer values.")
    return sorted(shapes, key=lambda shape: sum(a != b for a, b in zip(shape, shapes[-1], strict=True)) > 1)
