"""What a comparison and a sweep share: the untouched model, a judge for some inputs, and a variant's times."""

import statistics
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from numbers import Integral
from typing import Any, TypeVar

import numpy as np
import torch

from workbench.errors import BadArgument, Unsupported, WorkbenchError, explain
from workbench.measure.environment import exclusive, free_memory, released
from workbench.measure.intervals import median_interval, speedup
from workbench.measure.parity import OutputJudge
from workbench.measure.reference import Overflow, Run
from workbench.measure.timing import Lane
from workbench.measure.tokens import TokenJudge
from workbench.models.generation import Decoding, decoding_for
from workbench.models.loading import OVERFLOW_NOTE, ModelLike, Subject, load
from workbench.models.workload import Workload
from workbench.optimizations.conversion import describe, original_of
from workbench.study.report import Result

T = TypeVar("T")
Judge = OutputJudge | TokenJudge


class Stopped(BaseException):
    """Not an Exception, so that nothing takes it for a variant's failure."""


def pause_for(stop: threading.Event | None) -> Callable[[], None]:
    if not (stop is None or hasattr(stop, "is_set")):
        raise BadArgument(f"stop must be a threading.Event, not {stop!r}.")

    def pause() -> None:
        if stop and stop.is_set():
            raise Stopped

    return pause


def with_subject(model: ModelLike, device: Any, dtype: Any, threads: int | None, work: Callable[[Subject], T]) -> T:
    """Load and work, alone in this process. If float16 was not asked for and overflows, start again in float32."""

    def attempt(subject: Subject) -> T:
        with exclusive(subject.device, threads):
            return work(subject)

    with exclusive(torch.device("cpu")), ExitStack() as after:
        after.callback(free_memory)
        try:
            return attempt(load(model, device=device, dtype=dtype))
        except Overflow:
            if dtype != "auto" or isinstance(model, Subject | torch.nn.Module):
                raise
            subject = load(model, device=device, dtype="float32")
            return attempt(replace(subject, notes=(*subject.notes, OVERFLOW_NOTE)))


def untouched(subject: Subject, generate: Mapping[str, Any] | None) -> tuple[Subject, Decoding | None]:
    """A plain eval-mode twin of the model, with notes on it, and how it generates."""
    notes = ["The model came already converted. The baseline is its original."] if describe(subject.model) else []
    subject = original_of(subject)
    if not subject.task.generates and getattr(subject.model.config, "use_cache", False):
        subject.model.config.use_cache = False  # nothing would read it
    if pooling := subject.sentences.pooling:
        notes.append(f"Parity covers the final embedding: {pooling}.")
    decoding = decoding_for(subject, generate)
    return replace(subject, notes=(*subject.notes, *notes, *(decoding.notes if decoding else ()))), decoding


def judge_for(subject: Subject, workload: Workload, decoding: Decoding | None, baseline: Run) -> Judge:
    with blaming_the_inputs():
        if decoding:
            return TokenJudge(subject, workload, baseline, decoding)
        return OutputJudge(subject, workload.batches, baseline, workload)


@contextmanager
def blaming_the_inputs() -> Iterator[None]:
    """Around a run of the untouched model."""
    try:
        yield
    except WorkbenchError:
        raise
    except Exception as error:
        advice = "If it needs more than its processor gives, pass inputs as a dict of tensors."
        raise BadArgument(f"The untouched model fails on these inputs ({explain(error)}). {advice}") from error


def failure(name: str, error: Exception) -> Result:
    return Result(name, "unsupported" if isinstance(error, Unsupported) else "failed", explain(released(error)))


def with_times(result: Result, lane: Lane | None, baseline: Lane | None, rows: float) -> Result:
    """`rows` is the mean number of inputs in a timed batch."""
    if lane and lane.error:
        return Result(result.name, "failed", f"While it was being measured: {explain(lane.error)}")
    if not (lane and baseline and lane.wall_ms):
        return result
    ratio, interval = (1.0, (1.0, 1.0)) if lane is baseline else speedup(baseline.wall_ms, lane.wall_ms)
    latency, (p50, p95) = statistics.median(lane.wall_ms), np.percentile(lane.calls_ms, [50, 95]).tolist()
    return replace(
        result,
        speedup=ratio,
        speedup_interval=interval,
        latency_ms=latency,
        latency_interval_ms=median_interval(lane.wall_ms),
        device_ms=statistics.median(lane.device_ms) if lane.device_ms else None,
        rounds_ms=tuple(lane.wall_ms),
        p50_ms=p50,
        p95_ms=p95,
        throughput=1e3 * rows / latency,
    )


def count_of(name: str, value: Any) -> int:
    if not (isinstance(value, Integral) and int(value) >= 1):
        raise BadArgument(f"{name} must be a whole number from 1 up, not {value!r}.")
    return int(value)


def optional_count(name: str, value: Any) -> int | None:
    return None if value is None else count_of(name, value)


def check_watch(watch: object) -> None:
    if not (watch is None or callable(watch)):
        raise BadArgument(f"watch must be a function, not {watch!r}.")
