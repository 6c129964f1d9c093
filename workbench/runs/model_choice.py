"""`optimize` on several models: each one's variants are checked against it, and then all against the first model."""

import math
import os
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import torch
from torch import nn

from workbench.data.batches import rows_in
from workbench.data.inputs import across_lengths
from workbench.errors import BadArgument, Unsupported, WorkbenchError, explain
from workbench.measure import environment
from workbench.models.copies import model_in
from workbench.models.devices import free_bytes
from workbench.models.loading import Subject, config_of
from workbench.records import BASELINE, Entry, InputSummary, Objective, Result
from workbench.report.api import Report
from workbench.report.identity import short_name
from workbench.report.verdict import instead_of_winner
from workbench.runs import snippets
from workbench.runs.handover import Handover, check_passed
from workbench.runs.measurement import Cancelled, CheckCancelled
from workbench.runs.model_measurement import Original
from workbench.runs.model_race import Entrant, ModelRace, unmeasured
from workbench.runs.optimized import Optimized
from workbench.runs.selection import first_sample, larger_sample, time_and_race
from workbench.runs.work import Progress, Settings, Watch, Work
from workbench.shipping.costs import folder_size
from workbench.tasks import Task
from workbench.units import listed

# Checks one model's variants on some inputs, and gives what hands them over, with the original.
Checks: TypeAlias = Callable[[Any, Any, Settings, Watch], tuple[Handover, Subject]]
CHECKS_SHARE = 0.6  # of the progress, for the models' own checks
OWN_SAMPLE = 64  # inputs for those checks, which look for faults. Quality is decided later, on more.
OWN_LIMIT = 0.1  # a wider limit than this also holds for a variant against its own model. Else the task's own does.
HELD = 2.0  # the memory that an open folder takes, as a multiple of its size


def name_of(model: Any) -> str:
    if isinstance(model, nn.Module):
        return model_in(model).name_or_path or type(model_in(model)).__name__
    return os.fspath(model) if isinstance(model, str | os.PathLike) else getattr(model, "name", repr(model))


def check_alike(models: Sequence[Any], has_labels: bool) -> None:
    """From their configs alone. A later model whose config cannot be read is left to fail by itself."""
    (config, task), first = config_of(models[0]), name_of(models[0])
    if task.name in ("fill-mask", "forward-pass"):
        raise Unsupported(f"{first} is for {task.name}, whose answers cannot be held against another model's.")
    if task.continues_prompt and not has_labels:
        raise BadArgument(
            "Two models that write free text never agree word for word, so agreement would mean nothing. Give the "
            "right answers as labels, with wb.read_inputs(path, text=..., label=...) or --label."
        )
    for model in models[1:]:
        try:
            other_config, other = config_of(model)
        except WorkbenchError:
            continue
        if (other.name, other.takes) != (task.name, task.takes):
            raise BadArgument(
                f"{name_of(model)} is for {_job(other)}, and {first} for {_job(task)}. All must be for one task."
            )
        own, others = ({name.casefold(): name for name in each.id2label.values()} for each in (config, other_config))
        if task.name.endswith("classification") and task.answer != "relevance" and own.keys() != others.keys():
            raise BadArgument(
                f"{name_of(model)} has the labels {_some(others)}, and {first} has {_some(own)}. If they mean the "
                "same, load the model, give its config.id2label the first one's names, and pass it as an object."
            )


def _job(task: Task) -> str:
    return f"{task.name} on {task.takes}"


def _some(names: dict[str, str]) -> str:
    shown = list(names.values())
    return listed(shown if len(shown) <= 9 else [*shown[:8], f"{len(shown) - 8} more"])


def _labels(names: Sequence[str]) -> list[str]:
    """Short names that differ from each other, and have no space."""
    short = ["-".join(short_name(name).split()) for name in names]
    return [name + f"#{number}" * (Counter(short)[name] > 1) for number, name in enumerate(short, 1)]


@dataclass
class ModelChoice:
    """`original` is the first of the `models`, loaded."""

    models: Sequence[Any]
    original: Original
    inputs: Any
    settings: Settings
    goal: str
    checks: Checks
    watch: Watch
    check_cancelled: CheckCancelled
    _handovers: dict[str, Handover] = field(default_factory=dict)  # by the model's label
    _notes: list[str] = field(default_factory=list)
    _is_together: bool = True

    def run(self, first: Any, asked: dict[str, Any]) -> Optimized:
        """`first` is what loads that model with no second copy. `asked` is what the code that repeats the run adds."""
        self._names = [name_of(model) for model in self.models]
        labels, work = _labels(self._names), self._work(first_sample(self.original.subject.task, self.settings.sample))
        if not work.workload.is_raw:
            raise BadArgument("Each model has a tokenizer of its own, so give raw inputs, and not tensors.")
        asked = work.asked | {"sample": self.settings.sample} | asked
        self._code = snippets.optimizing(self.original.subject, self.goal, self.inputs, asked, self.models[1:])
        self._race = ModelRace(work, labels[0], self.goal == "throughput", self.check_cancelled)
        with tempfile.TemporaryDirectory(prefix="workbench-", ignore_cleanup_errors=True) as scratch:
            try:
                models = enumerate([first, *self.models[1:]])
                groups = [self._entrants(index, model, labels[index], work, Path(scratch)) for index, model in models]
                self._measure(groups)
                report = replace(self._so_far(), complete=True)
            except Cancelled:
                own = self._handovers[labels[0]].report
                report = replace(self._so_far() if self._race.candidates else own, complete=False, stopped=True)
            self._race.release()
        return _result(report, self._handovers, report.winner.name if report.winner else BASELINE)

    def _work(self, sample: Any) -> Work:
        return Work.prepare(self.original, self.inputs, replace(self.settings, sample=sample, sort=False))

    def _entrants(self, index: int, model: Any, label: str, work: Work, scratch: Path) -> list[Entrant]:
        """Its original comes first. Any model but the first may fail, and then has one entrant, which says why."""

        def watch(progress: Progress) -> None:
            share = CHECKS_SHARE * (index + progress.fraction) / len(self.models)
            self.watch(Progress(f"{label}: {progress.message}", share, None, progress.is_estimate))

        items, limit = work.workload.items, self.settings.max_drop
        if self.settings.sample == "auto":
            items = [items[row] for row in across_lengths(work.workload.lengths or [0] * len(items), OWN_SAMPLE)]
        settings = replace(self.settings, sample=len(items), max_drop=limit if (limit or 0) > OWN_LIMIT else None)
        try:
            handover, subject = self.checks(model, items, settings, watch)
            self._handovers[label] = handover
            self.check_cancelled()
            watch(Progress("Writing each variant's folder", 1.0, None))
            found = list(self._written(handover, subject, index, label, scratch))
        except Exception as error:
            if not index:
                raise
            entry = Entry(self._names[index], label, BASELINE)
            return [Entrant(Result(f"{label} {BASELINE}", "failed", explain(environment.released(error)), entry=entry))]
        self._notes += [f"{label}, checked by itself: {note}" for note in handover.report.notes]
        return found

    def _written(
        self, handover: Handover, subject: Subject, index: int, label: str, scratch: Path
    ) -> Iterator[Entrant]:
        report, decoding = handover.report, self.original.decoding
        limit = decoding.new_tokens if decoding and not decoding.whisper else None
        for number, own in enumerate(report):
            self.check_cancelled()
            is_rounded = bool(report.objective and own.name in report.objective.lossy)
            entry = Entry(self._names[index], label, own.name, report.dtype, is_rounded)
            name = f"{label} {own.name}" if index or number else BASELINE
            is_object = index and not subject.origin  # whose code must not name the first model's variable
            code = own.code.replace("your_model", f"your_model_{index + 1}") if is_object else own.code
            result = replace(unmeasured(own), name=name, entry=entry, code=code)
            if not own.kept_parity:
                yield Entrant(replace(result, reason=f"Against its own model: {own.reason}"))
                continue
            (folder := scratch / f"{index}-{number}").mkdir()
            try:
                handover.from_shelf(own.name, subject).write_unproved(folder)
            except Exception as error:  # a plug-in's writer may fail in any way
                if not number:
                    raise
                yield Entrant(replace(result, status="failed", reason=explain(error)))
                continue
            entry = replace(entry, folder_bytes=folder_size(folder))
            result = replace(result, entry=entry, lossy=is_rounded or index > 0)
            yield Entrant(result, folder, {"max_new_tokens": limit} if limit else {})

    def _measure(self, groups: list[list[Entrant]]) -> None:
        """All together; or if memory is short, a model at a time, each beside the first one's original."""
        race, threads, everyone = self._race, torch.get_num_threads(), [each for group in groups for each in group]
        size = sum(each.result.entry.folder_bytes or 0 for each in everyone if each.result.entry)
        turns = [everyone] if HELD * size <= free_bytes(race.device) else groups
        self._is_together = len(turns) == 1
        self._notes += ["The models did not fit in memory together, so they went in turns."] * (len(turns) > 1)

        def tell(number: int, message: str, share: float) -> None:
            fraction = CHECKS_SHARE + (1 - CHECKS_SHARE) * (number + share) / len(turns)
            self.watch(Progress(message, fraction, self._so_far()))

        self.watch(Progress("Running the first model's original on the raw inputs", CHECKS_SHARE, None))
        if not (baseline := everyone[0].candidate(threads)).variant:
            raise WorkbenchError(f"{self._names[0]} cannot answer raw inputs. {baseline.result.reason}")
        race.start(baseline)
        for number, turn in enumerate(turns):
            race.release()
            race.on_step = partial(tell, number)
            race.check({x.result.name: partial(x.candidate, threads) for x in turn if x is not everyone[0]})
            while self.settings.max_drop and self.settings.sample == "auto" and (larger := self._larger_sample()):
                race.grow(self._work(larger))
            self._notes += time_and_race(race, self.settings.max_drop, race_share=1)

    def _larger_sample(self) -> int | None:
        race = self._race
        calls = len(race.workload.sample) / rows_in(race.batches[0])
        return larger_sample(race.workload, [candidate.result for candidate in race.running], calls)

    def _so_far(self) -> Report:
        race, own = self._race, next(iter(self._handovers.values())).report
        workload, noise, results = race.workload, race.noise(), race.results()
        count, size = len(workload.items), rows_in(race.batches[0])
        given = workload.given if len(workload.sample) < workload.given else None
        return replace(
            own,
            models=tuple(self._names),
            inputs=InputSummary(workload.source, count, math.ceil(count / size), size, None, workload.truncated, given),
            results=results,
            sorted_baseline=None,
            objective=Objective(self.goal, self.settings.max_drop, tuple(r.name for r in results if r.lossy)),
            chance=race.grader.grader.chance,
            notes=(*workload.notes, *self._notes, *noise.notes),
            noisy=noise.noisy,
            starved=noise.starved,
            interleaved=self._is_together,
            code=self._code,
            fingerprint=None,
            complete=False,
        )


def _result(report: Report, handovers: dict[str, Handover], name: str) -> Optimized:
    """The model of one row, which can hand over the others too."""
    if name != BASELINE:
        check_passed(report, name)
    entry = report[name].entry
    own = handovers[entry.label if entry else next(iter(handovers))].from_shelf(entry.variant if entry else name)
    is_winner = name == (report.winner.name if report.winner else BASELINE)
    verdict = report.verdict if is_winner else instead_of_winner(report, report[name])
    return replace(own, name=name, report=report, verdict=verdict, _other=partial(_result, report, handovers))
