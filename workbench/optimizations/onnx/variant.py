"""ONNX as a variant in a study."""

import functools
import shutil
import tempfile
import weakref
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from workbench.errors import Unsupported
from workbench.measure.findings import ExportedFile, Profile
from workbench.measure.profile import onnx_profile
from workbench.models.generation import Decoding
from workbench.models.loading import Subject
from workbench.models.tasks import Task
from workbench.models.workload import Batch
from workbench.optimizations.base import Optimization, Support, Variant
from workbench.optimizations.onnx import coverage, export, proof
from workbench.optimizations.onnx.generating import Generator
from workbench.optimizations.onnx.runners import Encoder
from workbench.optimizations.onnx.snippet import snippet

_OWN = {torch.float32: "fp32", torch.float16: "fp16"}


class Onnx(Optimization):
    memory = (1.1, 2.2)  # a second session is opened to look inside, and to profile

    def __init__(self, precision: str | None = None) -> None:
        """With no precision, the file has the model's own."""
        self.name, self._precision = f"onnx:{precision}" if precision else "onnx", precision

    def support(self, config: PreTrainedConfig, task: Task) -> Support:
        return coverage.support(config, task)

    def code(self, subject: Subject, decoding: Decoding | None) -> tuple[tuple[str, ...], str]:
        settings = f", generate={decoding.asked!r}" if decoding and decoding.asked else ""
        written = f"wb.onnx.export(subject, 'model.onnx', {self._precision or _OWN[subject.dtype]!r}{settings})"
        return (), f"wb.onnx.load({written}, {str(subject.device)!r})"

    def build(self, subject: Subject, decoding: Decoding | None) -> Variant:
        own = _OWN.get(subject.dtype)
        precision = self._precision or own
        if precision is None:
            raise Unsupported("ONNX Runtime lacks most bfloat16 operators. Choose float32, or name onnx:fp16.")
        draft = _Draft(subject, precision, decoding)
        runner = draft.open()
        lossy = precision not in (own, "fp32")
        traced = coverage.is_traced(subject.model.config, subject.task)
        if decoding:
            proof.prove_generator(subject, lambda: runner, decoding)
        else:
            proof.prove_encoder(subject, runner)
        fused = ", ".join(f"{count} {name}" for name, count in runner.fused.items()) or "none"
        description = (
            f"One {'lossy ' * lossy}{precision} file{', traced by torch.onnx.export,' * traced} on {runner.provider}, "
            f"with I/O binding. Fused operators: {fused}."
        )

        def hidden_states(batch: Batch) -> list[Tensor]:
            return list(_call(every_layer().open(brief=True), batch).values())

        def profile(batch: Batch) -> Profile:
            traced_runner = draft.open(trace=draft.path.with_name("trace"))
            _call(traced_runner, batch)
            found = onnx_profile(traced_runner.session.end_trace())
            return replace(found, operators=()) if subject.device.type == "cuda" else found  # there it times launches

        every_layer = functools.cache(lambda: _Draft(subject, precision, None, every_layer=True))
        file = ExportedFile(draft.size, runner.inputs, snippet(subject, precision, decoding, runner.inputs))
        layers = None if decoding or traced else hidden_states
        return Variant(functools.partial(_call, runner), lambda: description, layers, lossy, file, profile)


class _Draft:
    """An exported file, which is deleted with this object."""

    def __init__(self, subject: Subject, precision: str, decoding: Decoding | None, every_layer: bool = False) -> None:
        folder = Path(tempfile.mkdtemp(prefix="workbench-"))
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        self.path, self._device = folder / "model.onnx", subject.device
        export.write(subject, self.path, precision, decoding, every_layer=every_layer)
        self.size = sum(file.stat().st_size for file in folder.iterdir())

    def open(self, brief: bool = False, trace: Path | None = None) -> Encoder | Generator:
        return export.open_file(self.path, self._device, brief, trace)


def _call(runner: Encoder | Generator, batch: Batch) -> Any:
    return runner.generate(**batch) if isinstance(runner, Generator) else runner(**batch)
