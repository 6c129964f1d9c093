"""Delimited text as rows of cells, and which of a file's rows is its header."""

import csv
import itertools
import re
from collections.abc import Collection, Iterable, Sequence
from typing import TypeAlias

from workbench.data.text_files import File
from workbench.errors import BadArgument

Grid: TypeAlias = dict[int, list[str]]  # the rows that hold anything, by their number in the file, from 1

TOP = 12  # rows, among which a header is looked for
LOOKED_AT = 200  # rows, to tell what a column holds
MOST_COLUMNS = 2**14  # as in Excel
_SEP_LINE = re.compile(r'"?sep=([^"\n])"?[,;\t]*(?=\n)')  # tells Excel the delimiter
_USUAL_NAME = re.compile(
    r"(?:(?:text[eo]?|sentence|review|comment|feedback|message|tweet|post|title|body|content|description|summary|word|"
    r"line|phrase|utterance|paragraph|passage|document|context|quer(?:y|ie)|question|answer|prompt|input|source|target|"
    r"premise|hypothesis|label|id|name|file|path|audio|image|transcript|customer|user|product|sentiment|category|rating|"
    r"score|intent|topic|tag)s?[ \d]*){1,4}"
)


def split(file: File, usual: str, has_header: bool) -> tuple[Grid, str, dict[int, int]]:
    """The rows by line, their delimiter, and for each line that a spreadsheet would number otherwise, that number.

    `usual` lists the delimiters that the file may have, the likeliest first.
    """
    hint = _SEP_LINE.match(file.text)
    delimiter = hint[1] if hint else _delimiter(_top_lines(file.text), usual, has_header)
    lines = [f"{line}\n" for line in file.text[hint.end() if hint else 0 :].split("\n")]
    csv.field_size_limit(2**31 - 1)  # or a text could have 131,072 characters at most
    for quote in ('"', None):  # most programs that write tabs quote nothing
        reader = csv.reader(lines, delimiter=delimiter, quotechar=quote, skipinitialspace=True, strict=True)
        found, line = {}, 1
        try:
            for cells in reader:
                found[line], line = cells, reader.line_num + 1
            break
        except csv.Error as error:
            if delimiter != "\t":
                cause = f"line {line} has a quote that ends inside a cell, or never"
                raise BadArgument(f"{file.path}, {cause}. Double the quotes in texts.") from error
    for line, cells in found.items():
        if len(cells) > MOST_COLUMNS:
            raise BadArgument(
                f"{file.path}, line {line} has {len(cells):,} cells. Quote texts that hold {delimiter!r}."
            )
        if delimiter == "\t" and any("\n" in cell and "\t" in cell for cell in cells):
            raise BadArgument(f"{file.path}: a quote on line {line} spans whole rows. Double the quotes in texts.")
    rows = enumerate(found, 0 if hint else 1)  # a spreadsheet hides that line, and gives a text of many lines one row
    return grid_of(found.items()), delimiter, {line: row for row, line in rows if row != line}


def grid_of(rows: Iterable[tuple[int, Sequence[object]]]) -> Grid:
    return {number: cells for number, row in rows if any(cells := [str(cell).strip() for cell in row])}


def top_of(grid: Grid) -> Grid:
    return dict(itertools.islice(grid.items(), TOP))


def find_header(grid: Grid, asked: Collection[str]) -> tuple[int, bool | None]:
    """The row that may be the header, and whether it is: None if the file does not show that.

    It is the first row; or one below a title, if it has the `asked` names, or is the first to name every column.
    """
    top = top_of(grid)
    first, *lower = top
    lower = [row for row in lower if row - 1 not in top or all(_filled(top[up]) == 1 for up in top if up < row)]
    may_be_title = asked or any(" " in cell for cell in top[first]) or first + 1 not in top
    wanted = {key_of_name(name) for name in asked or ["text"] if not name.isdecimal()}
    for row in (first, *(lower if may_be_title else ())):
        names = set(map(key_of_name, filter(None, top[row])))
        is_set_apart = row > first and row - 1 not in top and all(_filled(top[up]) == 1 for up in top if up < row)
        if (wanted and wanted <= names) or (is_set_apart and not asked and all(map(_USUAL_NAME.fullmatch, names))):
            return row, True if asked or _is_header(grid, row) is not None else None
    named = (row for row in lower if _are_names(top[row]) and row != next(reversed(grid)))
    row = next((row for row in itertools.chain([first], named) if first_unnamed(grid, row) is None), first)
    if asked and wanted:  # then the error can list the names that there are
        return row, True
    return row, _is_header(grid, row)


def _is_header(grid: Grid, row: int) -> bool | None:
    """Each cell may show that it names its column, or that it is an input. Where they disagree, nothing is shown.

    A row that is wrongly taken for the header is lost, so one cell that merely differs from its column is not enough.
    """
    names, below = grid[row], list(itertools.islice((grid[low] for low in grid if low > row), LOOKED_AT))
    columns = [(name, [cells[x] for cells in below if cells[x:] and cells[x]]) for x, name in enumerate(names) if name]
    if [name for name, _ in columns] == list(map(str, range(len(columns)))):  # as pandas numbers them
        return True
    alike = sum(_shape(name) in map(_shape, cells) for name, cells in columns)
    others = [(name, cells) for name, cells in columns if _shape(name) not in map(_shape, cells)]
    naming = [name for name, cells in others if _names_its_column(name, cells, has_index=names[0].isdecimal())]
    if naming:
        return len(naming) > alike + sum(name[-1] in ".!。" for name, _ in others if name not in naming) or None
    if alike or not _are_names(names) or any(map(_is_value, names)):
        is_a_survey = any(name[-1] in "?:" and all(cell[-1] != name[-1] for cell in cells) for name, cells in columns)
        return None if is_a_survey and not alike else False
    return sum(_stands_out(name, cells) for name, cells in columns) > 1 or None


def _names_its_column(name: str, cells: list[str], has_index: bool) -> bool:
    """It is a usual name for one, or words above numbers. A row that starts with its own number names nothing."""
    is_usual = _USUAL_NAME.fullmatch(key_of_name(name)) and not has_index
    return bool(is_usual or (cells and not _is_value(name) and all(map(_is_value, cells))))


def _stands_out(name: str, cells: list[str]) -> bool:
    """It is not among a few classes that repeat, or is one word above many sentences."""
    is_over_classes = len(cells) >= 4 * len({*cells}) > 0
    return is_over_classes or (name.isidentifier() and len(cells) >= 20 and all(" " in cell for cell in cells))


def _shape(cell: str) -> str:
    return re.sub(r"\d+", "0", cell)


def _is_value(cell: str) -> bool:
    """A number, a date, the name of a file or the mark of a missing value, none of which names a column."""
    return bool(re.fullmatch(r"[\W\d_]+|.+\.[a-zA-Z]\w{1,3}|(?i:#?n/?a|nan|null|none)", cell))


def first_unnamed(grid: Grid, header: int) -> int | None:
    """The first row below `header` with words in a column that it gives no name, or with cells past its last."""
    names = grid[header]
    gaps = [place for place, name in enumerate(names) if not name]
    for row, cells in grid.items():
        if row > header and (any(cells[len(names) :]) or any(has_letters(cells[x]) for x in gaps if x < len(cells))):
            return row
    return None


def key_of_name(name: str) -> str:
    """Equal for names that differ only in letter case, or in how their words are joined."""
    return re.sub(r"[\s_-]+", " ", name).strip().casefold()


def has_letters(value: object) -> bool:
    return isinstance(value, str) and any(map(str.isalpha, value))


def is_tabbed(text: str, with_header: bool) -> bool:
    """Whether a text file is a table: below any title, most of its first lines have tabs between cells."""
    lines = _top_lines(text)
    rows = list(itertools.dropwhile(lambda line: "\t" not in line.strip(), lines))
    if 2 * len(rows) <= len(lines) or sum("\t" in line.strip() for line in rows) < 0.7 * len(rows):
        return bool(_SEP_LINE.match(text))
    return not with_header or (len(rows) > 1 and _has_names(rows[0], "\t"))


def _delimiter(lines: list[str], usual: str, has_header: bool) -> str:
    """The header tells it, since it holds no prose. With no header, it is one that most lines have."""
    if not has_header:
        for space, mark in itertools.product(("(?! )", ""), sorted(usual + "|", key=lambda mark: mark != "\t")):
            if 2 * sum(bool(re.search(re.escape(mark) + space, line)) for line in lines) > len(lines):
                return mark
        return "\x1f"  # in no text, so each line is one cell
    first = lines[0] if lines else ""
    if not re.search(r"[,;\t](?! )", first) and key_of_name(first) != "text":  # it may be a title
        for line, below in itertools.pairwise(lines):
            if marks := [mark for mark in usual + "|" if mark in below and _has_names(line, mark)]:
                return max(marks, key=line.count)
    return max(usual, key=first.count)


def _has_names(line: str, delimiter: str) -> bool:
    cells = [cell.strip('"').rstrip() for cell in line.split(delimiter)]
    is_prose = delimiter != "\t" and any(cell.startswith(" ") for cell in cells)
    return _filled(cells) > 1 and _are_names(cells) and not is_prose


def _are_names(cells: Sequence[str]) -> bool:
    """Whether a row could name columns: a few words in each cell, and no number or sentence."""
    return all(has_letters(cell) and len(cell.split()) <= 4 and cell[-1] not in ".!?。" for cell in cells if cell)


def _top_lines(text: str) -> list[str]:
    return [found[0] for found in itertools.islice(re.finditer(r"(?m)^[^\S\n]*+\S.*", text), TOP)]


def _filled(cells: Sequence[str]) -> int:
    return sum(map(bool, cells))
