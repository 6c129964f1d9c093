"""ONNX as a variant in a run."""

import functools
import shutil
import tempfile
import weakref
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from workbench.errors import Unsupported
from workbench.measure.timing.profile import onnx_profile
from workbench.models.anatomy.lowering import encoder_of
from workbench.models.devices import dtype_name
from workbench.models.generation import Decoding
from workbench.models.loading import Subject
from workbench.optimizations.base import Calibration, Optimization, Support, Variant
from workbench.optimizations.onnx import export
from workbench.optimizations.onnx.generation_runner import Generator
from workbench.optimizations.onnx.runners import CUDA_OPTIONS, Encoder
from workbench.optimizations.onnx.sensitive import layers_in_blocks
from workbench.optimizations.quantization import Plan, describe_float
from workbench.records import ExportedFile, Profile
from workbench.tasks import Task
from workbench.tasks.tensors import EMBEDDING, SCORES, Batch
from workbench.variants import PRECISIONS, VARIANTS

_FILE = "model.onnx"
_NEW_PATH = f"tempfile.mkdtemp(prefix='onnx-', dir='.') + '/{_FILE}'"  # as code: it replaces no file of the user's


class Onnx(Optimization):
    memory = (1.1, 2.2)  # a second session is opened to look inside, and to profile

    def __init__(self, precision: str | None = None) -> None:
        """With no precision, the file has the model's own."""
        self.name, self._precision = f"onnx:{precision}" if precision else "onnx", precision

    def _precision_for(self, subject: Subject) -> str:
        return self._precision or PRECISIONS[dtype_name(subject.dtype)]

    def support(self, config: PreTrainedConfig, task: Task) -> Support:
        found = export.support(config, task, self._precision)
        if found and self._precision == "int8":
            return Support(True, f"{found.reason} Its linear layers are in int8, which is lossy, and for a CPU.")
        return found

    def code(self, subject: Subject, decoding: Decoding | None) -> tuple[tuple[str, ...], str]:
        written = _export_call("subject", _NEW_PATH, subject, self._precision_for(subject), decoding)
        return ("tempfile",), f"wb.onnx.load({written}, {str(subject.device)!r})"

    def save(self, model: Any, folder: Path) -> None:
        path = model.session.path
        for file in path.parent.glob(f"{path.name}*"):  # with its weights, if they lie beside it
            shutil.copy(file, folder)

    def load(self, folder: Path, original: Callable[[], Any], device: torch.device) -> Any:
        return export.open_file(folder / _FILE, device)

    def build(self, subject: Subject, decoding: Decoding | None, calibration: Calibration) -> Variant:
        spec, dtype = VARIANTS[self.name], dtype_name(subject.dtype)
        if refusal := spec.refusal(subject.device.type, dtype):
            raise Unsupported(refusal)
        precision, lossy = self._precision_for(subject), spec.is_lossy(dtype)
        plan = export.plan_for(subject, precision, decoding, calibration)
        draft = _Draft(subject, precision, decoding, plan)
        runner = draft.open()
        traced = export.is_traced(subject.model.config, subject.task)
        if decoding:
            export.verify_generator(subject, lambda: runner, decoding, plan)
        else:
            export.verify_encoder(subject, runner, plan=plan)
        fused = ", ".join(f"{count} {name}" for name, count in runner.fused.items()) or "none"
        description = (
            f"One {'lossy ' * lossy}{precision} file{', traced by torch.onnx.export,' * traced} on {runner.provider}, "
            f"with I/O binding. Fused operators: {fused}."
        )
        stack = encoder_of(subject.model) if plan and not (decoding or traced) else None
        kept, errors = (plan.kept_in_float(stack), plan.errors(stack)) if plan and stack else ((), ())
        if plan:
            about = runner.session.about
            names = "" if kept else ", ".join(about["kept_in_float"])
            in_float = f"Kept in fp32: {names}." if names else describe_float(kept)
            description += f" Its weights are {about['weights']}. {in_float}"
            if about["in_blocks"]:
                description += f" Rounded more finely, with a scale for each block: {', '.join(about['in_blocks'])}."

        def hidden_states(batch: Batch) -> list[Tensor]:
            return list(_call(every_layer().open(brief=not layers_in_blocks(plan)), batch).values())

        def profile(batch: Batch) -> Profile:
            traced_runner = draft.open(trace=draft.path.with_name("trace"))
            _call(traced_runner, batch)
            found = onnx_profile(traced_runner.session.end_trace())
            return replace(found, operators=()) if subject.device.type == "cuda" else found  # there it times launches

        every_layer = functools.cache(lambda: _Draft(subject, precision, None, plan, every_layer=True))
        file = ExportedFile(draft.size, runner.inputs, snippet(subject, precision, decoding, runner.inputs))
        layers = None if decoding or traced else hidden_states
        run = functools.partial(_call, runner)
        runner.draft = draft  # so that the file lasts as long as the runner
        variant = Variant(run, lambda: description, layers, lossy, file, profile, generate=run if decoding else None)
        return replace(variant, kept_in_float=kept, int8_errors=errors, model=runner)


class _Draft:
    """An exported file, which is deleted with this object."""

    def __init__(
        self, subject: Subject, precision: str, decoding: Decoding | None, plan: Plan | None, every_layer: bool = False
    ) -> None:
        folder = Path(tempfile.mkdtemp(prefix="workbench-"))
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        self.path, self._device = folder / _FILE, subject.device
        target = _target(subject, precision)
        export.write(subject, self.path, precision, decoding, every_layer=every_layer, plan=plan, device=target)
        self.size = sum(file.stat().st_size for file in folder.iterdir())

    def open(self, brief: bool = False, trace: Path | None = None) -> Encoder | Generator:
        return export.open_file(self.path, self._device, brief, trace)


def _call(runner: Encoder | Generator, batch: Batch, processors: Collection[Any] = (), **changes: Any) -> Any:
    if processors:
        raise Unsupported("An ONNX file takes no logits processors.")
    return runner.generate(**batch, **changes) if isinstance(runner, Generator) else runner(**batch)


def _target(subject: Subject, precision: str) -> str:
    return export.target_of("auto", precision, has_gpu=subject.device.type == "cuda")


def _export_call(model: str, path: str, subject: Subject, precision: str, decoding: Decoding | None) -> str:
    settings = f", generate={decoding.asked!r}" if decoding and decoding.asked else ""
    return f"wb.onnx.export({model}, {path}, {precision!r}{settings}, device={_target(subject, precision)!r})"


def snippet(subject: Subject, precision: str, decoding: Decoding | None, inputs: Collection[str]) -> str:
    """Whatever a user wrote goes in through `repr`, so it stays text."""
    name = repr(subject.origin or subject.name)
    provider = ("CUDAExecutionProvider", CUDA_OPTIONS) if subject.device.type == "cuda" else "CPUExecutionProvider"
    loader = "AutoTokenizer" if "input_ids" in inputs else "AutoProcessor"
    side = ", padding_side='left'" if subject.task.continues_prompt else ""
    limit = f", truncation=True, max_length={subject.sentences.longest}" if subject.sentences.longest else ""
    text = subject.sentences.prompted("The soup was cold.")
    text = text.lower() if subject.sentences.lower_case else text
    lines = [
        "import tempfile",
        "import workbench as wb",
        f"path = {_NEW_PATH}  # in a new folder",
        _export_call(subject.in_code, "path", subject, precision, decoding),
        "",
        "# From here on, neither torch nor the workbench is needed.",
        "import numpy as np, onnxruntime",
        f"from transformers import {loader}",
        *(["onnxruntime.preload_dlls()"] if subject.device.type == "cuda" else []),
        f"session = onnxruntime.InferenceSession(path, providers=[{provider!r}])",
        f"processor = {loader}.from_pretrained({name}{side})",
    ]
    if "input_ids" in inputs:
        lines += [
            f"batch = processor([{text!r}]{limit}, return_tensors='np')",
            "names = {value.name for value in session.get_inputs()} & batch.keys()",
            f"feeds = {{name: batch[name].astype(np.{'int32' if decoding else 'int64'}) for name in names}}",
        ]
    elif "pixel_values" in inputs:
        lines += [
            "image = np.zeros((480, 640, 3), np.uint8)  # put yours here",
            "batch = processor(images=image, return_tensors='np')",
            "feeds = {value.name: batch[value.name] for value in session.get_inputs()}",
        ]
    else:
        lines += [
            "audio = np.zeros(16000, np.float32)  # put yours here: mono, at 16 kHz",
            "feeds = dict(processor(audio, sampling_rate=16000, return_tensors='np'))",
        ]
    if final := EMBEDDING if subject.sentences.pooling else subject.sentences.activation and SCORES:
        return "\n".join([*lines, f"print(session.run([{final!r}], feeds))"])
    if not decoding:
        return "\n".join([*lines, "print(session.run(None, feeds))"])
    lines.append("sequences, scores = session.run(None, feeds)")
    return "\n".join([*lines, "print(processor.batch_decode(sequences[:, 0], skip_special_tokens=True))"])
