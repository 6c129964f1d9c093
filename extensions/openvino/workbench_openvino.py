"""OpenVINO on the CPU, as three plug-ins."""

import contextlib
import io
import logging
import sys
import threading
import warnings
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import ModelOutput

import workbench as wb

Batch = dict[str, Tensor]


def library(name: str) -> Any:
    """OpenVINO and NNCF report their use from the moment they are imported, unless they cannot import this package."""
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    return import_module(name)


class Compiled:
    """It is called as the model is, on the inputs that it was traced with."""

    def __init__(self, graph: Any, precision: str) -> None:
        self.graph, self._lock = graph, threading.Lock()
        settings = {
            "INFERENCE_PRECISION_HINT": precision,
            "INFERENCE_NUM_THREADS": torch.get_num_threads(),
            "ENABLE_HYPER_THREADING": True,  # or it would use fewer threads than the other variants
            "ENABLE_CPU_PINNING": False,  # or it would pin the calling thread, which they share
        }
        self._request = library("openvino").Core().compile_model(graph, "CPU", settings).create_infer_request()
        self._inputs, self._outputs = ([port.any_name for port in ports] for ports in (graph.inputs, graph.outputs))

    def __call__(self, first: Tensor | None = None, /, **batch: Any) -> ModelOutput:
        batch = {name: value for name, value in {self._inputs[0]: first, **batch}.items() if value is not None}
        if (ids := batch.get("input_ids")) is not None:
            usual = {"attention_mask": torch.ones_like, "token_type_ids": torch.zeros_like}
            batch |= {name: make(ids) for name, make in usual.items() if name in self._inputs and name not in batch}
        if batch.keys() != set(self._inputs):
            raise wb.WorkbenchError(f"This OpenVINO model takes {', '.join(self._inputs)}, and got {', '.join(batch)}.")
        with self._lock:
            results = self._request.infer([batch[name].numpy() for name in self._inputs], share_inputs=True)
        return ModelOutput(zip(self._outputs, map(torch.from_numpy, results.to_tuple()), strict=True))


class _Positional(torch.nn.Module):
    def __init__(self, model: PreTrainedModel, inputs: list[str], outputs: list[str]) -> None:
        super().__init__()
        self.model, self.inputs, self.outputs = model, inputs, outputs

    def forward(self, *values: Tensor) -> tuple[Tensor, ...]:
        output = self.model(**dict(zip(self.inputs, values, strict=True)))
        return tuple(output[name] for name in self.outputs)


class OpenVino:
    def __init__(self, precision: str, summary: str) -> None:
        self.precision, self.LOSSY, self.__doc__ = precision, precision != "f32", summary

    def refusal(self, config: PreTrainedConfig) -> str | None:
        generating = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "MTModel")
        if config.is_encoder_decoder or any(name.endswith(generating) for name in config.architectures or ()):
            return "This plug-in covers one forward pass, not generate()."
        return "This CPU has no bfloat16 instructions." if self.precision == "bf16" and not _has_bfloat16() else None

    def optimize(self, model: PreTrainedModel, calibration: list[Batch]) -> Compiled:
        if (model.device.type, model.dtype) != ("cpu", torch.float32):
            raise wb.WorkbenchError(f"It needs float32 on the CPU, and the model is {model.dtype} on {model.device}.")
        example = calibration[0]
        inputs = sorted(example, key=lambda name: name != model.main_input_name)
        outputs = [name for name, value in model(**example).items() if isinstance(value, Tensor)]
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
            graph = library("openvino").convert_model(
                _Positional(model, inputs, outputs).eval(), example_input=tuple(example[name] for name in inputs)
            )
            for port, name in zip([*graph.inputs, *graph.outputs], inputs + outputs, strict=True):
                port.get_tensor().set_names({name})
            if self.precision == "int8":
                graph = _quantized(graph, calibration)
        return self._compiled(graph)

    def save(self, model: Compiled, folder: Path) -> None:
        try:
            library("openvino").save_model(model.graph, folder / "model.xml", compress_to_fp16=False)
        except RuntimeError as error:
            if "iostream" in str(error):  # which is all that it says of a full disk
                raise OSError("OpenVINO could not finish its files. Check that the disk has room") from error
            raise

    def load(self, folder: Path) -> Compiled:
        return self._compiled(library("openvino").Core().read_model(folder / "model.xml"))

    def _compiled(self, graph: Any) -> Compiled:
        """Around int8's products, the rest runs in the fastest float that the CPU has."""
        return Compiled(graph, "bf16" if self.LOSSY and _has_bfloat16() else "f32")


def _has_bfloat16() -> bool:
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def _quantized(graph: Any, calibration: list[Batch]) -> Any:
    """NNCF's own recipe for transformers, which includes SmoothQuant. It gets one unpadded input at a time."""
    nncf, rows = library("nncf"), []
    nncf.set_log_level(logging.ERROR)
    for batch in calibration:
        for index in range(len(next(iter(batch.values())))):
            real = batch["attention_mask"][index] != 0 if "attention_mask" in batch else slice(None)
            rows.append({name: value[index][real][None].numpy() for name, value in batch.items()})
    return nncf.quantize(graph, nncf.Dataset(rows), model_type=nncf.ModelType.TRANSFORMER, subset_size=len(rows))


FLOAT32 = OpenVino("f32", "OpenVINO's CPU runtime, in float32.")
BFLOAT16 = OpenVino("bf16", "OpenVINO's CPU runtime, in bfloat16.")
INT8 = OpenVino("int8", "OpenVINO's CPU runtime, in int8 by NNCF.")
