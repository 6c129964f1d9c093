"""From a file, folder or table that a user names to a list of inputs: texts, pairs, or paths of media."""

import atexit
import os
import re
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from workbench.data.chat import is_conversation
from workbench.data.grids import are_names, has_letters, is_tabbed, key_of_name
from workbench.data.media_files import AUDIO_SUFFIXES, IMAGE_SUFFIXES
from workbench.data.tables import TABLE_SUFFIXES, Table, from_frame, has_roles, is_frame, no_header_advice, read_table
from workbench.data.text_files import lines_of, read_text, suffix_of
from workbench.errors import BadArgument, wording
from workbench.files import as_path
from workbench.tasks.labels import Listed, Named

_MEDIA_SUFFIXES = AUDIO_SUFFIXES | IMAGE_SUFFIXES


class Inputs(list[Any]):
    """A list that knows the right answer for each input, and the `read_inputs` arguments that give it again."""

    notes: tuple[str, ...] = ()  # on what was assumed in reading it
    source = ""  # what a report calls it

    def __init__(
        self, inputs: list[Any], labels: list[str] | None = None, origin: dict[str, Any] | None = None
    ) -> None:
        super().__init__(inputs)
        self._as_read, self._labels, self._origin = list(inputs), labels, origin
        self.source = Path(origin["path"]).name if origin else ""

    @property
    def labels(self) -> list[str] | None:
        if self._labels is not None and self != self._as_read:
            raise BadArgument("The list of inputs was changed, so its labels no longer line up. Slice it instead.")
        return self._labels

    @property
    def origin(self) -> dict[str, Any] | None:
        return self._origin if self._origin and self == self._as_read else None

    @origin.setter
    def origin(self, origin: dict[str, Any] | None) -> None:
        self._origin = origin

    def __getitem__(self, index: Any) -> Any:
        part = super().__getitem__(index)
        return Inputs(part, self.labels[index]) if isinstance(index, slice) and self.labels else part


def read_inputs(
    path: Any,
    text: str | None = None,
    pair: str | None = None,
    label: str | None = None,
    *,
    header: int | bool | None = True,
    sheet: str | None = None,
) -> list[Any]:
    """The inputs in a file, a folder, a DataFrame or a Dataset, as a list that `compare` takes.

    A text file gives one input a line. A table gives its column `text`, or pairs of `text` and `pair`; `label` is its
    column of right answers. An audio or image file, a folder of them, or a column of their names, gives paths.
    `header` is the number of the row that names the columns, from 1; with False there is none, and the columns are
    "1", "2" and so on. `sheet` names one of a spreadsheet's.
    """
    text, pair, label = (None if name is None else str(name) for name in (text, pair, label))
    asked, is_plain = list(filter(None, (text, pair, label))), header is True and sheet is None
    path = path.to_frame() if hasattr(path, "to_frame") else path  # one column, as a Series
    if is_frame(path):
        if not is_plain:
            raise BadArgument(f"header and sheet are for files, and this is a {type(path).__name__}.")
        return from_table(from_frame(path, f"The {type(path).__name__}"), Path(), text, pair, label)
    if isinstance(path, str | os.PathLike) and not os.path.exists(os.path.expanduser(path)):  # noqa: PTH110, PTH111
        advice = wording("If it is a text and no path, put it in a list.", "Check the path, or upload the file.")
        raise BadArgument(f"{str(path)[:200]} does not exist. {advice}")
    path = as_path(path)
    origin: dict[str, Any] = {"path": str(path.absolute()), "text": text, "pair": pair, "label": label}
    origin |= {} if is_plain else {"header": header or False, "sheet": sheet}
    if is_table(path, with_header=is_plain and not asked):
        return from_table(read_table(path, asked, header, sheet), path.parent, text, pair, label, origin)
    if asked or sheet is not None:
        raise BadArgument(f"{path} has no columns to choose from. Give a table, such as a CSV or Excel file.")
    inputs: list[Any]
    if path.is_dir():
        inputs = sorted(file for file in path.glob("[!.]*") if file.suffix.lower() in _MEDIA_SUFFIXES)
        if not inputs:
            raise BadArgument(f"The folder {path} holds no audio or image files. For texts, name one file.")
    else:
        inputs = [path] if path.suffix.lower() in _MEDIA_SUFFIXES else lines_of(read_text(path))
    if not inputs:
        raise BadArgument(f"{path} holds no inputs.")
    return Inputs(inputs, None, origin)


def is_table(path: Path, with_header: bool = False) -> bool:
    """A text file is one if its lines have tabs; `with_header`, only if they are under a row of names."""
    if path.is_dir() or path.suffix.lower() in _MEDIA_SUFFIXES:
        return False
    return suffix_of(path) in TABLE_SUFFIXES or is_tabbed(read_text(path), with_header)


def from_table(
    table: Table,
    folder: Path,
    text: str | None,
    pair: str | None,
    label: str | None,
    origin: dict[str, Any] | None = None,
) -> Inputs:
    """With no `text`, that is the one column that holds words. Names of media files are relative to `folder`."""
    if table.problem:
        raise BadArgument(table.problem)
    if not table.numbers:
        under = f" below its header. {no_header_advice()}" if table.header else "."
        raise BadArgument(f"{table.name} holds no inputs{under}")
    is_named = bool(text or pair or label)
    pair, label = (name and _column(table, name) for name in (pair, label))
    text = _column(table, text) if text else _only_column(table, (pair, label))
    inputs = _cells(table, text, "input" if not pair else "text")
    if pair:
        inputs = list(zip(inputs, _cells(table, pair, "text"), strict=True))
    elif any(map(is_stored_file, inputs)):
        inputs = _unpacked(table, inputs, folder)
    elif all(isinstance(name, str) and name.lower().endswith(tuple(_MEDIA_SUFFIXES)) for name in inputs):
        inputs = [folder / name for name in inputs]
    found = Inputs(inputs, _labels(table, label) if label else None, origin)
    found.notes = tuple(_notes(table, is_named or text.casefold() == "text", origin or {}))
    return found


def is_stored_file(value: object) -> bool:
    """As `datasets` keeps audio and images."""
    return isinstance(value, dict) and value.keys() == {"bytes", "path"}


def _column(table: Table, name: str) -> str:
    if (found := table.find(name)) is None:
        rows = (number for number, cells in table.top.items() if key_of_name(name) in map(key_of_name, cells))
        advice = ""
        if number := next(rows, None):
            advice = (
                f" Its {table.unit} {number} has that name. If that is the header, set header={number}, or --header."
            )
        raise BadArgument(f"{table.name} has no column {name!r}. {_choices(table)}{advice}")
    return found


def _only_column(table: Table, taken: Iterable[str | None]) -> str:
    free = {name: cells for name, cells in table.columns.items() if name not in taken}
    for holds_inputs in (has_roles, is_stored_file, has_letters):
        if len(found := [name for name, cells in free.items() if any(map(holds_inputs, cells))]) == 1:
            return found[0]
    name = re.sub(r"\AThe ", "the ", table.name)
    raise BadArgument(f"Choose the column of {name} with read_inputs(..., text=), or --text. {_choices(table)}")


def _choices(table: Table) -> str:
    listed = f"It has: {', '.join(name[:60] for name in table.columns)}."
    is_doubtful = table.header and not are_names(list(table.columns))
    return (
        f"{listed} That is its {table.unit} {table.header}, taken as the header. {no_header_advice()}"
        if is_doubtful
        else listed
    )


def _cells(table: Table, name: str, kind: str) -> list[Any]:
    """`kind` is a text, or an input of any kind."""
    for number, value in zip(table.numbers, table.columns[name], strict=True):
        if kind == "input" and (is_conversation(value) or is_stored_file(value)):
            continue
        if not (isinstance(value, str) and value.strip()):
            raise _lacks(table, number, "text", name, value)
    return [value.strip() if isinstance(value, str) else value for value in table.columns[name]]


def _unpacked(table: Table, stored: list[Any], folder: Path) -> list[Path]:
    """Files whose bytes are in the table are written out, and stay until the process ends."""
    scratch, paths = Path(tempfile.mkdtemp(prefix="workbench-")), []
    atexit.register(shutil.rmtree, scratch, ignore_errors=True)
    for number, file in zip(table.numbers, stored, strict=True):
        if not (is_stored_file(file) and any(file.values())):
            raise BadArgument(f"{table.name}, {table.unit} {number} has no file. Fill or remove that row.")
        if file["bytes"]:
            paths.append(scratch / f"{number} {Path(file['path'] or '').name}".strip())
            paths[-1].write_bytes(file["bytes"])
        else:
            paths.append(folder / file["path"])
    return paths


def _notes(table: Table, is_confirmed: bool, origin: dict[str, Any]) -> Iterable[str]:
    """A header `is_confirmed` if it holds a name that was expected."""
    name = Path(table.name).name
    if table.sheets[1:] and not origin.get("sheet"):
        yield f"The sheet {table.sheet!r} of {name} was read. For another, set sheet=, or --sheet."
    if table.header and origin.get("header", True) is True:
        said = f"{table.unit.title()} {table.header} of {name} is its header: {', '.join(table.columns)[:100]}"
        if table.header != next(iter(table.top)):
            yield f"{said.rstrip('.')}. What is above it is left out."
        elif not is_confirmed:
            yield f"{said.rstrip('.')}. {no_header_advice()}"


def _lacks(table: Table, number: int, what: str, column: str, value: object) -> BadArgument:
    found = "" if value is None or not str(value).strip() else f", but {value!r:.80}"
    where = f"{table.name}, {table.unit} {number}"
    return BadArgument(f"{where} has no {what} in the column {column!r}{found}. Fill or remove that row.")


def _labels(table: Table, column: str) -> list[str]:
    """A list gives a `Listed` label, and so do SQuAD's answers, which are under the key "text"."""
    classes = {str(number): Named(name, number) for number, name in enumerate(table.classes.get(column, ()))}

    def label(value: Any, row: int) -> str:
        if isinstance(value, dict) and "text" in value:
            return label(value["text"], row)
        if isinstance(value, Listed | list | tuple | np.ndarray):
            return Listed(label(part, row) for part in getattr(value, "parts", value))
        if not (isinstance(value, str | int | float) and (text := str(value).strip())):
            raise _lacks(table, row, "label", column, value)
        text = re.sub(r"\A(-?\d+)\.0+\Z", r"\1", text)  # pandas writes the class 1 as 1.0 once a column has had a gap
        if classes and text not in classes:  # datasets gives -1 to a row that nobody has labelled
            raise _lacks(table, row, "label", column, value)
        return classes.get(text, text)

    return list(map(label, table.columns[column], table.numbers))
