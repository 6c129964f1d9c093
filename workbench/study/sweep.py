"""Latency, throughput and parity over a grid of batch sizes, lengths and shares of padding."""

import itertools
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from numbers import Integral, Real
from typing import Any

import torch

from workbench.errors import BadArgument, WorkbenchError
from workbench.measure import environment, timing
from workbench.measure.timing import Lane, race
from workbench.models.batches import copied, padding_share
from workbench.models.devices import dtype_name
from workbench.models.generation import Decoding
from workbench.models.inputs import prepare
from workbench.models.loading import ModelLike, Subject
from workbench.models.sampling import sample_size
from workbench.models.shaping import Shaper
from workbench.models.texts import longest_input
from workbench.models.workload import Batch, Workload
from workbench.optimizations.base import Optimization, Variant, torch_variant
from workbench.study.catalog import Choice, resolve
from workbench.study.curves import Curves, Point
from workbench.study.report import BASELINE, Result
from workbench.study.room import plan
from workbench.study.trial import (
    Stopped,
    check_watch,
    failure,
    judge_for,
    optional_count,
    pause_for,
    untouched,
    with_subject,
    with_times,
)

BATCH_SIZES, LENGTHS, PADDINGS = (1, 4, 16), (32, 128), (0.0, 0.35, 0.7)
MOST_POINTS = 500
POINT_SHARE = 1 / 15  # of a comparison's time for its rounds
Shape = tuple[int, int | None, float | None]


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
) -> Curves:
    """Check and time every optimization at each combination of the values given.

    `length` is a batch's width in tokens, and `padding` the share of its positions that are padding. Batches are cut
    from the tokens of `inputs`. With no axis given, all three have a few values; otherwise one that is left out has
    one. Images and audio vary in batch size only. `watch` gets the curves after each point, and `stop` keeps them.
    """
    chosen = resolve(optimizations)
    threads, pause = optional_count("threads", threads), pause_for(stop)
    check_watch(watch)
    axes = {
        "batch_size": _axis("batch_size", batch_size),
        "length": _axis("length", length),
        "padding": _axis("padding", padding),
    }

    room = plan(model, device, dtype, chosen)
    if room.one_at_a_time or room.refused:
        raise WorkbenchError("A sweep holds all its variants at once, and they do not fit in memory. Choose fewer.")

    def run(subject: Subject) -> Curves:
        subject, decoding = untouched(subject, generate)
        shaper = Shaper(subject, prepare(subject, inputs, 32, None, most=sample_size("auto", subject.task)))
        shapes = _grid(subject, shaper.has_tokens, decoding, **axes)
        return _Sweep(subject, decoding, shaper, pause).run(chosen, shapes, watch)

    return with_subject(model, device, dtype, threads, run)


def _axis(name: str, given: Any) -> list[Any] | None:
    if given is None:
        return None
    values: list[Any] = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if name == "padding":
        if not values or not all(isinstance(value, Real) and 0 <= float(value) < 1 for value in values):
            raise BadArgument(f"padding must list shares from 0 to under 1, such as 0.7, not {given!r}.")
        return sorted({float(value) for value in values})
    if not values or not all(isinstance(value, Integral) and int(value) >= 1 for value in values):
        raise BadArgument(f"{name} must list whole numbers from 1 up, not {given!r}.")
    return sorted({int(value) for value in values})


def _grid(
    subject: Subject, has_tokens: bool, decoding: Decoding | None, batch_size: Any, length: Any, padding: Any
) -> list[Shape]:
    """The lines through the last values come first, so that each curve is whole early."""
    if not has_tokens:
        if length or padding:
            raise BadArgument(f"{subject.name} does not take tokens alone, so only batch_size can be swept.")
        return [(size, None, None) for size in batch_size or BATCH_SIZES]
    limit = longest_input(subject)
    if decoding and not subject.model.config.is_encoder_decoder:
        limit -= decoding.settings.get("max_new_tokens", 0)
    if length and length[-1] > limit:
        raise BadArgument(f"length must be at most {limit} for {subject.name}, not {length[-1]}.")
    usual: list[Sequence[Any]] = [BATCH_SIZES, sorted({min(value, limit) for value in LENGTHS}), PADDINGS]
    if batch_size or length or padding:
        usual = [batch_size or (8,), length or usual[1][-1:], padding or (0.5,)]
    shapes = list(itertools.product(*usual))
    if len(shapes) > MOST_POINTS:
        raise BadArgument(
            f"That is {len(shapes):,} points, and a sweep takes {MOST_POINTS} at most. Give fewer values."
        )
    return sorted(shapes, key=lambda shape: sum(a != b for a, b in zip(shape, shapes[-1], strict=True)) > 1)


class _Sweep:
    def __init__(self, subject: Subject, decoding: Decoding | None, shaper: Shaper, pause: Callable[[], None]) -> None:
        self._subject, self._decoding, self._shaper, self._pause = subject, decoding, shaper, pause
        self._baseline = torch_variant(subject.model, decoding, str)

    def run(
        self, chosen: Mapping[str, Optimization], shapes: list[Shape], watch: Callable[[Curves], None] | None
    ) -> Curves:
        subject, variants, notes = self._subject, {}, list(self._subject.notes)
        place = dtype_name(subject.dtype), str(subject.device), environment.hardware(subject.device)
        curves = Curves(subject.name, *place, planned=tuple(shapes), points=(), notes=(), complete=False)
        with suppress(Stopped):
            for name, optimization in chosen.items():
                self._pause()
                try:
                    if support := optimization.support(subject.model.config, subject.task):
                        variants[name] = optimization.build(subject, self._decoding)
                    else:
                        notes.append(f"{name} is unsupported. {support.reason}")
                except Exception as error:
                    notes.append(f"{name} is left out. {failure(name, error).reason}")
            for shape in shapes:
                point = self._point(shape, variants)
                if abs((point.real_padding or 0) - (point.padding or 0)) > 0.1:
                    notes.append(f"A row needs a token, so {shape} has only {point.real_padding:.0%} padding.")
                curves = replace(curves, points=(*curves.points, point), notes=tuple(notes))
                if watch:
                    watch(curves)
            return replace(curves, complete=True)
        return replace(curves, notes=(*notes, "The sweep was stopped early."))

    def _point(self, shape: Shape, variants: Mapping[str, Variant]) -> Point:
        subject, device, rows = self._subject, self._subject.device, shape[0]
        batch = self._shaper.batch(*shape)
        batch = self._decoding.prompted(subject.model, batch) if self._decoding else batch
        workload = Workload([batch], [f"row {row + 1}" for row in range(rows)], "")
        try:
            judge = judge_for(subject, workload, self._decoding, partial(self._call, self._baseline))
        except BadArgument as error:  # as when this batch does not fit
            return Point(*shape, padding_share([batch]), (failure(BASELINE, error),))
        results, lanes = (
            [Result(BASELINE, "match", "The untouched model.")],
            {BASELINE: self._lane(self._baseline, batch)},
        )
        for name, variant in variants.items():
            try:
                found = judge.judge(partial(self._call, variant), None, variant.lossy)
                lanes[name] = self._lane(variant, batch)
                results.append(Result(name, found.status, found.reason, parity=replace(found.parity, texts=None)))
            except Exception as error:
                results.append(failure(name, error))
        for _ in race(list(lanes.values()), device, timing.BUDGET_S * POINT_SHARE, self._pause):
            pass
        timed = (with_times(result, lanes.get(result.name), lanes[BASELINE], rows) for result in results)
        return Point(*shape, padding_share([batch]), tuple(timed))

    def _call(self, variant: Variant, batch: Batch) -> Any:
        self._pause()
        return variant.run(copied(batch))

    def _lane(self, variant: Variant, batch: Batch) -> Lane:
        lane = Lane([partial(variant.run, copied(batch))])
        lane.warm_up(self._subject.device, self._pause)
        return lane
