"""Fields that check what they hold, and say in the form's own words what is wrong."""

import math
from collections.abc import Callable

import ipywidgets as widgets

from workbench.errors import BadArgument
from workbench.ui.parts import styled


class Number(widgets.Text):
    """It may be left empty. `wanted` says in words what `holds` tests, and a `unit` may be typed after the number."""

    def __init__(
        self,
        description: str,
        placeholder: str,
        wanted: str,
        holds: Callable[[float], bool] = lambda _: True,
        unit: str = "",
    ) -> None:
        super().__init__(description=description, placeholder=placeholder)
        self._wanted, self._holds, self._unit = wanted, holds, unit
        styled(self, "wb-field", "wb-long")
        self.observe(self._mark, "value")

    def number(self) -> float | None:
        if not (text := self.value.strip()):
            return None
        try:
            number = float(text.removesuffix(self._unit))
        except ValueError:
            number = math.nan
        if not (math.isfinite(number) and self._holds(number)):
            raise BadArgument(f"{self.description} must be {self._wanted}, not “{text[:80]}”.")
        return number

    def _mark(self, _: object) -> None:
        try:
            self.number()
        except BadArgument:
            self.add_class("wb-invalid")
        else:
            self.remove_class("wb-invalid")


class Tick(widgets.Checkbox):
    """A tick that was taken away, since it could not apply, comes back when it can."""

    value: bool
    disabled: bool

    def __init__(self, description: str, value: bool = False) -> None:
        super().__init__(value, description=description, indent=False)
        self._wanted = value

    def allow(self, allowed: bool) -> None:
        if allowed == self.disabled:
            if not allowed:
                self._wanted = self.value
            self.disabled, self.value = not allowed, self._wanted and allowed
