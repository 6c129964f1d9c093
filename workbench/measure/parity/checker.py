"""What every checker offers, and what it finds."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from torch import Tensor

from workbench.data.batches import Workload
from workbench.errors import BadArgument, Unsupported, explain
from workbench.models.loading import Subject
from workbench.records import Generated, Parity, Recording, Status
from workbench.tasks.base import Rows
from workbench.tasks.tallies import Tally

Run: TypeAlias = Callable[[Any], Any]  # from a batch to its outputs


class Calls(NamedTuple):
    """The ways in which a checker may call a variant."""

    run: Run  # what is timed, and what the status is judged on
    generate: Callable[..., Any] | None = None  # a generator's `run`, with changes to its settings by name
    hidden_states: Callable[[Any], Sequence[Tensor] | None] | None = None  # after the embeddings, then each layer
    lossy: bool = False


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
class Fault:
    """Something that no rounding would do, and that a task's metric may be too coarse or too lucky to see."""

    rule: str
    reason: str
    excess: float = math.inf  # how many times its threshold it is
    share: float = 0.0  # of the inputs, where it strikes only some

    def least_limit(self, usual: float) -> float:
        """The `max_drop` that excuses it, where the default is `usual`. Such a model computes something else."""
        return max(usual * self.excess, usual + self.share)


@dataclass(frozen=True)
class Finding:
    """The status is by the strict rule. A lossy variant's follows from its predictions and its faults."""

    status: Status
    reason: str
    parity: Parity = field(default_factory=Parity)
    faults: Sequence[Fault] = ()
    worst_error: float = 0.0  # on the input where it is largest, in the checker's own unit
    typical_error: float = 0.0
    predictions: Predictions = field(default_factory=Predictions)
    generated: Generated | None = None
    new_tokens: Sequence[int] = ()  # in each batch
    recordings: tuple[Recording, ...] = ()

    @classmethod
    def of_broken_output(cls, reason: str) -> "Finding":
        return cls("mismatch", f"{reason}.", faults=[Fault("broken output", reason)])

    @property
    def is_broken(self) -> bool:
        """Whether it has a fault that no limit excuses."""
        return any(fault.excess == math.inf for fault in self.faults)


class Check(NamedTuple):
    """One variant's check, which may still have batches to take."""

    finding: Callable[[], Finding]  # on the batches so far
    update: Callable[[int], None] = lambda index: None


class Checker(ABC):
    """Holds variants to the original, on fixed batches. It runs the original when it is made.

    Where the original's outputs are too large to keep, the later batches are `streamed`. For each of those in turn,
    call `load`, and then every check's `update`.
    """

    streamed = range(0)
    notes: Sequence[str] = ()
    _stable_dtype: str | None = None

    @property
    @abstractmethod
    def own(self) -> Finding:
        """The original's own predictions, and what it generated."""

    @property
    def stable_dtype(self) -> str | None:
        """A dtype to use, if the original has turned out too unstable in the run's own to judge by."""
        return self._stable_dtype

    @abstractmethod
    def start(self, calls: Calls) -> Check:
        """Compare a variant on all but the streamed batches."""

    def load(self, index: int) -> None:  # noqa: B027
        """Run the original on a streamed batch."""

    def check(self, run: Run, **others: Any) -> Finding:
        """All the steps, for one variant alone. `others` are further fields of `Calls`."""
        check = self.start(Calls(run, **others))
        for index in self.streamed:
            check.update(index)
        return check.finding()


def rows_of(subject: Subject, workload: Workload) -> Rows:
    """What the task's metric may know of this run."""
    distinct = workload.without_repeats()
    count, has_labels = len(distinct.display_names), workload.labels is not None
    return Rows(subject.name, subject.model.config, subject.tokenizer, count, distinct.texts, has_labels)


@contextmanager
def unless_declined(skipped: dict[str, str] | None = None, what: str = "") -> Iterator[None]:
    """Around a call with an argument that a variant need not take. Any other error is the variant's failure.

    If it declines, `skipped[what]` gets a sentence that says so, for its result.
    """
    try:
        yield
    except (TypeError, NotImplementedError, BadArgument, Unsupported) as error:
        if isinstance(error, TypeError) and "unexpected keyword argument" not in str(error):
            raise
        if skipped is not None:
            skipped.setdefault(what, f"{what}, since it refused that call ({explain(error).rstrip('.')}).")
