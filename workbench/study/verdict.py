"""A report's findings in words."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from workbench.study.report import Report, Result

NO_DIFFERENCE = "no measurable difference"


def direction(result: "Result") -> int | None:
    """1 if surely faster than the baseline, -1 if surely slower, 0 if the interval holds 1, None with no interval."""
    if result.speedup_interval is None:
        return None
    low, high = result.speedup_interval
    return 1 if low > 1 else -1 if high < 1 else 0


def speed(result: "Result") -> str:
    if result.speedup is None:
        return ""
    if result.speedup_interval is None:
        return f"about {result.speedup:.2f}×"
    low, high = result.speedup_interval
    if direction(result) == 0:
        return f"{NO_DIFFERENCE} ({low:.2f}–{high:.2f}×)"
    return f"{result.speedup:.2f}× ({low:.2f}–{high:.2f}×)"


def sentence(report: "Report") -> str:
    variants = report.results[1:]
    kept = [result for result in variants if result.kept_parity]
    timed = [result for result in kept if direction(result) is not None]
    faster = [result for result in timed if direction(result) == 1]
    where = "on this CPU" if report.device == "cpu" else f"on this {report.hardware}"

    if faster:
        best = max(faster, key=lambda result: result.speedup or 0)
        same = "keeps parity" if best.status == "match" else "stays close to the original, though not identical"
        clauses = [f"{best.name} runs at {speed(best)} the speed of transformers {where} and {same}"]
        clauses += _sorting(report, best)
    elif timed:
        level, slower = ([result for result in timed if direction(result) == way] for way in (0, -1))
        clauses = [f"{_names(level, 'makes', 'make')} {NO_DIFFERENCE} {where}"] if level else []
        clauses += [f"{_names(slower, 'is', 'are')} slower than transformers {where}"] if slower else []
    elif kept:
        clauses = [f"{_names(kept, 'keeps', 'keep')} parity, with too few timing rounds to tell the speed"]
    else:
        clauses = []

    if wrong := [result for result in variants if result.status == "mismatch"]:
        clauses.append(f"{_names(wrong, 'does', 'do')} not give the original's answers")
    if failed := [result for result in variants if result.status == "failed"]:
        clauses.append(_names(failed, "failed", "failed"))
    if not clauses:
        clauses = [
            f"{_names(list(variants), 'does', 'do')} not support this model" if variants else "only the baseline ran"
        ]
    return f"{'' if report.complete else 'So far, '}{'; '.join(clauses)}."


def _sorting(report: "Report", best: "Result") -> list[str]:
    """Say so if sorting alone saves over half the time that the winner saves."""
    alone = report.sorted_baseline
    if not (alone and alone.speedup and best.speedup and direction(alone) == 1):
        return []
    share = (1 - 1 / alone.speedup) / (1 - 1 / best.speedup)
    gain = "all" if share >= 1 else "most"
    return (
        [f"sorting the inputs by length alone gives {alone.speedup:.2f}×, {gain} of that gain"] if share > 0.5 else []
    )


def _names(results: list["Result"], one: str, many: str) -> str:
    *others, last = (result.name for result in results)
    return f"{', '.join(others)} and {last} {many}" if others else f"{last} {one}"
