"""Dropping clear losers after a few calls on a short piece of the inputs, before their checks and rounds cost time."""

from collections.abc import Callable
from functools import partial

import numpy as np

from workbench.data.batches import copied, size_of
from workbench.measure.environment import free_memory
from workbench.measure.timing import timed
from workbench.runs.measurement import Builders, Candidate
from workbench.runs.model_measurement import ModelMeasurement
from workbench.tasks import Batch

CLEARLY_SLOWER = 1.3  # times the fastest lossless variant's time
SURELY_SLOWER = 1.15  # in one more pass, which is noisier than the best of several
MOST_BATCHES, PIECE_MS = 3, 2000  # the piece has fewer batches where the original would take longer on them
FEWEST_PASSES, LEAST_MS = 2, 300.0  # the first pass warms up, and the others take at least so long together
BUILDING_SHARE = 0.7  # of the progress that is shown for one variant


def screen(
    measurement: ModelMeasurement, builders: Builders, tell: Callable[[str, float], None]
) -> tuple[Builders, list[str]]:
    """The builders of those that stay, which are built already, and a note on each of the others.

    A lossy variant's speed drops no other, since its quality is not known yet. That of a conversion or a file does, as
    they have passed a probe; a plug-in may be fast because it is wrong. `tell` gets each step and the share done.
    """
    batches, staying, times = short_piece(measurement), dict[str, Candidate](), dict[str, float]()
    notes, leader = list[str](), ""

    def pass_ms(candidate: Candidate) -> float:
        assert candidate.variant
        measurement.check_cancelled()
        run = partial(measurement.original.run_one_call, candidate.variant)
        return sum(timed(partial(run, copied(batch)), measurement.device)[1] for batch in batches)

    def loses_again(slow: Candidate, fast: Candidate) -> bool:
        """Side by side, since a busy moment may have fallen on one of them alone."""
        found = []
        for candidate in (slow, fast):
            with candidate.failing_alone():
                found += [pass_ms(candidate)] if candidate.variant else []
        return len(found) == 2 and found[0] > SURELY_SLOWER * found[1]

    for index, (name, build) in enumerate(builders.items()):
        which = f"Trying {name} ({index + 1} of {len(builders)})"
        tell(f"{which}: building it", index / len(builders))
        measurement.check_cancelled()
        staying[name], passes = build(), list[float]()
        tell(f"{which}: timing it on a short piece", (index + BUILDING_SHARE) / len(builders))
        with staying[name].failing_alone():
            while staying[name].variant and (len(passes) < FEWEST_PASSES or sum(passes[1:]) < LEAST_MS):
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


def short_piece(measurement: ModelMeasurement) -> list[Batch]:
    """A few of the timed batches, spread evenly over the work, so that long inputs count for as much as they cost.

    A batch keeps its rows and their lengths, on which the ranking depends. Of a recording, it takes one window.
    """
    indices, baseline_ms = list(measurement.timed_batches), measurement.candidates[0].result.timing.latency_ms
    count = max(1, min(MOST_BATCHES, int(PIECE_MS / (baseline_ms or 1))))
    ends = np.cumsum([size_of(measurement.batches[index]) for index in indices])
    places = np.unique(np.searchsorted(ends, (np.arange(count) + 0.5) / count * ends[-1]))
    return [measurement.one_call(indices[place]) for place in places]
