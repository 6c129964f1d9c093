"""`torch.compile`, as a peer to compare against."""

import torch
from transformers import PreTrainedConfig

from workbench.models.copies import twin
from workbench.models.generation import Decoding
from workbench.models.loading import Subject
from workbench.models.tasks import Task
from workbench.optimizations.base import Optimization, Support, Variant


class Compile(Optimization):
    name, memory = "compile", (0.1, 0.1)

    def support(self, config: PreTrainedConfig, task: Task) -> Support:
        if task.generates:
            return Support(False, "compile covers one forward pass, not generate().")
        return Support(True, "Compiles the forward pass with torch.compile, which is slow to start.")

    def code(self, subject: Subject, decoding: Decoding | None) -> tuple[tuple[str, ...], str]:
        return ("torch",), f"torch.compile(subject.model, mode={_mode(subject)!r})"

    def build(self, subject: Subject, decoding: Decoding | None) -> Variant:
        mode = _mode(subject)
        model = torch.compile(twin(subject.model), mode=mode)
        return Variant(lambda batch: model(**batch), lambda: f"torch.compile, in its {mode} mode.")


def _mode(subject: Subject) -> str:
    return "reduce-overhead" if subject.device.type == "cuda" else "default"
