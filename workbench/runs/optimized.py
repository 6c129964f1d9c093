"""What `optimize` returns, and the folder that it is saved as."""

import hashlib
import json
import mmap
import os
import warnings
import weakref
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import nn
from transformers import AutoProcessor, PreTrainedModel

from workbench.errors import BadArgument, Unsupported, WorkbenchError, as_bad_argument
from workbench.files import as_path, check_folder, finish_swap, parse_json, staged_folder, writing
from workbench.hub.reading import quiet
from workbench.models.devices import choose_device
from workbench.models.loading import load
from workbench.models.loading.sentences import KINDS, kind_of
from workbench.optimizations.base import Optimization
from workbench.optimizations.onnx import bundle
from workbench.optimizations.packed.conversion import revert
from workbench.records import BASELINE
from workbench.report.api import Report
from workbench.runs import catalog

FORMAT, MANIFEST = 1, "optimized.json"
_PARTS = ("original", "processor", "variant", "report.json", MANIFEST)
NO_SCRIPT = "The saved folder has no run.py."


@dataclass(frozen=True, repr=False)
class Optimized:
    """`model` is called as the original is. `name` is its result's in `report`: "baseline" if it is the original."""

    model: Any
    name: str
    report: Report
    verdict: str
    processor: Any = None
    _optimization: Optimization | None = field(default=None)
    _bundle: bundle.Bundle | None = None
    _loaded: "_SavedFiles | None" = None

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """All that `load` needs, with no pickle. An earlier save there is replaced once this one is whole.

        An ONNX winner also gets the `run.py` of `wb.onnx.bundle`.
        """
        check_folder(folder := as_path(folder), MANIFEST)
        with staged_folder(folder, MANIFEST, [*_PARTS, *bundle.written_in(folder)]) as draft, quiet():
            with _failing_with(f"Cannot write {folder}. Check that its disk has room."), writing(folder):
                self._write(draft)
            notes = self._write_bundle(draft)
        for note in notes:
            warnings.warn(note, stacklevel=2)
        return folder

    def _write_bundle(self, folder: Path) -> tuple[str, ...]:
        """Its files are not among those that `load` checks, since they are there to be edited."""
        if self._loaded:
            self._loaded.copy_bundle(folder)
        elif self._bundle:
            try:
                self._bundle.write(folder)
                return self._bundle.notes
            except Unsupported as error:
                for name in self._bundle.files:
                    (folder / name).unlink()
                return (f"{NO_SCRIPT} {error}",)
        return ()

    def _write(self, folder: Path) -> None:
        wrapper, optimization = None, self._optimization
        (folder / "variant").mkdir()
        if optimization and not self._loaded:
            optimization.save(self.model, folder / "variant")
        if optimization is None or optimization.loads_from_original:
            if not isinstance(original := revert(self.model), PreTrainedModel):
                wrapper = kind_of(original)
                if not wrapper:
                    raise BadArgument(f"A {type(original).__name__} cannot be saved. Optimize the model inside it.")
            original.save_pretrained(str(folder / "original"))
        if self.processor is not None:
            self.processor.save_pretrained(folder / "processor")
        if self._loaded:
            self._loaded.copy_model(folder)
        self.report.save(folder / "report.json")
        about = {"format": FORMAT, "name": self.name, "verdict": self.verdict, "holder": wrapper}
        about["files"] = digests = {}
        for path in filter(Path.is_file, sorted(folder.rglob("*"))):
            with path.open("rb") as file:
                digests[path.relative_to(folder).as_posix()] = _digest(file)
        (folder / MANIFEST).write_text(json.dumps(about, indent=2) + "\n", encoding="utf-8")

    @classmethod
    def load(cls, folder: str | os.PathLike[str], device: str | torch.device | None = None) -> "Optimized":
        """It needs no network, and calibrates nothing. By default it runs on the device that it was measured on."""
        saved = _SavedFiles(folder := as_path(folder))
        report = Report.load(folder / "report.json")
        place, name = choose_device(report.device if device is None else device), saved.name

        def original() -> nn.Module:
            if saved.wrapper:
                kind = getattr(import_module("sentence_transformers"), saved.wrapper)
                return kind(str(folder / "original"), device=str(place), local_files_only=True).requires_grad_(False)
            return load(folder / "original", processor or object(), place, report.dtype).model.requires_grad_(False)

        optimization = None if name == BASELINE else _installed(name, folder)
        with _failing_with(f"{folder} cannot be opened, and may be damaged."), quiet():
            has_processor = (folder / "processor").is_dir()
            processor = AutoProcessor.from_pretrained(folder / "processor") if has_processor else None
            model = optimization.load(folder / "variant", original, place) if optimization else original()
        if not saved.is_current():
            raise WorkbenchError(f"{folder} was saved over while it was being loaded. Load it again.")
        return cls(model, name, report, saved.verdict, processor, optimization, None, saved)

    def __repr__(self) -> str:
        return self.verdict

    def _repr_html_(self) -> str:
        return self.report._repr_html_()

    def _ipython_display_(self) -> None:
        self.report._ipython_display_()


class _SavedFiles:
    """A saved folder, checked against its manifest. Files are held open, so they outlast a later save to the folder."""

    def __init__(self, folder: Path) -> None:
        finish_swap(folder / MANIFEST)
        self._folder, self._open, self._held = folder.absolute(), ExitStack(), dict[str, BinaryIO]()
        weakref.finalize(self, self._open.close)
        try:
            self._manifest = (folder / MANIFEST).read_bytes()
            about = parse_json(self._manifest)
            if (number := about["format"]) > FORMAT:
                raise WorkbenchError(f"{folder} has format {number}, newer than {FORMAT}. Upgrade the workbench.")
            self.name, self.verdict, self._digests = str(about["name"]), str(about["verdict"]), dict(about["files"])
            self.wrapper = about["holder"] and KINDS[KINDS.index(about["holder"])]
        except OSError as error:
            raise BadArgument(
                f"{folder} is not a folder that optimize saved: it has no readable {MANIFEST}."
            ) from error
        except (ValueError, TypeError, KeyError) as error:
            raise BadArgument(f"{folder / MANIFEST} is damaged. Copy or save the folder again.") from error
        for name, digest in self._digests.items():  # transformers would fill in a missing weight or vocabulary
            if not self._hold(name) or _digest(self._held[name]) != digest:
                raise WorkbenchError(f"{folder} is damaged: {name} is missing or has changed. Copy or save it again.")
        self._hold_bundle()

    def __reduce__(self) -> tuple[Any, ...]:
        if not self.is_current():
            raise WorkbenchError(f"{self._folder} was saved over, and a pickle holds only its path. Use save().")
        return _SavedFiles, (self._folder,)

    def is_current(self) -> bool:
        """Whether the folder still holds this save."""
        with suppress(OSError):
            return (self._folder / MANIFEST).read_bytes() == self._manifest
        return False

    def copy_model(self, draft: Path) -> None:
        """Copy what a model may not have in memory: a variant's own files, and SentencePiece's.

        The original's weights are saved from memory. They are only checked, since they may be mapped from their file.
        """
        for name, digest in self._digests.items():
            is_copied = name.startswith("variant/") or name.endswith((".model", ".spm"))
            if (is_copied or name.endswith(".safetensors")) and _digest(self._held[name]) != digest:
                raise WorkbenchError(
                    f"Another program wrote into {self._folder / name} after it was loaded, so that model is gone."
                )
            if is_copied:
                self._copy(name, draft)

    def copy_bundle(self, draft: Path) -> None:
        if self.is_current():  # then edits to run.py since it was loaded belong to this model
            self._hold_bundle()
        for name in self._bundle:
            self._copy(name, draft)

    def _hold_bundle(self) -> None:
        """A bundle with a model of its own is of another export. A damaged one does not keep the model from loading."""
        self._bundle = list[str]()
        with suppress(BadArgument):
            if bundle.MODEL not in (names := bundle.written_in(self._folder)):
                self._bundle = list(filter(self._hold, names))

    def _hold(self, name: str) -> bool:
        with suppress(OSError):
            if (self._folder / name).is_file() and not (Path(name).is_absolute() or ".." in Path(name).parts):
                self._held[name] = self._open.enter_context((self._folder / name).open("rb"))
                return True
        return False

    def _copy(self, name: str, draft: Path) -> None:
        (draft / name).parent.mkdir(parents=True, exist_ok=True)
        (draft / name).write_bytes(_content(self._held[name]))


def _digest(file: BinaryIO) -> str:
    return hashlib.sha256(_content(file)).hexdigest()


def _content(file: BinaryIO) -> mmap.mmap | bytes:
    """It is mapped and not read, since threads and forked workers share an open file's position."""
    return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if os.fstat(file.fileno()).st_size else b""


def _failing_with(message: str) -> AbstractContextManager[None]:
    """A plug-in's writer or reader may fail in any way. What it says follows the message."""
    return as_bad_argument(lambda error: " ".join([message, *str(error).split()]))


def _installed(name: str, folder: Path) -> Optimization:
    try:
        return catalog.resolve([name])[name]
    except BadArgument:
        raise BadArgument(f"{folder} holds a model made by the plug-in {name}. Install that first.") from None
