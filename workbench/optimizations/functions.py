"""A user's own function, measured like any other optimization."""

import copy
from collections.abc import Callable
from typing import Any

from workbench.errors import BadArgument
from workbench.measure.environment import exclusive, settings
from workbench.models.generation import Decoding
from workbench.models.loading import Subject
from workbench.optimizations.base import Optimization, Variant
from workbench.optimizations.conversion import variant_of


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
        with exclusive(subject.device):
            before = settings()
            model = self.function(copy.deepcopy(subject.model))
            if changed := [name for name, value in settings().items() if value != before[name]]:
                raise BadArgument(
                    f"{self.name} changed torch's {changed[0]}, which the baseline shares. That was undone. "
                    "Set it, and put it back, inside the model that you return."
                )
        if not callable(model):
            raise BadArgument(f"{self.name} returned {type(model).__name__}. It must return the model to measure.")
        return variant_of(model, decoding, f"The {type(model).__name__} that {self.name} returned.")
