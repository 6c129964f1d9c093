"""From a file or folder that a user names to a list of inputs: lines, the columns of a table, or paths of media."""

import csv
import io
import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from workbench.data.chat import is_conversation
from workbench.data.media_files import AUDIO_SUFFIXES, IMAGE_SUFFIXES
from workbench.errors import BadArgument
from workbench.files import as_path

_MEDIA_SUFFIXES = AUDIO_SUFFIXES | IMAGE_SUFFIXES
_OTHER_TABLES = {".xlsx", ".xls", ".ods", ".parquet", ".arrow", ".feather"}
TABLE_SUFFIXES = {".csv", ".tsv", ".jsonl", ".ndjson"}
_MESSAGES = re.compile(r'\s*\[[^\[]*"role"\s*:.*\]\s*$')  # a line that is one conversation
MOST_TEXT_BYTES = 2 * 10**9


class Inputs(list[Any]):
    """A list that knows the right answer for each input, and the `read_inputs` arguments that give it again."""

    def __init__(
        self, inputs: list[Any], labels: list[str] | None = None, origin: dict[str, Any] | None = None
    ) -> None:
        super().__init__(inputs)
        self._as_read, self._labels, self._origin = list(inputs), labels, origin

    @property
    def labels(self) -> list[str] | None:
        if self._labels is not None and self != self._as_read:
            raise BadArgument("The list of inputs was changed, so its labels no longer line up. Slice it instead.")
        return self._labels

    @property
    def origin(self) -> dict[str, Any] | None:
        return self._origin if self._origin and self == self._as_read else None

    def __getitem__(self, index: Any) -> Any:
        part = super().__getitem__(index)
        return Inputs(part, self.labels[index]) if isinstance(index, slice) and self.labels else part


def read_inputs(
    path: str | os.PathLike[str], text: str | None = None, pair: str | None = None, label: str | None = None
) -> list[Any]:
    """The inputs in a file or folder, as a list that `compare` takes.

    A text file gives one input a line. A table (.csv, .tsv, .jsonl) gives its column `text`, or pairs of `text` and
    `pair`; `label` is its column of right answers. An audio or image file, a folder of them, or a column of their
    names, gives paths. In JSON Lines, a column may hold lists of messages.
    """
    if isinstance(path, str | os.PathLike) and not os.path.exists(os.path.expanduser(path)):  # noqa: PTH110, PTH111
        raise BadArgument(f"{str(path)[:200]} does not exist. If it is a text and no path, put it in a list.")
    path = as_path(path)
    suffix = path.suffix.lower()
    is_table = suffix in TABLE_SUFFIXES
    inputs: list[Any]
    labels = None
    if suffix in _OTHER_TABLES:
        raise BadArgument(
            f"{path} is a table of a kind that is not read. Save it as CSV, or pass its column as a list."
        )
    if (text or pair or label) and not is_table:
        raise BadArgument(f"{path} has no columns to choose from. Tables are .csv, .tsv and .jsonl files.")
    if path.is_dir():
        inputs = sorted(file for file in path.glob("[!.]*") if file.suffix.lower() in _MEDIA_SUFFIXES)
        if not inputs:
            raise BadArgument(f"The folder {path} holds no audio or image files. For texts, name one file.")
    elif suffix in _MEDIA_SUFFIXES:
        inputs = [path]
    elif is_table:
        inputs, labels = read_table(path, text, pair, label)
        if pair is None and all(str(name).lower().endswith(tuple(_MEDIA_SUFFIXES)) for name in inputs):
            inputs = [path.parent / name for name in inputs]
    elif suffix == ".json":
        raise BadArgument(f"{path} is JSON. Save it as JSON Lines (.jsonl), with one object a line.")
    else:
        inputs = read_lines(path)
    if not inputs:
        raise BadArgument(f"{path} holds no inputs.")
    origin = {"path": str(path.absolute()), "text": text, "pair": pair, "label": label}
    return Inputs(inputs, labels, origin)


def read_lines(path: Path) -> list[str]:
    return [line.strip() for line in _text(path).split("\n") if line.strip()]


def read_table(path: Path, text: str | None, pair: str | None, label: str | None) -> tuple[list[Any], list[str] | None]:
    """Its texts or pairs, and their labels. With no `text`, that is the one column that holds words."""
    if not (rows := _rows(path)):
        return [], None
    names = _names(rows.values())
    chats = [name for name in names if any(_has_roles(row.get(name)) for row in rows.values())]
    if text is None and len(chats) == 1:
        text = chats[0]
    if text is None:
        worded = [
            name
            for name in names
            if name not in (pair, label) and any(_has_letters(row.get(name)) for row in rows.values())
        ]
        if len(worded) != 1:
            raise BadArgument(f"Choose the column of {path} with text= or --text. It has: {', '.join(names)}.")
        text = worded[0]
    chosen = [text] if pair is None else [text, pair]
    for name in (*chosen, *([label] if label else [])):
        if name not in names:
            raise BadArgument(f"{path} has no column {name!r}. It has: {', '.join(names)}.")
        for line, row in rows.items():
            value, what = row.get(name), "text" if name in chosen else "label"
            if name == text and pair is None and is_conversation(value):
                continue
            if not isinstance(value, str if name in chosen else str | int | float) or not str(value).strip():
                raise BadArgument(f"{path}, line {line} has no {what} in the column {name!r}. Fill or remove that row.")
    cells = [
        [row[name].strip() if isinstance(row[name], str) else row[name] for name in chosen] for row in rows.values()
    ]
    inputs: list[Any] = [tuple(row) if pair else row[0] for row in cells]
    return inputs, [_label(row[label]) for row in rows.values()] if label else None


def read_columns(path: Path) -> dict[str, float]:
    """A table's columns, each with the mean number of words in a cell: the texts are where that is highest."""
    rows = _rows(path).values()
    return {
        name: sum(len(row[name].split()) for row in rows if _has_letters(row.get(name))) / len(rows)
        for name in _names(rows)
    }


def _text(path: Path) -> str:
    try:
        if (size := path.stat().st_size) > MOST_TEXT_BYTES:
            raise BadArgument(
                f"{path} is {size / 1e9:.1f} GB, and the limit is {MOST_TEXT_BYTES / 1e9:.0f}. Give a part."
            )
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise BadArgument(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from error
    except OSError as error:
        raise BadArgument(f"Cannot read {path}: {error.strerror}.") from error
    if "\0" in text:
        raise BadArgument(f"{path} is not UTF-8 text: it holds NUL bytes. Save it as UTF-8.")
    return text


def _rows(path: Path) -> dict[int, dict[str, Any]]:
    return _csv_rows(path) if path.suffix.lower().endswith("sv") else _json_rows(path)


def _names(rows: Iterable[dict[str, Any]]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row if name))


def _csv_rows(path: Path) -> dict[int, dict[str, Any]]:
    """Rows by line number. The header, which holds no prose, tells the delimiter."""
    content = re.sub(r'\A"?sep=."?[,;\t]*(?=\n)', "", _text(path))  # a hint to Excel
    header = content.lstrip().partition("\n")[0]
    delimiter = max("\t,;" if path.suffix.lower() == ".tsv" else ",;\t", key=header.count)
    reader = csv.reader(io.StringIO(content), delimiter=delimiter, skipinitialspace=True, strict=True)
    rows = {}
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                rows[reader.line_num] = cells
    except csv.Error as error:
        raise BadArgument(f"{path}, line {reader.line_num}: {error}. Check its quotes.") from error
    names = [name.strip() for name in rows.pop(min(rows), [])] if rows else []
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise BadArgument(f"{path} has two columns named {twice[0]!r}. Put a header first, with a name for each.")
    for line, cells in rows.items():
        if any(cells[len(names) :]) or any(
            not name and _has_letters(cell) for name, cell in zip(names, cells, strict=False)
        ):
            raise BadArgument(
                f"{path}, line {line} has a cell that the first row gives no name. Put the header first, with no title "
                f"above it, and quote texts that hold {delimiter!r}."
            )
        if any("\n" in cell and "\t" in cell for cell in cells):
            raise BadArgument(f"{path}: a quote that ends on line {line} spans whole rows. Double the quotes in texts.")
    return {line: dict(zip(names, cells, strict=False)) for line, cells in rows.items()}


def _json_rows(path: Path) -> dict[int, dict[str, Any]]:
    rows = {}
    for number, line in enumerate(_text(path).split("\n"), 1):
        if line.lstrip().startswith("[") and not _MESSAGES.match(line):
            raise BadArgument(f"{path}, line {number} starts a JSON array. JSON Lines has one object a line.")
        if line.strip():
            try:
                row = json.loads(line, parse_constant=lambda _: None)  # NaN marks a missing value
            except json.JSONDecodeError as error:
                raise BadArgument(f"{path}, line {number} is not JSON: {error.msg}.") from error
            rows[number] = {k: _joined(v) for k, v in row.items()} if isinstance(row, dict) else {"text": row}
    return rows


def _joined(value: Any) -> Any:
    """A list of words, or of their tags, as one text."""
    is_words = isinstance(value, list) and all(isinstance(x, str | int) and len(str(x).split()) == 1 for x in value)
    return " ".join(map(str, value)) if is_words else value


def _label(value: object) -> str:
    """pandas writes the class 1 as 1.0 once a column has had a gap."""
    return re.sub(r"\A(-?\d+)\.0+\Z", r"\1", str(value).strip())


def _has_roles(value: Any) -> bool:
    return is_conversation(value) and "role" in value[0]


def _has_letters(value: object) -> bool:
    return isinstance(value, str) and any(character.isalpha() for character in value)
