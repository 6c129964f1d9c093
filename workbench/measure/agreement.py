"""Each task's own measure of whether two models answer alike."""

import math
from collections import defaultdict
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from workbench.measure.differences import Outputs, Tape, Vectors
from workbench.measure.findings import Agreement
from workbench.models import tasks
from workbench.models.loading import Subject
from workbench.models.sentences import EMBEDDING

# The least agreement at which a lossy precision is still called close.
LOSSY_FLOOR = 0.95
LOSSY_COSINE_FLOOR = 0.99
TOP = 10
MOST_QUERIES, MOST_NEIGHBOURS = 256, 1000  # of an embedder's inputs, evenly spaced
_TIE = 2e-6  # relative: scores this near, as of two copies of a text, have no order in float32
COSINE = "lowest cosine of embeddings"
_LABELS = {
    **dict.fromkeys((tasks.CLASSIFY, tasks.CLASSIFY_AUDIO, tasks.CLASSIFY_IMAGE), ("same label", "inputs")),
    tasks.TAG: ("same label", "tokens"),
    tasks.FILL_MASK: ("same top word", "tokens"),
    tasks.SPELL: ("same letter", "frames"),
}


class Tally:
    """The task's own measure over `rows` inputs, added up batch by batch. Only scores and some embeddings are kept."""

    def __init__(self, subject: Subject, rows: int) -> None:
        task, self._multi_label = subject.task, tasks.is_multi_label(subject.model.config)
        self._task, self._step = task, math.ceil(rows / MOST_NEIGHBOURS) if task is tasks.FEATURES else 1
        self._count = self._same = 0
        self._cosine: float | None = None
        self._kept = Tape(), Tape()

    def add(self, expected: Outputs, actual: Outputs) -> None:
        want, got = (_answers(self._task, outputs, self._multi_label) for outputs in (expected, actual))
        if want is None or got is None or not len(want):
            return
        if self._task in (tasks.RANK, tasks.FEATURES):
            for tape, found in zip(self._kept, (want, got), strict=True):
                tape.add(found[-self._count % self._step :: self._step])
        if not want.is_floating_point():
            self._same += int((want == got).all(dim=1).sum())
        elif self._task is not tasks.RANK:
            lowest = float(F.cosine_similarity(want.double(), got.double()).nan_to_num().min())
            self._cosine = min(lowest, 1.0 if self._cosine is None else self._cosine)
        self._count += len(want)

    def agreement(self) -> Agreement | None:
        if not self._count:
            return None
        if self._task is tasks.RANK:
            return _same_ranking(*(tape.read() for tape in self._kept))
        if self._cosine is not None:
            return Agreement(COSINE, self._cosine, f"cosine of embeddings {self._cosine:.6f} or more")
        measure, unit = _LABELS.get(self._task, ("same span", "inputs"))
        return Agreement(measure, self._same / self._count, f"{measure} on {self._same:,} of {self._count:,} {unit}")

    def ranking(self, queries: Sequence[str] | None) -> Agreement | None:
        if not self._count or self._task not in (tasks.RANK, tasks.FEATURES):
            return None
        want, got = (tape.read() for tape in self._kept)
        return top_order(self._task, want, got, queries and queries[: self._count])


def _answers(task: tasks.Task, outputs: Outputs, multi_label: bool) -> Tensor | None:
    """What a user would take from the outputs: labels, spans, scores or embeddings, one a row."""
    if task is tasks.ANSWER:
        return torch.stack([_best_token(outputs[name]) for name in ("start_logits", "end_logits")], dim=1)
    if task is tasks.RANK:
        return outputs["logits"].values[:, 0]
    if task in _LABELS:
        logits = outputs["logits"].values
        return logits > 0 if multi_label else logits.argmax(dim=1, keepdim=True)
    if EMBEDDING in outputs:
        return outputs[EMBEDDING].values
    if (hidden := outputs.get("last_hidden_state")) is not None:  # sums point the same way as means
        sums = hidden.values.new_zeros(hidden.shape[0], hidden.values.shape[1]).index_add_(
            0, hidden.rows, hidden.values
        )
        return sums[hidden.rows.unique()]
    return None


def _same_ranking(expected: Tensor, actual: Tensor) -> Agreement | None:
    if len(expected) < 2:
        return None
    ranked = actual[expected.argsort(stable=True)]
    pairs = len(ranked) * (len(ranked) - 1) // 2
    kept = sum(int((ranked[i + 1 :] >= ranked[i]).sum()) for i in range(len(ranked)))
    return Agreement("same ranking", kept / pairs, f"same order in {kept:,} of {pairs:,} pairs")


def top_order(task: tasks.Task, expected: Tensor, actual: Tensor, queries: Sequence[str] | None) -> Agreement | None:
    """Whether each search gives its best results in the same order.

    A reranker's searches are its inputs that share a query; if none do, all inputs are one. An embedder's inputs each
    look for their nearest neighbours among the others.
    """
    if len(expected) < (2 if task is tasks.RANK else 3):
        return None
    if task is tasks.RANK:
        rivals = defaultdict(list)
        for row, query in enumerate(queries or ()):
            rivals[query].append(row)
        contests = [rows for rows in rivals.values() if rows[1:]] or [list(range(len(expected)))]
        searches = [(expected[rows], actual[rows]) for rows in contests]
    else:
        want, got, rows = F.normalize(expected), F.normalize(actual), torch.arange(len(expected))
        askers = rows[:: -(-len(rows) // MOST_QUERIES)]
        searches = [((want @ want[i])[rows != i], (got @ got[i])[rows != i]) for i in askers]

    kept = 0
    for want, got in searches:
        count = min(TOP, len(want))
        gaps = want.topk(count).values - want[got.topk(count).indices]
        kept += bool(got.isfinite().all() and (gaps.abs() <= _TIE * want.abs().max()).all())
    top, total = min(TOP, max(len(want) for want, _ in searches)), len(searches)
    return Agreement("same top results", kept / total, f"top {top} in the same order in {kept:,} of {total:,} searches")


def lossy_floor(found: Agreement) -> float:
    return LOSSY_COSINE_FLOOR if found.measure == COSINE else LOSSY_FLOOR


def _best_token(logits: Vectors) -> Tensor:
    rows = logits.values[:, 0].split(logits.rows.unique_consecutive(return_counts=True)[1].tolist())
    return torch.tensor([int(row.argmax()) for row in rows], dtype=torch.long)
