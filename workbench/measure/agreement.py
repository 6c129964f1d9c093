"""Each task's own measure of whether two models answer alike."""

import torch
import torch.nn.functional as F
from torch import Tensor

from workbench.measure.differences import Outputs, Vectors
from workbench.measure.findings import Agreement
from workbench.models import tasks

# The least agreement at which a lossy precision is still called close.
LOSSY_FLOOR = 0.95
LOSSY_COSINE_FLOOR = 0.99
COSINE = "lowest cosine of embeddings"


def answers(task: tasks.Task, outputs: Outputs) -> Tensor | None:
    """What a user would take from the outputs: labels, spans, scores or embeddings, one a row."""
    if task is tasks.ANSWER:
        return torch.stack([_best_token(outputs[name]) for name in ("start_logits", "end_logits")], dim=1)
    if task is tasks.RANK:
        return outputs["logits"].values[:, 0]
    if task in (tasks.CLASSIFY, tasks.TAG, tasks.FILL_MASK):
        return outputs["logits"].values.argmax(dim=1, keepdim=True)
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
        cosine = min(1.0, float(F.cosine_similarity(expected.double(), actual.double()).nan_to_num().min()))
        return Agreement(COSINE, cosine, f"cosine of embeddings {cosine:.6f} or more")
    measure = {tasks.ANSWER: "same span", tasks.FILL_MASK: "same top word"}.get(task, "same label")
    unit = "tokens" if task in (tasks.TAG, tasks.FILL_MASK) else "inputs"
    same = int((expected == actual).all(dim=1).sum())
    return Agreement(measure, same / len(expected), f"{measure} on {same:,} of {len(expected):,} {unit}")


def lossy_floor(found: Agreement) -> float:
    return LOSSY_COSINE_FLOOR if found.measure == COSINE else LOSSY_FLOOR


def _best_token(logits: Vectors) -> Tensor:
    rows = logits.values[:, 0].split(logits.rows.unique_consecutive(return_counts=True)[1].tolist())
    return torch.tensor([int(row.argmax()) for row in rows], dtype=torch.long)
