"""What a parity check finds, as plain data. A number that is NaN or infinite is stored as None."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

Status: TypeAlias = Literal["match", "close", "mismatch", "unsupported", "failed"]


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
