"""What should fail a CI job: a run that is worse than a saved one, or that did less than was asked."""

from collections.abc import Iterator
from typing import NamedTuple

from workbench.errors import BadArgument
from workbench.records import Comparison, Result
from workbench.report.phrases import STARVED
from workbench.units import percent

MAX_SLOWDOWN = 0.2
_RANKS = {"match": 0, "close": 1, "unsupported": 2, "mismatch": 3, "failed": 3}
# What is said of the parts of a fingerprint whose values would mean nothing to a reader.
_DIGESTS = {"model": "its model differs", "inputs": "its inputs differ", "labels": "its labels differ"}


class Line(NamedTuple):
    fails: bool
    text: str


def check_comparable(saved: Comparison, name: str) -> None:
    if not saved.fingerprint:
        raise BadArgument(
            f"{name} has no fingerprint of its model and inputs, as it is from an older version. Save it anew."
        )
    if not saved.complete:
        raise BadArgument(f"{name} is of a run that was stopped early. Save a whole one.")


def check_same_work(saved: Comparison, report: Comparison, name: str) -> None:
    before, now = saved.fingerprint or {}, report.fingerprint or {}
    differing = [part for part in now if before.get(part) != now[part]]
    found = [_DIGESTS.get(x) or f"its {x} is {before.get(x)}, and this run's is {now[x]}" for x in differing]
    if found:
        advice = "Repeat that run, or save this one to compare with."
        raise BadArgument(f"{name} measured other work: {'; '.join(found)}. {advice}")


def against(saved: Comparison, report: Comparison, max_slowdown: float) -> list[Line]:
    """Only what is surely worse fails. Speed is the speed-up over each run's own original, never a time."""
    lines = []
    for before in saved.results[1:]:
        if before.name not in report:
            lines.append(Line(False, f"{before.name} was not run this time."))
            continue
        now = report[before.name]
        found = [*_parity(before, now), *_speed(before, now, max_slowdown, saved.starved or report.starved)]
        lines += [Line(fails, f"{now.name} {text}.") for fails, text in found or [Line(False, "is no worse")]]
    lines += [Line(False, f"{now.name} is not in the saved run.") for now in report if now.name not in saved]
    if saved.hardware != report.hardware:
        lines.append(Line(False, f"The saved run was on {saved.hardware}, and speed-ups depend on the hardware."))
    return lines


def strictly(report: Comparison) -> list[Line]:
    """The original is left out, since its missing a budget is the very reason to try variants."""
    lines = []
    for result in report.results[1:] or report.results:
        found = {
            "is unsupported": result.status == "unsupported",
            "fell back to the original": result.detoured,
            "misses the budget": result.timing.budget and result.timing.budget.answer == "misses",
        }
        lines += [Line(True, f"{result.name} {what}.") for what, holds in found.items() if holds]
    return lines


def _parity(before: Result, now: Result) -> Iterator[Line]:
    if _RANKS[now.status] > _RANKS[before.status]:
        yield Line(True, f"went from {before.status} to {now.status}")
    if now.detoured and not before.detoured:
        yield Line(True, "now falls back to the original")
    if before.quality and now.quality and now.quality.interval[0] > max(before.quality.drop, 0) + 1e-6:
        loss = f"{percent(now.quality.drop)} in {now.quality.metric}"
        yield Line(True, f"loses {loss}, where it lost {percent(before.quality.drop)}")


def _speed(before: Result, now: Result, max_slowdown: float, starved: bool) -> Iterator[Line]:
    if not (before.timing.speedup and now.timing.speedup and now.timing.speedup_interval and before.kept_parity):
        return
    least = before.timing.speedup / (1 + max_slowdown)
    low, high = now.timing.speedup_interval
    change = f"from {before.timing.speedup:.2f}× to {now.timing.speedup:.2f}× ({low:.2f}–{high:.2f}×)"
    if starved:
        yield Line(False, f"has a speed that cannot be judged, as {STARVED} in one of the runs")
    elif now.timing.speedup_interval[1] < least:
        yield Line(True, f"slowed {change}, under the {least:.2f}× allowed")
    elif now.timing.speedup < least:
        yield Line(False, f"went {change}, which is too unsure to hold against the {least:.2f}× allowed")
