"""The panel's runs, which the Runs tab, the Code tab and the notebook's own copy all follow."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

from workbench.report import identity
from workbench.report.api import AnyRun


class Listed(NamedTuple):
    number: int  # from 1. It stays when an earlier run is removed.
    run: AnyRun
    file: str = ""  # that it was loaded from

    @property
    def title(self) -> str:
        return f"{self.number}. {identity.label(self.run).title}"

    @property
    def in_one_line(self) -> str:
        return f"{self.number}. {identity.short_name(self.run.model)}: {self.run.headline} · {identity.when(self.run)}"


class RunList:
    """Oldest first. Only the thread that draws changes it, and each of `on_change` is then called there."""

    def __init__(self) -> None:
        self.by_number: dict[int, Listed] = {}
        self.on_change: list[Callable[[], None]] = []
        self._numbers = itertools.count(1)

    @property
    def runs(self) -> list[AnyRun]:
        return [listed.run for listed in self.by_number.values()]

    @property
    def newest_first(self) -> list[Listed]:
        return list(reversed(self.by_number.values()))

    def add(self, *runs: AnyRun, file: str = "") -> None:
        self.insert(*(Listed(next(self._numbers), run, file) for run in runs))

    def insert(self, *added: Listed) -> None:
        self._become(dict(sorted((self.by_number | {listed.number: listed for listed in added}).items())))

    def remove(self, number: int) -> None:
        self._become({other: listed for other, listed in self.by_number.items() if other != number})

    def _become(self, by_number: dict[int, Listed]) -> None:
        self.by_number = by_number  # a new dict, since a cell may be reading the old one
        for listener in self.on_change:
            listener()
