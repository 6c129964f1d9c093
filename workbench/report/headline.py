"""A run's answer in one line, above its verdict."""

from collections import Counter

from workbench.capacity_records import CapacityRun
from workbench.records import BASELINE, Comparison, Result, Sweep, direction, title_of
from workbench.report import budget_words, capacity_words
from workbench.report.components import ComponentRun
from workbench.report.phrases import STARVED, Headline, times
from workbench.units import counted


def headline(run: Comparison | Sweep | CapacityRun | ComponentRun) -> Headline:
    if isinstance(run, ComponentRun):
        return run.summary()[0]
    if isinstance(run, CapacityRun):
        text = capacity_words.headline(run)
        if run.complete:
            return Headline(text, "bad" if not run.requests_per_s else "plain" if run.others_share else "good")
        return Headline(f"{'Stopped' if run.stopped else 'So far'}: {text[0].lower()}{text[1:]}")
    text, tone = _of_sweep(run) if isinstance(run, Sweep) else _of_report(run)
    if run.chance:
        text = f"{text}; the labels were not used, as the original is not shown to beat chance on them"
        tone = "plain" if tone == "good" else tone
    if run.complete:
        return Headline(text, tone)
    progress = f" at {len(run)} of {len(run.planned)} points" if isinstance(run, Sweep) else ""
    if not any(text.startswith(title_of(name)) for name in run.variants):  # a name keeps its case
        text = text[0].lower() + text[1:]
    return Headline(f"{'Stopped' if run.stopped else 'So far'}{progress}: {text}")


def _of_report(report: Comparison) -> Headline:
    variants = report.results[1:]
    kept = [result for result in variants if result.kept_parity]
    if report.starved:
        return Headline(f"No winner: {STARVED}", "bad")
    if budget := budget_words.missed(report):
        who = f"{_as_fast(report, report.winner)}, but" if report.winner else "No variant wins, and the original"
        return Headline(f"{who} {budget_words.miss(report, budget)}", "bad")
    if report.objective and report.stopped:
        return Headline("Nothing was chosen")
    if best := report.winner:
        text = f"{_as_fast(report, best)}{_if_sorted(best)}, {_answers(best)}"
        if budget_words.is_unsure(report):
            return Headline(f"{text}, but is not shown to meet the budget")
        return Headline(text, "good")
    if not report.complete and all(direction(result) is None for result in variants):
        return Headline("Too few timing rounds to tell")
    if faster := [result for result in variants if direction(result) == 1]:
        if unproved := [result for result in faster if result.is_unproved and report.allows(result)]:
            best = max(unproved, key=lambda result: result.timing.speedup or 0)
            return Headline(f"{_as_fast(report, best)}, but too few inputs show its quality")
        is_barred = any(result.kept_parity for result in faster)
        return Headline("Nothing lossless is faster" if is_barred else "What is faster changes the answers too much")
    if kept or report.objective:
        return Headline("Nothing is measurably faster")
    if any(result.status == "mismatch" for result in variants):
        return Headline("No variant keeps the original's answers", "bad")
    return Headline("No variant could run", "bad") if variants else Headline("Only the original ran")


def _as_fast(report: Comparison, result: Result) -> str:
    original = report.entry_of(BASELINE).label if report.models else "the original"
    return f"{result.title} is {times(result.timing.speedup or 1)} as fast as {original}"


def _if_sorted(best: Result) -> str:
    """A gain over padded batches alone would promise a bulk job too much."""
    if not ((bulk := best.timing.bulk) and bulk.interval):
        return ""
    return f" ({times(bulk.speedup) if bulk.interval[0] > 1 else 'no sure gain'} if both sort by length)"


def _answers(best: Result) -> str:
    if best.lossy and best.quality:
        return "within the quality limit"
    return f"with {'nearly ' * (best.status != 'match')}the same answers"


def _of_sweep(curves: Sweep) -> Headline:
    if not curves.points:
        return Headline("No point was measured")
    faulty = {result.name for point in curves for result in point.results[1:] if not result.kept_parity}
    wins = Counter(point.winner for point in curves if point.winner not in (None, BASELINE))
    if not wins:
        if not any(point.winner and point.results[1:] for point in curves):
            return Headline("No point has a ranking", "bad")
        return Headline("Nothing that is shown to keep the answers is measurably faster")
    ((name, count),) = wins.most_common(1)
    gains = [point[name].timing.speedup or 1 for point in curves if name and point.winner == name]
    span = " to ".join(dict.fromkeys(map(times, (min(gains), max(gains)))))
    where = f"{count} of {counted(len(curves), 'point') if curves.complete else 'them'}"
    if name in faulty:
        return Headline(f"{name} wins at {where}, but is wrong or fails at others", "bad")
    return Headline(f"{name} wins at {where}, {span} as fast as the original", "good")
