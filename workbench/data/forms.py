"""Inputs as a form offers them: typed lines, or files that were uploaded together."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from workbench.data.media_files import AUDIO_SUFFIXES, IMAGE_SUFFIXES
from workbench.data.readers import TABLE_SUFFIXES, Inputs, read_columns, read_inputs
from workbench.errors import BadArgument

MEDIA = {"audio": AUDIO_SUFFIXES, "images": IMAGE_SUFFIXES}
PAIR_MARK = " | "
_FIRST_OF_A_PAIR = ("query", "question", "premise", "sentence1")


def from_lines(lines: Sequence[str], takes: str) -> list[Any]:
    """Each line is a text, a pair, or for audio and images a path."""
    if takes in MEDIA:
        return [item for line in lines for item in read_inputs(line)]
    if takes != "pairs":
        return list(lines)
    if lone := [line for line in lines if PAIR_MARK not in line]:
        raise BadArgument(f"This model takes pairs, and “{lone[0][:80]}” is one text. Put “{PAIR_MARK}” between two.")
    return [tuple(line.split(PAIR_MARK, 1)) for line in lines]


def table_among(files: Sequence[Path]) -> Path | None:
    tables = [file for file in files if file.suffix.lower() in TABLE_SUFFIXES]
    if tables[1:]:
        raise BadArgument(f"{tables[0].name} and {tables[1].name} are both tables. Upload one.")
    return tables[0] if tables else None


def from_files(files: Sequence[Path], takes: str, text: str | None, pair: str | None, label: str | None) -> list[Any]:
    """One file of texts; or audio or images, perhaps with a table that names them and gives their labels."""
    table = table_among(files)
    if table and not (text and (pair or takes != "pairs")) and read_columns(table):
        wanted = (
            "takes pairs. Choose a text and a pair column" if takes == "pairs" else f"takes {takes}. Choose a column"
        )
        raise BadArgument(f"This model {wanted} of {table.name}.")
    inputs = read_inputs(table, text, pair, label) if table else [] if takes in MEDIA else read_inputs(files[0])
    if takes not in MEDIA:
        if isinstance(inputs[0], Path):
            raise BadArgument(f"This model takes texts, and {inputs[0].name} is audio or an image.")
        return inputs if table else from_lines(inputs, takes)
    if not table:
        inputs = list(files)
    by_name = {file.name: file for file in files}
    for item in inputs:
        if not isinstance(item, Path):
            raise BadArgument(f"The column {text!r} does not hold file names. Choose the one that does.")
        if item.suffix.lower() not in MEDIA[takes]:
            raise BadArgument(f"This model takes {takes} ({', '.join(sorted(MEDIA[takes]))}), not {item.name}.")
        if item.name not in by_name:
            raise BadArgument(f"The table names {item.name}, which was not uploaded. Choose all the files together.")
    found = [by_name[item.name] for item in inputs]  # an upload keeps no folders
    if len({*found}) < len({*inputs}):
        raise BadArgument("The table names files of the same name in different folders. Give its path instead.")
    return Inputs(found, getattr(inputs, "labels", None))


def likely_columns(words: dict[str, float], takes: str) -> tuple[str | None, str | None]:
    """The text and pair columns to propose, given the mean words in each: the wordiest."""
    worded = [name for name in words if words[name]]
    if takes in MEDIA:  # a file name is one word
        return min(worded, key=words.__getitem__, default=None), None
    wordiest = sorted(worded, key=words.__getitem__, reverse=True)[: 2 if takes == "pairs" else 1]
    ordered = sorted(wordiest, key=lambda name: (name.lower() not in _FIRST_OF_A_PAIR, worded.index(name)))
    text, pair, *_ = *ordered, None, None
    return text, pair
