"""Whether a variant of a generator gives the original's tokens, and if not, what tells a near-tie from a fault."""

import itertools
import math
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from workbench.data.batches import Workload, place, rows_in
from workbench.measure.differences import HALF_FACTOR, finite
from workbench.measure.reference import Run
from workbench.models.copies import moved
from workbench.models.generation import Decoding, prompt_length
from workbench.models.loading import Subject
from workbench.report.data import Agreement, Divergence, Finding, Parity, TextPair
from workbench.tasks import Batch
from workbench.tasks.metrics import Metric, word_error_rate

MOST_TEXTS, MOST_TEXT_CHARACTERS = 200, 120_000  # that a report holds of one variant
EXPLAINED_FAULTS = 3  # each costs three more runs of the original, and one is enough for the status
TIE = 1e-4  # in log-probability


class TokenChecker:
    """Compares variants with the tokens that the original generates, on a fixed list of batches."""

    def __init__(self, subject: Subject, workload: Workload, baseline: Run, decoding: Decoding) -> None:
        self._subject, self._workload, self._decoding = subject, workload, decoding
        self._returned = decoding.settings["num_return_sequences"]
        self._expected = [tokens for batch in workload.batches for tokens in self._generated(baseline(batch), batch)]
        self.answers: list[str] | None = [self._text(tokens) for tokens in self._expected[:: self._returned]]
        self._without_bans: list[str | None] = [None] * len(self._expected)
        if free := decoding.without_bans(subject.model):
            outputs = [self._generated(free.generate(subject.model, batch), batch) for batch in workload.batches]
            self._without_bans = [self._text(tokens) for rows in outputs for tokens in rows]

    def check(self, run: Run, lossy: bool = False) -> Finding:
        actual, rows = [], []
        for batch in self._workload.batches:
            output = run(batch)
            output = output.get("sequences") if isinstance(output, Mapping) else output
            count = rows_in(batch) * self._returned
            if not isinstance(output, Tensor) or output.ndim != 2 or len(output) != count:
                form = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
                return Finding("mismatch", f"Expected {count} sequences of tokens, and got {form}.", Parity())
            actual += self._generated(output, batch)
            rows += [{k: v[i // self._returned][None] for k, v in batch.items()} for i in range(count)]

        texts, faults = [], list[str]()
        for index, (want, got) in enumerate(zip(self._expected, actual, strict=True)):
            label, explanation, found = self._workload.display_names[index // self._returned][:200], "", None
            if want != got and len(faults) < EXPLAINED_FAULTS:
                tie = self._tie(rows[index], want)
                found = diverge(self._subject.model, self._decoding, rows[index], want, got, tie)
                explanation = self._explain(found)
                faults += (
                    []
                    if found.is_tie
                    else [f"Input {self._workload.number(index // self._returned) + 1}: {explanation}"]
                )
            sides = self._text(want), self._text(got)
            texts.append(TextPair(label, *sides, want == got, explanation, found, self._without_bans[index]))

        same = sum(pair.same for pair in texts)
        summary = f"same tokens on {same} of {len(texts)} sequences"
        word_errors = (
            0.0 if same == len(texts) else word_error_rate(*zip(*((p.expected, p.actual) for p in texts), strict=True))
        )
        summary += "" if same == len(texts) else f", word error rate {word_errors:.1%}"
        agreed = Agreement("same tokens", same / len(texts), summary)
        parity = Parity(agreement=agreed, texts=_shown(texts), word_error_rate=word_errors)
        found_as = partial(Finding, parity=parity, answers=[pair.actual for pair in texts[:: self._returned]])
        if same == len(texts):
            return found_as("match", "Every token is the original's.")
        if not faults:
            return found_as("close", f"Near-ties flipped on {len(texts) - same} of {len(texts)} sequences.")
        if lossy:
            close = word_errors <= (allowed := 1 - Metric.lossy_floor)
            side = "within" if close else "over"
            reason = f"Lossy precision: word error rate {word_errors:.1%}, {side} the {allowed:.0%} allowed."
            return found_as("close" if close else "mismatch", reason)
        return found_as("mismatch", faults[0])

    def _generated(self, sequences: Tensor, batch: Batch) -> list[list[int]]:
        """Each row after its prompt, up to and with its end token."""
        rows = sequences[:, prompt_length(self._subject.model, batch) :].tolist()
        return [self._decoding.until_end(row) for row in rows]

    def _explain(self, found: Divergence) -> str:
        want, got = self._token(found.expected_token), self._token(found.actual_token)
        where = f"At step {found.step} the original has {want} and the variant {got}."
        if found.token_margin is None or found.search_margin is None:
            return f"{where} The original could not have generated that."
        search = f", and the search's by {found.search_margin:.2g}" if self._decoding.settings["num_beams"] > 1 else ""
        kind = "a near-tie" if found.is_tie else "not a tie"
        return f"{where} Under the original model their scores differ by {found.token_margin:.2g}{search}: {kind}."

    def _tie(self, row: Batch, tokens: list[int]) -> float:
        """The margin that counts as a tie. In half precision it follows the baseline's own error in scoring."""
        if self._subject.dtype.itemsize >= 4:
            return TIE
        beams = self._decoding.settings["num_beams"]
        half = token_scores(self._subject.model, self._decoding, row, tokens, beams)
        exact = token_scores(self._exact, self._decoding, place(row, self._exact.device, torch.float32), tokens, beams)
        errors = [a - b for a, b in zip(half, exact, strict=True) if min(a, b) > -1e8]
        return max([TIE, *(HALF_FACTOR * abs(error) for error in (*errors, *itertools.accumulate(errors)))])

    @cached_property
    def _exact(self) -> PreTrainedModel:
        return moved(self._subject.model, self._subject.device, torch.float32)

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


def _shown(texts: Sequence[TextPair]) -> tuple[TextPair, ...]:
    """All of them in their order; or if they are too many, as many as fit, with those that differ first."""
    ordered = sorted(texts, key=lambda pair: pair.same)[:MOST_TEXTS]
    sizes = itertools.accumulate(len(p.label + p.expected + p.actual + (p.without_bans or "")) for p in ordered)
    count = max(1, sum(size <= MOST_TEXT_CHARACTERS for size in sizes))
    return tuple(texts if count == len(texts) else ordered[:count])


def token_scores(model: PreTrainedModel, decoding: Decoding, row: Batch, tokens: list[int], beams: int) -> list[float]:
    """What the search adds to a hypothesis for each of these generated tokens, all its rules applied."""
    scores: list[float] = []

    def force(ids: Tensor, offered: Tensor) -> Tensor:
        token = tokens[min(len(scores), len(tokens) - 1)]
        scores.append(float(_as_ranked(offered, decoding, beams)[0, token]))
        return torch.full_like(offered, -math.inf).index_fill_(1, ids.new_tensor([token]), 0.0)

    def finished(ids: Tensor, *_: object, **__: object) -> Tensor:
        return ids.new_full((len(ids),), len(scores) >= len(tokens), dtype=torch.bool)

    decoding.generate(
        model, row, [force], num_beams=min(beams, 2), num_return_sequences=1, stopping_criteria=[finished]
    )
    return (scores + [-math.inf] * len(tokens))[: len(tokens)]  # past its last step, the search offers nothing


def _as_ranked(offered: Tensor, decoding: Decoding, beams: int) -> Tensor:
    """Greedy search hands processors raw logits, and renormalizing comes after the last of them."""
    return offered.log_softmax(1) if beams == 1 or decoding.settings.get("renormalize_logits") else offered


def diverge(
    model: PreTrainedModel, decoding: Decoding, row: Batch, expected: list[int], actual: list[int], tie: float
) -> Divergence:
    """Compare two different sequences of generated tokens for one input. `expected` is the original's."""
    step, (want, got) = next((i, p) for i, p in enumerate(itertools.zip_longest(expected, actual)) if p[0] != p[1])
    if want is None or got is None or not all(0 <= token < model.config.vocab_size for token in actual):
        return Divergence(step, want, got, None, None, False)  # no score explains a missing or impossible token
    token_margin, search_margin = _margins(model, decoding, row, expected, actual, step)
    return Divergence(step, want, got, finite(token_margin), finite(search_margin), search_margin <= tie)


def _margins(
    model: PreTrainedModel, decoding: Decoding, row: Batch, expected: list[int], actual: list[int], step: int
) -> tuple[float, float]:
    beams = decoding.settings["num_beams"]
    ours, theirs = (token_scores(model, decoding, row, tokens, beams) for tokens in (expected, actual))
    token_margin = abs(ours[step] - theirs[step])
    if beams == 1:
        return token_margin, token_margin

    cuts = _cuts(model, decoding, row)
    for total, token, (kept, _, finishing) in zip(itertools.accumulate(theirs), actual, cuts, strict=False):
        shortfall = (finishing if token in decoding.end_tokens else kept) - total
        if shortfall > TIE / 2:  # the original's search dropped it here; scoring it twice leaves less than this
            return token_margin, shortfall
    # It was never dropped. So the final ranking flipped, or the variant dropped the original's result on the way.
    penalty = decoding.settings["length_penalty"]
    final = abs(sum(ours) / len(ours) ** penalty - sum(theirs) / len(theirs) ** penalty)
    slack = [
        abs(total - dropped)
        for totals in (ours, theirs)
        for total, (_, dropped, _) in list(zip(itertools.accumulate(totals[:-1]), cuts, strict=False))[step:]
    ]
    return token_margin, min([final, *slack])


def _cuts(model: PreTrainedModel, decoding: Decoding, row: Batch) -> list[tuple[float, float, float]]:
    """For each step of the original's search: the scores of the last beam kept, the first dropped, and the last that
    was allowed to finish."""
    beams, prompt = decoding.settings["num_beams"], prompt_length(model, row)
    totals: dict[tuple[int, ...], float] = {(): 0.0}
    cuts = []

    def watch(ids: Tensor, offered: Tensor) -> Tensor:
        best = _as_ranked(offered, decoding, beams).topk(min(offered.shape[1], beams + 1 + len(decoding.end_tokens)))
        candidates = {
            (*prefix, token): totals.get(tuple(prefix), -math.inf) + score
            for prefix, tokens, scores in zip(
                ids[:, prompt:].tolist(), best.indices.tolist(), best.values.tolist(), strict=True
            )
            for token, score in zip(tokens, scores, strict=True)
        }
        totals.update(candidates)
        ranked = sorted(candidates.items(), key=lambda item: -item[1])
        running = [score for tokens, score in ranked if tokens[-1] not in decoding.end_tokens] + [-math.inf] * beams
        cuts.append((running[beams - 1], running[beams], ranked[beams - 1][1]))
        return offered

    decoding.generate(model, row, [watch])
    return cuts
