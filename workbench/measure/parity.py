"""Whether a variant of an encoder gives the original's outputs."""

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

from workbench.errors import WorkbenchError
from workbench.measure.agreement import agreement, answers, lossy_floor, top_order
from workbench.measure.answers import in_words
from workbench.measure.differences import (
    FLOAT32_TOLERANCE,
    HALF_FACTOR,
    Differences,
    Outputs,
    finite,
    named,
    real_outputs,
    tolerance_for,
)
from workbench.measure.findings import Finding, HeatMap, Parity, WorstInput
from workbench.measure.layers import HiddenStates, heat_map, hidden_states_of, layer_errors
from workbench.measure.stability import wobble
from workbench.models.copies import moved
from workbench.models.devices import dtype_name
from workbench.models.inputs import Batch, copied, place, rows_in
from workbench.models.loading import Subject
from workbench.models.positions import masks_of, same_draws, token_mask
from workbench.models.sentences import EMBEDDING

Run: TypeAlias = Callable[[Batch], Any]
# Where rounding alone moves a vector of the original by UNSTABLE, a variant may be off by MOST_EXCESS times that and
# still be close. A true fault shows at stable vectors too.
UNSTABLE, MOST_EXCESS = FLOAT32_TOLERANCE / 4, 30
MOST_UNSTABLE = 64  # inputs
WORST_INPUTS, HEAT_MAPS = 8, 3
KEPT_BYTES = 2**30  # of reference outputs; later batches are computed again for each variant


class Overflow(WorkbenchError):
    """The untouched model gives NaN or infinity, so there is nothing to compare with."""


class OutputJudge:
    """Holds variants to the original's outputs, computed in float32, on a fixed list of batches."""

    def __init__(
        self,
        subject: Subject,
        batches: Sequence[Batch],
        baseline: Run,
        queries: Sequence[str] | None = None,
        labels: Sequence[str] | None = None,
    ) -> None:
        """`queries` tells which inputs of a reranker compete. With `labels`, findings name inputs and give answers."""
        self._subject, self._batches, self._queries, self._labels = subject, batches, queries, labels
        self.answers: list[str] | None = [] if labels else None  # the original's
        self._masks = [self._call(partial(masks_of, subject.model), batch) for batch in batches]
        self._half = subject.dtype.itemsize < 4
        self._exact = moved(subject.model, subject.device, torch.float32) if self._half else subject.model
        self._first_rows = [0, *itertools.accumulate(rows_in(batch) for batch in batches)]
        self._kept: dict[int, Outputs] = {}

        own, room = Differences(), KEPT_BYTES
        for index in range(len(batches)):
            outputs = self._outputs(baseline, index)
            expected = self._expected(index) if self._half else outputs
            own.add(expected, outputs, self._first_rows[index])
            if own.fault:
                advice = "Use float32." if self._half else "Check its weights and the inputs."
                raise Overflow(f"In {dtype_name(subject.dtype)}, the untouched model's {own.fault}. {advice}")
            self.answers = self._with_words(self.answers, index, outputs)
            if (room := room - sum(vectors.values.nbytes for vectors in expected.values())) >= 0:
                self._kept[index] = expected
        self._tolerances = {name: tolerance_for(subject.dtype, error) for name, (error, _) in own.worst().items()}
        if not self._tolerances:
            raise WorkbenchError(f"{subject.name} gives no outputs to compare on these inputs. Is every token masked?")

    def judge(self, run: Run, hidden_states: HiddenStates | None = None, lossy: bool = False) -> Finding:
        """Run every batch. `hidden_states` serves a separate run that places the differences."""
        task, differences, pairs = self._subject.task, Differences(), []
        words: list[str] | None = [] if self._labels else None
        for index in range(len(self._batches)):
            expected = self._expected(index)
            actual = self._outputs(run, index, [name for name in expected if name != EMBEDDING])
            if differences.add(expected, actual, self._first_rows[index]):
                pairs.append((answers(task, expected), answers(task, actual)))
                words = self._with_words(words, index, actual)
            else:
                words = None
        answered = [(want, got) for want, got in pairs if want is not None and got is not None]
        agreed = ranking = None
        if len(answered) == len(self._batches):
            want, got = (torch.cat(side) for side in zip(*answered, strict=True))
            agreed, ranking = agreement(task, want, got), top_order(task, want, got, self._queries)

        worst = differences.worst()
        if not worst:
            return Finding("mismatch", f"{differences.fault}.", Parity())
        name = max(worst, key=lambda name: worst[name][0] / self._tolerances[name])
        (error, row), tolerance = worst[name], self._tolerances[name]
        fine = not differences.fault
        excess = self._excess(differences) if fine and error > tolerance and not (self._half or lossy) else math.inf
        within = fine and (error <= tolerance or excess <= HALF_FACTOR)
        parity = Parity(finite(differences.max_abs), finite(error), tolerance, agreed, ranking=ranking)
        rows = differences.worst_rows(name, WORST_INPUTS)
        if labels := self._labels:
            parity = replace(parity, worst=tuple(WorstInput(row, labels[row][:200], finite(e)) for row, e in rows))
        if hidden_states:
            parity = self._with_layers(parity, hidden_states, [row for row, _ in rows[:HEAT_MAPS]], not within)

        if fine and error <= tolerance:
            return Finding("match", f"Relative error {error:.1e}, within {tolerance:.1e}.", parity, words)
        if excess <= MOST_EXCESS:
            reason = (
                f"Relative error {error:.1e} on input {row + 1}. It passes {tolerance:.1e} only where the original is "
                f"itself unstable, and is at most {excess:.1f} times what rounding alone does to the original there."
            )
            return Finding("match" if within else "close", reason, parity, words)
        if lossy and agreed and not differences.fault:
            floor = lossy_floor(agreed)
            side = "over" if agreed.value >= floor else "under"
            reason = f"Lossy precision: {agreed.text}, {side} the floor of {floor}."
            return Finding("close" if side == "over" else "mismatch", reason, parity, words)
        cause = (
            differences.fault or f"{name} is off by {error:.1e} on input {row + 1}, over the {tolerance:.1e} allowed"
        )
        where = "" if parity.first_bad_layer is None else f" It starts at layer {parity.first_bad_layer}."
        return Finding("mismatch", f"{cause}.{where}", parity, words)

    def _with_words(self, so_far: list[str] | None, index: int, outputs: Outputs) -> list[str] | None:
        more = None if so_far is None else in_words(self._subject, self._batches[index], outputs)
        if so_far is None or more is None:
            return None
        so_far += more
        return so_far

    def _excess(self, differences: Differences) -> float:
        """The errors over the tolerance, as a multiple of the original's wobble. Infinite at a stable vector."""
        found = {name: differences.errors(name) for name in differences.worst()}
        over = sorted({row for errors, _, rows in found.values() for row in rows[errors > FLOAT32_TOLERANCE].tolist()})
        if len(over) > MOST_UNSTABLE or any(
            len(e) > 1 and e.median() > FLOAT32_TOLERANCE for e, _, _ in found.values()
        ):
            return math.inf
        model, excess = self._subject.model, 0.0
        for number in over:
            index = bisect.bisect_right(self._first_rows, number) - 1
            one = [number - self._first_rows[index]]
            batch, masks = {k: v[one] for k, v in self._batches[index].items()}, [m[one] for m in self._masks[index]]
            moves = wobble(model, partial(self._outputs_of, batch, masks))
            for name, (errors, norms, rows) in found.items():
                errors, norms = errors[rows == number], norms[rows == number]
                if len(errors) != len(moves[name]):
                    return math.inf
                own = (moves[name] / norms)[errors > FLOAT32_TOLERANCE]
                if (own < UNSTABLE).any():
                    return math.inf
                excess = max(excess, *(errors[errors > FLOAT32_TOLERANCE] / own).tolist(), 0.0)
        return excess

    def _outputs_of(self, batch: Batch, masks: list[Tensor], model: Any) -> Outputs:
        return self._real(self._call(lambda batch: model(**batch), batch), masks)

    def _expected(self, index: int) -> Outputs:
        if index in self._kept:
            return self._kept[index]
        return self._outputs(lambda batch: self._exact(**self._for_exact(batch)), index)

    def _outputs(self, run: Run, index: int, names: Sequence[str] = ()) -> Outputs:
        return self._real(self._call(run, self._batches[index]), self._masks[index], names)

    def _real(self, returned: Any, masks: list[Tensor], names: Sequence[str] = ()) -> Outputs:
        """With an embedder's final embedding, which is made here for a variant that ends at the hidden states."""
        output = named(returned, names)
        pooling, hidden = self._subject.sentences.pooling, output.get("last_hidden_state")
        if pooling and EMBEDDING not in output and hidden is not None:
            with suppress(RuntimeError):  # a changed shape, which the differences will name
                output[EMBEDDING] = pooling(hidden, masks[0])
        return real_outputs(output, masks)

    def _call(self, run: Run, batch: Batch) -> Any:
        with same_draws(self._subject.model):
            return run(batch)

    def _for_exact(self, batch: Batch) -> Batch:
        return place(batch, self._exact.device, self._exact.dtype)

    def _with_layers(self, parity: Parity, hidden_states: HiddenStates, numbers: list[int], failed: bool) -> Parity:
        """Look inside on the worst inputs. If the first failed, its whole batch is run, as that may be the cause."""
        by_batch, maps = defaultdict(list), dict[int, HeatMap]()
        for number in numbers:
            by_batch[bisect.bisect_right(self._first_rows, number) - 1].append(number)
        for index, together in by_batch.items():
            batch, rows = self._batches[index], [number - self._first_rows[index] for number in together]
            if maps or not failed:
                tokens = token_mask(batch)
                kept = list(dict.fromkeys([*rows, rows[0] if tokens is None else int(tokens.sum(dim=1).argmax())]))
                batch, rows = {name: value[kept] for name, value in batch.items()}, list(range(len(rows)))
            if not (found := self._look_inside(batch, hidden_states)):
                break
            errors, limits, mask = found
            if not maps:
                peaks = errors.amax(dim=1).tolist()
                bad = [max(0, i - 1) for i, (peak, limit) in enumerate(zip(peaks, limits, strict=True)) if peak > limit]
                parity = replace(parity, layers=tuple(map(finite, peaks[1:])), first_bad_layer=bad[0] if bad else None)
            for row, number in zip(rows, together, strict=True):
                maps[number] = heat_map(errors, mask, batch, row, number, self._subject.tokenizer)
        ordered = [maps[number] for number in numbers if number in maps]
        return replace(parity, heat_map=next(iter(ordered), None), later_heat_maps=tuple(ordered[1:]))

    def _look_inside(self, batch: Batch, hidden_states: HiddenStates) -> tuple[Tensor, list[float], Tensor] | None:
        """The errors after each layer, each layer's tolerance, and the mask of the positions that they are for."""
        model, expected = self._subject.model, self._call(hidden_states_of(self._exact), self._for_exact(batch))
        if not expected:
            return None
        everywhere = torch.ones(expected[0].shape[:2], dtype=torch.bool, device=expected[0].device)
        masks = self._call(partial(masks_of, model), batch)
        mask = next((mask for mask in masks if mask.shape == everywhere.shape), everywhere)
        try:
            errors = layer_errors(expected, self._call(hidden_states, copied(batch)), mask)
        except Exception:  # a user's model need not take output_hidden_states; its status does not rest on this
            return None
        if errors is None or not errors.numel():
            return None
        own = layer_errors(expected, self._call(hidden_states_of(model), batch), mask) if self._half else errors
        assert own is not None
        return errors, [tolerance_for(self._subject.dtype, peak) for peak in own.amax(dim=1).tolist()], mask
