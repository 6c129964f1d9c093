"""Fields that check what they hold, and say in the form's own words what is wrong."""

import math
from collections.abc import Callable
from contextlib import suppress

import ipywidgets as widgets
import torch

from workbench.errors import BadArgument
from workbench.ui.parts import styled, toggle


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
        self.observe(lambda _: toggle(self, "wb-invalid", not self._is_valid()), "value")

    def number(self) -> float | None:
        if not self._is_valid():
            raise BadArgument(f"{self.description} must be {self._wanted}, not “{self.value.strip()[:80]}”.")
        return self._read()

    def _read(self) -> float | None:
        return float(text.removesuffix(self._unit)) if (text := self.value.strip()) else None

    def _is_valid(self) -> bool:
        with suppress(ValueError):
            return (number := self._read()) is None or (math.isfinite(number) and self._holds(number))
        return False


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


class Threads(Number):
    def __init__(self) -> None:
        usual = f"all {torch.get_num_threads()}"
        super().__init__("Threads", usual, "a whole number from 1 up", lambda n: n >= 1 and not n % 1)
        self.remove_class("wb-long")

    def count(self) -> int | None:
        return int(self.number() or 0) or None

    @property
    def fewer(self) -> int:
        """For another try on a busy machine: half as many as now."""
        typed = self.value.strip()
        return max(1, (int(typed) if typed.isdecimal() else torch.get_num_threads()) // 2)
