"""From a file, folder or table that a user names to a list of inputs: texts, pairs, or paths of media."""

import atexit
import os
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

from workbench.data import tables
from workbench.data.chat import is_conversation
from workbench.data.grids import has_letters, key_of_name
from workbench.data.media_files import is_media
from workbench.data.tables import TABLE_SUFFIXES, Table, as_python, has_roles, is_frame, is_table, read_table
from workbench.data.text_files import File, lines_of
from workbench.errors import BadArgument, wording
from workbench.files import as_path, writing
from workbench.tasks.labels import Label, Listed, Named

Origin = dict[str, Any]  # arguments of `read_inputs`


class Inputs(list[Any]):
    """A list that knows the right answer for each input, and the `read_inputs` arguments that give it again."""

    notes: tuple[str, ...] = ()  # on what was assumed in reading it
    source = ""  # what a report calls it

    def __init__(self, inputs: list[Any], labels: list[str] | None = None, origin: Origin | None = None) -> None:
        super().__init__(inputs)
        self._as_read, self._labels, self._origin = list(inputs), labels, origin
        self.source = Path(origin["path"]).name if origin else ""

    @property
    def labels(self) -> list[str] | None:
        if self._labels is not None and self != self._as_read:
            raise BadArgument("The list of inputs was changed, so its labels no longer line up. Slice it instead.")
        return self._labels

    @property
    def origin(self) -> Origin | None:
        return self._origin if self._origin and self == self._as_read else None

    @origin.setter
    def origin(self, origin: Origin | None) -> None:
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
        return from_table(tables.from_frame(path, f"The {type(path).__name__}"), Path(), text, pair, label)
    if isinstance(path, str | os.PathLike) and not os.path.exists(os.path.expanduser(path)):  # noqa: PTH110, PTH111
        advice = wording("If it is a text and no path, put it in a list.", "Check the path, or upload the file.")
        raise BadArgument(f"{str(path)[:200]} does not exist. {advice}")
    file = File(path := as_path(path))
    origin: Origin = {"path": str(path.absolute()), "text": text, "pair": pair, "label": label}
    origin |= {} if is_plain else {"header": header or False, "sheet": sheet}
    inputs: list[Any]
    if path.is_dir():
        if not (inputs := sorted(filter(is_media, path.glob("[!.]*")))):
            raise BadArgument(f"The folder {path} holds no audio or image files. For texts, name one file.")
    elif file.suffix not in TABLE_SUFFIXES and is_media(path):
        inputs = [path]
    elif is_table(file, with_header=is_plain and not asked):
        table = read_table(file, asked, header, sheet)
        found = from_table(table, path.parent, text, pair, label, origin)
        if table.sheets[1:] and sheet is None:
            found.notes += (f"The sheet {table.sheet!r} of {path.name} was read. For another, set sheet=, or --sheet.",)
        if table.header_note and header is True and not asked:  # a column's name leaves no doubt
            other = "header=False, or --no-header" if table.header else "header=1, or --header 1"
            found.notes += (f"{path.name}: {table.header_note} If that is wrong, set {other}.",)
        return found
    else:
        inputs = lines_of(file.text)
    if asked or sheet is not None:
        raise BadArgument(f"{path} has no columns to choose from. Give a table, such as a CSV or Excel file.")
    if not inputs:
        raise BadArgument(f"{path} holds no inputs.")
    return Inputs(inputs, None, origin)


def from_table(
    table: Table, folder: Path, text: str | None, pair: str | None, label: str | None, origin: Origin | None = None
) -> Inputs:
    """With no `text`, that is the one column that holds words. Names of media files are relative to `folder`."""
    if table.problem:
        raise BadArgument(table.problem)
    if not table.numbers:
        raise BadArgument(f"{table.name} holds no inputs{' below its header' if table.header else ''}.")
    pair, label = (name and _column(table, name) for name in (pair, label))
    text = _column(table, text) if text else _only_column(table, (pair, label))
    inputs: list[Any]
    if pair:
        inputs = list(zip(_texts(table, text), _texts(table, pair), strict=True))
    elif any(map(is_stored_file, table.columns[text])):
        inputs = _unpacked(table, text, folder)
    else:
        inputs = _texts(table, text, or_conversations=True)
        if all(isinstance(name, str) and is_media(folder / name) for name in inputs):
            inputs = [folder / name for name in inputs]
    return Inputs(inputs, _labels(table, label) if label else None, origin)


def is_stored_file(value: object) -> bool:
    """As `datasets` keeps audio and images."""
    return isinstance(value, dict) and value.keys() == {"bytes", "path"}


def _column(table: Table, name: str) -> str:
    if (found := table.find(name)) is None:
        advice = ""
        if row := next((row for row, cells in table.top.items() if key_of_name(name) in map(key_of_name, cells)), 0):
            advice = f" Its {table.unit} {row} has that name. If that is the header, set header={row}, or --header."
        raise BadArgument(f"{table.name} has no column {name!r}. {_choices(table)}{advice}")
    return found


def _only_column(table: Table, taken: tuple[str | None, ...]) -> str:
    free = {name: cells for name, cells in table.columns.items() if name not in taken}
    for holds_inputs in (has_roles, is_stored_file, has_letters):
        if len(found := [name for name, cells in free.items() if any(map(holds_inputs, cells))]) == 1:
            return found[0]
    name = re.sub(r"\AThe ", "the ", table.name)
    raise BadArgument(f"Choose the column of {name} with read_inputs(..., text=), or --text. {_choices(table)}")


def _choices(table: Table) -> str:
    where = f" in {table.unit} {table.header}" if table.header else ""
    return f"It has{where}: {', '.join(name[:60] for name in table.columns)}."


def _lacks(table: Table, row: int, what: str, column: str, value: object = None) -> BadArgument:
    found = "" if value is None or not str(value).strip() else f", but {value!r:.80}"
    return BadArgument(f"{table.place(row)} has no {what} in the column {column!r}{found}. Fill or remove that row.")


def _texts(table: Table, column: str, or_conversations: bool = False) -> list[Any]:
    for row, value in zip(table.numbers, table.columns[column], strict=True):
        if not (value.strip() if isinstance(value, str) else or_conversations and is_conversation(value)):
            raise _lacks(table, row, "text", column, value)
    return [value.strip() if isinstance(value, str) else value for value in table.columns[column]]


def _unpacked(table: Table, column: str, folder: Path) -> list[Path]:
    """Files whose bytes are in the table are written out, and stay until the process ends."""
    with writing(f"the files in {table.name} to {tempfile.gettempdir()}"):
        scratch, paths = Path(tempfile.mkdtemp(prefix="workbench-")), []
        atexit.register(shutil.rmtree, scratch, ignore_errors=True)
        for row, file in zip(table.numbers, table.columns[column], strict=True):
            content, name = (file["bytes"], str(file["path"] or "")) if is_stored_file(file) else (None, "")
            if content and isinstance(content, bytes):
                paths.append(scratch / f"{row} {Path(name).name}".strip())
                paths[-1].write_bytes(content)
            elif name and not content:
                paths.append(folder / name)
            else:
                raise _lacks(table, row, "file", column)
    return paths


def _labels(table: Table, column: str) -> list[str]:
    """A list gives a `Listed` label, and so do SQuAD's answers, which are under the key "text"."""
    classes = {str(number): name for number, name in enumerate(table.classes.get(column, ()))}

    def label(value: Any, row: int, is_part: bool = False) -> str:
        value = as_python(value.get("text", value) if isinstance(value, dict) else value)
        place = f"{table.place(row)}, column {column!r}"
        if isinstance(value, Listed | list | tuple) and not is_part:
            return Listed(label(part, row, is_part=True) for part in getattr(value, "parts", value)).at(place)
        # pandas writes the class 1 as 1.0 once a column has had a gap, and datasets gives -1 to an unlabelled row.
        text = re.sub(r"\A(-?\d+)\.0+\Z", r"\1", str(value).strip()) if isinstance(value, str | int | float) else ""
        if not text or (classes and text not in classes):
            raise _lacks(table, row, "label", column, value)
        return (Named(classes[text], int(text)) if classes else Label(text)).at(place)

    return list(map(label, table.columns[column], table.numbers))
