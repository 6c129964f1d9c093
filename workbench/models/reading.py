"""From a file or folder that a user names to a list of inputs."""

import os
from typing import Any

from workbench.errors import BadArgument
from workbench.files import as_path
from workbench.models.media_files import AUDIO_SUFFIXES, IMAGE_SUFFIXES
from workbench.models.text_files import TABLE_SUFFIXES, read_lines, read_table

_MEDIA_SUFFIXES = AUDIO_SUFFIXES | IMAGE_SUFFIXES
_OTHER_TABLES = {".xlsx", ".xls", ".ods", ".parquet", ".arrow", ".feather"}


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
    names, gives paths.
    """
    if isinstance(path, str | os.PathLike) and not os.path.exists(os.path.expanduser(path)):  # noqa: PTH110, PTH111
        raise BadArgument(f"{str(path)[:200]} does not exist. To measure a text, put it in a list.")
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
        if pair is None and all(name.lower().endswith(tuple(_MEDIA_SUFFIXES)) for name in inputs):
            inputs = [path.parent / name for name in inputs]
    elif suffix == ".json":
        raise BadArgument(f"{path} is JSON. Save it as JSON Lines (.jsonl), with one object a line.")
    else:
        inputs = read_lines(path)
    if not inputs:
        raise BadArgument(f"{path} holds no inputs.")
    origin = {"path": str(path.absolute()), "text": text, "pair": pair, "label": label}
    return Inputs(inputs, labels, origin)
