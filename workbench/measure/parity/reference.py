"""The original's outputs on a fixed list of batches, in float32. Only the first batches' are kept."""

import bisect
import itertools
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from workbench.data.batches import place, rows_in
from workbench.errors import Overflow, WorkbenchError
from workbench.measure.parity.checker import Run
from workbench.measure.parity.differences import Differences, tolerance_for
from workbench.measure.thresholds import HALF_CAP, HALF_FACTOR
from workbench.models.anatomy.masks import masks_of, same_draws
from workbench.models.copies import moved
from workbench.models.devices import dtype_name
from workbench.models.loading import Subject
from workbench.tasks.tensors import EMBEDDING, Batch, Outputs, named, real_outputs, take_rows

KEPT_BYTES = 2**24


class Reference:
    """`head` batches are run at once and kept. Ask for the others in order: only the latest of those is held."""

    def __init__(
        self,
        subject: Subject,
        batches: Sequence[Batch],
        baseline: Run,
        on_batch: Callable[[int, Outputs, Outputs], None],
    ) -> None:
        """`on_batch` is told of the original's outputs in float32 and in the run's dtype, once for each batch."""
        self.subject, self.batches, self._baseline, self._on_batch = subject, batches, baseline, on_batch
        self.is_half = subject.dtype.itemsize < 4
        self.exact = moved(subject.model, subject.device, torch.float32) if self.is_half else subject.model
        self.first_rows = [0, *itertools.accumulate(rows_in(batch) for batch in batches)]
        self._masks = [self.masks_of(batch) for batch in batches]
        pairs = zip(self._masks, batches, strict=True)
        self.lengths = torch.cat([masks[0].sum(dim=1).cpu() if masks else torch.ones(rows_in(b)) for masks, b in pairs])
        self._own, self._seen = Differences(), 0
        self._held: dict[int, Outputs] = {}
        self._advice: dict[int, str] = {}
        self.head = size = 0
        while self.head < len(batches) and size < KEPT_BYTES:
            size += sum(vectors.values.nbytes for vectors in self.expected(self.head).values())
            self.head += 1
        if not self._own.names:
            raise WorkbenchError(f"{subject.name} gives no outputs to compare on these inputs. Is every token masked?")

    def expected(self, index: int) -> Outputs:
        if index not in self._held:
            self._held = {kept: outputs for kept, outputs in self._held.items() if kept < self.head}
            outputs = self.outputs(self._baseline, index)
            self._held[index] = self.outputs(self.run_exact, index) if self.is_half else outputs
            if index == self._seen:
                self._seen += 1
                self._own.add(self._held[index], outputs, self.first_rows[index])
                if fault := self._own.fault:
                    cause = f"In {dtype_name(self.subject.dtype)}, the original's {fault}."
                    if self.is_half:
                        raise Overflow(f"{cause} Use float32.")
                    raise WorkbenchError(f"{cause} Check its weights and the inputs.")
                self._on_batch(index, self._held[index], outputs)
        return self._held[index]

    def tolerances(self) -> dict[str, Tensor]:
        """For each vector of each output, on the batches so far."""
        return {name: tolerance_for(self.subject.dtype, self._own.errors(name)[0]) for name in self._own.names}

    def own_medians(self) -> dict[str, float]:
        """The original's typical error against float32, in each output."""
        return {name: float(self._own.errors(name)[0].median()) for name in self._own.names}

    @property
    def hides_faults(self) -> bool:
        """Whether the original is so far off at most vectors that a broken variant would look no worse."""
        return HALF_FACTOR * max(self.own_medians().values()) > HALF_CAP

    def stable_dtype(self) -> str | None:
        """A dtype to use instead, if the original itself exceeds every tolerance in the run's own. Else None."""
        error, row = max(self._own.worst().values())
        if error <= HALF_CAP and not self.hides_faults:
            return None

        def is_stable(model: PreTrainedModel) -> bool:
            batch, found = self.row(row), Differences()
            masks, narrow = self.masks_of(batch), place(batch, model.device, model.dtype)
            own = self.outputs_on(lambda given: model(**given), narrow, masks)
            found.add(self.outputs_on(self.run_exact, batch, masks), own, 0)
            return not found.fault and max(found.worst().values())[0] <= HALF_CAP / HALF_FACTOR

        if row not in self._advice:
            self._advice[row] = stable_dtype(self.subject, is_stable)
        return self._advice[row]

    def outputs(self, run: Run, index: int, names: Sequence[str] = ()) -> Outputs:
        return self.outputs_on(run, self.batches[index], self._masks[index], names)

    def outputs_on(self, run: Run, batch: Batch, masks: list[Tensor], names: Sequence[str] = ()) -> Outputs:
        """With an embedder's final embedding, which is made here for a variant that ends at the hidden states."""
        output = named(self.call(run, batch), [name for name in names if name != EMBEDDING])
        pooling = self.subject.sentences.pooling
        if pooling and EMBEDDING not in output and pooling.source in output:
            with suppress(RuntimeError):  # a changed shape, which the differences will name
                output[EMBEDDING] = pooling(output[pooling.source], masks[0])
        return real_outputs(output, masks, batch)

    def call(self, run: Run, batch: Batch) -> Any:
        with same_draws(self.subject.model):
            return run(batch)

    def masks_of(self, batch: Batch, model: PreTrainedModel | None = None) -> list[Tensor]:
        return self.call(partial(masks_of, model or self.subject.model), batch)

    def find(self, row: int) -> tuple[int, int]:
        """The batch that holds a row of the run, and its place there."""
        index = bisect.bisect_right(self.first_rows, row) - 1
        return index, row - self.first_rows[index]

    def row(self, row: int) -> Batch:
        """One row of the run, as a batch."""
        index, place = self.find(row)
        return take_rows(self.batches[index], [place])

    def in_float32(self, batch: Batch) -> Batch:
        return place(batch, self.exact.device, self.exact.dtype)

    def run_exact(self, batch: Batch) -> Any:
        return self.exact(**self.in_float32(batch))


def stable_dtype(subject: Subject, is_stable: Callable[[PreTrainedModel], object]) -> str:
    """What to use in place of a half precision that is too unstable: float16 if a trial says so, or else float32."""
    works = subject.dtype == torch.bfloat16 and is_stable(moved(subject.model, subject.device, torch.float16))
    return "float16" if works else "float32"
