"""Several models' variants side by side: each as its saved folder would run, from raw inputs, in the same rounds."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from workbench import quality_words
from workbench.data.batches import copied, rows_in
from workbench.errors import as_bad_argument, explain
from workbench.measure.parity.checker import Run
from workbench.measure.quality.answers import AnswerGrader, Reading
from workbench.optimizations.base import Variant
from workbench.records import Costs, Result
from workbench.runs.measurement import Candidate, CheckCancelled, Measurement, ObservedCalls
from workbench.runs.work import Work
from workbench.runtime.folder import Folder

AT_ONCE, COSTLY_AT_ONCE = 64, 4  # inputs in one call; the second is for audio, images and generation
BATCHES = 4  # that so many texts are timed in
SINGLES, COSTLY_SINGLES = 24, 4  # calls of one input each, in a round that times latency


@dataclass(frozen=True)
class Requests:
    """A batch of raw inputs."""

    items: Sequence[Any]


rows_in.register(Requests, lambda requests: len(requests.items))
copied.register(Requests, lambda requests: requests)


@dataclass(frozen=True)
class Entrant:
    """One variant of one model, with the result of its checks against that model. One that passed has a folder."""

    result: Result
    folder: Path | None = None
    options: Mapping[str, Any] = field(default_factory=dict)  # for each of its calls

    def candidate(self, threads: int) -> Candidate:
        def variant(folder: Path) -> Variant:
            pipeline = Folder(folder).open(threads)
            describe = pipeline.backend.describe
            return Variant(lambda batch: pipeline.answers(batch.items, **self.options), describe, model=pipeline)

        candidate = Candidate(self.result, is_lossy=self.result.lossy)
        with candidate.failing_alone():
            candidate.variant = variant(self.folder) if self.folder else None
        return candidate


class ModelRace(Measurement):
    """All are held against the first model's original. `work` is that model's, and `label` is its short name."""

    def __init__(self, work: Work, label: str, is_bulk: bool, check_cancelled: CheckCancelled) -> None:
        task, workload = work.original.subject.task, work.workload
        is_cheap, lengths = task.takes_text and not task.generates, workload.lengths or [0] * len(workload.items)
        self._at_once = AT_ONCE if is_cheap else COSTLY_AT_ONCE
        count, size = (BATCHES, self._at_once // BATCHES) if is_bulk else (SINGLES if is_cheap else COSTLY_SINGLES, 1)
        count, size = (1, COSTLY_AT_ONCE) if is_bulk and not is_cheap else (count, size)
        by_length = [workload.items[row] for row in sorted(range(len(lengths)), key=lengths.__getitem__)]
        batches: Any = list(_timed_batches(by_length, count, size))
        super().__init__(work.original.subject.device, batches, check_cancelled)
        self._label, self._readings = label, defaultdict[str, dict[Hashable, Reading]](dict)
        self._use(work)

    def grow(self, work: Work) -> None:
        """Judge the candidates that are still held on a larger sample. Answers that they have given are kept."""
        self._use(work)
        for candidate, variant in self.running.items():
            self.on_step(f"Checking {candidate.result.title} on {len(work.workload.sample):,} inputs", 0.3)
            with self.guard(candidate):
                self._check(candidate, ObservedCalls(variant.run, self.device, self.check_cancelled))

    def baseline_errors(self) -> Any:
        return as_bad_argument(lambda error: f"{self._label} fails on these inputs ({explain(error)}).")

    def _use(self, work: Work) -> None:
        self.workload = work.workload
        self.grader = AnswerGrader(work.original.subject, work.workload, work.settings.max_drop)

    def _check(self, candidate: Candidate, run: ObservedCalls) -> None:
        assert candidate.variant
        result, workload, settings = candidate.result, self.workload, candidate.variant.model.settings
        known, rows = self._readings[result.name], self.grader.rows
        new = [row for row in rows if workload.keys[row] not in known]
        run(Requests(workload.items[:1]))  # type: ignore[arg-type]  # its first call is a slow one, and is reported apart
        for start in range(0, len(new), self._at_once):
            part = new[start : start + self._at_once]
            answers = run(Requests([workload.items[row] for row in part]))  # type: ignore[arg-type]
            known |= {workload.keys[r]: self.grader.read(a, settings) for r, a in zip(part, answers, strict=True)}
        readings = [known[workload.keys[row]] for row in rows]
        if candidate is self.candidates[0]:
            self.grader.set_first(readings)
        quality, parity = self.grader.grade(readings)
        if not result.lossy:  # a lossless variant of the first model, which its own checks have judged
            candidate.update(quality=quality and replace(quality, max_drop=None, needed=None), parity=parity)
        elif quality is None:
            candidate.update(status="mismatch", reason="These inputs are too few to measure any quality on.")
        else:
            status = "close" if quality.is_within else "mismatch"
            candidate.update(status=status, reason=quality_words.judged(quality), quality=quality, parity=parity)

    def _recheck(self, runs: dict[Candidate, Run]) -> None:
        """Each variant was checked for that against its own model."""


def _timed_batches(by_length: list[Any], count: int, size: int) -> Iterator[Requests]:
    """From the middle of each equal part, so that a batch has as little padding as one of a large sorted job."""
    count = min(count, len(by_length))
    size = min(size, len(by_length) // count)
    for index in range(count):
        start = ((2 * index + 1) * len(by_length) // count - size) // 2
        yield Requests(by_length[start : start + size])


def unmeasured(result: Result) -> Result:
    """A result without what was measured against its own model, which would not compare with the others'."""
    return Result(result.name, result.status, result.reason, code=result.code, costs=Costs(result.costs.conversion_s))
