"""The metrics that tasks choose from: of two models' outputs against each other, and of answers against labels."""

import math
import statistics
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence

import regex
import torch
import torch.nn.functional as F
from torch import Tensor

from workbench.report.data import Agreement
from workbench.tasks.tensors import EMBEDDING, Outputs, RowBuffer

TOP = 10
MOST_QUERIES, MOST_NEIGHBOURS = 256, 1000  # of an embedder's inputs, evenly spaced
_TIE = 2e-6  # relative: scores this near, as of two copies of a text, have no order in float32
_UNSPACED = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]")


class Metric(ABC):
    """Whether a variant answers as the original does, added up batch by batch."""

    lossy_floor = 0.95  # the least agreement at which a lossy precision is still close
    count = 0

    @abstractmethod
    def update(self, expected: Outputs, actual: Outputs) -> None: ...

    @abstractmethod
    def agreement(self) -> Agreement | None: ...

    def ranking(self, queries: Sequence[str] | None) -> Agreement | None:
        """Whether searches give their best results in the same order. `queries` has each pair's first text."""
        return None


class SameAnswer(Metric):
    """`predict` gives a row of whole numbers for each `unit`."""

    def __init__(self, predict: Callable[[Outputs], Tensor], measure: str, unit: str) -> None:
        self._predict, self._measure, self._unit, self._same = predict, measure, unit, 0

    def update(self, expected: Outputs, actual: Outputs) -> None:
        same = (self._predict(expected) == self._predict(actual)).all(dim=1)
        self._same, self.count = self._same + int(same.sum()), self.count + len(same)

    def agreement(self) -> Agreement | None:
        text = f"{self._measure} on {self._same:,} of {self.count:,} {self._unit}"
        return Agreement(self._measure, self._same / self.count, text) if self.count else None


class Cosine(Metric):
    lossy_floor, _lowest = 0.99, 1.0

    def update(self, expected: Outputs, actual: Outputs) -> None:
        if len(want := _embeddings(expected)):
            self._add(want, _embeddings(actual))

    def _add(self, want: Tensor, got: Tensor) -> None:
        self._lowest = min(self._lowest, float(F.cosine_similarity(want.double(), got.double()).nan_to_num().min()))
        self.count += len(want)

    def agreement(self) -> Agreement | None:
        text = f"cosine of embeddings {self._lowest:.6f} or more"
        return Agreement("lowest cosine of embeddings", self._lowest, text) if self.count else None


class Retrieval(Cosine):
    """Each input also looks for its nearest neighbours among the others. Of many `rows`, only some are kept."""

    def __init__(self, rows: int) -> None:
        self._step, self._kept = math.ceil(rows / MOST_NEIGHBOURS), (RowBuffer(), RowBuffer())

    def _add(self, want: Tensor, got: Tensor) -> None:
        for buffer, embeddings in zip(self._kept, (want, got), strict=True):
            buffer.add(embeddings[-self.count % self._step :: self._step])
        super()._add(want, got)

    def ranking(self, queries: Sequence[str] | None) -> Agreement | None:
        if self.count < 3:
            return None
        want, got = (F.normalize(buffer.read()) for buffer in self._kept)
        rows = torch.arange(len(want))
        askers = rows[:: math.ceil(len(rows) / MOST_QUERIES)]
        return same_top_results([((want @ want[i])[rows != i], (got @ got[i])[rows != i]) for i in askers])


class Ranking(Metric):
    """Of a reranker's scores. Its searches are the inputs that share a query; if none do, all inputs are one."""

    def __init__(self) -> None:
        self._scores = RowBuffer(), RowBuffer()

    def update(self, expected: Outputs, actual: Outputs) -> None:
        for buffer, outputs in zip(self._scores, (expected, actual), strict=True):
            buffer.add(outputs["logits"].values[:, 0])
        self.count += len(expected["logits"].values)

    def agreement(self) -> Agreement | None:
        if self.count < 2:
            return None
        want, got = (buffer.read() for buffer in self._scores)
        ranked, pairs = got[want.argsort(stable=True)], math.comb(self.count, 2)
        kept = sum(int((ranked[i + 1 :] >= ranked[i]).sum()) for i in range(len(ranked)))
        return Agreement("same ranking", kept / pairs, f"same order in {kept:,} of {pairs:,} pairs")

    def ranking(self, queries: Sequence[str] | None) -> Agreement | None:
        if self.count < 2:
            return None
        want, got = (buffer.read() for buffer in self._scores)
        by_query = defaultdict(list)
        for row, query in enumerate((queries or ())[: self.count]):
            by_query[query].append(row)
        searches = [rows for rows in by_query.values() if rows[1:]] or [list(range(self.count))]
        return same_top_results([(want[rows], got[rows]) for rows in searches])


def same_top_results(searches: Sequence[tuple[Tensor, Tensor]]) -> Agreement:
    """Each search has the original's scores and the variant's."""
    kept = 0
    for want, got in searches:
        count = min(TOP, len(want))
        gaps = want.topk(count).values - want[got.topk(count).indices]
        kept += bool(got.isfinite().all() and (gaps.abs() <= _TIE * want.abs().max()).all())
    top, total = min(TOP, max(len(want) for want, _ in searches)), len(searches)
    return Agreement("same top results", kept / total, f"top {top} in the same order in {kept:,} of {total:,} searches")


def accuracy(labels: Sequence[str], answers: Sequence[Sequence[str]]) -> float:
    """The windows of an input vote."""
    return statistics.fmean(label == statistics.mode(windows) for label, windows in zip(labels, answers, strict=True))


def word_error_rate(right: Sequence[str], found: Sequence[str]) -> float:
    """Case and punctuation are ignored. In a script that has no spaces, each character counts as a word."""
    import jiwer

    plain = jiwer.Compose([jiwer.ToLowerCase(), jiwer.RemovePunctuation(), jiwer.RemoveWhiteSpace(True)])
    return float(jiwer.wer(*(plain([_UNSPACED.sub(r" \g<0> ", text) for text in side]) for side in (right, found))))


def _embeddings(outputs: Outputs) -> Tensor:
    """(rows, width): the model's own, or else the sum of each row's hidden states, which points as their mean does."""
    if EMBEDDING in outputs:
        return outputs[EMBEDDING].values
    if (hidden := outputs.get("last_hidden_state")) is None:
        return torch.empty(0)
    sums = hidden.values.new_zeros(hidden.shape[0], hidden.values.shape[1]).index_add_(0, hidden.rows, hidden.values)
    return sums[hidden.rows.unique()]
