"""What makes two runs the same work, whatever the machine, the paths and the versions."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import torch

from workbench.data.batches import Workload
from workbench.models.devices import dtype_name
from workbench.models.loading import Subject

SAMPLED = 4096  # values of each weight, evenly spaced: any training changes those too


def fingerprint(subject: Subject, workload: Workload, settings: Mapping[str, Any]) -> dict[str, str]:
    """Each part by the name that an error would give it. Weights go without their names, which versions change."""
    parts = weight_digests(subject)
    rows = sorted(range(len(workload.keys)), key=workload.number)
    shaping = [name for name in ("batch_size", "max_length", "generate", "sort") if name in settings]
    return {
        "dtype": dtype_name(subject.dtype),
        "device": subject.device.type,
        **{name: json.dumps(settings[name], sort_keys=True) for name in shaping},
        "model": _digest([subject.model.config.model_type, subject.task.name, str(subject.sentences.pooling), parts]),
        "inputs": _digest([workload.keys[row] for row in rows]),
        "labels": _digest(workload.labels and [workload.labels[workload.number(row)] for row in rows]),
    }


def weight_digests(subject: Subject) -> list[str]:
    weights = list(subject.model.parameters())
    samples = (weight.detach().flatten()[:: max(1, weight.numel() // SAMPLED) | 1] for weight in weights)
    return sorted(hashlib.sha256(sample.to("cpu", torch.float32).numpy().tobytes()).hexdigest() for sample in samples)


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()[:16]
