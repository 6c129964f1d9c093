"""Dropping clear losers from a comparison after a few calls, before their checks and rounds cost any time."""

from collections.abc import Callable
from functools import partial

from workbench.data.batches import copied
from workbench.measure.environment import free_memory
from workbench.measure.timing import timed
from workbench.runs.measurement import Builders, Candidate, Measurement

CLEARLY_SLOWER = 1.3  # times the fastest lossless variant's time
SURELY_SLOWER = 1.15  # in one more pass, which is noisier than the best of several
BATCHES, FEWEST_PASSES, LEAST_MS = 3, 2, 300.0


def screen(measurement: Measurement, builders: Builders, tell: Callable[[str], None]) -> tuple[Builders, list[str]]:
    """The builders of those that stay, which are built already, and a note on each of the others.

    A lossy variant's speed drops no other, since its quality is not known yet. That of a conversion or a file does, as
    they have passed a probe; a plug-in may be fast because it is wrong.
    """
    timed_batches = list(measurement.timed_batches)
    batches = [measurement.batches[i] for i in timed_batches[:: -(-len(timed_batches) // BATCHES)]]
    staying, times, notes, leader = dict[str, Candidate](), dict[str, float](), [], ""

    def pass_ms(candidate: Candidate) -> float:
        assert candidate.variant
        measurement.check_cancelled()
        return sum(timed(partial(candidate.variant.run, copied(batch)), measurement.device)[1] for batch in batches)

    def loses_again(slow: Candidate, fast: Candidate) -> bool:
        """Side by side, since a busy moment may have fallen on one of them alone."""
        found = []
        for candidate in (slow, fast):
            with candidate.failing_alone():
                found += [pass_ms(candidate)] if candidate.variant else []
        return len(found) == 2 and found[0] > SURELY_SLOWER * found[1]

    for name, build in builders.items():
        tell(f"Trying {name}")
        measurement.check_cancelled()
        staying[name], passes = build(), list[float]()
        with staying[name].failing_alone():
            while staying[name].variant and (len(passes) <= FEWEST_PASSES or sum(passes[1:]) < LEAST_MS):
                passes.append(pass_ms(staying[name]))
        if not (variant := staying[name].variant):
            continue
        times[name] = min(passes)
        if not (variant.lossy or variant.to_declare_lossy) and times[name] < times.get(leader, float("inf")):
            leader = name
        del variant
        for loser in [n for n in staying if leader and times.get(n, 0) > CLEARLY_SLOWER * times[leader]]:
            if not loses_again(staying[loser], staying[leader]):
                del times[loser]
                continue
            ratio = times[loser] / times[leader]
            notes.append(f"{loser} was dropped early: it took {ratio:.1f} times as long as {leader}.")
            del staying[loser]
            free_memory()
    return {name: partial(staying.pop, name) for name in staying}, notes
