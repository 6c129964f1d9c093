"""Tables as people keep them, in files or in memory, as named columns."""

import io
import json
import math
import zipfile
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any

import numpy as np

from workbench.data import grids
from workbench.data.chat import is_conversation
from workbench.data.grids import Grid, key_of_name
from workbench.data.text_files import File
from workbench.errors import BadArgument, wording
from workbench.files import parse_json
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
    header: int | None = None  # its number; 0 if there is none, and None if that is no choice or is still open
    top: Grid = field(default_factory=dict)  # the rows that could be the header, where that is a choice
    sheet: str | None = None
    sheets: tuple[str, ...] = ()
    problem: str = ""  # why it cannot be read under that header
    classes: dict[str, list[str]] = field(default_factory=dict)  # the names behind a column's numbers
    rows: dict[int, int] = field(default_factory=dict)  # a spreadsheet's number for each line, where that differs

    def place(self, number: int) -> str:
        """Where its owner finds that row."""
        sheet = f", sheet {self.sheet!r}" if self.sheets[1:] else ""
        row = f" (row {self.rows[number]} in a spreadsheet)" if number in self.rows else ""
        return f"{self.name}{sheet}, {self.unit} {number}{row}"

    @property
    def header_note(self) -> str:
        """Which row was taken as the header. It is empty for a format that names its own columns."""
        if self.header:
            return f"{self.unit.title()} {self.header} was taken as the header."
        return f"There is no header, so the first {self.unit} is an input." if self.header == 0 else ""

    def find(self, name: object) -> str | None:
        """The column of this name, or else the only one that has it in another letter case."""
        alike = [column for column in self.columns if key_of_name(column) == key_of_name(str(name))]
        return str(name) if str(name) in self.columns else alike[0] if len(alike) == 1 else None


def is_frame(inputs: object) -> bool:
    """Of pandas, polars, pyarrow or datasets."""
    return hasattr(type(inputs), "columns") or hasattr(type(inputs), "column_names")


def is_table(file: File, with_header: bool = False) -> bool:
    """A text file is one if its lines have tabs; `with_header`, only if they are under a row of names."""
    return file.suffix in TABLE_SUFFIXES or grids.is_tabbed(file.text, with_header)


def read_table(
    file: File, asked: Collection[str] = (), header: int | bool | None = True, sheet: str | None = None
) -> Table:
    """The `asked` columns help to find the header and the sheet. Any other kind of file is text, with tabs."""
    if not (header is None or isinstance(header, bool) or (isinstance(header, Integral) and header >= 1)):
        raise BadArgument(f"header must be the number of its row, from 1, or False for none, not {header!r}.")
    if sheet is not None and file.suffix not in _SPREADSHEETS:
        raise BadArgument(f"{file.path} has no sheets to choose from.")
    if header is not True and file.suffix in _JSON | _ARROW:
        raise BadArgument(f"{file.path} names its own columns, so it has no header row to choose.")
    if file.suffix in _JSON:
        return _from_json(file)
    if file.suffix not in _SPREADSHEETS | _ARROW:
        grid, delimiter, rows = grids.split(file, _DELIMITERS.get(file.suffix, "\t"), bool(header))
        table = replace(_from_grid(str(file.path), grid, asked, header, delimiter), rows=rows)
        return read_table(file, header=False) if header and table.header == 0 else table  # its delimiter may differ
    if file.path.is_file() and not file.path.stat().st_size:
        raise BadArgument(f"{file.path} holds no inputs: it is empty. Save or copy it again.")
    try:
        return _from_arrow(file) if file.suffix in _ARROW else _from_workbook(file, asked, header, sheet)
    except (BadArgument, ImportError, KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # each library has errors of its own, and one written in Rust may panic
        cause = "it is damaged, locked with a password, too large for memory, or another kind of file"
        raise BadArgument(f"{file.path} cannot be read as {file.suffix}: {cause}. Save it again.") from error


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
    about, found = parse_json((schema.metadata or {}).get(b"huggingface", "{}")), {}
    for column, feature in about.get("info", {}).get("features", {}).items():
        feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel" and feature.get("names"):
            found[column.strip()] = list(map(str, feature["names"]))
    return found


def _from_arrow(file: File) -> Table:
    from pyarrow import ipc, parquet

    content = file.read_bytes()
    if file.suffix == ".parquet":
        about = parquet.read_metadata(io.BytesIO(content))
        file.check_size(sum(about.row_group(group).total_byte_size for group in range(about.num_row_groups)))
        return from_frame(parquet.read_table(io.BytesIO(content)), str(file.path))
    reader = ipc.open_file if content.startswith(b"ARROW1") else ipc.open_stream  # datasets saves streams
    return from_frame(reader(content).read_all(), str(file.path))


def _from_workbook(file: File, asked: Collection[str], header: int | bool | None, sheet: str | None) -> Table:
    """With no `sheet`, it is the first that has the `asked` columns, or else the first that is more than a title."""
    import pandas as pd

    if zipfile.is_zipfile(content := io.BytesIO(file.read_bytes())):
        file.check_size(sum(part.file_size for part in zipfile.ZipFile(content).infolist()))
    frames = pd.read_excel(content, None, header=None, dtype=object, na_filter=False, engine="calamine")
    sheets = {title: grids.grid_of(enumerate(cells.fillna("").to_numpy(), 1)) for title, cells in frames.items()}
    sheets = {title: grid for title, grid in sheets.items() if grid}
    tables = [
        replace(_from_grid(str(file.path), grid, asked, header), sheet=title, sheets=tuple(sheets))
        for title, grid in sheets.items()
        if sheet is None or title.casefold() == str(sheet).casefold()
    ]
    if sheets and not tables:
        raise BadArgument(f"{file.path} has no sheet {sheet!r} with anything in it. It has: {', '.join(sheets)}.")
    fitting = [table for table in tables if all(map(table.find, asked or ["text"]))]
    longer = [table for table in tables if len(table.top) > 1]
    return next(iter(fitting or longer or tables), Table(str(file.path), {}, []))


def _from_grid(name: str, grid: Grid, asked: Collection[str], header: int | bool | None, delimiter: str = "") -> Table:
    if not grid:
        return Table(name, {}, [])
    unit, problem = "line" if delimiter else "row", ""
    number, is_header = grids.find_header(grid, asked) if header is True else (int(header or 0), bool(header))
    other = "If another mark divides its cells, name that in a first line, such as sep=^"
    quote = f" Quote texts that hold {delimiter!r}. {other}" if delimiter else ""
    if is_header is False:
        number, width = 0, len(next(iter(grid.values())))
        names = [str(place + 1) for place in range(width)]
        if row := next((row for row, cells in grid.items() if len(cells) != width), None):
            title = " Remove any title above the table." * (width == 1)
            problem = f"{name}, {unit} {row} has {len(grid[row])} cells, and the first has {width}.{title}{quote}"
    elif not (names := grid.get(number, [])):
        problem = f"{name} has nothing in {unit} {number}, so that is not its header."
    elif is_header is None:
        advice = f"Set header={number} or header=False, or --header {number} or --no-header."
        problem = f"{name}, {unit} {number} may be a header or an input: {', '.join(names)[:100]!r}. "
        problem += wording(advice, "Choose it, or None, in Header.")
    elif row := grids.first_unnamed(grid, number):
        problem = f"{name}, {unit} {row} has a cell that the header, {unit} {number}, gives no name.{quote}"
    rows = {row: cells for row, cells in grid.items() if row > number}
    columns = {
        column: [cells[place] if place < len(cells) else "" for cells in rows.values()]
        for place, column in enumerate(names)
        if column
    }
    found = None if is_header is None else number
    return Table(name, columns, list(rows), unit, found, grids.top_of(grid), problem=problem or _twice(name, names))


def _from_json(file: File) -> Table:
    """Either suffix may hold either form: `datasets` writes JSON Lines as .json."""
    name, text, line = str(file.path), file.text, 0
    lines = {number: line for number, line in enumerate(text.split("\n"), 1) if line.strip()}
    try:
        records = {}
        for line in lines:
            records[line] = parse_json(lines[line])
    except ValueError as error:
        if records:
            raise _not_json(name, line, error) from error
        try:  # the first line is no value, so the whole file is one
            records, lines = {line: parse_json(text)}, {}
        except ValueError as error:
            raise _not_json(name, getattr(error, "lineno", line), error) from error
    whole = records[line] if len(records) == 1 else None
    if isinstance(whole, dict) and (file.suffix == ".json" or not lines):
        return _from_object(name, whole)
    if isinstance(whole, list) and not (lines and has_roles(whole)):
        return _from_records(name, enumerate(whole, 1))
    return _from_records(name, records.items(), "line")


def _not_json(name: str, line: int, error: ValueError) -> BadArgument:
    cause = error.msg if isinstance(error, json.JSONDecodeError) else error
    return BadArgument(f"{name}, line {line} is not JSON that can be read: {cause}.")


def _from_object(name: str, whole: dict[str, Any]) -> Table:
    """It may be one row, hold the rows under a key, or have an entry for each column, as pandas writes them."""
    import pandas as pd

    nested = {key: value for key, value in whole.items() if isinstance(value, list | dict)}
    arrays = [key for key, value in nested.items() if is_conversation(value)]
    if not nested or any(map(has_roles, nested.values())):
        return _from_records(name, [(1, whole)])
    if arrays[1:]:
        raise BadArgument(f"{name} holds several tables: {', '.join(arrays)}. Save one as a file of its own.")
    if arrays:
        return _from_records(name, enumerate(whole[arrays[0]], 1))
    try:
        is_split = whole.keys() >= {"columns", "data"}
        frame = pd.DataFrame(whole["data"], columns=whole["columns"]) if is_split else pd.DataFrame(nested)
    except (ValueError, TypeError) as error:
        raise BadArgument(f"{name} is not a table. Save it as an array, with an object for each row.") from error
    return from_frame(frame, name)


def _from_records(name: str, records: Iterable[tuple[int, Any]], unit: str = "item") -> Table:
    """The cells of an array are numbered, as in a table with no header."""
    rows = {}
    for number, record in records:
        if isinstance(record, list) and not is_conversation(record):
            record = {str(place): cell for place, cell in enumerate(record, 1)}
        rows[number] = record if isinstance(record, dict) else {"text": record}
    names = dict.fromkeys(column for row in rows.values() for column in row if column)
    return Table(name, {column: [_plain(row.get(column)) for row in rows.values()] for column in names}, [*rows], unit)


def has_roles(value: Any) -> bool:
    return is_conversation(value) and "role" in value[0]


def _plain(value: Any) -> Any:
    """In Python's own types. A list of words, or of their tags, becomes one text."""
    if isinstance(value, np.ndarray) and has_roles(value.tolist()):  # Arrow gives each message the keys of all
        return [{key: as_python(part) for key, part in message.items() if part is not None} for message in value]
    if isinstance(value := as_python(value), float) and not math.isfinite(value):  # NaN marks a missing value
        return None
    is_words = isinstance(value, list) and all(isinstance(x, str | int) and len(str(x).split()) == 1 for x in value)
    return Listed(map(str, value)) if is_words else value


def as_python(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def _twice(name: str, names: Iterable[str]) -> str:
    twice = [column for column, count in Counter(filter(None, names)).items() if count > 1]
    return f"{name} has two columns named {twice[0][:80]!r}." if twice else ""
