"""The rules that `generate()` applies to each step's scores, under transformers' names. Each changes them in place."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

BANNED = -np.inf


class History(NamedTuple):
    """What the hypotheses of a search hold so far, with a row for each."""

    tokens: np.ndarray  # (rows, length), prompt first
    inputs: np.ndarray  # (rows,): which of the batch's inputs each belongs to
    step: int  # how many tokens have been generated


Processor: TypeAlias = Callable[[History, np.ndarray], None]  # the scores are (rows, vocabulary)


def log_sum_exp(scores: np.ndarray) -> np.ndarray:
    """Of each row, as (rows, 1)."""
    peak = np.maximum(scores.max(axis=1, keepdims=True), np.finfo(np.float32).min)
    shifted = scores - peak
    with np.errstate(divide="ignore", under="ignore"):
        return peak + np.log(np.exp(shifted, out=shifted).sum(axis=1, keepdims=True))


def normalize(_: History, scores: np.ndarray) -> None:
    scores -= log_sum_exp(scores)


@dataclass(frozen=True)
class RepetitionPenalty:
    penalty: float
    padding: np.ndarray | None = None  # how many tokens at the start of each input are no repeats

    def __call__(self, history: History, scores: np.ndarray) -> None:
        for row, tokens, number in zip(scores, history.tokens, history.inputs, strict=True):
            seen = tokens if self.padding is None else tokens[self.padding[number] :]
            row[seen] = np.where(row[seen] < 0, row[seen] * self.penalty, row[seen] / self.penalty)


@dataclass(frozen=True)
class NoRepeatNGram:
    size: int

    def __call__(self, history: History, scores: np.ndarray) -> None:
        if (length := history.tokens.shape[1]) >= self.size:
            ngrams = sliding_window_view(history.tokens, self.size, axis=1)
            starts_alike = (ngrams[..., :-1] == history.tokens[:, None, length + 1 - self.size :]).all(axis=2)
            rows, places = starts_alike.nonzero()
            scores[rows, ngrams[rows, places, -1]] = BANNED


class BadWords:
    """It bans the last token of each sequence whose other tokens end the history."""

    def __init__(self, sequences: Sequence[Sequence[int]]) -> None:
        self._after: dict[tuple[int, ...], list[int]] = {}
        for *start, last in sequences:
            self._after.setdefault(tuple(start), []).append(last)
        self._lengths = set(map(len, self._after))

    def __call__(self, history: History, scores: np.ndarray) -> None:
        for row, tail in zip(scores, history.tokens[:, -max(self._lengths, default=0) - 1 :].tolist(), strict=True):
            for length in self._lengths:
                if length <= len(tail) and (banned := self._after.get(tuple(tail[len(tail) - length :]))):
                    row[banned] = BANNED


class Suppress:
    """It bans tokens at some steps, or at all. Ids past the vocabulary are ignored, as `generate()` ignores them."""

    def __init__(self, tokens: Sequence[int], vocabulary: int, steps: range | None = None) -> None:
        self._tokens, self._steps = np.array([token for token in tokens if 0 <= token < vocabulary], np.intp), steps

    def __call__(self, history: History, scores: np.ndarray) -> None:
        if self._steps is None or history.step in self._steps:
            scores[:, self._tokens] = BANNED


@dataclass(frozen=True)
class Force:
    tokens: Sequence[int]  # the only ones that are allowed at that step
    step: int

    def __call__(self, history: History, scores: np.ndarray) -> None:
        if history.step == self.step:
            scores[:] = BANNED
            scores[:, self.tokens] = 0


@dataclass(frozen=True)
class Timestamps:
    """Whisper's rules: timestamps open and close each segment, and never fall."""

    first: int  # the token for 0 s. That for no timestamps stands before it.
    end: int  # the words stand before it
    latest_at_start: int | None  # how many timestamps after the first one may open a window

    def __call__(self, history: History, scores: np.ndarray) -> None:
        first, length = self.first, history.tokens.shape[1]
        for row, tokens in zip(scores, history.tokens[:, length - history.step :], strict=True):
            words, times = row[:first], row[first:]
            words[-1] = BANNED
            if not history.step:
                words[:] = BANNED
                times[len(times) if self.latest_at_start is None else self.latest_at_start + 1 :] = BANNED
                continue
            is_after_time = tokens[-1] >= first
            closes_segment = is_after_time and history.step > 1 and tokens[-2] < first
            if closes_segment:
                words[: self.end] = BANNED
            elif is_after_time:
                times[:] = BANNED
                continue
            times[: max(0, tokens.max() - first + (not closes_segment))] = BANNED
            if _outweigh(times, words.max()):
                words[:] = BANNED


def _outweigh(times: np.ndarray, word: float) -> bool:
    """Whether the timestamps together are likelier than the best other token. Most often their peak tells."""
    peak = times.max()
    return peak > word or (peak + math.log(len(times)) > word and np.exp(times - word).sum() > 1)


def processors_for(
    settings: Mapping[str, Any], vocabulary: int, prompt_length: int, max_new_tokens: int
) -> Iterator[Processor]:
    """Those of a generation config, in `generate()`'s order. `normalize`, if it is asked for, is left to come last."""
    ends, forced_first = as_list(settings.get("eos_token_id")), settings.get("forced_bos_token_id")
    if (penalty := settings.get("repetition_penalty") or 1) != 1:
        yield RepetitionPenalty(penalty)
    if size := settings.get("no_repeat_ngram_size"):
        yield NoRepeatNGram(size)
    if sequences := [ids for ids in settings.get("bad_words_ids") or () if ids[1:] or ids[0] not in ends]:
        yield BadWords(sequences)
    least = settings.get("min_new_tokens")
    if (least := (settings.get("min_length") or 0) - prompt_length if least is None else least) > 0:
        yield Suppress(ends, vocabulary, range(least))
    if starts_forced := forced_first is not None and prompt_length == 1:
        yield Force([forced_first], 0)
    if forced_last := as_list(settings.get("forced_eos_token_id")):
        yield Force(forced_last, max_new_tokens - 1)
    if banned := settings.get("suppress_tokens"):
        yield Suppress(banned, vocabulary)
    if banned := settings.get("begin_suppress_tokens"):
        yield Suppress(banned, vocabulary, range(starts_forced, starts_forced + 1))


def as_list(values: Any) -> list[Any]:
    """Of a setting that takes one value or several."""
    return [] if values is None else list(values) if isinstance(values, list | tuple) else [values]
