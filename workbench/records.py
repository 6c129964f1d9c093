"""What a run finds, as plain data. A number that is NaN or infinite is stored as None."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from workbench.stats import limit_to_be_sure, speedup

Status: TypeAlias = Literal["match", "close", "mismatch", "unsupported", "failed"]
Shape: TypeAlias = tuple[int, int | None, float | None]  # of a point in a sweep
BudgetAnswer: TypeAlias = Literal["meets", "misses", "too few samples"]
BASELINE, SORTED_BASELINE = "baseline", "sorted baseline"  # the keys of the original's results
BUILT_IN_SAMPLE = "the built-in sample"  # the source of the inputs, where a user gave none
AXES = ("batch_size", "length", "padding")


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
class Move:
    """A search result that changed its place. Ranks count from 1."""

    row: int
    label: str
    expected: int
    actual: int


@dataclass(frozen=True)
class ChangedSearch:
    query: str  # empty where a reranker's pairs share none, and all compete
    top: int  # the moves are those within, into or out of so many best results
    moves: tuple[Move, ...]


@dataclass(frozen=True)
class Entity:
    kind: str
    start: int  # in characters
    end: int


@dataclass(frozen=True)
class TaggedText:
    """The entities that the original and the variant find in one input, or in a part of a long one."""

    row: int
    text: str
    expected: tuple[Entity, ...]
    actual: tuple[Entity, ...]

    @property
    def same(self) -> bool:
        return self.expected == self.actual


@dataclass(frozen=True)
class Divergence:
    """Where two generated sequences part. Margins are log-probabilities under the original model."""

    step: int  # of the first generated token that differs, from 0
    expected_token: int | None  # None past the end
    actual_token: int | None
    token_margin: float | None  # between those two tokens
    search_margin: float | None  # between the two whole sequences' scores; for one beam, the same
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
    kept_in_float: tuple[tuple[str, ...], ...] = ()  # for int8, the names of such matmuls in each layer
    int8_errors: tuple[dict[str, float], ...] = ()  # in each layer, what rounding each matmul alone adds to the output
    searches: tuple[ChangedSearch, ...] = ()  # of an embedder or a reranker, the most changed first
    entities: tuple[TaggedText, ...] = ()  # of a token classifier, the changed first
    skipped: tuple[str, ...] = ()  # a sentence on each further check that the variant would not take

    @property
    def heat_maps(self) -> tuple[HeatMap, ...]:
        return (self.heat_map, *self.later_heat_maps) if self.heat_map else ()


@dataclass(frozen=True)
class Quality:
    """In the task's own metric, on a scale of 0 to 1: against a user's labels, or else against the original."""

    metric: str
    value: float
    baseline: float  # the original's
    drop: float  # above 0 where the variant is worse, so for an error rate it is the rise
    interval: tuple[float, float]  # of the drop, at 95%
    count: int  # of the units that it rests on
    unit: str = "inputs"
    labelled: bool = False
    max_drop: float | None = None  # the limit, where one decided the status
    needed: int | None = None  # if `count` cannot tell which side of that it is on, how many could; `count` if none
    others: tuple["Quality", ...] = ()  # the task's further metrics, which decide nothing

    @property
    def is_within(self) -> bool:
        """A drop that equals the limit is, however the two were rounded."""
        return self.max_drop is None or self.drop <= self.max_drop + 1e-9

    @property
    def at_worst(self) -> float:
        """The largest drop that these inputs cannot rule out."""
        return limit_to_be_sure(self.count, self.interval)

    @property
    def lower_is_better(self) -> bool:
        return "error rate" in self.metric


@dataclass(frozen=True)
class Chance:
    """The original does no better on a user's labels than answers that ignore the inputs would."""

    metric: str
    value: float  # the original's
    by_chance: float


@dataclass(frozen=True)
class Generated:
    sequences: int
    new_tokens: int  # in all of them, end tokens included
    empty: int
    cut_off: int  # by the length limit


@dataclass(frozen=True)
class Segment:
    """A stretch of speech, in seconds from the start of its recording."""

    start: float
    end: float
    text: str


@dataclass(frozen=True)
class Recording:
    label: str
    seconds: float
    segments: tuple[Segment, ...]


@dataclass(frozen=True)
class Bulk:
    """A variant against the original, with both on the same inputs sorted by length."""

    speedup: float
    interval: tuple[float, float] | None
    latency_ms: float | None = None  # the variant's, for one sorted batch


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
    product_share: float  # of matmuls and convolutions
    peak_bytes: int | None


@dataclass(frozen=True)
class ExportedFile:
    size_bytes: int
    inputs: dict[str, str]  # each one's type and shape
    snippet: str  # Python that exports it again and runs it


@dataclass(frozen=True)
class Timing:
    """Times are for one batch. The speed-up is None until a round has been timed."""

    speedup: float | None = None
    speedup_interval: tuple[float, float] | None = None
    latency_ms: float | None = None
    latency_interval_ms: tuple[float, float] | None = None
    device_ms: float | None = None  # between CUDA events
    rounds_ms: tuple[float, ...] = ()
    p50_ms: float | None = None  # over single calls
    p95_ms: float | None = None
    throughput: float | None = None  # inputs a second
    tokens_per_s: float | None = None  # new ones, over all the rows of a batch
    first_token_ms: float | None = None  # until every row of a batch has its first
    bulk: Bulk | None = None
    budget: Budget | None = None


@dataclass(frozen=True)
class Costs:
    """What a variant costs once, what it holds, and where a call's time goes."""

    conversion_s: float | None = None
    first_call_ms: float | None = None
    file: ExportedFile | None = None
    peak_bytes: int | None = None  # that one call takes, beyond the weights
    operators: tuple[Operator, ...] = ()
    product_share: float | None = None  # of the time, in matmuls and convolutions


GROUP_OF = {each.name: group for group, kind in (("timing", Timing), ("costs", Costs)) for each in fields(kind)}


@dataclass(frozen=True)
class Entry:
    """Which model a result is of, and which of its variants."""

    model: str
    label: str  # the model's short name
    variant: str
    dtype: str = ""
    is_lossy: bool = False  # whether the variant gives up some of its own model's precision
    folder_bytes: int | None = None


@dataclass(frozen=True)
class Result:
    """One variant. The fields of `timing` and `costs` can be read from it directly, as in `result.speedup`."""

    name: str
    status: Status
    reason: str
    ran: str = ""  # what really ran: kernels, provider, layers
    detoured: bool = False  # whether a conversion fell back to the original on any batch; `ran` says why
    code: str = ""  # Python that applies it
    parity: Parity = field(default_factory=Parity)
    quality: Quality | None = None
    lossy: bool = False  # whether its quality decided its status
    generated: Generated | None = None
    recordings: tuple[Recording, ...] = ()  # where Whisper took them whole
    timing: Timing = Timing()
    costs: Costs = Costs()
    entry: Entry | None = None  # in a run on several models

    if not TYPE_CHECKING:  # so that our own code names the group, and is checked

        def __getattr__(self, name: str) -> Any:
            if name not in GROUP_OF:
                raise AttributeError(f"A result has no {name}.")
            return getattr(getattr(self, GROUP_OF[name]), name)

    def updated(self, **changes: Any) -> "Result":
        """A copy with these fields, whichever group each is in."""
        found = grouped(changes)
        groups = {group: replace(getattr(self, group), **found[group]) for group in found.keys() & GROUP_OF.values()}
        return replace(self, **found | groups)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle of version 0.1.0 has no groups, and may have a `score`."""
        if "timing" not in state:
            if score := state.pop("score", None):
                state["quality"] = with_score(state.get("quality"), **vars(score))
            state = vars(Result("", "match", "").updated(**state))
        vars(self).update(state)

    @property
    def title(self) -> str:
        return title_of(self.name)

    @property
    def kept_parity(self) -> bool:
        return self.status in ("match", "close")

    @property
    def is_unproved(self) -> bool:
        """Whether it is lossy and passed, on too few inputs to show that it is within the limit. It cannot win then."""
        return self.kept_parity and bool(self.quality and self.quality.needed)


@dataclass(frozen=True)
class InputSummary:
    source: str
    count: int
    batches: int
    batch_size: int
    padding: float | None  # the share of positions
    truncated: int
    given: int | None = None  # where `count` is a sample of them
    sorted: bool = False  # whether they were batched by length


@dataclass(frozen=True)
class Objective:
    """What `optimize` was asked for."""

    goal: str
    max_drop: float | None  # None if the winner must be lossless
    lossy: tuple[str, ...] = ()  # the variants that give up precision, whether or not it showed


class _Results:
    """Indexing gives a result by its name or its title, and iterating gives them all, the original's first."""

    results: tuple[Result, ...]

    def __getitem__(self, name: str) -> Result:
        if found := ({result.title: result for result in self} | {result.name: result for result in self}).get(name):
            return found
        raise KeyError(f"No result is named {name!r}. There are: {', '.join(result.name for result in self)}.")

    def __iter__(self) -> Iterator[Result]:
        return iter(self.results)


@dataclass(frozen=True, repr=False)
class Comparison(_Results):
    """The data of a `Report`."""

    model: str
    task: str
    device: str
    dtype: str
    hardware: str
    versions: dict[str, str]
    created: str
    inputs: InputSummary
    generate: dict[str, Any] | None
    results: tuple[Result, ...]
    sorted_baseline: Result | None = None  # the original on batches sorted by length; only its time is taken
    notes: tuple[str, ...] = ()
    complete: bool = True  # False while the run goes on, and if it was stopped
    noisy: bool = False  # a note says how
    budget_ms: float | None = None
    code: str = ""  # Python that repeats the run
    starved: bool = False  # whether other processes held up a thread pool, which leaves no winner
    interleaved: bool = True  # False if the variants ran one at a time, and so share no rounds
    stable_dtype: str | None = None  # where the original is too unstable in `dtype` to judge by, one that is not
    fingerprint: dict[str, str] | None = None  # equal for two runs of the same work
    objective: Objective | None = None  # if `optimize` made it
    chance: Chance | None = None  # if so, the labels decide nothing
    stopped: bool = False
    models: tuple[str, ...] = ()  # where `optimize` chose among several. The first is `model`.

    def __contains__(self, name: object) -> bool:
        return any(name in (result.name, result.title) for result in self)

    @property
    def variants(self) -> list[str]:
        return [result.name for result in self.results[1:]]

    @property
    def winner(self) -> Result | None:
        """The fastest variant that passed its checks and is allowed, if any is surely faster than the original."""
        if self.starved or (self.objective and self.stopped):
            return None
        allowed = [result for result in self if self.allows(result)]
        best, first = fastest(allowed), self.entry_of(BASELINE).label
        own = fastest([x for x in allowed if x.entry and x.entry.label == first]) if self.models else None
        return own if own and best and not self.is_surely_slower(own, best) else best  # a tie keeps the user's model

    def is_surely_slower(self, result: Result, other: Result) -> bool:
        """Round by round where the two shared their rounds; else by whether the intervals of their speed-ups meet."""
        own, others = result.timing, other.timing
        if not self.interleaved:
            return (own.speedup_interval or (0, math.inf))[1] < (others.speedup_interval or (0, 0))[0]
        shared = min(len(own.rounds_ms), len(others.rounds_ms))
        paired = speedup(own.rounds_ms[:shared], others.rounds_ms[:shared])[1]
        return not paired or paired[0] > 1

    def entry_of(self, name: str) -> Entry:
        """Also in a run on one model, whose results have none."""
        if name in self and (entry := self[name].entry):
            return entry
        is_lossy = bool(self.objective and name in self.objective.lossy) or (name in self and self[name].lossy)
        return Entry(self.model, self.model, name, self.dtype, is_lossy)

    def allows(self, result: Result) -> bool:
        """`optimize` with no limit on quality takes no lossy variant, however good."""
        return not (self.objective and not self.objective.max_drop and result.name in self.objective.lossy)


@dataclass(frozen=True)
class Point(_Results):
    """`point["jagged"]` is that variant's result on one batch. Images and audio have no length or padding."""

    batch_size: int
    length: int | None
    padding: float | None  # as asked
    real_padding: float | None  # as near to that as whole tokens come
    results: tuple[Result, ...]
    noisy: bool = False
    starved: bool = False
    notes: tuple[str, ...] = ()

    @property
    def shape(self) -> Shape:
        return self.batch_size, self.length, self.padding

    @property
    def winner(self) -> str | None:
        """The fastest variant that passed its checks, did not fall back and surely beat the original.

        With no such variant, it is the original. It is None if the original failed, or the run was starved.
        """
        if self.starved or not self.results[0].kept_parity:
            return None
        best = fastest([result for result in self if not result.detoured])
        return best.name if best else BASELINE


@dataclass(frozen=True, repr=False)
class Sweep:
    """The data of `Curves`."""

    model: str
    dtype: str
    device: str
    hardware: str
    planned: tuple[Shape, ...]
    points: tuple[Point, ...]
    notes: tuple[str, ...]
    complete: bool
    failed: tuple[str, ...] = ()  # the variants that could not be built; a note says why
    created: str = ""
    source: str = ""  # of the inputs that its batches were cut from
    versions: dict[str, str] | None = None
    fingerprint: dict[str, str] | None = None
    stopped: bool = False
    judged: tuple[Result, ...] = ()  # each lossy variant on the inputs themselves, which decide its quality
    chance: Chance | None = None
    code: str = ""  # Python that repeats the run

    def __iter__(self) -> Iterator[Point]:
        return iter(self.points)

    def __len__(self) -> int:
        return len(self.points)

    @property
    def variants(self) -> list[str]:
        return list(dict.fromkeys(result.name for point in self for result in point.results[1:]))

    @property
    def noisy(self) -> bool:
        return any(point.noisy for point in self)

    @property
    def starved(self) -> bool:
        return any(point.starved for point in self)


def title_of(name: str) -> str:
    """What people read for a result's name. The model whose key is "baseline" is always called the original."""
    *model, variant = name.rsplit(" ", 1)
    return (
        "original, sorted"
        if name == SORTED_BASELINE
        else " ".join([*model, "original"])
        if variant == BASELINE
        else name
    )


def grouped(flat: dict[str, Any]) -> dict[str, Any]:
    """A result's fields, with those of each group in a dict under the group's name."""
    found: dict[str, Any] = {}
    for name, value in flat.items():
        (found.setdefault(GROUP_OF[name], {}) if name in GROUP_OF else found)[name] = value
    return found


def with_score(quality: Quality | None, measure: str, value: float, change: float) -> Quality:
    """Version 0.1.0 stored an accuracy or a word error rate apart, with no interval. This makes it a quality."""
    if quality and any(each.labelled and each.value == value for each in (quality, *quality.others)):
        return quality
    drop = (change if measure == "word error rate" else -change) + 0.0
    found = Quality(measure, value, value - change, drop, (drop, drop), count=0, labelled=True)
    return replace(quality, others=(*quality.others, found)) if quality else found


def direction(result: Result) -> int | None:
    """1 if surely faster than the original, -1 if surely slower, 0 if the interval holds 1, None with no interval."""
    if result.timing.speedup_interval is None:
        return None
    low, high = result.timing.speedup_interval
    return 1 if low > 1 else -1 if high < 1 else 0


def fastest(results: Sequence[Result]) -> Result | None:
    faster = [result for result in results if result.kept_parity and not result.is_unproved and direction(result) == 1]
    return max(faster, key=lambda result: result.timing.speedup or 0, default=None)
