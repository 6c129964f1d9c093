"""ONNX as a variant in a study."""

import tempfile
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from workbench.errors import Unsupported
from workbench.measure.findings import ExportedFile
from workbench.models.generation import Decoding
from workbench.models.inputs import Batch
from workbench.models.loading import Subject
from workbench.models.tasks import Task
from workbench.optimizations.base import Optimization, Support, Variant
from workbench.optimizations.onnx import export, proof
from workbench.optimizations.onnx.generating import Generator
from workbench.optimizations.onnx.runners import Encoder
from workbench.optimizations.onnx.snippet import snippet


class Onnx(Optimization):
    def __init__(self, precision: str | None = None) -> None:
        """With no precision, the file has the model's own."""
        self.name, self._precision = f"onnx:{precision}" if precision else "onnx", precision

    def support(self, config: PreTrainedConfig, task: Task) -> Support:
        return export.support(config, task)

    def build(self, subject: Subject, decoding: Decoding | None) -> Variant:
        own = {torch.float32: "fp32", torch.float16: "fp16"}.get(subject.dtype)
        precision = self._precision or own
        if precision is None:
            raise Unsupported("ONNX Runtime lacks most bfloat16 operators. Choose float32, or name onnx:fp16.")
        runner, size = _exported(subject, precision, decoding)
        lossy = precision not in (own, "fp32")
        traced = not decoding and export.is_traced(subject.model.config, subject.task)
        if decoding:
            proof.prove_generator(subject, lambda: runner, decoding)
        else:
            proof.prove_encoder(subject, runner, traced)
        fused = ", ".join(f"{count} {name}" for name, count in runner.fused.items()) or "none"
        description = (
            f"One {'lossy ' * lossy}{precision} file{', traced by torch.onnx.export,' * traced} on {runner.provider}, "
            f"with I/O binding. Fused operators: {fused}."
        )

        def hidden_states(batch: Batch) -> list[Tensor]:
            opened, _ = _exported(subject, precision, None, every_layer=True)
            assert isinstance(opened, Encoder)
            return list(opened(**batch).values())

        run = runner.generate if isinstance(runner, Generator) else runner
        file = ExportedFile(size, runner.inputs, snippet(subject, precision, decoding, runner.inputs))
        return Variant(
            lambda batch: run(**batch), lambda: description, None if decoding or traced else hidden_states, lossy, file
        )


def _exported(
    subject: Subject, precision: str, decoding: Decoding | None, every_layer: bool = False
) -> tuple[Encoder | Generator, int]:
    """The runner, and the size on disk."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = Path(folder, "model.onnx")
        export.write(subject, path, precision, decoding, every_layer=every_layer)
        return export.open_file(path, subject.device), sum(file.stat().st_size for file in path.parent.iterdir())
