"""A sweep's findings in words."""

from collections import Counter

from workbench.records import BASELINE, Point, Result, Sweep
from workbench.report.phrases import NEXT, RETRY, STARVED, at_chance, is_lower, unproved
from workbench.units import counted


def findings(curves: Sweep) -> list[str]:
    total, wins = len(curves), Counter(point.winner for point in curves if not point.starved)
    if not total:
        return ["No point was measured"]
    results = [result for point in curves for result in point.results[1:]]
    failures, unbeaten = wins.pop(None, 0), wins.pop(BASELINE, 0)
    counts = Counter({f"{name} wins": count for name, count in wins.most_common()})
    counts["no variant is surely faster" if results else "only the original ran"] = unbeaten
    counts[f"{STARVED}, so the times are unreliable"] = sum(point.starved for point in curves)
    counts["the timing was noisy"] = sum(point.noisy and not point.starved for point in curves)
    counts["the original fails"] = failures
    counts.update(f"{r.name} fell back to the original" for r in results if r.detoured)
    faults = [
        f"{r.name} {'changes the answers' if r.status == 'mismatch' else 'fails'}" for r in results if not r.kept_parity
    ]
    counts.update(faults)
    lead, among, where = "In this sweep,", counted(total, "point"), "every point"
    if not curves.complete:
        lead = f"{'Stopped' if curves.stopped else 'So far,'} with {total} of {len(curves.planned)} points measured:"
        among, where = "them", "each of them"
    clauses = [f"{what} at {n} of {among}" for what, n in counts.items() if n]
    said = [f"{lead} {'; '.join(clauses)}. A point is one batch, of its own size and shape"]
    if results and not (faults or failures or any(r.is_unproved for r in results)):
        within = ", or is within the quality limit," * any(result.lossy for result in results)
        said.append(f"Every variant gives the original's answers{within} at {where}")
    if curves.starved or curves.complete:
        said.append(RETRY if curves.starved else f"{NEXT}find your own batches on the map, and take the variant there")
    said += [f"On the inputs themselves, {r.name} did not pass. {r.reason}" for r in curves.judged if not r.kept_parity]
    return [*said, *unproved(curves.judged), *at_chance(curves.chance)]


def passed_over(point: Point) -> list[str]:
    """For each variant whose time is lower than the winner's, why it did not win."""

    def why(result: Result) -> str:
        if result.detoured:
            return "fell back to the original"
        if result.is_unproved:
            return "is not shown to be within the quality limit"
        return "is lower only within the noise" if result.kept_parity else "is faster, but changes the answers"

    return [f"{r.title} {why(r)}" for r in point if point.winner and is_lower(r, point[point.winner])]
