"""Measuring a model's variants against the original, as comparisons and sweeps do."""

import itertools
import statistics
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from workbench import quality_words
from workbench.data.batches import Workload, copied, rows_in, size_of
from workbench.data.calibration import calibration_batches
from workbench.errors import as_bad_argument, explain, wording
from workbench.hub.reading import quiet
from workbench.measure import reference_pipeline
from workbench.measure.parity.checker import Calls, Check, Checker, Finding, Run, unless_declined
from workbench.measure.parity.outputs import ParityChecker
from workbench.measure.parity.teacher_forcing import sequences_in
from workbench.measure.parity.tokens import TokenChecker
from workbench.measure.quality.grader import Grader
from workbench.measure.thresholds import RECHECK_GROWTH
from workbench.measure.timing import timed
from workbench.models.devices import dtype_name
from workbench.models.generation import Decoding, decoding_for
from workbench.models.generation.settings import prompt_length
from workbench.models.loading import Subject
from workbench.optimizations.base import Optimization, Variant, torch_variant
from workbench.optimizations.packed.conversion import describe, original_of
from workbench.records import BASELINE, Parity, Quality, Result, Segment
from workbench.runs import snippets
from workbench.runs.measurement import Builders, Candidate, CheckCancelled, Measurement, ObservedCalls
from workbench.tasks.tensors import Batch, named

ROUND_MS = 3000  # where the original takes longer on all the inputs, a round times evenly spaced batches
FEWEST_TIMED_BATCHES = 4  # so that sorting by length has something to sort
MOST_BUFFERS, OVERWRITING_S = 4, 2.0  # calls that may overwrite an earlier answer, and the time after which none starts
FIRST_TOKEN_CALLS, FIRST_TOKEN_MS = 5, 500  # it is timed so many times, or for so long


@dataclass(frozen=True)
class Original:
    """The original, and how it generates, if it does."""

    subject: Subject
    decoding: Decoding | None

    @classmethod
    def of(cls, subject: Subject, generate: Mapping[str, Any] | None) -> "Original":
        """A plain eval-mode copy of the model, with notes on it."""
        notes = (
            ["The model came already converted. The original is that model before its conversion."]
            if describe(subject.model)
            else []
        )
        subject = original_of(subject)
        if not subject.task.generates and getattr(subject.model.config, "use_cache", False):
            subject.model.config.use_cache = False  # nothing would read it
        if pooling := subject.sentences.pooling:
            notes.append(f"The answers that are compared include the final embedding. Its steps are: {pooling}.")
        decoding = decoding_for(subject, generate)
        notes = [*subject.notes, *notes, *(decoding.notes if decoding else ())]
        notes += reference_pipeline.check(subject, decoding).notes
        return cls(replace(subject, notes=tuple(notes)), decoding)

    @property
    def generate(self) -> dict[str, Any] | None:
        """The generation settings that were asked for, as a report records them."""
        return (self.decoding.asked or None) if self.decoding else None

    def prompt_for(self, batch: Batch) -> Batch:
        """What a decoder starts from, where that is worked out once for all variants, as Whisper's language is."""
        prompted = self.decoding.prompted(self.subject.model, batch) if self.decoding else {}
        return {name: value for name, value in prompted.items() if name == "decoder_input_ids"}

    def prompted(self, batch: Batch) -> Batch:
        return batch | prompt if (prompt := self.prompt_for(batch)) else batch

    def one_call(self, batch: Batch, start_s: float = 0.0) -> Batch:
        """What one call of the model takes, in a variant's run of this batch. A recording starts at `start_s`."""
        return batch

    def run_one_call(self, variant: Variant, batch: Batch) -> Any:
        """Run a variant on what `one_call` gave."""
        return variant.run(batch)

    def baseline(self) -> Candidate:
        model = self.subject.model
        ran = f"It runs as transformers does, with {model.config._attn_implementation} attention."
        result = Result(
            BASELINE, "match", "This is the model that every variant is compared with.", parity=Parity(max_abs=0.0)
        )
        return Candidate(result, torch_variant(model, self.decoding, lambda: ran))

    def optimized(self, name: str, optimization: Optimization, refusal: str | None = None) -> Candidate:
        subject, decoding = self.subject, self.decoding
        if not (support := optimization.support(subject.model.config, subject.task)) or refusal:
            return Candidate(Result(name, "unsupported", refusal or support.reason))
        calibration = partial(calibration_batches, subject)
        candidate = Candidate.build(name, partial(optimization.build, subject, decoding, calibration))
        if candidate.variant:
            candidate.update(code=snippets.applying(optimization, subject, decoding))
        return candidate

    def builders(self, chosen: Mapping[str, Optimization], refusals: Mapping[str, str]) -> Builders:
        return {name: partial(self.optimized, name, each, refusals.get(name)) for name, each in chosen.items()}

    def checker(self, workload: Workload, baseline: Run) -> Checker:
        if self.decoding:
            return TokenChecker(self.subject, workload, baseline, self.decoding)
        return ParityChecker(self.subject, workload.batches, baseline, workload)


class ModelMeasurement(Measurement):
    """`on_first_calls` is told the original's time for one batch, early, to estimate the whole run by."""

    def __init__(
        self,
        original: Original,
        workload: Workload,
        check_cancelled: CheckCancelled,
        max_drop: float | None = None,
        is_timed: bool = True,
    ) -> None:
        super().__init__(original.subject.device, workload.batches, check_cancelled, is_timed=is_timed)
        self.original, self.workload = original, workload
        self.on_first_calls: Callable[[float, Batch], None] = lambda *_: None
        self.grader = Grader(original.subject, workload, max_drop)
        self._findings: dict[Candidate, Finding] = {}
        self._checker: Checker | None = None
        self._unfinished: dict[Candidate, Check] = {}  # those with streamed batches still to check

    @property
    def notes(self) -> list[str]:
        notes, total, checker, rows = self.checker_notes, len(self.batches), self._checker, self.grader.rows
        if rows.has_labels and checker and checker.own.predictions.answers is None and not rows.tokenizer:
            notes.append("The labels are not scored: the model has no tokenizer to put its answers in words.")
        if self._unfinished and checker:
            notes.append(
                f"So far, answers were compared on only the first {checker.streamed.start} of {total} batches."
            )
        elif len(self.timed_batches) < total:
            notes.append(
                f"Answers were compared on all {total} batches, and {len(self.timed_batches)} of them were timed."
            )
        return notes

    @property
    def stable_dtype(self) -> str | None:
        return self._checker.stable_dtype if self._checker else None

    @property
    def checker_notes(self) -> list[str]:
        notes = list(self._checker.notes if self._checker else ())
        if self.stable_dtype:
            notes.append(
                f"In {dtype_name(self.original.subject.dtype)}, rounding alone takes the original far from its "
                f"float32 self, which could hide a fault. In {self.stable_dtype} it does not."
            )
        return notes

    def baseline_errors(self) -> AbstractContextManager[None]:
        in_code = "If it needs more than its processor gives, pass inputs as a dict of tensors."
        advice = wording(in_code, "Try the built-in sample, or a smaller batch size.")
        return as_bad_argument(lambda error: f"The original fails on these inputs ({explain(error)}). {advice}")

    def one_call(self, index: int) -> Batch:
        """What one call of the model takes, for a batch. Of a recording, it is the window where the speech starts."""
        segments = self._segments(self.candidates[0], index)
        return self.original.one_call(self.batches[index], segments[0].start if segments else 0.0)

    def _segments(self, candidate: Candidate, index: int) -> tuple[Segment, ...] | None:
        """What it heard when it was checked, if the batch is a recording and its transcript was kept."""
        recordings = self._findings[candidate].recordings
        return recordings[index].segments if index < len(recordings) else None

    def recheck(self) -> None:
        super().recheck()
        if self.original.decoding:
            self._time_first_tokens()

    def _time_first_tokens(self) -> None:
        """The median time of a call that is asked for one new token, on the timed batches in turn."""
        indices = itertools.islice(itertools.cycle(self.timed_batches), FIRST_TOKEN_CALLS)
        times = {each: list[float]() for each in self.running if each.result.timing.first_token_ms is None}
        for batch in map(cache(lambda index: self.original.one_call(self.batches[index])), indices):
            length = prompt_length(self.original.subject.model, batch) + 1
            for candidate, samples in times.items():
                self.check_cancelled()
                if not (candidate.variant and candidate.variant.generate) or sum(samples) > FIRST_TOKEN_MS:
                    continue
                call = partial(candidate.variant.generate, copied(batch), max_new_tokens=1, min_new_tokens=0)
                with self.guard(candidate), unless_declined(), quiet():  # then it has no such figure
                    output, ms, _ = timed(call, self.device)
                    samples += [ms] * (sequences_in(output).shape[1] == length)
                    candidate.update(first_token_ms=statistics.median(samples) if samples else None)

    def _with_times(self, candidate: Candidate) -> Result:
        result, finding = super()._with_times(candidate), self._findings.get(candidate)
        if not (finding and finding.new_tokens and result.timing.rounds_ms and result.timing.latency_ms):
            return result
        mean = statistics.mean(finding.new_tokens[index] for index in self.timed_batches)
        return result.updated(tokens_per_s=1e3 * mean / result.timing.latency_ms)

    def _check(self, candidate: Candidate, run: ObservedCalls) -> None:
        variant = candidate.variant
        assert variant
        if self._checker is None:
            self._run_baseline(run)
            return
        check = self._checker.start(Calls(run, variant.generate, variant.hidden_states, variant.lossy))
        self._record(candidate, variant, check.finding())
        self._unfinished |= {candidate: check} if self._checker.streamed else {}

    def _run_baseline(self, run: ObservedCalls) -> None:
        count = len(self.batches)

        def baseline(batch: Batch) -> Any:
            output = run(batch)
            if len(run.times) == min(2, count):  # the first call may be a slow one
                self.on_first_calls(run.times[-1], batch)
            return output

        self._checker = self.original.checker(self.workload, baseline)
        self._record_baseline(self._checker.own)
        if (fitting := max(FEWEST_TIMED_BATCHES, int(ROUND_MS / statistics.median(run.times)))) < count:
            self.timed_batches = ((np.arange(fitting) + 0.5) * count / fitting).astype(int).tolist()

    def _finish_checks(self) -> None:
        """Run the original once on each streamed batch, and compare every variant with it before the next."""
        if not ((checker := self._checker) and checker.streamed):
            return
        for index in checker.streamed:
            self.on_step(f"Checking batch {index + 1} of {len(self.batches)}", 0.3 + 0.1 * index / len(self.batches))
            with self.baseline_errors():
                checker.load(index)
            self._unfinished = {candidate: kept for candidate, kept in self._unfinished.items() if candidate.variant}
            for candidate, check in self._unfinished.items():
                with self.guard(candidate):
                    check.update(index)
        self._record_baseline(checker.own)
        for candidate, variant in list(self.running.items())[1:]:
            with self.guard(candidate):
                self._record(candidate, variant, self._unfinished[candidate].finding())
                self.note_what_ran(candidate)
        self._unfinished = {}

    def _record_baseline(self, own: Finding) -> None:
        self._findings[self.candidates[0]] = own
        self.grader.set_baseline(own.predictions)
        quality = _without_limit(self.grader.quality(own.predictions))
        self.candidates[0].update(quality=quality, generated=own.generated, recordings=own.recordings)

    def _record(self, candidate: Candidate, variant: Variant, finding: Finding) -> None:
        self._findings[candidate] = finding
        parity = replace(finding.parity, kept_in_float=variant.kept_in_float, int8_errors=variant.int8_errors)
        parity = self.grader.with_changes(parity, finding.predictions)
        candidate.update(parity=parity, generated=finding.generated, recordings=finding.recordings)
        self._judge(candidate, variant, finding)

    def _judge(self, candidate: Candidate, variant: Variant, finding: Finding) -> None:
        """Give a candidate its status and its quality."""
        status, reason = finding.status, finding.reason
        quality = self.grader.quality(finding.predictions)
        as_lossy = self.grader.judge_lossy(finding, quality)
        # A lossy generator can give the same tokens on a few inputs by luck, so its quality must still be shown.
        is_lossy = variant.lossy and (status != "match" or self.original.decoding is not None)
        if is_lossy and status == "match":
            reason = f"{reason} {quality_words.doubt(quality) if quality else ''}".strip()
        elif is_lossy:
            status, reason = as_lossy
        elif status == "mismatch" and variant.to_declare_lossy and as_lossy[0] == "close":
            advice = f"if it gives up precision on purpose, {variant.to_declare_lossy}"
            reason += f" Its quality is within the limit: {advice}."
        quality = quality if is_lossy else _without_limit(quality)
        candidate.update(status=status, reason=reason, lossy=is_lossy, quality=quality)

    def _recheck(self, runs: dict[Candidate, Run]) -> None:
        """Run the smallest timed batch with its rows reversed: the shape is the same, and the contents are not."""
        baseline = runs.pop(self.candidates[0])
        index = min(self.timed_batches, key=lambda i: (rows_in(self.batches[i]) < 2, size_of(self.batches[i])))
        runs = {candidate: run for candidate, run in runs.items() if self._needs_judging_again(candidate, run, index)}
        if not runs:
            return
        self.check_cancelled()
        with self.baseline_errors():
            checker = self.original.checker(self.workload.reversed_batch(index), baseline)
        for candidate, run in runs.items():
            with self.guard(candidate):
                calls = _Overwrites(ObservedCalls(run, self.device, self.check_cancelled))
                finding, reason = checker.check(calls), ""
                if finding.status == "mismatch" and not self._is_no_worse(finding, candidate):
                    reason = "It was right at first, but not on a batch in reverse order after the timing: "
                    reason += finding.reason
                    candidate.update(parity=finding.parity)
                elif name := calls.overwritten():
                    reason = f"A later call overwrites the {name} that it returned. Return a copy of that buffer."
                if reason:
                    candidate.update(status="mismatch", reason=reason, quality=None)

    def _needs_judging_again(self, candidate: Candidate, run: Run, index: int) -> bool:
        """A recording has no rows to reverse. If its transcript is the one that passed, the original need not run."""
        if (segments := self._segments(candidate, index)) is None:
            return True
        self.check_cancelled()
        with self.guard(candidate):
            if run(self.batches[index]).segments != segments:
                return True
        return False

    def _is_no_worse(self, finding: Finding, candidate: Candidate) -> bool:
        """One batch is too few inputs to judge quality by, or to set a tolerance in half precision."""
        is_half_encoder = not self.original.decoding and self.original.subject.dtype.itemsize < 4
        allowed = RECHECK_GROWTH * self._findings[candidate].worst_error
        return (candidate.is_lossy or is_half_encoder) and not finding.is_broken and finding.worst_error <= allowed


class _Overwrites:
    """Passes calls on, and keeps the first one's outputs, as a caller who collects answers would."""

    def __init__(self, run: Run) -> None:
        self._run, self._held = run, dict[str, tuple[Tensor, Tensor]]()

    def __call__(self, batch: Batch) -> Any:
        output = self._run(batch)
        if not self._held:
            self._batch, self._held = batch, {name: (value, value.clone()) for name, value in named(output).items()}
        return output

    def overwritten(self) -> str | None:
        """The first of those outputs that has changed, after calls with the same shape and other values.

        Other values can give the same tokens, as Whisper's do. Then it shows in that they lie in the same memory.
        """
        start = time.perf_counter()
        for _ in range(MOST_BUFFERS if self._held else 0):
            name, value = next(iter(self._batch.items()))
            for output, later in named(self._run(self._batch | {name: value.roll(1, -1)})).items():
                is_tokens = output in self._held and later.numel() and not later.is_floating_point()
                if is_tokens and later.data_ptr() == self._held[output][0].data_ptr():
                    return output
            if time.perf_counter() - start > OVERWRITING_S:
                break
        for name, (now, then) in self._held.items():
            if not torch.equal(now.nan_to_num(), then.nan_to_num()):
                return name
        return None


def _without_limit(quality: Quality | None) -> Quality | None:
    return quality and replace(quality, max_drop=None, needed=None)
