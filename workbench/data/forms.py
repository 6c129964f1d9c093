"""Inputs as a form offers them: typed lines, or files that were uploaded together."""

import filecmp
import itertools
import json
import os
import shutil
import tempfile
from collections.abc import Collection, Sequence
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

from workbench.data.grids import LOOKED_AT, has_letters, key_of_name
from workbench.data.media_files import AUDIO_SUFFIXES, IMAGE_SUFFIXES, holds_audio, is_media
from workbench.data.readers import Inputs, from_table, is_stored_file, read_inputs
from workbench.data.tables import TABLE_SUFFIXES, Table, has_roles, is_table
from workbench.data.text_files import File, suffix_of
from workbench.errors import BadArgument
from workbench.runtime.audio import read_audio
from workbench.runtime.images import read_image
from workbench.tasks import Task

MEDIA = {"audio": AUDIO_SUFFIXES, "images": IMAGE_SUFFIXES}
PAIR_MARK = " | "
KEPT = "workbench-inputs"  # in the working directory
_FIRST_OF_A_PAIR = ("query", "question", "premise", "sentence1")
_LABELS: tuple[str, ...] = ("label", "labels", "gold", "gold label", "target", "class", "ner tags", "tags", "relevance")
_LABELS += ("answer", "answers")
_TRANSCRIPTS = ("transcript", "transcription", "sentence", "text")


@dataclass(frozen=True)
class Choice:
    """Of a table's columns."""

    text: str | None = None
    pair: str | None = None
    label: str | None = None


def from_lines(lines: Sequence[str], takes: str) -> Inputs:
    """Each line is a text, a pair, or for audio and images a path."""
    if takes in MEDIA:
        paths = [item for line in lines for item in read_inputs(line.strip("\"'"))]  # as file managers copy them
        if not all(isinstance(path, Path) for path in paths):
            raise BadArgument(f"This model takes {takes}. On each line, give the path of such a file, or of a folder.")
        return Inputs([path.absolute() for path in paths])
    if len(lines) == 1 and suffix_of(Path(lines[0])) in {".txt", *TABLE_SUFFIXES} and os.path.isfile(lines[0]):  # noqa: PTH113
        raise BadArgument(f"“{lines[0]}” is the name of a file. To read it, press Upload a file.")
    if takes != "pairs":
        return Inputs(list(lines))
    return Inputs(list(map(_pair, lines)))


def _pair(line: str) -> tuple[str, str]:
    """Two cells that were pasted from a spreadsheet have a tab between them."""
    first, _, second = line.partition(next((mark for mark in (PAIR_MARK, "\t") if mark in line), PAIR_MARK.strip()))
    if not (first and second):
        raise BadArgument(f"This model takes pairs, and “{line[:80]}” is one text. Put “{PAIR_MARK}” between two.")
    return first.strip(), second.strip()


def table_among(files: Sequence[Path], takes: str) -> Path | None:
    tables = [
        file
        for file in files
        if suffix_of(file) in TABLE_SUFFIXES or (takes not in MEDIA and not is_media(file) and is_table(File(file)))
    ]
    if tables[1:]:
        raise BadArgument(f"{tables[0].name} and {tables[1].name} are both tables. Upload one.")
    return tables[0] if tables else None


def from_files(files: Sequence[Path], takes: str, table: Table | None, chosen: Choice) -> Inputs:
    """One file of texts; or audio or images, perhaps with a table that names them and gives their labels."""
    if table is None:
        found: Any = Inputs(list(files)) if takes in MEDIA else read_inputs(files[0])
    else:
        if table.numbers and not table.problem and not (chosen.text and (chosen.pair or takes != "pairs")):
            wanted = "a text and a pair column" if takes == "pairs" else "a column"
            raise BadArgument(f"This model takes {takes}. Choose {wanted} of {table.name}.")
        names = [name for name in astuple(chosen) if name]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise BadArgument(f"The column {twice!r} is chosen twice. Choose another, or None, for one of them.")
        found = from_table(table, files[0].parent, chosen.text, chosen.pair, chosen.label)
        if takes in MEDIA and is_stored_file(table.columns[chosen.text or ""][0]):
            return found
    if takes in MEDIA:
        return Inputs(_among(files, found, takes, chosen), found.labels)
    if isinstance(found[0], Path):
        raise BadArgument(f"This model takes texts, and {found[0].name} is audio or an image.")
    return found if table or takes != "pairs" else from_lines(found, takes)


def _among(files: Sequence[Path], named: Sequence[Any], takes: str, chosen: Choice) -> list[Path]:
    """An upload keeps no folders, so a table's paths are matched by their last part."""
    by_name = {file.name: file for file in files}
    for item in named:
        if not isinstance(item, Path):
            raise BadArgument(f"The column {chosen.text!r} does not hold file names. Choose the one that does.")
        if item.suffix.lower() not in MEDIA[takes] and not (takes == "audio" and holds_audio(item)):
            raise BadArgument(f"This model takes {takes} ({', '.join(sorted(MEDIA[takes]))}), not {item.name}.")
        if item.name not in by_name:
            raise BadArgument(f"The table names {item.name}, which was not uploaded. Choose all the files together.")
    found = [by_name[item.name] for item in named]
    if len({*found}) < len({*named}):
        raise BadArgument("The table names files of the same name in different folders. Give each a name of its own.")
    return found


def check_file(path: Path, takes: str) -> None:
    """Raises if it is not the audio or image that its name says. Of audio, only the start is read."""
    if takes == "images":
        read_image(path, path.name)
    else:
        read_audio(path, 16_000, most=1)


def likely_columns(table: Table, task: Task, classes: Collection[str] = ()) -> Choice:
    """The wordiest columns are the texts. The labels' column holds the model's `classes`, or has a usual name."""
    top = {name: cells[:LOOKED_AT] for name, cells in table.columns.items()}
    usual = (*_LABELS, *(_TRANSCRIPTS if task.takes == "audio" else ()))
    labels = sorted((name for name in top if key_of_name(name) in usual), key=lambda x: usual.index(key_of_name(x)))
    names, numbers = {name.casefold() for name in classes if has_letters(name)}, set(map(str, range(len(classes))))
    of_classes = [name for name in top if _are_among(table.classes.get(name, top[name]), names)]
    labels = [*(name for name in labels if _are_among(top[name], names | numbers)), *of_classes, *labels]
    if task.takes in MEDIA:
        suffixes = tuple(MEDIA[task.takes])
        files = (n for n in top if any(is_stored_file(x) or str(x).lower().endswith(suffixes) for x in top[n]))
        texts = list(itertools.islice(files, 1))
    else:
        words = {name: sum(map(_words, cells)) for name, cells in top.items() if name not in of_classes}
        wordiest = sorted(filter(words.get, top), key=lambda name: (name in labels, -words[name]))
        texts = wordiest[: 2 if task.takes == "pairs" else 1]
        texts.sort(key=lambda name: (name.lower() not in _FIRST_OF_A_PAIR, list(top).index(name)))
    text, pair, *_ = *texts, None, None
    label = next((name for name in labels if name not in texts), None)
    if label and (task.answer == "embedding" or task.writes_text) and not _are_texts(top[label], task):
        label = None  # such a model would be scored on finding or writing the name of a class
    return Choice(text, pair, label)


def _words(cell: Any) -> int:
    return 10**6 if has_roles(cell) else len(cell.split()) if has_letters(cell) else 0


def _are_among(cells: Sequence[Any], classes: set[str]) -> bool:
    """Most of them, so that a mistyped label is pointed out and does not hide its column. A cell may list tags."""
    texts = [str(cell).casefold().removesuffix(".0") for cell in cells if cell not in (None, "")]
    return 2 * sum(text in classes or classes.issuperset(text.split()) for text in texts) > len(texts)


def _are_texts(cells: Sequence[Any], task: Task) -> bool:
    """A model may be asked to write one word, but what an embedder should find is longer than the name of a class."""
    if task.answer == "embedding":
        return 2 * sum(_words(cell) > 2 or len(str(cell)) > 20 for cell in cells) > len(cells)
    return all(map(has_letters, cells)) and (len({*cells}) == len(cells) or any(" " in cell for cell in cells))


def is_version_of(table: Table, earlier: Table) -> bool:
    """Whether it has most of the earlier table's text, as a file does that was mended, sorted or renamed."""
    old = {cell for cells in earlier.columns.values() for cell in cells[:LOOKED_AT] if isinstance(cell, str)}
    kept = old.intersection(cell for cells in table.columns.values() for cell in cells if isinstance(cell, str))
    return 2 * sum(map(len, kept)) > sum(map(len, old))


def keep(files: Sequence[Path]) -> list[Path]:
    """Copies that outlast the kernel, for the code that repeats a run. No other file is ever replaced."""
    for number in itertools.count(1):
        folder = Path(KEPT, str(number) if number > 1 else "").absolute()
        copies = [folder / file.name for file in files]
        if all(not to.exists() or filecmp.cmp(file, to, False) for file, to in zip(files, copies, strict=True)):
            break
    folder.mkdir(parents=True, exist_ok=True)
    for file, copy in zip(files, copies, strict=True):
        if not copy.exists():
            shutil.copyfile(file, copy)
    return copies


def kept_as_table(inputs: Inputs, stem: str) -> Inputs:
    """The same inputs, with a file to read them from: for those that are too many to spell out in code."""
    rows = [dict(zip(("text", "pair"), x if isinstance(x, tuple) else [x], strict=False)) for x in inputs]
    for row, label in zip(rows, inputs.labels or (), strict=False):
        row["label"] = getattr(label, "parts", label)
    with tempfile.TemporaryDirectory() as scratch:
        draft = Path(scratch, f"{stem}.jsonl")
        draft.write_text("".join(f"{json.dumps(row, default=os.fspath)}\n" for row in rows))
        origin = {"path": str(keep([draft])[0]), **{name: name for name in rows[0]}}
    return Inputs(list(inputs), inputs.labels, origin)
