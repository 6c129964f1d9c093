"""Handing over a variant that `optimize` has measured, whether or not it won."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from workbench.errors import BadArgument, explain
from workbench.measure.environment import exclusive
from workbench.models.copies import model_in, shared_copy
from workbench.models.generation import decoding_for
from workbench.models.loading import Subject, load
from workbench.optimizations.base import Optimization
from workbench.optimizations.onnx.variant import Onnx
from workbench.optimizations.packed.conversion import original_of
from workbench.records import BASELINE
from workbench.report.api import Report
from workbench.report.verdict import instead_of_winner
from workbench.runs.fingerprint import weight_digests
from workbench.runs.optimized import Optimized
from workbench.runs.shelf import Shelf
from workbench.runs.work import Settings
from workbench.shipping import bundle, proof


@dataclass(frozen=True)
class Handover:
    """For one model. It holds no weights that its user does not hold anyway."""

    report: Report
    settings: Settings
    chosen: Mapping[str, Optimization]
    shelf: Shelf
    original: Subject | str  # or the name that loads it again
    wrapper: Any  # the object that held the model, if any
    digests: list[str]  # of the original's weights
    _bundles: dict[Any, bundle.Bundle | str] = field(default_factory=dict)  # by the limits of a variant's file

    def result(self, name: str, subject: Subject, model: Any, verdict: str) -> Optimized:
        optimization, processor = self.chosen.get(name), subject.processor
        file = model.session.about if isinstance(optimization, Onnx) else {}
        if isinstance(model, nn.Module):  # or a call outside `torch.no_grad()` would fall back
            model.requires_grad_(False)
        if self.wrapper is not None:
            model = shared_copy(self.wrapper, {id(model_in(self.wrapper)): model})
        if processor is not None and (longest := subject.sentences.longest):
            processor = copy.copy(processor)
            processor.model_max_length = longest
        if (limits := (file.get("longest_input"), file.get("positions"))) not in self._bundles:
            self._bundles[limits] = self._bundle(subject, file)
        planned = self._bundles[limits]
        return Optimized(model, name, self.report, verdict, processor, optimization, planned, _other=self.other)

    def other(self, name: str) -> Optimized:
        """One that did not win."""
        if name in self.chosen and (name not in self.report or self.report.stopped):
            raise BadArgument(
                f"{name} was not checked to the end, so it cannot be saved. Run optimize with optimizations=[{name!r}]."
            )
        check_passed(self.report, name)
        return self.from_shelf(name)

    def from_shelf(self, name: str, subject: Subject | None = None) -> Optimized:
        """Without the original as `subject`, that is loaded again if need be."""
        report, original = self.report, subject or self.original
        if isinstance(original, str):
            original = original_of(load(original, device=report.device, dtype=report.dtype))
        if weight_digests(original) != self.digests:
            raise BadArgument(f"{report.model} has changed since it was measured. Run optimize again.")
        model = original.model if name == BASELINE else self.shelf.take(name, original.model)
        return self.result(name, original, model, instead_of_winner(report, report[name]))

    def _bundle(self, subject: Subject, file: Mapping[str, Any]) -> bundle.Bundle | str:
        """Or why the model answers no raw inputs. It is made now, while the original is at hand."""
        settings = self.settings
        try:
            with exclusive(subject.device, settings.threads):
                decoding = decoding_for(subject, settings.generate)
                planned = bundle.plan(subject, decoding, settings.max_length, settings.chat_template, file, True)
                return proof.with_expected(planned, subject)
        except Exception as error:  # whatever a tokenizer or a processor raises, the run keeps its result
            return explain(error)


def check_passed(report: Report, name: str) -> None:
    if not (name in report and report[name].kept_parity):
        passed = [result.title for result in report if result.kept_parity]
        why = f"did not pass. {report[name].reason}" if name in report else "was not tried."
        raise BadArgument(f"{name} {why} These can be saved: {', '.join(passed)}.")
