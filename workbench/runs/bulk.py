"""What each variant gains in bulk work, where a competent user sorts the inputs by length, for the original too."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from workbench.data.batches import copied, padding_share, rows_in, sorted_by_length
from workbench.records import SORTED_BASELINE, Bulk, Result
from workbench.runs.measurement import Floor
from workbench.runs.model_measurement import ModelMeasurement
from workbench.stats import speedup
from workbench.tasks import Batch

FEWEST_GROUPS = 8  # of like length; fewer would keep much of the padding that a large job loses
FULL_TOKENS = 384  # from which a CPU takes the same time for each token
LEAST_PADDING = 0.1  # under which sorting has nothing to remove


class BulkTimes:
    """Times the rows of the timed batches again, sorted, in the same rounds.

    Where they fill few batches, they are split into smaller groups, as a larger job's batches would hold them. Each
    group is repeated until it is as efficient as a full batch, and its time is divided again.
    """

    def __init__(self, measurement: ModelMeasurement) -> None:
        self._measurement = measurement
        self._pairs: dict[str, tuple[Floor, Floor]] = {}  # by a variant's name: the original's floor, and its own
        self._baseline: Floor | None = None

    def floors(self) -> list[Floor]:
        measurement = self._measurement
        timed = [measurement.batches[index] for index in measurement.timed_batches]
        is_padded, size = (padding_share(timed) or 0) >= LEAST_PADDING, rows_in(timed[0])
        if measurement.original.decoding or not (is_padded or timed[1:]):
            return []
        if not (groups := sorted_by_length(timed, max(len(timed), FEWEST_GROUPS if is_padded else 0))):
            return []
        least = FULL_TOKENS if measurement.device.type == "cpu" else math.inf
        copies = [max(1, math.ceil(min(size // rows_in(g), least / g["input_ids"].numel()))) for g in groups]
        batches = [{name: x.repeat(n, 1) for name, x in group.items()} for group, n in zip(groups, copies, strict=True)]
        is_regrouped = len(groups) > len(timed) or max(copies) > 1
        weights = [1 / (count * len(timed)) for count in copies] if is_regrouped else None

        def floor(name: str, reason: str, run: Callable[[Batch], Any]) -> Floor:
            return Floor(Result(name, "match", reason), [partial(run, copied(batch)) for batch in batches], weights)

        reason = f"This is the original on the same inputs, sorted by length, at {padding_share(groups):.0%} padding."
        (_, original), *others = measurement.running.items()
        floors = [floor(SORTED_BASELINE, reason, original.run)]
        self._baseline = self._baseline or floors[0]
        for candidate, variant in others if is_padded else ():
            if candidate.result.kept_parity and not variant.recompiles:
                floors.append(floor(f"sorted {candidate.result.name}", "", variant.run))
                self._pairs[candidate.result.name] = floors[0], floors[-1]
        return floors

    def baseline(self) -> Result | None:
        return self._measurement.results([self._baseline])[0] if self._baseline in self._measurement.floors else None

    def added_to(self, results: Sequence[Result]) -> tuple[Result, ...]:
        return tuple(result.updated(bulk=self._gain(result.name)) for result in results)

    def _gain(self, name: str) -> Bulk | None:
        floors = self._pairs.get(name, ())
        times = [floor.timer.wall_ms for floor in floors if floor.timer and floor.timer.wall_ms]
        if len(times) < 2:
            return None
        (ratio, interval), baseline = speedup(*times), self.baseline()
        assert ratio
        baseline_ms = baseline.timing.latency_ms if baseline else None
        return Bulk(ratio, interval, baseline_ms / ratio if baseline_ms else None)
