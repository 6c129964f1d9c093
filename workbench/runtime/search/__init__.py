"""Greedy search, sampling and beam search, which choose and rank as transformers' `generate()` does.

An input leaves the batch when it is done, so no work is spent on it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from ..errors import BadArgument
from .processors import BANNED, History, Processor, Timestamps, log_sum_exp, normalize
from .sampling import Sampling

_NO_TOKENS = "The search found too few sequences: the bans leave no tokens, or the scores overflowed."
_STRETCHES = 128  # that a row of scores is cut into, to find out how high its best ones are


class Steps(Protocol):
    """A decoder with its cache, which has a row for each hypothesis."""

    def feed(self, tokens: Sequence[Sequence[int]], /) -> None:
        """Give each row its next tokens."""

    def logits(self) -> np.ndarray:
        """(rows, vocabulary), for what follows. The caller may change them."""

    def likeliest(self, exact_from: int | None, /) -> tuple[np.ndarray, np.ndarray]:
        """The same, but sooner, with a floor for each row. Logits under it are estimates, up to `exact_from`."""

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
    scores_greedy: bool = False  # whether one beam's `logprob` is wanted, which takes a pass over the vocabulary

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
        for step in range(self.max_new_tokens):
            steps.feed(fed)
            scores, shifts = self._scores(steps, History(seen, inputs, step))
            chosen, going = scores.argmax(axis=1), []
            for row, number in enumerate(inputs.tolist()):
                if not scores[row, chosen[row]] > BANNED:
                    raise BadArgument(_NO_TOKENS)
                if self.sampling:
                    chosen[row] = self.sampling.draw(scores[row], randoms[number])
                yield number, (token := int(chosen[row])), float(scores[row, token] - shifts[row])
                going += [] if token in self.end_tokens else [row]
            if not going:
                return
            seen = np.concatenate([seen, chosen[:, None]], axis=1)
            if len(going) < len(inputs):
                steps.select(going)
                seen, inputs = seen[going], inputs[going]
            fed = seen[:, -1:].tolist()

    def _scores(self, steps: Steps, history: History) -> tuple[np.ndarray, np.ndarray]:
        """Of one beam, and what to take from each row to make them log-probabilities.

        Greedy search needs only the best score. Where no rule raises any, the floor shows whether that was found.
        """
        raises = any(each is normalize or getattr(each, "penalty", 1) < 1 for each in self.processors)
        for is_whole in (bool(self.sampling or raises), True):
            timestamps = (each.first for each in self.processors if isinstance(each, Timestamps))
            scores, floors = (steps.logits(), BANNED) if is_whole else steps.likeliest(next(timestamps, None))
            shifts = log_sum_exp(scores)[:, 0] if self.scores_greedy else np.zeros(len(scores))
            self._process(history, scores)
            if is_whole or (scores.max(axis=1) >= floors).all():
                break
        return scores, shifts

    def _beam_search(self, steps: Steps, prompts: Sequence[Sequence[int]], seen: np.ndarray) -> list[list[Hypothesis]]:
        """Each input starts with one beam, so that its prompt is computed once."""
        inputs, totals, fed = np.arange(len(prompts)), np.zeros(len(prompts), np.float32), prompts
        finished, start = [list[tuple[float, Hypothesis]]() for _ in prompts], seen.shape[1]
        # Enough candidates that a full set of beams goes on, even if every beam also offers every end token.
        wanted = self.num_beams * max(2, 1 + len(self.end_tokens))
        for step in range(self.max_new_tokens):
            steps.feed(fed)
            scores = steps.logits()
            scores -= log_sum_exp(scores)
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

    They all lie in the `count` stretches of the vocabulary that have the highest peaks, so nothing large is sorted.
    """
    own, totals = scores[rows[0] : rows[-1] + 1], totals[rows]
    starts = np.arange(0, own.shape[1], -(-own.shape[1] // _STRETCHES))
    peaks = np.maximum.reduceat(own, starts, axis=1)
    reached = (peaks + totals[:, None]).ravel()
    order = np.argsort(-reached, kind="stable")[:count].tolist()
    floor = max(reached[order[-1]] if len(order) == count else BANNED, np.finfo(np.float32).min)
    found, stops = list[tuple[float, int, int]](), [*starts[1:].tolist(), own.shape[1]]
    for row, stretch in (divmod(place, len(starts)) for place in order):
        values = own[row, starts[stretch] : stops[stretch]] + totals[row]
        for place in np.flatnonzero(values >= floor).tolist():
            found.append((values[place].item(), int(rows[row]), int(starts[stretch]) + place))
    return sorted(found, key=lambda each: -each[0])[:count]
