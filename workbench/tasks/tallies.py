"""Each task's metric as counts for each input, from which its value on any resampling of the inputs follows."""

import re
import statistics
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import regex

TOP = 10
_UNSPACED = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]")
_TAG = re.compile(r"(?:([BIESLU])[-_])?(.*)", re.DOTALL)


def _share(sums: np.ndarray) -> float:
    """With nothing to find, nothing was missed."""
    return sums[0] / sums[1] if sums[1] else 1.0


@dataclass(frozen=True)
class Tally:
    metric: str
    counts: np.ndarray  # (inputs, kinds), such as errors and words. A row of zeros is no evidence.
    value: Callable[[np.ndarray], float] = _share  # from the sum of some rows, on a scale of 0 to 1
    unit: str = "inputs"
    lower_is_better: bool = False
    max_drop: float = 0.05  # the default limit against the original; a metric that any rounding moves has a wider one

    @property
    def total(self) -> float:
        return float(self.value(self.counts.sum(axis=0)))


def mean(metric: str, values: Iterable[Any], **options: Any) -> Tally:
    return Tally(metric, np.array([(value, 1) for value in values], float).reshape(-1, 2), **options)


def accuracy_and_macro_f1(labels: Sequence[str], answers: Sequence[str]) -> list[Tally]:
    def macro(sums: np.ndarray) -> float:
        hits, named = sums.reshape(2, -1)
        return np.mean(hits[named > 0] / named[named > 0])

    classes = np.unique([*labels, *answers])
    right, found = (np.array(side)[:, None] == classes for side in (labels, answers))
    counts = np.hstack([2.0 * (right & found), 1.0 * right + found])
    return [mean("accuracy", (right & found).any(axis=1)), Tally("macro F1", counts, macro)]


def entity_f1(right: Iterable[Sequence[str]], found: Iterable[Sequence[str]]) -> Tally:
    """From each input's tags. An entity counts only with its whole span and its type."""
    counts = [_overlap(entities(a), entities(b)) for a, b in zip(right, found, strict=True)]
    return Tally("entity F1", np.array(counts, float).reshape(-1, 2), unit="inputs with an entity")


def entities(tags: Sequence[str]) -> list[tuple[str, int, int]]:
    """Each one's type, start and end. Tags are BIO, BIOES or BILOU, or have no prefix; O is outside."""
    found: list[tuple[str, int, int]] = []
    is_open = False
    for place, tag in enumerate(tags):
        prefix, kind = _TAG.findall(tag)[0]
        if tag != "O":
            goes_on = is_open and found[-1][0] == kind and prefix not in ("B", "S", "U")
            found.append((kind, found.pop()[1] if goes_on else place, place + 1))
        is_open = tag != "O" and prefix not in ("E", "S", "L", "U")
    return found


def exact_match_and_f1(labels: Sequence[str], answers: Sequence[str]) -> list[Tally]:
    """As in SQuAD: without case, punctuation or articles, and F1 over the words."""
    pairs = [(_span_words(label), _span_words(answer)) for label, answer in zip(labels, answers, strict=True)]
    spelled = zip(map(_unspaced, labels), map(_unspaced, answers), strict=True)
    exact = [right == found or a == b for (right, found), (a, b) in zip(pairs, spelled, strict=True)]
    f1 = [1.0 if same else _share(np.array(_overlap(*pair))) for same, pair in zip(exact, pairs, strict=True)]
    return [mean("exact match", exact), mean("F1", f1)]


def _unspaced(text: str) -> str:
    """Decoding puts spaces around punctuation."""
    joined = regex.sub(r"[\s\p{Mn}]", "", unicodedata.normalize("NFKD", text.casefold()))
    return regex.sub(r"^\p{P}+|\p{P}+$", "", joined)


def _span_words(text: str) -> list[str]:
    words = regex.sub(r"[\p{Mn}\p{P}]", "", unicodedata.normalize("NFKD", text.casefold()))
    return [word for word in _words(words) if word not in ("a", "an", "the")]


def _overlap(right: Collection[Hashable], found: Collection[Hashable]) -> tuple[int, int]:
    """F1 as a fraction."""
    return 2 * (Counter(right) & Counter(found)).total(), len(right) + len(found)


def word_errors(right: Sequence[str], found: Sequence[str]) -> Tally:
    """Case and punctuation are ignored."""

    def count(expected: list[str], actual: list[str]) -> tuple[int, int]:
        if expected == actual or not expected:
            return len(actual) * (not expected), len(expected)
        import jiwer

        edits = jiwer.process_words(" ".join(expected), " ".join(actual))
        return edits.substitutions + edits.deletions + edits.insertions, len(expected)

    sides = ([_words(regex.sub(r"\p{P}", "", text.lower())) for text in side] for side in (right, found))
    counts = np.array(list(map(count, *sides)), float).reshape(-1, 2)
    return Tally("word error rate", counts, lambda sums: sums[0] / max(sums[1], 1), lower_is_better=True)


def _words(text: str) -> list[str]:
    """In a script that has no spaces, each character counts as a word."""
    return _UNSPACED.sub(r" \g<0> ", text).split()


def chrf(right: Sequence[str], found: Sequence[str]) -> Tally:
    """sacreBLEU's score of the whole corpus, over 100."""
    if list(right) == list(found):
        return mean("chrF", [1.0] * len(right), max_drop=0.1)
    from sacrebleu.metrics import CHRF

    scorer = CHRF()  # its own bootstrap resamples through these two methods
    counts = np.array(scorer._extract_corpus_statistics(found, [right]), float)
    return Tally("chrF", counts, lambda sums: scorer._compute_score_from_stats(sums.tolist()).score / 100, max_drop=0.1)


def search_quality(searches: Iterable[tuple[np.ndarray, np.ndarray]], second: str) -> list[Tally]:
    """nDCG@10, and MRR or recall@10. Each search has the relevance and the score of every document."""
    from sklearn.metrics import ndcg_score

    ndcg, others = [], []
    for gains, scores in searches:
        order = np.lexsort((gains, -np.nan_to_num(scores)))  # equal scores earn nothing
        ranks = np.flatnonzero(gains[order]) + 1
        counted = gains[order[np.union1d(ranks - 1, np.arange(min(TOP, len(order))))]]
        ndcg.append(ndcg_score([counted], [-np.arange(len(counted))], k=TOP, ignore_ties=True))
        others.append(1 / ranks[0] if second == "MRR" else np.mean(ranks <= TOP))
    return [mean("nDCG@10", ndcg, unit="queries"), mean(second, others, unit="queries")]


def voted(answers: Sequence[Sequence[str]]) -> list[str]:
    """The windows of a long input vote on its answer."""
    return list(map(statistics.mode, answers))
