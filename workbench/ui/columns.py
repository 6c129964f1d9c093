"""The fields that say how to read an uploaded table: its sheet, its header and its columns."""

import threading
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import ipywidgets as widgets

from workbench.data.forms import MEDIA, Choice
from workbench.data.tables import Table, read_table
from workbench.data.text_files import File
from workbench.ui.parts import show, styled

_ROLES = ("text", "pair", "label")


class Columns(widgets.Box):
    """What a person chose outlasts the table: a mended one, with the same names, is read the same way.

    `on_change` is told of a person's choices, and not of what is proposed.
    """

    def __init__(self, on_change: Callable[[], None]) -> None:
        titles = {"sheet": "Sheet", "header": "Header", **{role: f"{role.title()} column" for role in _ROLES}}
        self.fields = {name: styled(widgets.Dropdown(description=title), "wb-field") for name, title in titles.items()}
        self.chosen: dict[str, Any] = {}  # by a person, under the fields' names
        self._filling: threading.Thread | None = None  # the one that is filling in a field
        self._on_change, self._first_row = on_change, list[str]()
        self._read: tuple[object, Table] | None = None
        super().__init__(list(self.fields.values()))
        styled(self, "wb-row", "wb-columns")
        styled(self.fields["header"], "wb-longer")
        for name, field in self.fields.items():
            field.observe(lambda change, name=name: self._picked(name, change.new), "value")

    def read(self, path: Path) -> Table:
        """The table under the chosen sheet and header. A new file keeps those only if it starts as the last did."""
        if not (self._read and self._read[0] == self._reading(path)):
            table = read_table(file := File(path))
            if self.chosen.get("sheet") not in table.sheets:
                self.chosen.pop("sheet", None)
            elif self.chosen["sheet"] != table.sheet:
                table = read_table(file, sheet=self.chosen["sheet"])
            if (first_row := next(iter(table.top.values()), [])) != self._first_row:
                self.chosen.pop("header", None)
            self._first_row = first_row
            if (header := self.chosen.get("header", table.header)) != table.header:
                table = read_table(file, header=header or False, sheet=table.sheet)
            self._read = self._reading(path), replace(table, name=path.name)
        return self._read[1]

    def choice(self, table: Table, likely: Choice) -> Choice:
        """A person's own, where the table has such a column, and else the `likely` one."""
        own = {role: self.chosen[role] and table.find(self.chosen[role]) for role in _ROLES if role in self.chosen}
        own = {role: name for role, name in own.items() if name is not None}
        free = {role: None if name in own.values() else name for role, name in asdict(likely).items()}
        return Choice(**(free | {role: name or None for role, name in own.items()}))

    def offer(self, table: Table, choice: Choice, takes: str) -> None:
        rows = [(f"{table.unit.title()} {n}: {', '.join(filter(None, x))[:60]}", n) for n, x in table.top.items()]
        self._fill("sheet", [(title, title) for title in table.sheets], table.sheet)
        self._fill("header", [("None: every row is an input", 0), *rows], table.header)
        is_bare = table.header == 0
        names = [(f"{name}: {cells[0][:30]}" if is_bare else name[:60], name) for name, cells in table.columns.items()]
        self._fill("text", names, choice.text)
        for role in ("pair", "label"):
            self._fill(role, [("None", ""), *names], getattr(choice, role) or "")
        self.fields["text"].description = "File column" if takes in MEDIA else "Text column"
        show(self.fields["sheet"], table.sheets[1:])
        show(self.fields["header"], table.top)
        show(self.fields["pair"], takes not in MEDIA)

    def _reading(self, path: Path) -> object:
        return path, self.chosen.get("sheet"), self.chosen.get("header")

    def _fill(self, name: str, options: list[tuple[str, Any]], value: Any) -> None:
        field, self._filling = self.fields[name], threading.current_thread()
        try:
            if tuple(options) != tuple(field.options):
                field.options = options
            field.value = value
        finally:
            self._filling = None

    def _picked(self, name: str, value: Any) -> None:
        if self._filling is not threading.current_thread():
            self.chosen[name] = value
            self._on_change()
