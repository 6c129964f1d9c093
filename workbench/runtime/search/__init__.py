"""Greedy search, sampling and beam search, which choose and rank as transformers' `generate()` does.

An input leaves the batch when it is done, so no work is spent on it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from ..errors import BadArgument
from .processors import BANNED, History, Processor, Timestamps, normalize
from .sampling import Sampling

_NO_TOKENS = "The search found too few sequences: the bans leave no tokens, or the scores overflowed."
_STRETCHES = 32  # that a row of scores is cut into, to find out how high its best ones are
_ROUNDING = 1e-5  # more than float32's, in a sum of two scores


class Logits(NamedTuple):
    values: np.ndarray  # (rows, vocabulary), which the search may change
    normalizers: np.ndarray  # (rows,): taking it from a row leaves log-probabilities
    floors: np.ndarray  # (rows,): any value that is only an estimate lies under it, and so does its truth


class Steps(Protocol):
    """A decoder with its cache, which has a row for each hypothesis."""

    def feed(self, tokens: Sequence[Sequence[int]], /) -> None:
        """Give each row its next tokens."""

    def logits(self) -> Logits:
        """For what follows them."""

    def likeliest(self, exact_from: int | None, /) -> Logits:
        """The same, but sooner, with estimates for the unlikely tokens before `exact_from`."""

    def select(self, rows: Sequence[int], /) -> None:
        """Go on with these rows."""


class Hypothesis(NamedTuple):
    tokens: list[int]  # those that were generated, with the end token unless the limit came first
    logprob: float  # their sum, with all rules applied


@dataclass(frozen=True)
class Search:
    max_new_tokens: int
    end_tokens: Sequence[int]
    processors: Sequence[Processor] = ()
    num_beams: int = 1
    num_return_sequences: int = 1
    length_penalty: float = 1.0
    early_stopping: bool | str = False
    sampling: Sampling | None = None  # with one beam

    def run(self, steps: Steps, prompts: Sequence[Sequence[int]], seen: np.ndarray) -> list[list[Hypothesis]]:
        """Each input's hypotheses, best first. `seen` is the prompts as the processors see them, with any padding."""
        if self.num_beams > 1:
            return self._beam_search(steps, prompts, seen)
        tokens, totals = [list[int]() for _ in prompts], [0.0] * len(prompts)
        for number, token, logprob in self.one_by_one(steps, prompts, seen):
            tokens[number].append(token)
            totals[number] += logprob
        return [[Hypothesis(*each)] for each in zip(tokens, totals, strict=True)]

    def one_by_one(
        self, steps: Steps, prompts: Sequence[Sequence[int]], seen: np.ndarray
    ) -> Iterator[tuple[int, int, float]]:
        """With one beam: each token as soon as it is chosen, after its input's number and before its `logprob`."""
        inputs, fed = np.arange(len(prompts)), prompts
        randoms = [np.random.default_rng(self.sampling.seed) for _ in prompts] if self.sampling else []
        # Greedy search needs only the best score. Where no rule raises any, the floor shows whether that was found.
        raises = any(each is normalize or getattr(each, "penalty", 1) < 1 for each in self.processors)
        timestamps = next((each.first for each in self.processors if isinstance(each, Timestamps)), None)
        for step in range(self.max_new_tokens):
            steps.feed(fed)
            for is_whole in (bool(self.sampling or raises), True):
                scores, normalizers, floors = steps.logits() if is_whole else steps.likeliest(timestamps)
                self._process(History(seen, inputs, step), scores)
                chosen = scores.argmax(axis=1)
                best = [scores.item(place) for place in enumerate(chosen.tolist())]
                if is_whole or all(map(float.__ge__, best, floors.tolist())):
                    break
            if not all(score > BANNED for score in best):
                raise BadArgument(_NO_TOKENS)
            going = list[int]()
            for row, number in enumerate(inputs.tolist()):
                if self.sampling:
                    chosen[row] = self.sampling.draw(scores[row], randoms[number])
                yield number, (token := chosen.item(row)), scores.item(row, token) - normalizers.item(row)
                going += [] if token in self.end_tokens else [row]
            if not going:
                return
            seen = np.concatenate([seen, chosen[:, None]], axis=1)
            if len(going) < len(inputs):
                steps.select(going)
                seen, inputs = seen[going], inputs[going]
            fed = seen[:, -1:].tolist()

    def _beam_search(self, steps: Steps, prompts: Sequence[Sequence[int]], seen: np.ndarray) -> list[list[Hypothesis]]:
        """Each input starts with one beam, so that its prompt is computed once."""
        inputs, totals, fed = np.arange(len(prompts)), np.zeros(len(prompts), np.float32), prompts
        finished, start = [list[tuple[float, Hypothesis]]() for _ in prompts], seen.shape[1]
        # Enough candidates that a full set of beams goes on, even if every beam also offers every end token.
        wanted = self.num_beams * max(2, 1 + len(self.end_tokens))
        for step in range(self.max_new_tokens):
            steps.feed(fed)
            scores, normalizers, _ = steps.logits()
            scores -= normalizers[:, None]
            self._process(History(seen, inputs, step), scores)
            going = list[tuple[float, int, int]]()
            for number in dict.fromkeys(inputs.tolist()):
                rows, own, done = np.flatnonzero(inputs == number), list[tuple[float, int, int]](), finished[number]
                for rank, (total, row, token) in enumerate(_best(scores, totals, rows, wanted)):
                    if token not in self.end_tokens and step + 1 < self.max_new_tokens:
                        own.append((total, row, token))
                    elif rank < self.num_beams:
                        hypothesis = Hypothesis([*seen[row, start:].tolist(), token], total)
                        done.append((total / (step + 1) ** self.length_penalty, hypothesis))
                done[:] = sorted(done, key=lambda each: -each[0])[: self.num_beams]
                if own and (len(done) < self.num_beams or self._can_beat(done[-1][0], own[0][0], step + 1)):
                    going += own[: self.num_beams]
            if not going:
                break
            kept, parents, tokens = map(list, zip(*going, strict=True))
            steps.select(parents)
            seen, inputs = np.column_stack([seen[parents], tokens]), inputs[parents]
            totals, fed = np.array(kept, np.float32), seen[:, -1:].tolist()
        if min(map(len, finished)) < self.num_return_sequences:
            raise BadArgument(_NO_TOKENS)
        return [[hypothesis for _, hypothesis in done[: self.num_return_sequences]] for done in finished]

    def _can_beat(self, worst_finished: float, best_total: float, length: int) -> bool:
        """With "never", a positive penalty favours the longest sequence that is allowed."""
        length = self.max_new_tokens if self.early_stopping == "never" and self.length_penalty > 0 else length
        return self.early_stopping is not True and best_total / length**self.length_penalty > worst_finished

    def _process(self, history: History, scores: np.ndarray) -> None:
        for processor in self.processors:
            processor(history, scores)


def _best(scores: np.ndarray, totals: np.ndarray, rows: np.ndarray, count: int) -> list[tuple[float, int, int]]:
    """The total, the row and the token of the best continuations of some neighbouring rows, best first.

    The highest peaks of some stretches of the vocabulary give a floor that few scores pass, so little is sorted.
    """
    own, totals = scores[rows[0] : rows[-1] + 1], totals[rows, None]
    size = -(-own.shape[1] // _STRETCHES)
    peaks = own[:, : own.shape[1] // size * size].reshape(len(own), -1, size).max(axis=2) + totals
    floor = np.sort(peaks, axis=None)[-count] if peaks.size >= count else BANNED
    places = np.flatnonzero(own > floor - _ROUNDING * (1 + abs(floor)) - totals)
    beams, tokens = np.divmod(places, own.shape[1])
    reached = own[beams, tokens] + totals[beams, 0]
    order = np.argsort(-reached, kind="stable")[:count]
    return list(zip(reached[order].tolist(), rows[beams[order]].tolist(), tokens[order].tolist(), strict=True))
