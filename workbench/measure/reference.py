"""The original's outputs on a fixed list of batches, in float32. Only the first batches' are kept."""

import bisect
import itertools
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

from workbench.data.batches import place, rows_in
from workbench.errors import Overflow, WorkbenchError
from workbench.measure.differences import Differences, tolerance_for
from workbench.models.copies import moved
from workbench.models.devices import dtype_name
from workbench.models.loading import Subject
from workbench.models.masks import masks_of, same_draws
from workbench.tasks.tensors import EMBEDDING, Batch, Outputs, named, real_outputs

Run: TypeAlias = Callable[[Batch], Any]
KEPT_BYTES = 2**24


class Reference:
    """`head` batches are run at once and kept. Ask for the others in order: only the latest of those is held."""

    def __init__(
        self, subject: Subject, batches: Sequence[Batch], baseline: Run, on_batch: Callable[[int, Outputs], None]
    ) -> None:
        """`on_batch` is told of the baseline's outputs, once for each batch."""
        self.subject, self.batches, self._baseline, self._on_batch = subject, batches, baseline, on_batch
        self.is_half = subject.dtype.itemsize < 4
        self.exact = moved(subject.model, subject.device, torch.float32) if self.is_half else subject.model
        self.first_rows = [0, *itertools.accumulate(rows_in(batch) for batch in batches)]
        self._masks = [self.masks_of(batch) for batch in batches]
        self._own, self._seen = Differences(), 0
        self._held: dict[int, Outputs] = {}
        self.head = size = 0
        while self.head < len(batches) and size < KEPT_BYTES:
            size += sum(vectors.values.nbytes for vectors in self.expected(self.head).values())
            self.head += 1
        if not self.tolerances():
            raise WorkbenchError(f"{subject.name} gives no outputs to compare on these inputs. Is every token masked?")

    def expected(self, index: int) -> Outputs:
        if index not in self._held:
            self._held = {kept: outputs for kept, outputs in self._held.items() if kept < self.head}
            outputs = self.outputs(self._baseline, index)
            self._held[index] = self.outputs(self._run_exact, index) if self.is_half else outputs
            if index == self._seen:
                self._seen += 1
                self._own.add(self._held[index], outputs, self.first_rows[index])
                if fault := self._own.fault:
                    cause = f"In {dtype_name(self.subject.dtype)}, the untouched model's {fault}."
                    if self.is_half:
                        raise Overflow(f"{cause} Use float32.")
                    raise WorkbenchError(f"{cause} Check its weights and the inputs.")
                self._on_batch(index, outputs)
        return self._held[index]

    def tolerances(self) -> dict[str, float]:
        """For each output. In half precision they follow the baseline's own error on the batches so far."""
        return {name: tolerance_for(self.subject.dtype, error) for name, (error, _) in self._own.worst().items()}

    def outputs(self, run: Run, index: int, names: Sequence[str] = ()) -> Outputs:
        return self.real(self.call(run, self.batches[index]), self._masks[index], names)

    def real(self, returned: Any, masks: list[Tensor], names: Sequence[str] = ()) -> Outputs:
        """With an embedder's final embedding, which is made here for a variant that ends at the hidden states."""
        output = named(returned, [name for name in names if name != EMBEDDING])
        pooling, hidden = self.subject.sentences.pooling, output.get("last_hidden_state")
        if pooling and EMBEDDING not in output and hidden is not None:
            with suppress(RuntimeError):  # a changed shape, which the differences will name
                output[EMBEDDING] = pooling(hidden, masks[0])
        return real_outputs(output, masks)

    def call(self, run: Run, batch: Batch) -> Any:
        with same_draws(self.subject.model):
            return run(batch)

    def masks_of(self, batch: Batch) -> list[Tensor]:
        return self.call(partial(masks_of, self.subject.model), batch)

    def find(self, row: int) -> tuple[int, int]:
        """The batch that holds a row of the run, and its place there."""
        index = bisect.bisect_right(self.first_rows, row) - 1
        return index, row - self.first_rows[index]

    def in_float32(self, batch: Batch) -> Batch:
        return place(batch, self.exact.device, self.exact.dtype)

    def _run_exact(self, batch: Batch) -> Any:
        return self.exact(**self.in_float32(batch))
