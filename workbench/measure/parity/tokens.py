"""Whether a variant of a generator gives the original's tokens."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from workbench.data.batches import Workload, place, rows_in
from workbench.measure import thresholds
from workbench.measure.parity import ties
from workbench.measure.parity.checker import Calls, Check, Checker, Fault, Finding, Predictions, Run, unless_declined
from workbench.measure.parity.reference import stable_dtype
from workbench.measure.parity.teacher_forcing import Steps, TopTokenCount, count_top_tokens, follow, sequences_in
from workbench.models.copies import moved
from workbench.models.devices import dtype_name
from workbench.models.generation import Decoding
from workbench.models.generation.settings import length_limit, prompt_length
from workbench.models.loading import Subject
from workbench.records import Agreement, Divergence, Generated, Parity, Status, TextPair
from workbench.tasks import Batch
from workbench.tasks.tallies import Tally, word_errors
from workbench.tasks.tensors import real_ids, take_rows

MOST_TEXTS, MOST_TEXT_CHARACTERS = 200, 120_000  # that a report holds of one variant
EXPLAINED_FAULTS = 3  # each costs three more runs of the original, and one is enough for the status


@dataclass
class _Difference:
    """A sequence that is not the original's."""

    row: Batch
    steps: Steps | None = None  # along it, under the original in float32; None if no model could have generated it
    margin: float = thresholds.TIE  # the widest that rounding can flip there
    own_error: float = 0.0  # of the original's scores along it, in half precision
    error: float | None = None  # of the variant's, where it shows them


class TokenChecker(Checker):
    """Compares variants with the tokens that the original generates, on a fixed list of batches."""

    def __init__(self, subject: Subject, workload: Workload, baseline: Run, decoding: Decoding) -> None:
        self._subject, self._workload, self._decoding = subject, workload, decoding
        self._returned, self._beams = decoding.settings["num_return_sequences"], decoding.settings["num_beams"]
        self._expected = [tokens for batch in workload.batches for tokens in self._generated(baseline(batch), batch)]
        self._skipped: dict[str, str] = {}  # the checks that the latest variant would not take
        self._without_bans: list[str | None] = [None] * len(self._expected)
        if free := decoding.without_bans(subject.model):
            outputs = [self._generated(free.generate(subject.model, batch), batch) for batch in workload.batches]
            self._without_bans = [self._text(tokens) for rows in outputs for tokens in rows]
        if decoding.whisper and decoding.timestamps:
            self.notes = [
                "With timestamps on, Whisper may stop before the end of a window, and each is heard only once here, so "
                "speech may be missing on both sides. compare goes on from there if it gets audio, and one sequence."
            ]

    @cached_property
    def own(self) -> Finding:
        return self._counted(Finding("match", "", predictions=self._predictions(self._expected, None)), self._expected)

    def start(self, calls: Calls) -> Check:
        return Check(partial(self._finding, calls.run, calls.generate))

    def _finding(self, run: Run, generate: Callable[..., Any] | None) -> Finding:
        actual, self._skipped = [], {}
        for batch in self._workload.batches:
            output, count = sequences_in(run(batch)), rows_in(batch) * self._returned
            if not isinstance(output, Tensor) or output.ndim != 2 or len(output) != count:
                form = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
                return Finding.of_broken_output(f"Expected {count} sequences of tokens, and got {form}")
            actual += self._generated(output, batch)

        differences, texts, faults = self._differences(actual, generate), [], list[str]()
        for index, (want, got) in enumerate(zip(self._expected, actual, strict=True)):
            label, explanation, found = self._workload.display_names[index // self._returned][:200], "", None
            if index in differences and len(faults) < EXPLAINED_FAULTS:
                found, explanation = self._divergence(index, got, differences[index])
                faults += [] if found.is_tie else [f"Input {self._number(index)}: {explanation}"]
            sides = self._text(want), self._text(got)
            texts.append(TextPair(label, *sides, want == got, explanation, found, self._without_bans[index]))

        predictions = self._predictions(actual, generate)
        parity = replace(parity_of(texts, "sequences"), skipped=tuple(self._skipped.values()))
        status: Status = "mismatch" if faults else "close" if differences else "match"
        flipped = f"Near-ties flipped on {len(differences)} of {len(texts)} sequences."
        reason = faults[0] if faults else flipped if differences else "Every token is the original's."
        return self._counted(Finding(status, reason, parity, *self._faults(differences), predictions), actual)

    def _differing(self, actual: list[list[int]]) -> Iterator[tuple[list[int], Batch]]:
        """Batch by batch, the sequences that are not the original's: their indices, and a row of inputs for each."""
        first = 0
        for batch in self._workload.batches:
            indices = range(first, first := first + rows_in(batch) * self._returned)
            if found := [index for index in indices if actual[index] != self._expected[index]]:
                rows = [(index - indices.start) // self._returned for index in found]
                yield found, take_rows(batch, rows)

    def _differences(self, actual: list[list[int]], generate: Callable[..., Any] | None) -> dict[int, _Difference]:
        found: dict[int, _Difference] = {}
        vocabulary = range(self._subject.model.config.get_text_config().vocab_size)
        for indices, batch in self._differing(actual):
            found |= {index: _Difference(take_rows(batch, [row])) for row, index in enumerate(indices)}
            possible = [row for row, i in enumerate(indices) if actual[i] and all(t in vocabulary for t in actual[i])]
            if kept := [indices[row] for row in possible]:
                self._score([found[i] for i in kept], take_rows(batch, possible), [actual[i] for i in kept], generate)
        return found

    def _score(self, differences: list[_Difference], batch: Batch, sequences: list[list[int]], generate: Any) -> None:
        """Follow the variant's sequences with the original in float32 and in the run's dtype, and with the variant."""
        model, decoding = self._subject.model, self._decoding
        exact = follow(self._exact, decoding, place(batch, self._exact.device, self._exact.dtype), sequences)

        def steps_of(model: PreTrainedModel, generate: Callable[..., Any] | None = None) -> list[Steps]:
            return follow(model, decoding, place(batch, model.device, model.dtype), sequences, exact, generate)

        def is_stable(steps: list[Steps]) -> bool:
            margins = [ties.rounding_margin(want, got, self._beams) for want, got in zip(exact, steps, strict=True)]
            return bool(np.median(margins) <= thresholds.WIDEST_TIE)

        for difference, want in zip(differences, exact, strict=True):
            difference.steps = want
        if self._subject.dtype.itemsize < 4:
            for difference, want, got in zip(differences, exact, half := steps_of(model), strict=True):
                difference.margin = ties.rounding_margin(want, got, self._beams)
                difference.own_error = ties.score_error(want, got)
            if not (self._stable_dtype or is_stable(half)):
                self._stable_dtype = stable_dtype(self._subject, lambda other: is_stable(steps_of(other)))
        if generate:
            with unless_declined(self._skipped, "It is judged by its tokens and not by their scores"):
                for difference, want, got in zip(differences, exact, steps_of(model, generate), strict=True):
                    difference.error = ties.score_error(want, got)

    def _divergence(self, index: int, actual: list[int], difference: _Difference) -> tuple[Divergence, str]:
        """A tie explains a sequence only if the original would also have written what follows it."""
        decoding, row, tie = self._decoding, difference.row, min(difference.margin, thresholds.WIDEST_TIE)
        found = ties.diverge(self._subject.model, decoding, row, self._expected[index], actual)
        want, got = self._token(found.expected_token), self._token(found.actual_token)
        where = f"At step {found.step} the original has {want} and the variant {got}."
        if found.token_margin is None or found.search_margin is None or difference.steps is None:
            return found, f"{where} The original could not have generated that."
        search = f", and the whole sequences' by {found.search_margin:.2g}" if self._beams > 1 else ""
        where += f" Under the original model their scores differ by {found.token_margin:.2g}{search}"
        shortfall = difference.steps.shortfall(decoding.kept_at_each_step)
        worst, step, error = float(shortfall.max()), int(shortfall.argmax()), difference.error
        is_blind = error is None and difference.margin > thresholds.WIDEST_TIE
        if worst <= difference.margin and (worst > tie or is_blind):
            dtype = dtype_name(self._subject.dtype)
            why = f"In {dtype} the original's own scores are too unsure to tell a tie from a fault"
            return found, f"{where}. {why}. Use {self._stable_dtype or 'float32'}."
        exact, place_in_results = self._exact, index % self._returned
        search_gives = partial(ties.search_can_give, exact, decoding, place(row, exact.device, exact.dtype), actual)
        if shortfall[found.step] > tie or (self._beams > 1 and not search_gives(place_in_results, tie)):
            return found, f"{where}: not a tie."
        if worst > tie:
            after = f"at step {step} it has {self._token(actual[step])}, which falls {worst:.2g} short"
        elif error and error > thresholds.MOST_SCORE_ERROR * max(difference.own_error, thresholds.TIE):
            after = f"its scores are off by {error:.2g}, where rounding gives the original {difference.own_error:.2g}"
        elif not self._decoding.is_whole(actual, self._most_new(row)):
            after = "it stops before its end"
        else:
            return replace(found, is_tie=True), f"{where}: a near-tie."
        return found, f"{where}, but no tie explains the variant's text: {after}."

    def _faults(self, differences: dict[int, _Difference]) -> tuple[list[Fault], float, float]:
        """With the worst error, which is how far down a lost token lies, and the typical error of the scores."""
        lost = {}
        for index, difference in differences.items():
            if (steps := difference.steps) is None:
                reason = f"For input {self._number(index)} it gives no tokens, or some outside the vocabulary"
                return [Fault("broken output", reason)], 0.0, 0.0
            depths = steps.shortfall(self._decoding.kept_at_each_step) / (steps.best[:, 0] - steps.average)
            # Rounding can tip the rule that forces a timestamp, which bans every word.
            depth = float(depths.nan_to_num(posinf=0.0 if self._decoding.timestamps else 1.0).max())
            if depth > thresholds.LOST_TOKEN:
                lost[index] = depth
        errors = [difference.error for difference in differences.values() if difference.error is not None]
        faults = score_drift(typical := float(np.median(errors or [0.0])))
        if lost:
            which = f"{self._number(min(lost))}{f' and {len(lost) - 1} more' * (len(lost) > 1)}"
            reason = f"For input {which} it writes what the original all but rules out"
            faults.append(Fault("lost inputs", reason, 0.0, len(lost) / len(self._expected)))
        return faults, max(lost.values(), default=0.0), typical

    def _predictions(self, actual: list[list[int]], generate: Callable[..., Any] | None) -> Predictions:
        tallies = [self._same_top(actual, generate)] if self._subject.task.continues_prompt else []
        return Predictions(tallies, [self._text(actual[row * self._returned]) for row in self._workload.distinct_rows])

    def _same_top(self, actual: list[list[int]], generate: Callable[..., Any] | None) -> Tally:
        """At how many steps of the original's own sequences the variant has the original's best token."""
        counts, model = np.array([(len(tokens),) * 2 for tokens in self._expected], float), self._subject.model
        for indices, batch in self._differing(actual):
            sequences = tops = [self._expected[index] for index in indices]
            if self._beams > 1:
                tops = [steps.best_tokens[:, 0].tolist() for steps in follow(model, self._decoding, batch, sequences)]
            counters = list(map(TopTokenCount, real_ids(batch), sequences, tops))
            for counter, index in zip(counters, indices, strict=True) if self._beams == 1 else ():
                counter.advance(actual[index])
            if generate:
                with unless_declined(self._skipped, "Its top tokens are counted only until its text first differs"):
                    count_top_tokens(generate, self._decoding, counters, model.device)
            counts[indices] = [(counter.agreed, max(1, counter.done)) for counter in counters]
        by_input = counts.reshape(-1, self._returned, 2).sum(axis=1)[self._workload.distinct_rows]
        return Tally("same top token", by_input, max_drop=0.1)

    def _counted(self, finding: Finding, sequences: list[list[int]]) -> Finding:
        """With what was generated."""
        limits = [self._most_new(b) for b in self._workload.batches for _ in range(rows_in(b) * self._returned)]
        ends = set(self._decoding.end_tokens)
        unforced = ends - {self._decoding.settings.get("forced_eos_token_id")}
        empty = sum(ends.issuperset(tokens) or not self._text(tokens) for tokens in sequences)
        cut_off = sum(len(s) >= most and s[-1] not in unforced for s, most in zip(sequences, limits, strict=True))
        lengths = map(len, sequences)
        by_batch = [sum(itertools.islice(lengths, rows_in(b) * self._returned)) for b in self._workload.batches]
        return replace(finding, generated=Generated(len(sequences), sum(by_batch), empty, cut_off), new_tokens=by_batch)

    def _most_new(self, batch: Batch) -> int:
        prompt = prompt_length(self._subject.model, batch)
        return length_limit(self._decoding.settings, prompt, None) - prompt

    def _generated(self, sequences: Tensor, batch: Batch) -> list[list[int]]:
        """Each row after its prompt, up to and with its end token."""
        rows = sequences[:, prompt_length(self._subject.model, batch) :].tolist()
        return [self._decoding.until_end(row) for row in rows]

    def _number(self, index: int) -> int:
        return self._workload.number(index // self._returned) + 1

    @cached_property
    def _exact(self) -> PreTrainedModel:
        model = self._subject.model
        return moved(model, model.device, torch.float32) if model.dtype.itemsize < 4 else model

    def _text(self, tokens: list[int]) -> str:
        tokenizer = self._subject.tokenizer
        if tokenizer is None or any(token < 0 for token in tokens):
            return " ".join(map(str, tokens))
        options: dict[str, Any] = {"decode_with_timestamps": True} if self._decoding.timestamps else {}
        return tokenizer.decode(tokens, skip_special_tokens=True, **options).strip()

    def _token(self, token: int | None) -> str:
        tokenizer = self._subject.tokenizer
        if token is None:
            return "nothing"
        return f"{tokenizer.decode([token])!r} ({token})" if tokenizer and token >= 0 else str(token)


def score_drift(typical_error: float) -> list[Fault]:
    reason = f"Where its tokens differ, its log-probabilities are typically off by {typical_error:.2g}"
    return [Fault("drift", reason, excess)] if (excess := typical_error / thresholds.SCORE_DRIFT) > 1 else []


def parity_of(texts: Sequence[TextPair], unit: str) -> Parity:
    same, errors = sum(t.same for t in texts), word_errors([t.expected for t in texts], [t.actual for t in texts])
    summary = f"same tokens on {same} of {len(texts)} {unit}"
    summary += f", and {errors.total:.1%} of the words differ" if same < len(texts) else ""
    agreed = Agreement("same tokens", same / len(texts), summary)
    return Parity(agreement=agreed, texts=_shown(texts), word_error_rate=errors.total)


def _shown(texts: Sequence[TextPair]) -> tuple[TextPair, ...]:
    """All of them in their order; or if they are too many, as many as fit, with those that differ first."""
    ordered = sorted(texts, key=lambda pair: pair.same)[:MOST_TEXTS]
    sizes = itertools.accumulate(len(p.label + p.expected + p.actual + (p.without_bans or "")) for p in ordered)
    count = max(1, sum(size <= MOST_TEXT_CHARACTERS for size in sizes))
    return tuple(texts if count == len(texts) else ordered[:count])
