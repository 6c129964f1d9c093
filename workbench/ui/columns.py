"""The fields that say how to read an uploaded table: its sheet, its header and its columns."""

import threading
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import ipywidgets as widgets

from workbench.data.forms import MEDIA, Choice, is_version_of
from workbench.data.grids import key_of_name
from workbench.data.tables import Table, read_table
from workbench.data.text_files import File
from workbench.tasks import Task
from workbench.ui.parts import explained, show, styled

_ROLES = ("text", "pair", "label")


class Choices:
    """What a person chose for one upload and those that replace it.

    A column is chosen for a table with those columns, and for a kind of model: a classifier's labels mean nothing to an
    embedder. "None" says something about a file's cells, so only a mended version of that file keeps it.
    """

    def __init__(self) -> None:
        self._layout: dict[str, Any] = {}  # the sheet and the header
        self._columns: dict[tuple[object, str], str] = {}  # by whom each is for, and its role. "" is None.
        self._table, self._reading = Table("", {}, []), object()
        self._first_row = list[str]()

    def choose(self, name: str, value: Any, task: Task) -> None:
        if name in _ROLES:
            self._columns[_key(name, task)] = value
        else:
            self._layout[name] = value

    def read(self, path: Path) -> Table:
        """The table under the chosen sheet and header. A new file keeps the header if it starts as the last did."""
        layout = self._layout
        if self._reading != (path, layout):
            table = read_table(file := File(path))
            if layout.get("sheet") not in table.sheets:
                layout.pop("sheet", None)
            elif layout["sheet"] != table.sheet:
                table = read_table(file, sheet=layout["sheet"])
            if (first_row := next(iter(table.top.values()), [])) != self._first_row:
                layout.pop("header", None)
            self._first_row, used = first_row, dict(layout)
            if (header := used.get("header", table.header)) != table.header:
                table = read_table(file, header=header or False, sheet=table.sheet)
            if self._columns and not is_version_of(table, self._table):
                is_alike = table.header != 0 and _names(table) == _names(self._table)
                self._columns = {key: name for key, name in self._columns.items() if name and is_alike}
            self._table, self._reading = replace(table, name=path.name), (path, used)
        return self._table

    def over(self, likely: Choice, task: Task) -> Choice:
        """A person's own columns, where the table has them, and else the `likely` ones."""
        chosen = {role: self._columns.get(_key(role, task)) for role in _ROLES}
        own = {role: found for role, name in chosen.items() if (found := name and self._table.find(name)) is not None}
        free = {role: None if name in own.values() else name for role, name in asdict(likely).items()}
        return Choice(**(free | {role: name or None for role, name in own.items()}))


def _key(role: str, task: Task) -> tuple[object, str]:
    """Every model that takes the same kind of input can read the same texts."""
    return task.takes if role == "text" else task, role


def _names(table: Table) -> set[str]:
    return set(map(key_of_name, table.columns))


class Columns(widgets.Box):
    """`on_choice` is told a field's name and value when a person sets it, and not when it is proposed."""

    def __init__(self, on_choice: Callable[[str, Any], None]) -> None:
        titles = {"sheet": "Sheet", "header": "Header", **{role: f"{role.title()} column" for role in _ROLES}}
        self.fields = {name: styled(widgets.Dropdown(description=title), "wb-field") for name, title in titles.items()}
        self._filling: threading.Thread | None = None  # the one that is filling in a field
        self._on_choice = on_choice
        super().__init__(list(self.fields.values()))
        styled(self, "wb-row", "wb-columns")
        styled(self.fields["header"], "wb-longer")
        for role in ("pair", "label"):
            explained(self.fields[role], role)
        for name, field in self.fields.items():
            field.observe(lambda change, name=name: self._picked(name, change.new), "value")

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
            self._on_choice(name, value)
