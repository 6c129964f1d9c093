"""ONNX export: one file that plain ONNX Runtime runs, with a generator's whole beam search inside."""

import os
import warnings
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from workbench.data.calibration import own_calibration
from workbench.errors import BadArgument, flag, optional_count
from workbench.files import as_path, check_folder, staged_folder
from workbench.measure.environment import exclusive
from workbench.models import loading
from workbench.models.devices import choose_device
from workbench.models.generation import decoding_for
from workbench.optimizations.onnx import export as _export
from workbench.optimizations.onnx import storage
from workbench.optimizations.onnx.generation_graph import Interface
from workbench.optimizations.onnx.generation_runner import Generator
from workbench.optimizations.onnx.runners import Encoder, Session
from workbench.optimizations.packed.conversion import original_of
from workbench.runtime.folder import MANIFEST
from workbench.shipping import bundle as _bundle
from workbench.shipping import folder as shipping
from workbench.shipping import proof
from workbench.shipping.in_process import InProcess
from workbench.tasks import task_of

__all__ = ["bundle", "export", "load"]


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
    batches = partial(own_calibration, given if given is not model else subject, calibration)
    for note in _export.export(subject, path, precision, generate, interface, max_length, batches, target):
        warnings.warn(note, stacklevel=2)
    return path


def bundle(
    model: loading.ModelLike,
    folder: str | os.PathLike[str],
    precision: str = "fp32",
    generate: Mapping[str, Any] | None = None,
    max_length: int | None = None,
    calibration: Any = None,
    chat_template: bool = True,
) -> Path:
    """Write a folder to ship, for a CPU: `python FOLDER/run.py INPUT...` needs no torch, transformers or network.

    It is written whole or not at all. The model reads `max_length` tokens at once, or else up to its limit, and
    a chat model's texts go through its template unless `chat_template` is off. The other arguments are `export`'s.
    """
    folder, max_length = as_path(folder), optional_count("max_length", max_length)
    check_folder(folder, MANIFEST)  # before the download
    earlier, chat_template = shipping.written_in(folder), flag("chat_template", chat_template)
    subject = original_of(loading.load(model, device="cpu" if isinstance(model, str | os.PathLike) else "auto"))
    plan = partial(_bundle.plan, subject, decoding_for(subject, generate), max_length, chat_template)
    plan()  # it refuses what cannot be shipped, before the export takes its time
    with staged_folder(folder, MANIFEST, earlier) as draft:
        is_traced, cpu = _export.is_traced(subject.model.config, subject.task), torch.device("cpu")
        options: dict[str, Any] = {"max_length": max_length if is_traced else None, "calibration": calibration}
        path = export(subject, draft / shipping.MODEL, precision, generate, device="cpu", **options)
        for suffix in storage.SUFFIXES:  # the bundle has its own tokenizer and example
            path.with_suffix(suffix).unlink(missing_ok=True)
        with exclusive(subject.device):
            runner = _export.open_file(path, cpu, brief=True)
            planned = proof.with_expected(plan(runner.session.about), subject)
            here = planned.pipeline(InProcess(runner, planned, cpu, torch.float32, subject.processor), 1)
            backend = shipping.in_onnx_runtime(shipping.MODEL, runner.provider)
            is_rounded = precision != "fp32" or subject.dtype != torch.float32
            shipping.write(draft, planned, backend, here, is_rounded, f"{subject.name}, as ONNX in {precision}")
        del runner, here  # Windows moves no file that is open
    for note in planned.notes:
        warnings.warn(note, stacklevel=2)
    return folder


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
