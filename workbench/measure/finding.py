"""What checking one variant finds."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from workbench.errors import BadArgument, Unsupported, explain
from workbench.report.data import Generated, Parity, Recording, Status
from workbench.tasks.tallies import Tally


@dataclass(frozen=True)
class Predictions:
    """What a model's quality is measured from. An input that repeats an earlier one has no row here."""

    tallies: Sequence[Tally] = ()  # against the original, unless the task's metric is one of the answers
    answers: list[str] | None = None  # for each row, in words
    values: Any = None  # for each row: an embedding, a score or tags

    def of_rows(self, rows: list[int]) -> "Predictions":
        """The answers and values of these rows, in this order."""
        values = self.values
        if values is not None:
            values = values[rows] if isinstance(values, np.ndarray) else [values[row] for row in rows]
        return Predictions(answers=self.answers and [self.answers[row] for row in rows], values=values)


@dataclass(frozen=True)
class Damage:
    """What no rounding would do, which a task's metric may be too coarse or too lucky to see."""

    fault: str = ""  # that no limit excuses
    lost: float = 0.0  # the share of inputs whose outputs are not their own
    lost_reason: str = ""
    drift: float = 0.0  # the typical error, over the most that rounding explains
    drift_reason: str = ""
    worst: float = 0.0  # a size of the worst error, to hold a later check against
    typical: float = 0.0  # the median relative error, in the output where that is largest


@dataclass(frozen=True)
class Finding:
    """The status is by the strict rule. A lossy variant's follows from its predictions and its damage."""

    status: Status
    reason: str
    parity: Parity
    damage: Damage
    predictions: Predictions = field(default_factory=Predictions)
    generated: Generated | None = None
    new_tokens: Sequence[int] = ()  # in each batch
    recordings: tuple[Recording, ...] = ()

    @classmethod
    def of_fault(cls, fault: str) -> "Finding":
        return cls("mismatch", f"{fault}.", Parity(), Damage(fault))


@contextmanager
def unless_declined(skipped: dict[str, str] | None = None, what: str = "") -> Iterator[None]:
    """Around a call with an argument that a variant need not take. Any other error is the variant's failure.

    If it declines, `skipped[what]` gets a sentence that says so, for its result.
    """
    try:
        yield
    except (TypeError, NotImplementedError, BadArgument, Unsupported) as error:
        if skipped is not None:
            skipped.setdefault(what, f"{what}, since it refused that call ({explain(error).rstrip('.')}).")
