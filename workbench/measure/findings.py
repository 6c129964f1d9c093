"""What a parity check finds, as plain data. A number that is NaN or infinite is stored as None."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

Status: TypeAlias = Literal["match", "close", "mismatch", "unsupported", "failed"]
BudgetAnswer: TypeAlias = Literal["meets", "misses", "too few samples"]


@dataclass(frozen=True)
class Agreement:
    """The task's own measure of sameness, where 1 is full agreement."""

    measure: str
    value: float
    text: str


@dataclass(frozen=True)
class HeatMap:
    """One input's relative error at each token: after the embeddings, then after each layer."""

    row: int
    tokens: tuple[str, ...]
    errors: tuple[tuple[float | None, ...], ...]
    first: int = 0  # the place of the first of these tokens, where a long input is cut to those around its worst


@dataclass(frozen=True)
class WorstInput:
    row: int
    label: str
    error: float | None  # the largest relative error of its outputs


@dataclass(frozen=True)
class Change:
    """An input whose label, span or transcript is not the original's."""

    row: int
    label: str
    expected: str
    actual: str


@dataclass(frozen=True)
class Divergence:
    """Where two generated sequences part. Margins are log-probabilities under the original model."""

    step: int  # of the first generated token that differs, from 0
    expected_token: int | None  # None past the end
    actual_token: int | None
    token_margin: float | None  # between those two tokens
    search_margin: float | None  # by which the original's search preferred its own result; for one beam, the same
    is_tie: bool


@dataclass(frozen=True)
class TextPair:
    """What the original and the variant generated for one input."""

    label: str
    expected: str
    actual: str
    same: bool
    explanation: str = ""
    divergence: Divergence | None = None
    without_bans: str | None = None  # what the original writes when no words are banned


@dataclass(frozen=True)
class Parity:
    max_abs: float | None = None
    max_rel: float | None = None  # the largest relative L2 error of any token or pooled output
    tolerance: float | None = None
    agreement: Agreement | None = None
    layers: tuple[float | None, ...] | None = None  # the largest relative error after each transformer layer
    first_bad_layer: int | None = None
    heat_map: HeatMap | None = None
    texts: tuple[TextPair, ...] | None = None
    word_error_rate: float | None = None  # of the variant's texts against the original's
    ranking: Agreement | None = None  # of embedders and rerankers: whether the top results keep their order
    worst: tuple[WorstInput, ...] = ()  # worst first
    later_heat_maps: tuple[HeatMap, ...] = ()  # of the next worst inputs
    changed: tuple[Change, ...] = ()

    @property
    def heat_maps(self) -> tuple[HeatMap, ...]:
        return (self.heat_map, *self.later_heat_maps) if self.heat_map else ()


@dataclass(frozen=True)
class Score:
    """Against a user's labels."""

    measure: str
    value: float
    change: float  # from the baseline's


@dataclass(frozen=True)
class Budget:
    answer: BudgetAnswer
    p95_ms: float | None  # from raw inputs to outputs
    samples: int
    late: int  # how many of them passed the budget


@dataclass(frozen=True)
class Operator:
    name: str
    share: float  # of the time in all operators


@dataclass(frozen=True)
class Profile:
    operators: tuple[Operator, ...]
    product_share: float  # of matrix products and convolutions
    peak_bytes: int | None


@dataclass(frozen=True)
class ExportedFile:
    size_bytes: int
    inputs: dict[str, str]  # each one's type and shape
    snippet: str  # Python that exports it again and runs it


@dataclass(frozen=True)
class Finding:
    status: Status
    reason: str
    parity: Parity
    answers: list[str] | None = None  # for each input, in words
