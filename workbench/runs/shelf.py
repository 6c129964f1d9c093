"""The variants that passed, kept on disk, so that any can be saved later with the weights that were measured."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from workbench.errors import WorkbenchError, explain
from workbench.models.copies import own_copy
from workbench.optimizations.base import Optimization


class Shelf:
    """A temporary folder, which lasts as long as this object and any model that was taken from it."""

    def __init__(self, chosen: Mapping[str, Optimization]) -> None:
        self._chosen, self._root = chosen, Path(tempfile.mkdtemp(prefix="workbench-"))
        self._kept, self._failures = dict[str, Path](), dict[str, str]()
        weakref.finalize(self, _remove, self._root, os.getpid())

    def __contains__(self, name: str) -> bool:
        return name in self._kept

    def keep(self, name: str, model: Any) -> None:
        """A failure must not cost the run its result, so it is told only to whoever asks for that variant."""
        self._kept.pop(name, None)
        folder = self._root / str(len(list(self._root.glob("*"))))
        try:
            folder.mkdir()
            self._chosen[name].save(model, folder)
            self._kept[name] = folder
        except Exception as error:  # a plug-in's writer may fail in any way
            for file in filter(Path.is_file, list(folder.rglob("*"))):
                file.unlink()
            self._failures[name] = explain(error)

    def take(self, name: str, original: PreTrainedModel) -> Any:
        """A variant may load by writing its weights into the original, so it gets a copy."""
        if not (name in self._kept and self._kept[name].is_dir()):
            cause = self._failures.get(name, "they were removed")
            raise WorkbenchError(
                f"The weights of {name} could not be kept in {self._root.parent} ({cause}). Run optimize again, with "
                f"optimizations=[{name!r}]."
            )
        model = self._chosen[name].load(self._kept[name], partial(own_copy, original), original.device)
        weakref.finalize(model, lambda shelf: None, self)  # it keeps the shelf, as the model may read its files again
        return model


def _remove(root: Path, owner: int) -> None:
    if os.getpid() == owner:  # a forked worker that exits leaves the folder to its parent
        shutil.rmtree(root, ignore_errors=True)
