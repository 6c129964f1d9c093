"""Each task's metric as counts for each input, from which its value on any resampling of the inputs follows."""

import re
import statistics
import string
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import regex

from workbench.tasks.labels import Listed

TOP = 10
WORDS_AT_ONCE = 10  # that are resampled together, since word errors come in runs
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
    most: int | None = None  # the most units that it takes, however many inputs there are

    @property
    def count(self) -> int:
        """How many of its units it rests on."""
        return int(self.counts[:, 1].sum() if self.unit == "words" else self.counts.any(axis=1).sum())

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
    """SQuAD's own scores. Each input gets the best over its right answers, and one that has none must get no answer."""
    exact, f1 = [], []
    for label, answer in zip(labels, answers, strict=True):
        found, texts = _squad_words(answer), label.parts if isinstance(label, Listed) else [label]
        right = [words for words in map(_squad_words, texts) if words] or [[]]
        exact.append(found in right)
        f1.append(max(_share(np.array(_overlap(words, found))) for words in right))
    return [mean("exact match", exact), mean("F1", f1)]


def _squad_words(text: str) -> list[str]:
    """Without case, ASCII punctuation and English articles. Accents and every other script's marks stay."""
    plain = text.lower().translate(str.maketrans("", "", string.punctuation))
    return re.sub(r"\b(a|an|the)\b", " ", plain).split()


def _overlap(right: Collection[Hashable], found: Collection[Hashable]) -> tuple[int, int]:
    """F1 as a fraction."""
    return 2 * (Counter(right) & Counter(found)).total(), len(right) + len(found)


def word_errors(right: Sequence[str], found: Sequence[str]) -> Tally:
    """Case and punctuation are ignored. A row is a run of the right text's words, so one long recording has many."""

    def count(expected: list[str], actual: list[str]) -> np.ndarray:
        errors = _errors_at_each_word(expected, actual) if expected else np.array([len(actual)])
        runs = np.arange(0, len(errors), WORDS_AT_ONCE)
        return np.stack([np.add.reduceat(errors, runs), np.diff(runs, append=len(expected))], axis=1)

    sides = ([_words(regex.sub(r"\p{P}", "", text.lower())) for text in side] for side in (right, found))
    counts = np.vstack([np.zeros((0, 2)), *map(count, *sides)])
    return Tally("word error rate", counts, lambda sums: sums[0] / max(sums[1], 1), "words", lower_is_better=True)


def _errors_at_each_word(expected: list[str], actual: list[str]) -> np.ndarray:
    """Inserted words count at the word that follows them, or at the last."""
    errors = np.zeros(len(expected))
    if expected == actual:
        return errors
    import jiwer

    for edit in jiwer.process_words(" ".join(expected), " ".join(actual)).alignments[0]:
        if edit.type == "insert":
            errors[min(edit.ref_start_idx, len(errors) - 1)] += edit.hyp_end_idx - edit.hyp_start_idx
        elif edit.type != "equal":
            errors[edit.ref_start_idx : edit.ref_end_idx] += 1
    return errors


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
