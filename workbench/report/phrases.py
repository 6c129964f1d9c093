"""The phrases that the verdicts of all kinds of run share."""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from workbench import quality_words
from workbench.records import BASELINE, Chance, Result, direction
from workbench.units import limit_text, listed, percent

NO_DIFFERENCE = "no measurable difference"
IN_NOISE = "within the noise"
NOISY = "The run was noisy"
STARVED = "too few cores were free"  # other programs took them, or a container's CPU quota did. A note says which.
UNRELIABLE = f"No winner is named: {STARVED}, which makes the times unreliable"
NEXT = "Next, "  # starts the one sentence of a verdict that says what to do
RETRY = f"{NEXT}run it again when the machine is quiet, or now with fewer threads"


class Headline(NamedTuple):
    text: str
    tone: Literal["good", "plain", "bad"] = "plain"


def called(result: Result) -> str:
    """Its name within a sentence."""
    return "the original" if result.name == BASELINE else result.title


def as_sentence(text: str) -> str:
    """A variant's name keeps its case."""
    return f"{'T' + text[1:] if text.startswith('the ') else text}".removesuffix(".") + "."


def clause(results: Sequence[Result], one: str, many: str, rest: str = "") -> list[str]:
    """Their names, the verb for one or for many, and the rest. With no results there is nothing to say."""
    names = list(map(called, results))
    return [f"{listed(names)} {many if names[1:] else one} {rest}".rstrip()] if names else []


def times(speedup: float) -> str:
    return f"{speedup:.{2 if speedup < 1.5 else 1 if speedup < 19.95 else 0}f}×"


def speed(result: Result) -> str:
    if result.timing.speedup is None:
        return ""
    if result.timing.speedup_interval is None:
        return f"about {result.timing.speedup:.2f}×"
    return ratio(result.timing.speedup, *result.timing.speedup_interval)


def in_digits(median: float, low: float, high: float) -> tuple[str, str]:
    """A speed-up and its interval, rounded alike."""
    digits = 2 if median < 9.995 else 1
    return f"{median:.{digits}f}×", f"{low:.{digits}f}–{high:.{digits}f}×"


def ratio(median: float, low: float, high: float) -> str:
    value, span = in_digits(median, low, high)
    return f"{NO_DIFFERENCE if low <= 1 <= high else value} ({span})"


def as_fast(median: float | None, interval: tuple[float, float] | None) -> str:
    """What follows "it is"."""
    if not (median and interval):
        return f"about {times(median or 1)} as fast"
    value, span = in_digits(median, *interval)
    return f"{'not measurably faster' if interval[0] <= 1 <= interval[1] else f'{value} as fast'} (95% interval {span})"


def is_lower(result: Result, other: Result) -> bool:
    return 0 < (result.timing.latency_ms or 0) < (other.timing.latency_ms or 0)


def at_chance(chance: Chance | None) -> list[str]:
    if chance is None:
        return []
    return [
        f"The labels decide nothing: the original's {chance.metric} on them is {percent(chance.value)}, which is not "
        f"surely better than the {percent(chance.by_chance)} that guessing gets. They may be the wrong "
        "ones, or too few. Quality is judged against the original's answers instead."
    ]


def unproved(results: Iterable[Result]) -> list[str]:
    """For each of these that passed on too few inputs, why it cannot win and what would decide."""
    sentences = []
    for result in results:
        if result.is_unproved and (quality := result.quality):
            gain = f"is {times(result.timing.speedup or 1)} as fast, but it " * (direction(result) == 1)
            sentences.append(
                f"{result.title} {gain}cannot win, since it is not shown to be within the quality limit of "
                f"{limit_text(quality.max_drop)}. {quality_words.measured(quality)} {quality_words.doubt(quality)}"
            )
    return sentences
