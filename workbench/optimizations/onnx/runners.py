"""Exported files in ONNX Runtime, on the device that was asked for, called the way their transformers models are."""

import math
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
import torch
from torch import Tensor
from transformers.utils import ModelOutput

from workbench import onnxruntime_wheel
from workbench.errors import BadArgument, WorkbenchError, explain
from workbench.files import finish_swap, parse_json
from workbench.models.devices import dtype_name
from workbench.optimizations.onnx.pipelines import PipelineModel
from workbench.optimizations.onnx.storage import FORMAT, METADATA_KEY
from workbench.runtime.forking import never_free_after_fork

_CUDA = "CUDAExecutionProvider"
# Full float32, and of the attention kernels flash (1), memory-efficient (2) and unfused (16). That leaves out cuDNN's,
# which is planned anew for every shape, and lets float32 take the fused kernel at any length.
# Without the strict mode, the builds for CUDA 12 sum a float16 norm's variance in float16, where it can overflow.
CUDA_OPTIONS = {"use_tf32": 0, "sdpa_kernel": 1 | 2 | 16, "enable_skip_layer_norm_strict_mode": 1}
# Unfused attention under a mask holds a row of float32 scores in 48 KiB of shared memory.
MOST_UNFUSED_KEYS = 12_000
_DTYPES = {"int32": torch.int32, "int64": torch.int64, "float": torch.float32, "bool": torch.bool}


class _Metadata(dict[str, Any]):
    """A file's own account of itself, which someone may have edited."""

    path: Path

    def __missing__(self, key: str) -> Any:
        raise self.damaged(key)

    def damaged(self, key: str) -> BadArgument:
        return BadArgument(f"The metadata of {self.path} is damaged: it lacks {key!r}. Export the file again.")


class Session:
    def __init__(self, path: Path, device: torch.device, brief: bool = False, trace: Path | None = None) -> None:
        """A `brief` session is for a call or two: it does not repack the weights, which takes time and memory.

        With `trace`, it is profiled into a file whose name starts so.
        """
        finish_swap(path)
        if not path.is_file():
            raise BadArgument(f"{path} is not a file. Write one with wb.onnx.export().")
        self.path, self.device, self._version = path.absolute(), device, _version_of(path)
        with self._keeping_current_gpu():
            self._session = _open(path, device, brief, trace)
        metadata = self._session.get_modelmeta().custom_metadata_map
        if METADATA_KEY not in metadata:
            raise BadArgument(f"{path} was not written by wb.onnx.export(). Run it with onnxruntime itself.")
        try:
            self.about = _Metadata(parse_json(metadata[METADATA_KEY]))
            self.about.path = path
            is_newer = self.about["format"] > FORMAT
        except (ValueError, TypeError) as error:
            raise BadArgument(f"The metadata of {path} is damaged. Export it again.") from error
        if is_newer:
            raise BadArgument(f"{path} has format {self.about['format']}, newer than {FORMAT}. Upgrade the workbench.")
        self.precision: str = self.about["precision"]
        self.is_search = "sequences" in {value.name for value in self._session.get_outputs()}
        self.provider: str = self._session.get_providers()[0]
        self._dtypes = {value.name: _dtype(value.type) for value in self._session.get_inputs()}
        self._optional = {value.name for value in self._session.get_inputs() if value.type.startswith("optional")}
        self.inputs = {value.name: _described(value) for value in self._session.get_inputs()}

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the path, so another process opens the same file."""
        if self.path.is_file() and _version_of(self.path) != self._version:
            raise WorkbenchError(f"{self.path} was written again after it was opened. A copy would run the new file.")
        return Session, (self.path, self.device)

    @property
    def is_off_target(self) -> bool:
        """Whether this is a graph for the CPU, on a GPU. A traced one is the same for both."""
        return self.device.type == "cuda" and self.about.get("device") != "cuda" and not self.about.get("traced")

    def check_cache(self, slots: int) -> None:
        """Refuse at once a search that could fail after thousands of steps."""
        if self.is_off_target and slots > MOST_UNFUSED_KEYS:
            raise BadArgument(
                f"This search may cache {slots:,} tokens (the prompt, and each beam's new ones), and on CUDA a file "
                f"for the CPU holds {MOST_UNFUSED_KEYS:,}. Export it again with device='cuda', or ask for fewer."
            )

    def end_trace(self) -> Path:
        return Path(self._session.end_profiling())

    def typed(self, feeds: Mapping[str, Any]) -> dict[str, Tensor]:
        return {name: torch.as_tensor(value, dtype=self._dtypes[name]).contiguous() for name, value in feeds.items()}

    def run(self, feeds: Mapping[str, Any], sizes: Mapping[str, int]) -> dict[str, Tensor]:
        """`sizes` gives named axes. An output whose shape they settle is written straight into torch's memory."""
        binding, outputs, results = self._session.io_binding(), self._session.get_outputs(), {}
        # Only the CPU provider can tell whether an optional input is there.
        tensors = {
            name: tensor.to("cpu" if name in self._optional else self.device)
            for name, tensor in self.typed(feeds).items()
        }
        for name, tensor in tensors.items():
            binding.bind_input(name, *_location(tensor))
        for output in outputs:
            shape = [axis if isinstance(axis, int) else sizes.get(axis, -1) for axis in output.shape]
            if -1 in shape or not shape:
                binding.bind_output(output.name)
            else:
                results[output.name] = torch.empty(shape, dtype=_dtype(output.type), device=self.device)
                binding.bind_output(output.name, *_location(results[output.name]))
        if self.device.type == "cuda":  # ONNX Runtime works on a stream of its own, and waits for that at the end
            torch.cuda.current_stream(self.device).synchronize()
        try:
            with self._keeping_current_gpu():
                self._session.run_with_iobinding(binding)
        except RuntimeError as error:
            raise WorkbenchError(f"ONNX Runtime failed on these inputs. {explain(error)}") from error
        return {
            output.name: results[output.name]
            if output.name in results
            else torch.tensor(value.numpy(), device=self.device)
            for output, value in zip(outputs, binding.get_outputs(), strict=True)
        }

    def _keeping_current_gpu(self) -> AbstractContextManager[object]:
        """ONNX Runtime makes its own GPU the thread's current one, and leaves it so."""
        return torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()


def _version_of(path: Path) -> tuple[int, int]:
    return path.stat().st_size, path.stat().st_mtime_ns


def _open(path: Path, device: torch.device, brief: bool, trace: Path | None) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    if trace:
        options.enable_profiling, options.profile_file_prefix = True, str(trace)
    options.enable_cpu_mem_arena = not brief
    options.log_severity_level = 4  # failures arrive as exceptions
    options.add_session_config_entry("session.force_spinning_stop", "1")  # idle threads would slow whatever runs next
    options.add_session_config_entry("session.disable_prepacking", str(int(brief)))
    skipped = {"ConstantFolding"} if brief else set()
    providers: list[Any] = ["CPUExecutionProvider"]
    if device.type == "cuda":
        if _CUDA not in ort.get_available_providers():
            raise WorkbenchError(onnxruntime_wheel.cure(torch.version.cuda, None))
        ort.preload_dlls()  # the CUDA libraries that came with torch
        torch.cuda.empty_cache()  # ONNX Runtime cannot use what torch holds in reserve
        providers.insert(0, (_CUDA, {"device_id": device.index, **CUDA_OPTIONS}))
    try:
        session = ort.InferenceSession(path, options, providers, enable_fallback=0, disabled_optimizers=skipped)
    except Exception as error:
        raise WorkbenchError(f"ONNX Runtime cannot open {path.name} on {device}. {explain(error)}") from error
    if device.type == "cuda" and session.get_providers()[0] != _CUDA:  # it only logs this, and runs on the CPU
        cure = onnxruntime_wheel.cure(torch.version.cuda, ort.cuda_version)
        raise WorkbenchError(f"ONNX Runtime {ort.__version__} could not load its CUDA provider. {cure}")
    never_free_after_fork(session)
    return session


def _dtype(described: str) -> torch.dtype:
    """From ONNX Runtime's `tensor(int32)` or `optional(tensor(int32))`."""
    return _DTYPES[described.rstrip(")").rpartition("(")[2]]


def _described(value: Any) -> str:
    kind = f"{dtype_name(_dtype(value.type))} ({', '.join(map(str, value.shape))})"
    return f"{kind}, optional" if value.type.startswith("optional") else kind


def _location(tensor: Tensor) -> tuple[str, int, Any, tuple[int, ...], int]:
    kind = np.dtype(dtype_name(tensor.dtype)).type
    return tensor.device.type, tensor.device.index or 0, kind, tuple(tensor.shape), tensor.data_ptr()


class Runner(PipelineModel):
    draft: Any = None  # the temporary file that it was opened from, in a run

    def __init__(self, session: Session) -> None:
        self.session, self._about = session, session.about

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.session,)

    @property
    def provider(self) -> str:
        """The execution provider that really runs the file."""
        return self.session.provider

    @property
    def precision(self) -> str:
        return self.session.precision

    @property
    def fused(self) -> dict[str, int]:
        """How many of each of ONNX Runtime's fused operators the file holds."""
        return self._about["fused"]

    @property
    def inputs(self) -> dict[str, str]:
        """The file's inputs, with their types and shapes."""
        return self.session.inputs

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._about['model_type']}, {self.precision}, {self.provider})"

    @staticmethod
    def _tensor(name: str, values: Any) -> Tensor:
        try:
            return torch.as_tensor(values)
        except (TypeError, ValueError, RuntimeError) as error:
            raise BadArgument(
                f"{name} must be an array of numbers, and this {type(values).__name__} is none. "
                "Pass what the processor returns with padding on, as **batch."
            ) from error

    def _checked_ids(self, name: str, values: Any) -> Tensor:
        ids, limit = self._tensor(name, values), self._about["vocabulary"]
        if ids.ndim != 2 or not ids.numel() or ids.is_floating_point():
            raise BadArgument(f"{name} must be whole numbers of shape (batch, length), not {tuple(ids.shape)}.")
        least, most = torch.stack(ids.aminmax()).tolist()
        if least < 0 or most >= limit:  # on CUDA, a lookup out of range gives zeros and no error
            raise BadArgument(f"{name} must be from 0 to {limit - 1}.")
        return ids

    def _text_feeds(self, input_ids: Any, attention_mask: Any) -> dict[str, Tensor]:
        ids = self._checked_ids("input_ids", input_ids)
        mask = torch.ones_like(ids) if attention_mask is None else self._tensor("attention_mask", attention_mask) != 0
        if mask.shape != ids.shape:
            raise BadArgument(f"attention_mask is {tuple(mask.shape)}, and input_ids are {tuple(ids.shape)}.")
        self._check_length("input_ids", ids, "tokens")
        return {"input_ids": ids, "attention_mask": mask}

    def _check_length(self, name: str, values: Tensor, unit: str) -> None:
        if (longest := self._about.get("longest_input")) and values.ndim == 2 and values.shape[1] > longest:
            is_probed = self._about.get("traced")
            advice = (
                " That is the length it was probed at. Export it again with a larger max_length." if is_probed else ""
            )
            whose = "this file" if is_probed else "the model"
            raise BadArgument(f"{name} are {values.shape[1]} wide, and {whose} takes {longest} {unit} at most.{advice}")

    def _named(self, first: Any, given: dict[str, Any]) -> dict[str, Any]:
        """The arguments by name. One that came without a name is the file's first input."""
        name = next(iter(self.inputs))
        given = {key: value for key, value in given.items() if value is not None}
        if (first is None) == (name not in given):
            raise BadArgument(f"This file takes {name}, first or by that name.")
        return {name: first, **given}


class Encoder(Runner):
    def __call__(self, inputs: Any = None, attention_mask: Any = None, **others: Any) -> ModelOutput:
        """The model's outputs under their usual names, in float32."""
        others = {name: value for name, value in others.items() if name not in self._about.get("ignored_inputs", ())}
        feeds = self._named(inputs, {"attention_mask": attention_mask, **others})
        if "input_ids" in feeds:
            feeds |= self._text_feeds(feeds["input_ids"], attention_mask)
            if "token_type_ids" not in self.inputs:  # as the model itself ignores them
                feeds.pop("token_type_ids", None)
        first = self._tensor(*next(iter(feeds.items())))
        self._check_length(next(iter(feeds)), first, "samples")
        if "attention_mask" in self.inputs:
            mask = feeds["attention_mask"] = self._tensor(
                "attention_mask", feeds.get("attention_mask", torch.ones_like(first))
            )
            if mask.shape != first.shape:
                raise BadArgument(f"attention_mask is {tuple(mask.shape)}, and the input is {tuple(first.shape)}.")
        if "pixel_mask" in self.inputs:
            feeds.setdefault("pixel_mask", torch.ones_like(first[:, 0]))
        if "token_type_ids" in self.inputs:
            given = feeds.get("token_type_ids")
            feeds["token_type_ids"] = (
                torch.zeros_like(first) if given is None else self._token_types(given, first.shape)
            )
        if unknown := feeds.keys() - self.inputs.keys():
            raise BadArgument(f"This file has no input {unknown.pop()}. It has: {', '.join(self.inputs)}.")
        return ModelOutput(self.session.run(feeds, dict(zip(("batch", "length"), first.shape, strict=False))))

    forward = __call__

    def _token_types(self, given: Any, shape: torch.Size) -> Tensor:
        """One row may stand for all, as in the model. An older file does not say how many types there are."""
        types, count = self._tensor("token_type_ids", given), self._about.get("token_types") or math.inf
        if types.is_floating_point() or types.shape not in (shape, (1, shape[1]), shape[1:]):
            raise BadArgument(
                f"token_type_ids must be whole numbers of shape {tuple(shape)}, not {tuple(types.shape)}."
            )
        least, most = torch.stack(types.aminmax()).tolist()
        if least < 0 or most >= count:
            raise BadArgument(f"token_type_ids must be from 0 {'up' if count == math.inf else f'to {count - 1}'}.")
        return types.expand(shape)
