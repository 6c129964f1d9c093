"""What `optimize` returns, and the folder that it is saved as."""

import hashlib
import json
import os
import shutil
import warnings
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoProcessor, PreTrainedModel

from workbench.errors import BadArgument, Unsupported, WorkbenchError, explain
from workbench.files import as_path, staged_folder
from workbench.hub.reading import quiet
from workbench.models.devices import choose_device
from workbench.models.loading import load
from workbench.models.sentences import KINDS, kind_of
from workbench.optimizations.base import Optimization
from workbench.optimizations.onnx import bundle
from workbench.optimizations.packed.conversion import revert
from workbench.report.api import Report
from workbench.report.data import BASELINE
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
    _bundle: bundle.Bundle | Path | None = None  # or the folder that this was loaded from, which may hold one

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """All that `load` needs, with no pickle. An earlier save there is replaced once this one is whole.

        An ONNX winner also gets the `run.py` of `wb.onnx.bundle`.
        """
        folder = as_path(folder)
        with staged_folder(folder, MANIFEST, [*_PARTS, *bundle.written_in(folder)]) as draft, quiet():
            self._write(draft)
            notes = self._write_bundle(draft)
        for note in notes:
            warnings.warn(note, stacklevel=2)
        return folder

    def _write_bundle(self, folder: Path) -> tuple[str, ...]:
        """Its files are not among those that `load` checks, since they are there to be edited."""
        if isinstance(source := self._bundle, Path):
            names = bundle.written_in(source)
            for name in names * (bundle.MODEL not in names):  # with a model of its own, it is of another export
                shutil.copy(source / name, folder)
        elif source:
            try:
                source.write(folder)
                return source.notes
            except Unsupported as error:
                for name in source.files:
                    (folder / name).unlink()
                return (f"{NO_SCRIPT} {error}",)
        return ()

    def _write(self, folder: Path) -> None:
        holder, optimization = None, self._optimization
        (folder / "variant").mkdir()
        if optimization:
            optimization.save(self.model, folder / "variant")
        if optimization is None or optimization.loads_from_original:
            if not isinstance(original := revert(self.model), PreTrainedModel):
                holder = kind_of(original)
                if not holder:
                    raise BadArgument(f"A {type(original).__name__} cannot be saved. Optimize the model inside it.")
            original.save_pretrained(str(folder / "original"))
        if self.processor is not None:
            self.processor.save_pretrained(folder / "processor")
        self.report.save(folder / "report.json")
        about = {"format": FORMAT, "name": self.name, "verdict": self.verdict, "holder": holder}
        about["files"] = {
            file.relative_to(folder).as_posix(): _digest(file) for file in sorted(folder.rglob("*")) if file.is_file()
        }
        (folder / MANIFEST).write_text(json.dumps(about, indent=2) + "\n", encoding="utf-8")

    @classmethod
    def load(cls, folder: str | os.PathLike[str], device: str | torch.device | None = None) -> "Optimized":
        """It needs no network, and calibrates nothing. By default it runs on the device that it was measured on."""
        about = _manifest(folder := as_path(folder))
        report = Report.load(folder / "report.json")
        place, name = choose_device(report.device if device is None else device), about["name"]

        def original() -> nn.Module:
            if about["holder"]:
                kind = getattr(import_module("sentence_transformers"), about["holder"])
                return kind(str(folder / "original"), device=str(place), local_files_only=True).requires_grad_(False)
            return load(folder / "original", processor or object(), place, report.dtype).model.requires_grad_(False)

        optimization = None if name == BASELINE else _installed(name, folder)
        try:
            with quiet():
                has_processor = (folder / "processor").is_dir()
                processor = AutoProcessor.from_pretrained(folder / "processor") if has_processor else None
                model = optimization.load(folder / "variant", original, place) if optimization else original()
        except WorkbenchError:
            raise
        except Exception as error:
            raise BadArgument(f"{folder} cannot be opened, and may be damaged. {explain(error)}") from error
        return cls(model, name, report, about["verdict"], processor, optimization, folder.absolute())

    def __repr__(self) -> str:
        return self.verdict

    def _repr_html_(self) -> str:
        return self.report._repr_html_()

    def _ipython_display_(self) -> None:
        self.report._ipython_display_()


def _manifest(folder: Path) -> dict[str, Any]:
    try:
        about = json.loads((folder / MANIFEST).read_bytes())
        if about["format"] > FORMAT:
            raise WorkbenchError(f"{folder} has format {about['format']}, newer than {FORMAT}. Upgrade the workbench.")
        holder = about["holder"] and KINDS[KINDS.index(about["holder"])]
        for name, digest in about["files"].items():  # transformers would fill in a missing weight or vocabulary
            if not (folder / name).is_file() or _digest(folder / name) != digest:
                raise WorkbenchError(f"{folder} is damaged: {name} is missing or has changed. Copy or save it again.")
        return {"name": str(about["name"]), "verdict": str(about["verdict"]), "holder": holder}
    except OSError as error:
        raise BadArgument(f"{folder} is not a folder that optimize saved: it has no readable {MANIFEST}.") from error
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise BadArgument(f"{folder / MANIFEST} is damaged ({explain(error)}).") from error


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _installed(name: str, folder: Path) -> Optimization:
    try:
        return catalog.resolve([name])[name]
    except BadArgument:
        raise BadArgument(f"{folder} holds a model made by the plug-in {name}. Install that first.") from None
