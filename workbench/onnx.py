"""ONNX export: one file that plain ONNX Runtime runs, with a generator's whole beam search inside."""

import os
import warnings
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from workbench.data.inputs import own_calibration
from workbench.errors import BadArgument, optional_count
from workbench.files import as_path
from workbench.models import loading
from workbench.models.devices import choose_device
from workbench.optimizations.onnx import export as _export
from workbench.optimizations.onnx.generation_graph import Interface
from workbench.optimizations.onnx.generation_runner import Generator
from workbench.optimizations.onnx.int8 import NEW_TOKENS
from workbench.optimizations.onnx.runners import Encoder, Session
from workbench.tasks import task_of

__all__ = ["export", "load"]


def export(
    model: loading.ModelLike,
    path: str | os.PathLike[str],
    precision: str = "fp32",
    generate: Mapping[str, Any] | None = None,
    vocab_mask: bool = True,
    prefix_vocab_mask: bool = True,
    waveform: bool = False,
    max_length: int | None = None,
    calibration: Any = None,
    device: str = "auto",
) -> Path:
    """Write `path`, once the file has agreed with the model on a probe. Until then an older file stays as it is.

    `precision` is fp32, fp16 or int8, which is lossy. `generate` changes a generator's defaults and bakes in its other
    settings; the mask flags keep or leave out those inputs. With `waveform`, Whisper takes samples, not features.
    A traced file is probed at `max_length` tokens or samples, and refuses longer inputs.
    `calibration` is inputs for int8 to learn from, in any form that `compare` takes; None is a built-in sample.
    The graph is written to be fast on `device`, which need not be here. auto is cuda for fp16, and for fp32 where there
    is a GPU.
    """
    path, max_length = as_path(path), optional_count("max_length", max_length)
    if calibration is not None and precision != "int8":
        raise BadArgument("calibration is for precision='int8' only.")
    given, target = model, _export.target_of(device, precision, torch.cuda.is_available())
    if isinstance(model, PreTrainedModel) and not (task_of(model).generates or task_of(model).takes == "images"):
        model = loading.wrap(model)  # it needs no processor
    subject = loading.load(model, device="cpu" if isinstance(model, str | os.PathLike) else "auto")
    for note in subject.notes:
        warnings.warn(note, stacklevel=2)
    interface = Interface(vocab_mask, prefix_vocab_mask, waveform)
    batches = partial(own_calibration, given if given is not model else subject, calibration, NEW_TOKENS)
    for note in _export.export(subject, path, precision, generate, interface, max_length, batches, target):
        warnings.warn(note, stacklevel=2)
    return path


def load(path: str | os.PathLike[str], device: str = "auto") -> Encoder | Generator:
    """Open an exported file. Call an encoder with a tokenizer's tensors; a generator has `generate()`.

    auto is the GPU where there is one, except for an int8 file.
    """
    path, chosen, cpu = as_path(path), choose_device(device), torch.device("cpu")
    if device == "auto" and chosen != cpu and Session(path, cpu, brief=True).precision == "int8":
        chosen = cpu
    runner = _export.open_file(path, chosen)
    if runner.session.is_off_target:
        risk = ", and its attention can overflow" if runner.precision == "fp16" else ""
        warnings.warn(
            f"{path.name} was written for a CPU. On a GPU it is slower than it could be{risk}. Export it again with "
            "device='cuda'.",
            stacklevel=2,
        )
    return runner
