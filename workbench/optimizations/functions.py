"""A user's own function, measured like any other optimization."""

import copy
from collections.abc import Callable
from typing import Any

from workbench.errors import BadArgument
from workbench.models.generation import Decoding
from workbench.models.loading import Subject
from workbench.optimizations.base import Optimization, Variant, torch_variant
from workbench.optimizations.conversion import describe


class Function(Optimization):
    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.function = function
        self.name = getattr(getattr(function, "func", function), "__name__", type(function).__name__)

    @property
    def reference(self) -> str:
        is_plain = self.name.isidentifier() and not hasattr(self.function, "func")
        return self.name if is_plain else "your_function"

    def code(self, subject: Subject, decoding: Decoding | None) -> tuple[tuple[str, ...], str]:
        return (), f"{self.reference}(subject.model)"

    def build(self, subject: Subject, decoding: Decoding | None) -> Variant:
        model = self.function(copy.deepcopy(subject.model))
        if not callable(model):
            raise BadArgument(f"{self.name} returned {type(model).__name__}. It must return the model to measure.")
        summary = f"The {type(model).__name__} that {self.name} returned."
        return torch_variant(model, decoding, lambda: f"{summary} {describe(model)}".strip())
