"""How alike two models' outputs are, by the measures that tasks choose from."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from workbench.records import Agreement
from workbench.tasks.tallies import TOP, Tally, entity_f1, mean
from workbench.tasks.tensors import EMBEDDING, Outputs, RowBuffer

MOST_QUERIES, MOST_NEIGHBOURS = 256, 1000  # of an embedder's inputs, evenly spaced
TIE = 2e-6  # relative: scores this near, as of two copies of a text, have no order in float32


class Metric(ABC):
    """Whether a variant answers as the original does, added up batch by batch. Read it only once it has a `count`."""

    count = 0

    @abstractmethod
    def update(self, expected: Outputs, actual: Outputs) -> None: ...

    @abstractmethod
    def agreement(self) -> Agreement | None: ...

    @abstractmethod
    def tallies(self) -> list[Tally]:
        """The variant's quality against the original. The first one decides."""

    def ranking(self) -> Agreement | None:
        """Whether searches give their best results in the same order."""
        return None

    def predictions(self) -> Any:
        """The variant's for each row, where labels are scored against more than its answers in words."""
        return None


class SameAnswer(Metric):
    """`predict` gives a row of whole numbers for each `unit`: an input, or each vector of its first output."""

    def __init__(self, predict: Callable[[Outputs], Tensor], measure: str, unit: str) -> None:
        self._predict, self._measure, self._unit = predict, measure, unit
        self._by_row = RowBuffer()

    def update(self, expected: Outputs, actual: Outputs) -> None:
        same = (self._predict(expected) == self._predict(actual)).all(dim=1)
        rows = torch.arange(len(same)) if self._unit == "inputs" else expected["logits"].rows
        self._by_row.add(torch.stack([rows.bincount(same.double()), rows.bincount().double()], dim=1))
        self.count += len(same)

    def agreement(self) -> Agreement | None:
        same, count = int(self._by_row.read()[:, 0].sum()), self.count
        return Agreement(self._measure, same / count, f"{self._measure} on {same:,} of {count:,} {self._unit}")

    def tallies(self) -> list[Tally]:
        return [Tally(self._measure, self._by_row.read().numpy())]


class SameEntities(SameAnswer):
    """Most tokens are outside any entity, so their labels agree whatever a variant does."""

    def __init__(self, tags: Mapping[int, str]) -> None:
        super().__init__(lambda outputs: outputs["logits"].values.argmax(dim=1, keepdim=True), "same label", "tokens")
        self._tags, self._rows = tags, (list[list[str]](), list[list[str]]())

    def update(self, expected: Outputs, actual: Outputs) -> None:
        super().update(expected, actual)
        for rows, outputs in zip(self._rows, (expected, actual), strict=True):
            rows += [[self._tags[i] for i in row.argmax(dim=1).tolist()] for row in outputs["logits"].by_row()]

    def tallies(self) -> list[Tally]:
        return [entity_f1(*self._rows)]

    def predictions(self) -> list[list[str]]:
        return self._rows[1]


class Cosine(Metric):
    def __init__(self) -> None:
        self._cosines = RowBuffer()

    def update(self, expected: Outputs, actual: Outputs) -> None:
        name = next((name for name in (EMBEDDING, "last_hidden_state") if name in expected), next(iter(expected)))
        if len(want := _pooled(expected, name)):
            self._add(want, _pooled(actual, name))

    def _add(self, want: Tensor, got: Tensor) -> None:
        cosines = F.cosine_similarity(want.double(), got.double()).nan_to_num().clamp(max=1)
        self._cosines.add(cosines.where((want != got).any(dim=1), 1.0))
        self.count += len(want)

    def agreement(self) -> Agreement | None:
        lowest = float(self._cosines.read().min())
        return Agreement("lowest cosine of embeddings", lowest, f"cosine of embeddings {lowest:.6f} or more")

    def tallies(self) -> list[Tally]:
        return [mean("mean cosine", self._cosines.read().tolist(), max_drop=0.01)]


class Retrieval(Cosine):
    """Each of the inputs in `rows` also looks for its nearest neighbours among the others there."""

    def __init__(self, rows: np.ndarray) -> None:
        super().__init__()
        self._rows, self._kept = rows, (RowBuffer(), RowBuffer())

    def _add(self, want: Tensor, got: Tensor) -> None:
        is_kept = torch.from_numpy(np.isin(self.count + np.arange(len(want)), self._rows))
        for buffer, embeddings in zip(self._kept, (want, got), strict=True):
            buffer.add(embeddings[is_kept])
        super()._add(want, got)

    def _embeddings(self) -> list[Tensor]:
        """The original's and the variant's."""
        is_empty = not np.searchsorted(self._rows, self.count)
        return [torch.empty(0, 1) if is_empty else buffer.read() for buffer in self._kept]

    def ranking(self) -> Agreement | None:
        return same_top_results(searches) if (searches := _neighbours(MOST_QUERIES, *self._embeddings())) else None

    def tallies(self) -> list[Tally]:
        return [*neighbour_overlap(*self._embeddings()), *super().tallies()]

    def predictions(self) -> np.ndarray:
        return F.normalize(self._kept[1].read()).numpy()


class Ranking(Metric):
    """Of a reranker's scores. Only the inputs that share a query compete; if none do, all are one search."""

    def __init__(self, queries: Sequence[str]) -> None:
        self._queries, self._scores = queries, (RowBuffer(), RowBuffer())

    def update(self, expected: Outputs, actual: Outputs) -> None:
        self.add(expected["logits"].values[:, 0], actual["logits"].values[:, 0])

    def add(self, want: Tensor, got: Tensor) -> None:
        for buffer, scores in zip(self._scores, (want, got), strict=True):
            buffer.add(scores)
        self.count += len(want)

    def _searches(self) -> list[tuple[Tensor, Tensor]]:
        if self.count < 2:
            return []
        want, got = (buffer.read() for buffer in self._scores)
        return [(want[rows], got[rows]) for rows in by_query(self._queries[: self.count])] or [(want, got)]

    def agreement(self) -> Agreement | None:
        if not (searches := self._searches()):
            return None
        kept = round(sum(sum(_in_order(want, got)) for want, got in searches) / 2)
        pairs = sum(math.comb(len(want), 2) for want, _ in searches)
        return Agreement("same ranking", kept / pairs, f"same order in {kept:,} of {pairs:,} pairs")

    def ranking(self) -> Agreement | None:
        return same_top_results(searches) if (searches := self._searches()) else None

    def tallies(self) -> list[Tally]:
        """The overlap is averaged over the top 1, the top 2 and so on, so the first results count most."""
        if not (searches := self._searches()):
            return []
        if not by_query(self._queries[: self.count]):
            return [mean("same ranking", [kept / (self.count - 1) for kept in _in_order(*searches[0])])]
        overlaps = [
            np.mean([_overlap(want, got, top) for top in range(1, min(TOP + 1, len(want)))]) for want, got in searches
        ]
        return [mean("same top results", overlaps, unit="queries")]

    def predictions(self) -> np.ndarray:
        return self._scores[1].read().numpy()


def neighbour_overlap(want: Tensor, got: Tensor) -> list[Tally]:
    """Whether each input has the same nearest neighbours by two sets of embeddings, which may differ in their width.

    Among few others, the top is the nearer half: the top 10 of 10 would always be the same.
    """
    if not (searches := _neighbours(MOST_NEIGHBOURS, want, got)):
        return []
    top = min(TOP, len(searches[0][0]) // 2)
    overlaps = [_overlap(*search, top) for search in searches]
    return [mean(f"top-{top} overlap", overlaps, max_drop=0.1, most=MOST_NEIGHBOURS)]


def _neighbours(most: int, want: Tensor, got: Tensor) -> list[tuple[Tensor, Tensor]]:
    """For up to so many inputs, their cosines to the others by each set of embeddings."""
    if len(want) < 3:
        return []
    want, got, rows = F.normalize(want), F.normalize(got), torch.arange(len(want))
    return [((want @ want[i])[rows != i], (got @ got[i])[rows != i]) for i in rows[:: math.ceil(len(rows) / most)]]


def by_query(queries: Sequence[str]) -> list[list[int]]:
    """The rows of each query that has several."""
    found = defaultdict(list)
    for row, query in enumerate(queries):
        found[query].append(row)
    return [rows for rows in found.values() if rows[1:]]


def same_top_results(searches: Sequence[tuple[Tensor, Tensor]]) -> Agreement:
    """Each search has the original's scores and the variant's."""
    kept = 0
    for want, got in searches:
        count = min(TOP, len(want))
        gaps = want.topk(count).values - want[got.topk(count).indices]
        kept += bool(got.isfinite().all() and (gaps.abs() <= TIE * want.abs().max()).all())
    top, total = min(TOP, max(len(want) for want, _ in searches)), len(searches)
    return Agreement("same top results", kept / total, f"top {top} in the same order in {kept:,} of {total:,} searches")


def _overlap(want: Tensor, got: Tensor, top: int) -> float:
    """The share of the variant's top results that are among the original's. In a tie, the worse one counts."""
    expected, actual = want.numpy(), got.nan_to_num().numpy()
    last = np.partition(expected, -top)[-top] - TIE * np.abs(expected).max()
    chosen = np.flatnonzero(actual >= np.partition(actual, -top)[-top])
    return float(np.mean(expected[chosen[np.lexsort((expected[chosen], -actual[chosen]))[:top]]] >= last))


def _in_order(want: Tensor, got: Tensor) -> list[int]:
    """For each document, how many others stay on their side of it."""
    expected, actual, tie = want.numpy(), got.numpy(), TIE * float(want.abs().max())
    return [
        int((((expected - a) * (actual - b) > 0) | (np.abs(expected - a) <= tie)).sum()) - 1
        for a, b in zip(expected, actual, strict=True)
    ]


def _pooled(outputs: Outputs, name: str) -> Tensor:
    """(rows, width): the sum of each row's vectors, which points as their mean does."""
    found = outputs[name]
    sums = found.values.new_zeros(found.shape[0], found.values.shape[1]).index_add_(0, found.rows, found.values)
    return sums[found.rows.unique()]
