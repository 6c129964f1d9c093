"""ONNX as a variant in a study."""

import tempfile
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from workbench.errors import Unsupported
from workbench.models.generation import Decoding
from workbench.models.inputs import Batch
from workbench.models.loading import Subject
from workbench.models.tasks import Task
from workbench.optimizations.base import Optimization, Support, Variant
from workbench.optimizations.onnx import export
from workbench.optimizations.onnx.runners import Encoder, Generator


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
        runner = _exported(subject, precision, decoding)
        export.prove_file(subject.model, runner, decoding)
        lossy = precision not in (own, "fp32")
        fused = ", ".join(f"{count} {name}" for name, count in runner.fused.items())
        description = f"One {precision} file on {runner.provider}, with I/O binding. Fused operators: {fused}."
        if isinstance(runner, Generator):
            return Variant(lambda batch: runner.generate(**batch), lambda: description, lossy=lossy)

        def hidden_states(batch: Batch) -> list[Tensor]:
            opened = _exported(subject, precision, None, every_layer=True)
            assert isinstance(opened, Encoder)
            return list(opened(**batch).values())

        return Variant(lambda batch: runner(**batch), lambda: description, hidden_states, lossy)


def _exported(subject: Subject, precision: str, decoding: Decoding | None, **options: bool) -> Encoder | Generator:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = Path(folder, "model.onnx")
        export.write(subject.model, path, precision, decoding, **options)
        return export.open_file(path, subject.device)
