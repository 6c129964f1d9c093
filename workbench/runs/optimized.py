"""What `optimize` returns, and the folder that it is saved as."""

import json
import os
import shutil
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoProcessor, PreTrainedModel

from workbench.errors import BadArgument, Unsupported, WorkbenchError, as_bad_argument, explain
from workbench.files import as_path, check_folder, parse_json, staged_folder, writing
from workbench.hub.reading import quiet, without_progress_bars
from workbench.models.copies import model_in, with_model
from workbench.models.devices import choose_device
from workbench.models.loading import load, load_partial
from workbench.models.loading.sentences import kind_of
from workbench.optimizations.base import Optimization
from workbench.optimizations.external import Plugin
from workbench.optimizations.jagged.generation import backend_of, running_generator
from workbench.optimizations.jagged.saving import without_matrices
from workbench.optimizations.onnx.variant import Onnx
from workbench.optimizations.packed.conversion import Conversion, revert
from workbench.records import BASELINE, title_of
from workbench.report.api import Report
from workbench.report.redaction import without_inputs
from workbench.report.verdict import speed_and_cost
from workbench.runs import catalog
from workbench.runs.saved_files import FORMAT, MANIFEST, SavedFiles, digest_of
from workbench.runtime import folder as runtime_folder
from workbench.runtime.backends import KERNELS, VARIANT, Backend, read_pooling
from workbench.runtime.ops import storage
from workbench.runtime.pipelines import Pipeline
from workbench.shipping import folder as shipping
from workbench.shipping import format_1
from workbench.shipping.bundle import Bundle
from workbench.shipping.in_process import InProcess
from workbench.shipping.proof import NoMemory

_PARTS = ("original", "processor", VARIANT, "report.json", MANIFEST)
_REST = "rest"  # transformers' `variant` of a checkpoint that lacks what the operator list holds
NO_SCRIPT = "The saved folder has no run.py."


@dataclass(repr=False, eq=False)
class Optimized:
    """`model` is called as the original is. `name` is its result's in `report`: "baseline" if it is the original.

    After a save, `verdict` also says what that folder costs to deploy.
    """

    model: Any
    name: str
    report: Report
    verdict: str
    processor: Any = None
    _optimization: Optimization | None = field(default=None)
    _planned: Bundle | str | None = None  # or why it answers no raw inputs. A folder of format 1 has neither yet.
    _loaded: SavedFiles | None = None
    _other: Callable[[str], "Optimized"] | None = None  # gives another variant of the same run

    def __post_init__(self) -> None:
        self._before_saving = self.verdict

    def predict(self, inputs: Iterable[Any], **options: Any) -> list[dict[str, Any]]:
        """The answers to raw inputs, as the saved folder's run.py prints them. `options` are those of run.py too."""
        return self._pipeline.answers(inputs, **options)

    def stream(self, input: Any, **options: Any) -> Iterator[str]:
        """A generator's text for one input, in pieces as it is written. It needs a jagged variant on a CPU."""
        return self._pipeline.stream(input, **options)

    def save(self, folder: str | os.PathLike[str], name: str | None = None) -> Path:
        """The model with its run.py, and all that `load` needs. `name` chooses another variant that passed.

        The folder appears, or replaces an earlier save, once it has given this model's answers in a new process.
        """
        check_folder(folder := as_path(folder), MANIFEST)
        name = self.report[name].name if name and name in self.report else name  # a table's "original" is "baseline"
        if name in (None, self.name):
            saved = self
        elif self._other:
            saved = self._other(name or "")
        else:
            raise BadArgument(f"A result that was loaded or copied holds only {self.name}. For {name}, run optimize.")
        with staged_folder(folder, MANIFEST, [*_PARTS, *shipping.written_in(folder)]) as draft, quiet():
            with _failing_with(f"Cannot write {folder}. Check that its disk has room."), writing(folder):
                about = saved._write(draft)
            said, notes = saved._write_bundle(draft, about)
            about["verdict"] = f"{about['verdict']} {said}".strip()
            _write_manifest(draft, about)
        self.verdict = f"{self._before_saving} {said}".strip()
        for note in notes:
            warnings.warn(note, stacklevel=2)
        return folder

    def write_unproved(self, folder: Path) -> None:
        """The files of a save in an empty folder, for a run to measure. Raises if the model answers no raw inputs."""
        here, bundle = self._pipeline, self._bundle
        assert isinstance(bundle, Bundle)
        with quiet():
            backend, packages = self._backend_in(folder, self._write(folder)["holder"])
        shipping.write_unproved(folder, bundle, backend, here, self._title, packages)

    def _write(self, folder: Path) -> dict[str, Any]:
        """All that `load` checks. Returns the manifest."""
        wrapper, optimization = None, self._optimization
        (folder / VARIANT).mkdir()
        is_in_memory = not self._loaded or isinstance(optimization, Conversion)
        if optimization and is_in_memory:
            optimization.save(self.model, folder / VARIANT)
        if optimization is None or optimization.loads_from_original:
            wrapper = _write_original(revert(self.model), folder)
        if self.processor is not None:
            self.processor.save_pretrained(folder / "processor")
        if self._loaded:
            self._loaded.copy_model(folder, with_variant=not is_in_memory)
        (shipped := without_inputs(self.report)).save(folder / "report.json")
        verdict = self._before_saving.replace(self.report.verdict, shipped.verdict)
        about = {"format": FORMAT, "name": self.name, "verdict": verdict, "holder": wrapper}
        digests = {}
        for path in filter(Path.is_file, sorted(folder.rglob("*"))):
            with path.open("rb") as file:
                digests[path.relative_to(folder).as_posix()] = digest_of(file)
        manifest = {**about, "no_script": None, "files": digests}
        _write_manifest(folder, manifest)
        return manifest

    def _write_bundle(self, folder: Path, about: dict[str, Any]) -> tuple[str, tuple[str, ...]]:
        """Returns what to add to the verdict, and notes. `load` does not check these files, so they may be edited."""
        if self._loaded and self._loaded.bundle:
            if KERNELS in {Path(name).parts[0] for name in self._loaded.bundle} and not _has_operators(folder):
                raise BadArgument("Its run.py needs our CPU kernels. Load it on a CPU that has them, and save that.")
            self._loaded.copy_bundle(folder)
            return "", ()
        if isinstance(bundle := self._bundle, Bundle):
            try:
                backend, packages = self._backend_in(folder, about["holder"])
                verdict = speed_and_cost(self.report, self.name)
                costs = shipping.write(
                    folder, bundle, backend, self._pipeline, self._is_rounded, self._title, packages, verdict
                )
                return f"The folder of {title_of(self.name)} {costs}", bundle.notes
            except NoMemory as error:
                for entry in [folder / name for name in shipping.written_in(folder)]:
                    shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
                bundle = str(error)
        about["no_script"] = bundle
        return "" if bundle in self._before_saving else f"{NO_SCRIPT} {bundle}", (f"{NO_SCRIPT} {bundle}",)

    def _backend_in(self, folder: Path, wrapper: str | None) -> tuple[dict[str, Any], list[str]]:
        """The settings of the back end that runs the saved model, and any packages that it needs beyond the usual."""
        if isinstance(self._optimization, Onnx):
            return shipping.in_onnx_runtime(f"{VARIANT}/{shipping.MODEL}", self.model.provider), []
        if isinstance(self._optimization, Plugin):
            return shipping.IN_WORKBENCH, self._optimization.source.split()[:1]
        if _has_operators(folder) and (self._pipeline.backend.samples or not running_generator(self.model)):
            return shipping.ON_KERNELS, []
        return shipping.IN_WORKBENCH | {"device": self.report.device}, ["sentence-transformers"] * bool(wrapper)

    @property
    def _is_rounded(self) -> bool:
        entry = self.report.entry_of(self.name)
        return entry.dtype != "float32" or entry.is_lossy

    @property
    def _title(self) -> str:
        entry = self.report.entry_of(self.name)
        return f"{entry.model}, as {title_of(entry.variant)}"

    @cached_property
    def _bundle(self) -> Bundle | str:
        if self._planned is not None:
            return self._planned
        try:
            return format_1.of_original(self.model, self.processor, self.report)
        except WorkbenchError as error:
            return str(error)

    @cached_property
    def _pipeline(self) -> Pipeline:
        if isinstance(bundle := self._bundle, str):
            raise Unsupported(bundle)
        holds_ours = self._optimization is None or isinstance(self._optimization, Conversion)
        if backend := backend_of(self.model, bundle.settings.get("search")):
            return bundle.pipeline(backend, torch.get_num_threads())
        model = model_in(self.model) if holds_ours else self.model
        dtype = getattr(torch, self.report.entry_of(self.name).dtype)
        device = getattr(getattr(model, "session", model), "device", None) or torch.device(self.report.device)
        return bundle.pipeline(InProcess(model, bundle, device, dtype, self.processor), torch.get_num_threads())

    @classmethod
    def load(cls, folder: str | os.PathLike[str], device: str | torch.device | None = None) -> "Optimized":
        """It needs no network, and calibrates nothing. By default it runs on the device that it was measured on."""
        saved = SavedFiles(folder := as_path(folder))
        report = Report.load(folder / "report.json")
        place, entry = choose_device(report.device if device is None else device), report.entry_of(saved.name)

        def original() -> nn.Module:
            path, is_partial = folder / "original", _has_operators(folder)
            if saved.wrapper:
                kind = getattr(import_module("sentence_transformers"), saved.wrapper)
                options = {"variant": _REST} if is_partial else {}
                model = kind(str(path), device=str(place), local_files_only=True, model_kwargs=options)
            elif is_partial:
                model = load_partial(path, _REST, place)
            else:
                model = load(path, processor or object(), place, entry.dtype).model
            return model.requires_grad_(False)

        optimization = None if entry.variant == BASELINE else _installed(entry.variant, folder)
        with _failing_with(f"{folder} cannot be opened, and may be damaged."), quiet():
            has_processor = (folder / "processor").is_dir()
            processor = AutoProcessor.from_pretrained(folder / "processor") if has_processor else None
            model = optimization.load(folder / VARIANT, original, place) if optimization else original()
        planned = _bundle_in(folder, saved, model, processor)
        if not saved.is_current():
            raise WorkbenchError(f"{folder} was saved over while it was being loaded. Load it again.")
        return cls(model, saved.name, report, saved.verdict, processor, optimization, planned, saved)

    def __getstate__(self) -> dict[str, Any]:
        """A copy holds this model alone, since the run's other variants lie in a temporary folder."""
        return {name: value for name, value in vars(self).items() if name != "_pipeline"} | {"_other": None}

    def __repr__(self) -> str:
        return self.verdict

    def _repr_html_(self) -> str:
        return self.report._repr_html_()

    def _ipython_display_(self) -> None:
        self.report._ipython_display_()


def open_backend(folder: Path, threads: int) -> Backend:
    """For the run.py of a folder whose model only the workbench can load. That process is there to run this model."""
    torch.set_num_threads(threads)
    return Optimized.load(folder)._pipeline.backend


def _bundle_in(folder: Path, saved: SavedFiles, model: Any, processor: Any) -> Bundle | str | None:
    """Or why there is none. It is None for a folder of format 1 that may hold enough to make one."""
    if saved.no_script or (saved.format == 1 and not saved.bundle):
        return saved.no_script
    try:
        settings = parse_json(saved.bundle[runtime_folder.MANIFEST])
        tokenizer = saved.bundle[runtime_folder.TOKENIZER] if runtime_folder.has_tokenizer(settings) else b""
        if settings["format"] == 1:
            return format_1.of_onnx(settings, tokenizer, model.session.about, processor)
        return Bundle(settings, tokenizer, read_pooling(folder, settings))
    except (WorkbenchError, ValueError, LookupError, TypeError) as error:
        return f"The files of run.py in {folder} are missing or damaged ({explain(error)}). Copy or save it again."


def _has_operators(folder: Path) -> bool:
    return (folder / VARIANT / storage.RECORDS).is_file()


def _write_original(original: nn.Module, folder: Path) -> str | None:
    """It leaves out the matrices that the folder's operator list holds. Returns the kind of its wrapper, if any."""
    wrapper, path = None, folder / "original"
    if not isinstance(original, PreTrainedModel) and not (wrapper := kind_of(original)):
        raise BadArgument(f"A {type(original).__name__} cannot be saved. Optimize the model inside it.")
    is_partial = _has_operators(folder)
    saved: Any = with_model(original, without_matrices) if is_partial else original
    with without_progress_bars():
        saved.save_pretrained(str(path), **{"create_model_card": False} if wrapper else {})  # a card runs the model
    if is_partial:  # under the usual name, transformers would load it and fill the gaps with random values
        (path / "model.safetensors").rename(path / f"model.{_REST}.safetensors")
    return wrapper


def _write_manifest(folder: Path, about: dict[str, Any]) -> None:
    (folder / MANIFEST).write_text(json.dumps(about, indent=2) + "\n", encoding="utf-8")


def _failing_with(message: str) -> AbstractContextManager[None]:
    """A plug-in's writer or reader may fail in any way. What it says follows the message."""
    return as_bad_argument(lambda error: " ".join([message, *str(error).split()]))


def _installed(name: str, folder: Path) -> Optimization:
    try:
        return catalog.resolve([name])[name]
    except BadArgument:
        raise BadArgument(f"{folder} holds a model made by the plug-in {name}. Install that first.") from None
