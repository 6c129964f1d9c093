"""Tables as people keep them, in files or in memory, as named columns. pandas reads them."""

import io
import json
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from workbench.data import grids
from workbench.data.chat import is_conversation
from workbench.data.grids import Grid, key_of_name
from workbench.data.text_files import read_bytes, read_text, suffix_of
from workbench.errors import BadArgument, explain, wording
from workbench.tasks.labels import Listed

_DELIMITERS = {".csv": ",;\t", ".tsv": "\t,;", ".psv": "|"}
_JSON = {".json", ".jsonl", ".ndjson"}
_SPREADSHEETS = {".xlsx", ".xlsm", ".xls", ".ods"}
_ARROW = {".parquet", ".feather", ".arrow"}
TABLE_SUFFIXES = {*_DELIMITERS, *_JSON, *_SPREADSHEETS, *_ARROW}


@dataclass(frozen=True)
class Table:
    """`numbers` has each row's, in the `unit` that its owner counts in."""

    name: str
    columns: dict[str, list[Any]]
    numbers: list[int]
    unit: str = "row"
    header: int | None = None
    top: dict[int, list[str]] = field(default_factory=dict)  # the rows that could be the header, where that is a choice
    sheet: str | None = None
    sheets: tuple[str, ...] = ()
    problem: str = ""  # why the rows do not fit under that header
    classes: dict[str, list[str]] = field(default_factory=dict)  # the names behind a column's numbers

    def find(self, name: object) -> str | None:
        """The column of this name, or else the only one that has it in another letter case."""
        alike = [column for column in self.columns if key_of_name(column) == key_of_name(str(name))]
        return str(name) if str(name) in self.columns else alike[0] if len(alike) == 1 else None


def no_header_advice() -> str:
    return wording("If it has none, set header=False, or --no-header.", "If it has none, set Header to None.")


def is_frame(inputs: object) -> bool:
    """Of pandas, polars, pyarrow or datasets."""
    return hasattr(type(inputs), "columns") or hasattr(type(inputs), "column_names")


def read_table(
    path: Path, asked: Collection[str] = (), header: int | bool | None = True, sheet: str | None = None
) -> Table:
    """The `asked` columns help to find the header and the sheet. Any other kind of file is text, with tabs."""
    if not (header is None or isinstance(header, bool) or (isinstance(header, Integral) and header >= 1)):
        raise BadArgument(f"header must be the number of its row, from 1, or False for none, not {header!r}.")
    suffix = suffix_of(path)
    if suffix in _SPREADSHEETS:
        return _from_workbook(path, asked, header, sheet)
    if sheet is not None:
        raise BadArgument(f"{path} has no sheets to choose from.")
    if suffix not in _JSON | _ARROW:
        grid = grids.parse(read_text(path), path, _DELIMITERS.get(suffix, "\t"), bool(header))
        return _from_grid(str(path), grid, asked, header)
    if header is not True:
        raise BadArgument(f"{path} names its own columns, so it has no header row to choose.")
    return _from_json(path) if suffix in _JSON else from_frame(_read_frame(path), str(path))


def from_frame(frame: Any, name: str) -> Table:
    if isinstance(frame, Mapping):
        raise BadArgument(f"{name} holds several splits. Give one of them: {', '.join(map(str, frame))}.")
    if not hasattr(frame, "__len__"):
        raise BadArgument(f"{name} is not in memory. Give a part of it, as a DataFrame or a Dataset.")
    classes = _classes(frame) if hasattr(type(frame), "column_names") else {}
    frame = frame.to_pandas() if hasattr(frame, "to_pandas") else frame
    if indexes := [level for level in frame.index.names if level is not None and level not in frame.columns]:
        frame = frame.reset_index(indexes)
    names = [str(column).strip() for column in frame.columns]
    cells = frame.astype(object).where(frame.notna(), None)
    columns = {column: list(map(_plain, cells.iloc[:, place])) for place, column in enumerate(names)}
    return Table(name, columns, list(range(1, len(frame) + 1)), problem=_twice(name, names), classes=classes)


def _classes(frame: Any) -> dict[str, list[str]]:
    """The names of each ClassLabel column, plain or in a list, which `datasets` keeps in the Arrow schema."""
    schema = frame.features.arrow_schema if hasattr(frame, "features") else frame.schema
    about, found = json.loads((schema.metadata or {}).get(b"huggingface", "{}")), {}
    for column, feature in about.get("info", {}).get("features", {}).items():
        feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel" and feature.get("names"):
            found[column.strip()] = feature["names"]
    return found


def _read_frame(path: Path) -> Any:
    """For a spreadsheet, a frame for each sheet."""
    import pandas as pd
    from pyarrow import ipc, parquet

    content, suffix = read_bytes(path), suffix_of(path)
    try:
        if suffix in _SPREADSHEETS:
            return pd.read_excel(
                io.BytesIO(content), None, header=None, dtype=object, na_filter=False, engine="calamine"
            )
        if suffix == ".parquet":
            return parquet.read_table(io.BytesIO(content))
        return (ipc.open_file if content.startswith(b"ARROW1") else ipc.open_stream)(content).read_all()
    except Exception as error:  # each engine has errors of its own
        cause = explain(error)[:200].rstrip(".")
        raise BadArgument(f"{path} cannot be read as {suffix} ({cause}). Save it again, with no password.") from error


def _from_workbook(path: Path, asked: Collection[str], header: int | bool | None, sheet: str | None) -> Table:
    """With no `sheet`, it is the first that has the `asked` columns."""
    sheets = {}
    for title, frame in _read_frame(path).items():
        rows = ([str(cell).strip() for cell in cells] for cells in frame.fillna("").to_numpy().tolist())
        if filled := {number: cells for number, cells in enumerate(rows, 1) if any(cells)}:
            sheets[title] = Grid(filled)
    titles = [title for title in sheets if sheet is None or title.casefold() == str(sheet).casefold()]
    if not sheets:
        return Table(str(path), {}, [])
    if not titles:
        raise BadArgument(f"{path} has no sheet {sheet!r} with anything in it. It has: {', '.join(sheets)}.")
    tables = [
        _from_grid(str(path), sheets[title], asked, header, sheet=title, sheets=tuple(sheets)) for title in titles
    ]
    return next((table for table in tables if all(map(table.find, asked or ["text"]))), tables[0])


def _from_grid(name: str, grid: Grid, asked: Collection[str], header: int | bool | None, **where: Any) -> Table:
    unit, problem = "line" if grid.delimiter else "row", ""
    if not grid.rows:
        return Table(name, {}, [])
    number = grid.header(asked) if header is True else int(header) if header else None
    other = "If another mark divides its cells, name that in a first line, such as sep=^"
    quote = f" Quote texts that hold {grid.delimiter!r}. {other}" if grid.delimiter else ""
    if number is None:
        widths = {row: len(cells) for row, cells in grid.rows.items()}
        first = next(iter(widths.values()))
        names = [str(place + 1) for place in range(first)]
        if uneven := next((row for row, width in widths.items() if width != first), None):
            problem = f"{name}, {unit} {uneven} has {widths[uneven]} cells, and the first has {first}.{quote}"
    elif number not in grid.rows:
        names, problem = [], f"{name} has nothing in {unit} {number}, so that is not its header."
    else:
        names = grid.rows[number]
        if row := grid.first_unnamed(number):
            problem = f"{name}, {unit} {row} has a cell that the header, {unit} {number}, gives no name.{quote}"
        elif twice := _twice(name, names):
            problem = f"{twice} Its header is taken to be {unit} {number}. {no_header_advice()}"
    rows = {row: cells for row, cells in grid.rows.items() if row > (number or 0)}
    columns = {
        column: [cells[place] if place < len(cells) else "" for cells in rows.values()]
        for place, column in enumerate(names)
        if column
    }
    return Table(name, columns, list(rows), unit, number, grid.top, problem=problem, **where)


def _from_json(path: Path) -> Table:
    """Either suffix may hold either form: `datasets` writes JSON Lines as .json."""
    text = read_text(path)
    lines = {number: line for number, line in enumerate(text.split("\n"), 1) if line.strip()}
    is_lines = not lines
    with suppress(BadArgument, StopIteration):
        first = _loads(next(iter(lines.values())), path)
        is_lines = len(lines) > 1 or _is_one_row(first, suffix_of(path) == ".json")
    if is_lines:
        return _from_records(str(path), {number: _loads(line, path, number) for number, line in lines.items()}, "line")
    whole = _loads(text, path)
    if isinstance(whole, dict):
        whole = _records_in(whole, path)
    return _from_records(str(path), dict(enumerate(whole if isinstance(whole, list) else [whole], 1)), "item")


def _is_one_row(value: Any, may_be_columns: bool) -> bool:
    if isinstance(value, list):
        return has_roles(value)
    return not (may_be_columns and isinstance(value, dict))


def _records_in(whole: dict[str, Any], path: Path) -> list[Any]:
    """An object may hold the array under a key, or an entry for each column, as `DataFrame.to_json` writes them."""
    import pandas as pd

    nested = {key: value for key, value in whole.items() if isinstance(value, list | dict)}
    arrays = [key for key, value in nested.items() if is_conversation(value)]
    if not nested or any(map(has_roles, nested.values())):
        return [whole]
    if arrays[1:]:
        raise BadArgument(f"{path} holds several tables: {', '.join(arrays)}. Save one as a file of its own.")
    if arrays:
        return whole[arrays[0]]
    try:
        is_split = whole.keys() >= {"columns", "data"}
        frame = pd.DataFrame(whole["data"], columns=whole["columns"]) if is_split else pd.DataFrame(nested)
    except (ValueError, TypeError) as error:
        raise BadArgument(f"{path} is not a table. Save it as an array, with an object for each row.") from error
    return frame.astype(object).where(frame.notna(), None).to_dict("records")


def _loads(text: str, path: Path, first_line: int = 1) -> Any:
    try:
        return json.loads(text, parse_constant=lambda _: None)  # NaN marks a missing value
    except json.JSONDecodeError as error:
        raise BadArgument(f"{path}, line {first_line + error.lineno - 1} is not JSON: {error.msg}.") from error


def _from_records(name: str, records: Mapping[int, Any], unit: str) -> Table:
    rows = list(map(_as_row, records.values()))
    names = dict.fromkeys(column for row in rows for column in row if column)
    return Table(name, {column: [row.get(column) for row in rows] for column in names}, list(records), unit)


def _as_row(record: Any) -> dict[str, Any]:
    """The cells of an array are numbered, as in a table with no header."""
    if isinstance(record, list) and not is_conversation(record):
        record = {str(place): cell for place, cell in enumerate(record, 1)}
    return {key: _plain(value) for key, value in record.items()} if isinstance(record, dict) else {"text": record}


def has_roles(value: Any) -> bool:
    return is_conversation(value) and "role" in value[0]


def _plain(value: Any) -> Any:
    """In Python's own types. A list of words, or of their tags, becomes one text."""
    if isinstance(value, np.ndarray) and has_roles(value.tolist()):  # Arrow gives each message the keys of all
        return [{key: _listed(part) for key, part in message.items() if part is not None} for message in value]
    value = _listed(value)
    is_words = isinstance(value, list) and all(isinstance(x, str | int) and len(str(x).split()) == 1 for x in value)
    return Listed(map(str, value)) if is_words else value


def _listed(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def _twice(name: str, names: Iterable[str]) -> str:
    seen: set[str] = set()
    for column in filter(None, names):
        if column in seen:
            return f"{name} has two columns named {column[:80]!r}."
        seen.add(column)
    return ""
