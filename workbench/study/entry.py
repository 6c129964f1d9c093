"""One contestant of a comparison, as it goes through the steps."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from workbench.measure.environment import released
from workbench.measure.parity import Hearing
from workbench.measure.profile import torch_profile
from workbench.measure.reference import Run
from workbench.measure.timing import Lane, timed
from workbench.models.batches import copied
from workbench.models.workload import Batch
from workbench.optimizations.base import Variant
from workbench.study.report import Result


class Checked:
    """The calls that check parity, with their times, and on CUDA the most memory that one took."""

    def __init__(self, run: Run, device: torch.device, pause: Callable[[], None]) -> None:
        self._run, self._device, self._pause = run, device, pause
        self.times: list[float] = []
        self.peak_bytes = 0

    def __call__(self, batch: Batch) -> Any:
        self._pause()
        call, on_gpu, before = partial(self._run, copied(batch)), self._device.type == "cuda", 0
        if on_gpu:
            torch.cuda.reset_peak_memory_stats(self._device)
            before = torch.cuda.memory_allocated(self._device)
        output, wall_ms, _ = timed(call, self._device)
        if on_gpu:  # here, since a CUDA graph takes its memory on the first call only
            self.peak_bytes = max(self.peak_bytes, torch.cuda.max_memory_allocated(self._device) - before)
        self.times.append(wall_ms)
        return output


@dataclass
class Entry:
    """One that was refused, has failed or is finished has only its result."""

    result: Result
    lane: Lane | None = None
    variant: Variant | None = None
    hearing: Hearing | None = None

    def end(self, result: Result) -> None:
        self.result, self.lane, self.variant, self.hearing = result, None, None, None

    def try_batch(self, batch: Batch) -> None:
        """An error is kept in the lane, which fails the result."""
        assert self.variant and self.lane
        try:
            self.variant.run(batch)
        except Exception as error:
            self.lane.error = released(error)

    def profile(self, batch: Batch, device: torch.device) -> None:
        assert self.variant
        own = self.variant.profile
        found = own(batch) if own else torch_profile(partial(self.variant.run, copied(batch)), device)
        peak = self.result.peak_bytes or found.peak_bytes
        self.result = replace(
            self.result, operators=found.operators, product_share=found.product_share, peak_bytes=peak
        )
