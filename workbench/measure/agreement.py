"""Each task's own measure of whether two models answer alike."""

from collections import defaultdict
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from workbench.measure.differences import Outputs, Vectors
from workbench.measure.findings import Agreement
from workbench.models import tasks
from workbench.models.sentences import EMBEDDING

# The least agreement at which a lossy precision is still called close.
LOSSY_FLOOR = 0.95
LOSSY_COSINE_FLOOR = 0.99
TOP = 10
MOST_QUERIES = 256
_TIE = 2e-6  # relative: scores this near, as of two copies of a text, have no order in float32
COSINE = "lowest cosine of embeddings"
_LABELS = {
    **dict.fromkeys((tasks.CLASSIFY, tasks.CLASSIFY_AUDIO, tasks.CLASSIFY_IMAGE), ("same label", "inputs")),
    tasks.TAG: ("same label", "tokens"),
    tasks.FILL_MASK: ("same top word", "tokens"),
    tasks.SPELL: ("same letter", "frames"),
}


def answers(task: tasks.Task, outputs: Outputs) -> Tensor | None:
    """What a user would take from the outputs: labels, spans, scores or embeddings, one a row."""
    if task is tasks.ANSWER:
        return torch.stack([_best_token(outputs[name]) for name in ("start_logits", "end_logits")], dim=1)
    if task is tasks.RANK:
        return outputs["logits"].values[:, 0]
    if task in _LABELS:
        return outputs["logits"].values.argmax(dim=1, keepdim=True)
    if EMBEDDING in outputs:
        return outputs[EMBEDDING].values
    if (hidden := outputs.get("last_hidden_state")) is not None:  # sums point the same way as means
        sums = torch.zeros(hidden.shape[0], hidden.values.shape[1]).index_add_(0, hidden.rows, hidden.values)
        return sums[hidden.rows.unique()]
    return None


def agreement(task: tasks.Task, expected: Tensor, actual: Tensor) -> Agreement:
    if task is tasks.RANK:
        ranked = actual[expected.argsort(stable=True)]
        pairs = len(ranked) * (len(ranked) - 1) // 2
        kept = sum(int((ranked[i + 1 :] >= ranked[i]).sum()) for i in range(len(ranked)))
        return Agreement("same ranking", kept / pairs if pairs else 1.0, f"same order in {kept:,} of {pairs:,} pairs")
    if expected.is_floating_point():
        parts = zip(expected.split(256), actual.split(256), strict=True)  # in pieces, as float64 copies are large
        cosine = min(1.0, *(float(F.cosine_similarity(a.double(), b.double()).nan_to_num().min()) for a, b in parts))
        return Agreement(COSINE, cosine, f"cosine of embeddings {cosine:.6f} or more")
    measure, unit = _LABELS.get(task, ("same span", "inputs"))
    same = int((expected == actual).all(dim=1).sum())
    return Agreement(measure, same / len(expected), f"{measure} on {same:,} of {len(expected):,} {unit}")


def top_order(task: tasks.Task, expected: Tensor, actual: Tensor, queries: Sequence[str] | None) -> Agreement | None:
    """Whether each search gives its best results in the same order.

    A reranker's searches are its inputs that share a query; if none do, all inputs are one. An embedder's inputs each
    look for their nearest neighbours among the others.
    """
    if task not in (tasks.RANK, tasks.FEATURES) or len(expected) < (2 if task is tasks.RANK else 3):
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
