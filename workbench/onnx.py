"""ONNX export: one file that plain ONNX Runtime runs, with a generator's whole beam search inside."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from workbench.models import loading
from workbench.models.devices import choose_device
from workbench.optimizations.onnx import export as _export
from workbench.optimizations.onnx.runners import Encoder, Generator

__all__ = ["export", "load"]


def export(
    model: loading.ModelLike,
    path: str | os.PathLike[str],
    precision: str = "fp32",
    generate: Mapping[str, Any] | None = None,
    vocab_mask: bool = True,
    prefix_vocab_mask: bool = True,
) -> Path:
    """Write `path`, once the file has agreed with the model on a probe. Until then an older file stays as it is.

    `precision` is fp32, fp16 or int8. `generate` changes a generator's default settings; the two flags keep or leave
    out its mask inputs.
    """
    if not isinstance(model, PreTrainedModel):
        model = (model if isinstance(model, loading.Subject) else loading.load(model, device="cpu")).model
    path = Path(path).expanduser()
    _export.export(model, path, precision, generate, vocab_mask=vocab_mask, prefix_vocab_mask=prefix_vocab_mask)
    return path


def load(path: str | os.PathLike[str], device: str = "auto") -> Encoder | Generator:
    """Open an exported file. Call an encoder with a tokenizer's tensors; a generator has `generate()`."""
    return _export.open_file(Path(path).expanduser(), choose_device(device))
