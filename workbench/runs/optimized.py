"""What `optimize` returns, and the folder that it is saved as."""

import hashlib
import json
import os
import shutil
import tempfile
from dataclasses import dataclass, field
from html import escape
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoProcessor, PreTrainedModel

from workbench.errors import BadArgument, WorkbenchError, explain
from workbench.files import as_path
from workbench.hub.reading import quiet
from workbench.models.devices import choose_device
from workbench.models.loading import load
from workbench.models.sentences import KINDS, kind_of
from workbench.optimizations.base import Optimization
from workbench.optimizations.packed.conversion import revert
from workbench.report.api import Report
from workbench.report.data import BASELINE
from workbench.runs import catalog

FORMAT, MANIFEST = 1, "optimized.json"
_PARTS = ("original", "processor", "variant", "report.json", MANIFEST)  # the manifest last: it marks the folder whole


@dataclass(frozen=True, repr=False)
class Optimized:
    """`model` is called as the original is. `name` is its result's in `report`: "baseline" if it is the original."""

    model: Any
    name: str
    report: Report
    verdict: str
    processor: Any = None
    _optimization: Optimization | None = field(default=None)

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """All that `load` needs, with no pickle. An earlier save there is replaced once this one is whole."""
        check_folder(folder := as_path(folder))
        try:
            folder.mkdir(exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder, prefix=".draft-") as draft, quiet():
                self._write(Path(draft))
                for name in reversed(_PARTS):
                    if (folder / name).exists():
                        (folder / name).rename(Path(draft, f"earlier {name}"))
                for name in _PARTS:
                    if Path(draft, name).exists():
                        shutil.move(Path(draft, name), folder / name)
        except OSError as error:
            raise BadArgument(f"Cannot write {folder}: {error.strerror or error}.") from error
        return folder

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
        return cls(model, name, report, about["verdict"], processor, optimization)

    def __repr__(self) -> str:
        return self.verdict

    def _repr_html_(self) -> str:
        return f"<p><strong>{escape(self.verdict)}</strong></p>{self.report._repr_html_()}"


def check_folder(folder: Path) -> None:
    if folder.is_file() or not folder.parent.is_dir():
        raise BadArgument(
            f"Cannot write {folder}: {'it is a file' if folder.is_file() else 'its parent does not exist'}."
        )
    if folder.is_dir() and not (folder / MANIFEST).exists() and any(folder.iterdir()):
        raise BadArgument(f"{folder} holds other files. Choose a new or empty folder, or one that optimize wrote.")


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
