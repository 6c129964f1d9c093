"""`compare`: the one call behind the panel, the command line and scripts."""

import math
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from numbers import Real
from typing import Any

import torch

from workbench.data.batches import Workload, copied, padding_share, size_of
from workbench.data.inputs import MOST_INPUTS, Sample, checked_sample, prepare, sample_size
from workbench.errors import BadArgument, check_watch, count_of, explain, flag, optional_count, optional_share
from workbench.measure import environment, timing
from workbench.measure.labels import as_searches
from workbench.measure.profile import torch_profile
from workbench.measure.quality import Grader
from workbench.models.devices import dtype_name
from workbench.models.loading import ModelLike, Subject
from workbench.optimizations.base import Optimization
from workbench.report.api import Report
from workbench.report.data import InputSummary, Objective
from workbench.runs import snippets
from workbench.runs.budget import check_budget, why_undecidable
from workbench.runs.bulk import BulkTimes
from workbench.runs.catalog import Choice, resolve
from workbench.runs.fingerprint import fingerprint
from workbench.runs.measurement import Cancelled, Candidate, cancel_checker
from workbench.runs.memory import MemoryPlan, plan_memory, run_on_model
from workbench.runs.model_measurement import FEWEST_TIMED_BATCHES, ModelMeasurement, Original
from workbench.runs.recordings import OnRecordings, wants_whole_recordings
from workbench.runs.screening import screen
from workbench.stats import FEWEST_ROUNDS
from workbench.tasks import Batch

SEARCH_S = 12.0  # of rounds, among the variants that a search has kept
LONG_S = 120  # a run that may take longer says so first


@dataclass(frozen=True)
class Progress:
    message: str
    fraction: float
    report: Report | None
    is_estimate: bool = (
        False  # a warning before the long part of a run: of its time, or of a budget that it cannot meet
    )


@dataclass(frozen=True)
class Settings:
    batch_size: int
    max_length: int | None
    generate: Mapping[str, Any] | None
    threads: int | None
    budget_ms: float | None
    sample: Sample
    max_drop: float | None
    sort: bool
    chat_template: bool = True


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
    """Check each optimization's outputs against the untouched model's, and time them side by side.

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
        optional_share("max_drop", max_drop),
        flag("sort", sort),
        flag("chat_template", chat_template),
    )
    check_watch(watch)
    return run_comparison(model, chosen, inputs, settings, device, dtype, watch, stop).report


@dataclass(frozen=True)
class Outcome:
    """A report, and for a search, what it takes to hand over the winner."""

    report: Report
    subject: Subject
    models: Mapping[str, Callable[[], Any]] = field(default_factory=dict)


def run_comparison(
    model: ModelLike,
    chosen: Mapping[str, Optimization],
    inputs: Any,
    settings: Settings,
    device: Any,
    dtype: Any,
    watch: Callable[[Progress], None] | None,
    stop: threading.Event | None,
    objective: Objective | None = None,
) -> Outcome:
    """With an `objective` it is a search, which drops clear losers early, takes fewer rounds, and keeps the models."""
    tell, check_cancelled, is_search = watch or _warn_of_long_runs, cancel_checker(stop), objective is not None

    def run(subject: Subject, plan: MemoryPlan) -> Outcome:
        original = Original.of(subject, settings.generate)
        used, (workload, labels) = settings, _prepare(original, inputs, settings, tell)
        if workload.clips:
            original, used = OnRecordings.hearing(original, workload.clips), replace(settings, batch_size=1)
        # A few inputs go into smaller batches, so that sorting removes their padding, as it would a large job's.
        elif is_search and (size := max(4, len(workload.sample) // FEWEST_TIMED_BATCHES)) < settings.batch_size:
            workload, labels = _prepare(original, inputs, used := replace(settings, batch_size=size), tell)
        grader = Grader(original.subject, workload, labels, settings.max_drop)
        asked = vars(used) | {"generate": original.decoding.asked or None if original.decoding else None}
        code = snippets.repeating(original.subject, chosen, inputs, asked, is_search)
        blank = _blank_report(original.subject, workload, asked, plan, code)
        blank = replace(blank, fingerprint=fingerprint(original.subject, workload, labels, asked), objective=objective)
        progress = _Reporter(tell, blank, len(chosen))
        hooks: dict[str, Any] = {"on_first_calls": progress.estimate, "on_step": progress.measuring}
        hooks |= {"seconds": min(SEARCH_S, timing.BUDGET_S)} if is_search else {}
        progress.measurement = ModelMeasurement(original, workload, grader, check_cancelled=check_cancelled, **hooks)
        progress.bulk = BulkTimes(progress.measurement)
        builders = {name: partial(original.optimized, name, chosen[name], plan.refused.get(name)) for name in chosen}
        try:
            _measure(builders, used, progress, is_search)
        except Cancelled:
            return Outcome(replace(progress.report("The run was stopped early."), stopped=True), original.subject)
        candidates = progress.measurement.candidates[1:] if is_search else []
        models = {c.result.name: partial(_model_of, c, builders[c.result.name]) for c in candidates}
        return Outcome(progress.report(complete=True), original.subject, models)

    tell(Progress("Loading the model", 0.0, None))
    return run_on_model(model, device, dtype, settings.threads, partial(plan_memory, chosen=chosen), run)


def _measure(
    builders: Mapping[str, Callable[[], Candidate]], settings: Settings, progress: "_Reporter", screens: bool
) -> None:
    """The steps of a comparison. If memory is short, the variants take them one at a time."""
    measurement = progress.measurement
    progress.watch(Progress("Running the untouched model", 0.05, None))
    measurement.start(measurement.original.baseline())
    if screens and progress.blank.interleaved:
        builders, dropped = screen(measurement, builders, partial(progress.tell, fraction=0.1))
        progress.notes += dropped
    groups = [builders] if progress.blank.interleaved else [{name: build} for name, build in builders.items()]
    for index, group in enumerate(groups):
        progress.group = index
        measurement.run(group, tuple if settings.sort or screens else progress.bulk.floors)
        if settings.budget_ms:
            for share in check_budget(measurement, settings.batch_size, settings.budget_ms):
                progress.tell("Timing each distinct batch once, for the budget", 0.7 + 0.25 * share)
        progress.tell("Profiling", 0.97)
        progress.notes += _profile(measurement)
        if group is not groups[-1]:
            measurement.release()


def _model_of(candidate: Candidate, build: Callable[[], Candidate]) -> Any:
    """It is built again if it was released to save memory."""
    variant = candidate.variant or build().variant
    return variant and variant.model


def _prepare(
    original: Original, inputs: Any, settings: Settings, tell: Callable[[Progress], None]
) -> tuple[Workload, list[Any] | None]:
    """The batches, and the label of each input if they have any."""
    subject, new_tokens = original.subject, original.decoding.new_tokens if original.decoding else 0
    most = sample_size(settings.sample, subject.task, 100 * settings.batch_size if settings.budget_ms else 0)
    labels, notes = getattr(inputs, "labels", None) if isinstance(inputs, list) else None, []
    if labels is not None and subject.task.retrieves:
        inputs, labels, note = as_searches(subject.name, inputs, labels, most)
        most, notes = MOST_INPUTS, [note]
    form = settings.sort, settings.chat_template, wants_whole_recordings(original)
    workload = prepare(subject, inputs, settings.batch_size, settings.max_length, new_tokens, most, *form)
    if not workload.clips:
        workload.batches = list(map(original.prompted, workload.batches))
    if settings.sort and len(workload.batches) == 1 and padding_share(workload.batches):
        notes.append("The inputs fit in one batch, so sorting removed no padding. Give more, or a smaller batch size.")
    if settings.budget_ms and not workload.is_raw:
        notes.append("The inputs came as tensors, so the budget does not count preparing them.")
    if settings.budget_ms and (warning := why_undecidable(workload, 1 if workload.clips else settings.batch_size)):
        tell(Progress(warning, 0.0, None, True))
        notes.append(warning)
    workload.notes += notes
    return workload, labels


def _profile(measurement: ModelMeasurement) -> Iterator[str]:
    """Profile each variant on the largest batch. Yields a note for any that cannot be."""
    batch = max(measurement.batches, key=size_of)
    for candidate in measurement.running:
        measurement.check_cancelled()
        assert candidate.variant
        own, call = candidate.variant.profile, partial(candidate.variant.run, copied(batch))
        try:
            found = own(batch) if own else torch_profile(call, measurement.device)
        except (Exception, SystemExit) as error:  # as when the user's own profiler is on
            yield f"{candidate.result.name} could not be profiled. {explain(error)}"
            continue
        peak = candidate.result.peak_bytes or found.peak_bytes
        candidate.update(operators=found.operators, product_share=found.product_share, peak_bytes=peak)


def _blank_report(subject: Subject, workload: Workload, asked: dict[str, Any], plan: MemoryPlan, code: str) -> Report:
    """All that is known before anything runs."""
    batches, count = workload.batches, len(workload.display_names)
    size, given = min(asked["batch_size"], count), workload.given if len(workload.sample) < workload.given else None
    inputs = InputSummary(
        workload.source, count, len(batches), size, padding_share(batches), workload.truncated, given, asked["sort"]
    )
    return Report(
        model=subject.name,
        task=subject.task.name,
        device=str(subject.device),
        dtype=dtype_name(subject.dtype),
        hardware=environment.hardware(subject.device),
        versions=environment.versions(),
        created=environment.now(),
        inputs=inputs,
        generate=asked["generate"],
        results=(),
        notes=(*subject.notes, *workload.notes, *plan.notes),
        budget_ms=asked["budget_ms"],
        code=code,
        interleaved=not plan.one_at_a_time,
    )


class _Reporter:
    """Makes the report so far, and tells `watch` of each step."""

    measurement: ModelMeasurement
    bulk: BulkTimes

    def __init__(self, watch: Callable[[Progress], None], blank: Report, variants: int) -> None:
        self.watch, self.blank, self._variants = watch, blank, variants
        self.notes = list(blank.notes)
        self.group, self._estimate = 0, ""

    def report(self, *more_notes: str, complete: bool = False) -> Report:
        measurement, noise = self.measurement, self.measurement.noise()
        lossy = tuple(candidate.result.name for candidate in measurement.candidates if candidate.is_lossy)
        return replace(
            self.blank,
            objective=self.blank.objective and replace(self.blank.objective, lossy=lossy),
            results=self.bulk.added_to(measurement.results()),
            sorted_baseline=self.bulk.baseline(),
            stable_dtype=measurement.stable_dtype,
            notes=(*self.notes, *measurement.notes, *more_notes, *noise.notes),
            complete=complete,
            noisy=noise.noisy,
            starved=noise.starved,
        )

    def tell(self, message: str, fraction: float) -> None:
        groups = 1 if self.blank.interleaved else self._variants
        self.watch(Progress(message + self._estimate, (self.group + fraction) / groups, self.report()))

    def measuring(self, message: str, share: float) -> None:
        self.tell(message, 0.1 + share * (0.6 if self.blank.budget_ms else 0.85))

    def estimate(self, batch_ms: float, batch: Batch) -> None:
        """A variant is taken to cost what the baseline does, so this errs on the long side."""
        workload, runs = self.measurement.workload, 1 + self._variants
        whole_s = batch_ms / 1e3 * sum(map(size_of, workload.batches)) / size_of(batch)
        round_s = whole_s * min(1, FEWEST_TIMED_BATCHES / len(workload.batches))
        seconds = runs * (whole_s + round_s) + max(timing.BUDGET_S, FEWEST_ROUNDS * runs * round_s)
        if (is_sample := self.blank.inputs.given) or seconds > LONG_S:
            time = f"up to about {math.ceil(seconds / 60):,} min"
            count = f"{len(workload.sample):,} of " if is_sample else ""
            self._estimate = f" ({time} in all)"
            self.watch(Progress(f"Checking {count}{workload.given:,} inputs will take {time}.", 0.05, None, True))


def _warn_of_long_runs(progress: Progress) -> None:
    if progress.is_estimate:
        print(f"workbench: {progress.message}", file=sys.stderr, flush=True)
