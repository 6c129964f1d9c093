"""Rows of cells, from delimited text or a spreadsheet, and which of them is the header."""

import csv
import io
import itertools
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from workbench.errors import BadArgument

TOP = 12  # rows, among which a header is looked for
MOST_COLUMNS = 2**14  # as in Excel
_SEP_LINE = re.compile(r'"?sep=(.)"?[,;\t]*(?=\n)')  # tells Excel the delimiter


@dataclass(frozen=True)
class Grid:
    """The rows that hold anything, by their number in the file, from 1."""

    rows: dict[int, list[str]]
    delimiter: str | None = None  # None in a spreadsheet

    @property
    def top(self) -> dict[int, list[str]]:
        return dict(itertools.islice(self.rows.items(), TOP))

    def header(self, asked: Collection[str]) -> int:
        """The first row; or one below a title, if it has the `asked` names, or is the first to name every column."""
        top = self.top
        first, *lower = top
        wanted = set(map(key_of_name, asked or ["text"]))
        lower = [
            number
            for number in lower
            if number - 1 not in top or all(len(_filled(top[above])) == 1 for above in top if above < number)
        ]
        may_be_title = asked or any(" " in cell for cell in top[first]) or first + 1 not in top
        for number in (first, *(lower if may_be_title else ())):
            if wanted <= set(map(key_of_name, top[number])):
                return number
        if self.first_unnamed(first) is None:
            return first
        named = (number for number in lower if are_names(top[number]) and number != next(reversed(self.rows)))
        return next((number for number in named if self.first_unnamed(number) is None), first)

    def first_unnamed(self, header: int) -> int | None:
        """The first row below `header` with words in a column that it gives no name, or with cells past its last."""
        names = self.rows[header]
        gaps = [place for place, name in enumerate(names) if not name]
        for number, cells in self.rows.items():
            if number > header and (
                any(cells[len(names) :]) or any(has_letters(cells[place]) for place in gaps if place < len(cells))
            ):
                return number
        return None


def key_of_name(name: str) -> str:
    """Equal for names that differ only in letter case, or in how their words are joined."""
    return re.sub(r"[\s_-]+", " ", name).strip().casefold()


def has_letters(value: object) -> bool:
    return isinstance(value, str) and any(map(str.isalpha, value))


def are_names(cells: Sequence[str]) -> bool:
    """Whether a row reads as a header: a few words in each cell, and no number or sentence."""
    return all(has_letters(cell) and len(cell.split()) <= 4 and cell[-1] not in ".!?。" for cell in cells if cell)


def is_tabbed(text: str, with_header: bool) -> bool:
    """Whether a text file is a table: below any title, most of its first lines have tabs between cells."""
    lines = _top_lines(text)
    titles = len(list(itertools.takewhile(lambda line: "\t" not in line.strip(), lines)))
    rows = lines[titles:]
    if len(rows) <= titles or sum("\t" in line.strip() for line in rows) < 0.7 * len(rows):
        return bool(_SEP_LINE.match(text))
    return not with_header or (len(rows) > 1 and _is_header(rows[0], "\t"))


def parse(text: str, path: Path, usual: str, has_header: bool) -> Grid:
    """`usual` lists the delimiters that the file may have, with the one that its suffix implies first."""
    import pandas as pd

    if hint := _SEP_LINE.match(text):
        delimiter, text = hint[1], text[hint.end() :]
    else:
        delimiter = _delimiter(_top_lines(text), usual, has_header)
    if not text.strip():
        return Grid({}, delimiter)
    shapes, has_quotes = _shapes(text, path, delimiter)
    line, widest = max(shapes, key=lambda shape: shape[1])
    if widest > MOST_COLUMNS:
        raise BadArgument(f"{path}, line {line} has {widest:,} cells. Quote texts that hold {delimiter!r}.")
    frame = pd.read_csv(
        io.StringIO(text),
        sep=delimiter,
        names=range(widest),
        dtype=object,
        na_filter=False,
        skip_blank_lines=False,
        skipinitialspace=True,
        low_memory=False,
        quoting=csv.QUOTE_MINIMAL if has_quotes else csv.QUOTE_NONE,
    )
    rows = {}
    for (line, width), cells in zip(shapes, frame.to_numpy().tolist(), strict=False):
        if delimiter == "\t" and any("\n" in cell and "\t" in cell for cell in cells):
            raise BadArgument(f"{path}: a quote on line {line} spans whole rows. Double the quotes in texts.")
        if any(stripped := [cell.strip() for cell in cells[:width]]):
            rows[line] = stripped
    return Grid(rows, delimiter)


def _shapes(text: str, path: Path, delimiter: str) -> tuple[list[tuple[int, int]], bool]:
    """Each row's first line and width, and whether quotes enclose cells.

    pandas tells none of these, takes no row that is wider than the first, and drops a stray quote without a word.
    """
    mark = re.escape(delimiter)
    quoted = rf'(?m)(^|{mark}) *"((?:[^"]++|"")*+)"(?={mark}|$)'
    bare = re.sub(quoted, lambda cell: cell[1] + "\0" * cell[2].count("\n"), text)  # a NUL for each line end in a cell
    stray = re.compile(rf'(?m)(^|{mark}) *"')
    if delimiter == "\t" and stray.search(bare):  # most programs that write tabs quote nothing
        return [(line, row.count("\t") + 1) for line, row in enumerate(text.split("\n"), 1)], False
    shapes, line = [], 1
    for row in bare.split("\n"):
        if '"' in row and stray.search(row):
            raise BadArgument(
                f"{path}, line {line} has a quote that ends inside a cell, or never. Double the quotes in texts."
            )
        shapes.append((line, row.count(delimiter) + 1))
        line += 1 + row.count("\0")
    return shapes, True


def _delimiter(lines: list[str], usual: str, has_header: bool) -> str:
    """The header tells it, since it holds no prose. With no header, it is one that most lines have."""
    if not has_header:
        for space in ("(?! )", ""):
            for mark in sorted(usual + "|", key=lambda mark: mark != "\t"):
                if 2 * len(list(filter(re.compile(re.escape(mark) + space).search, lines))) > len(lines):
                    return mark
        return "\x1f"  # in no text, so each line is one cell
    first = lines[0] if lines else ""
    if not re.search(r"[,;\t](?! )", first) and key_of_name(first) != "text":  # it may be a title
        for line, below in itertools.pairwise(lines):
            if marks := [mark for mark in usual + "|" if mark in below and _is_header(line, mark)]:
                return max(marks, key=line.count)
    return max(usual, key=first.count)


def _is_header(line: str, delimiter: str) -> bool:
    cells = [cell.strip('"').rstrip() for cell in line.split(delimiter)]
    is_prose = delimiter != "\t" and any(cell.startswith(" ") for cell in cells)
    return len(_filled(cells)) > 1 and are_names(cells) and not is_prose


def _top_lines(text: str) -> list[str]:
    return [found[0] for found in itertools.islice(re.finditer(r"(?m)^[^\S\n]*+\S.*", text), TOP)]


def _filled(cells: Sequence[str]) -> list[str]:
    return [cell for cell in cells if cell]
