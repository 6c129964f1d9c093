"""An exported file in ONNX Runtime, as a back end."""

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from .backends import SPANS, TOKENS_A_THREAD, TOKENS_ON_A_GPU, Backend, Rows, padded, unpadded
from .errors import WorkbenchError, explain
from .forking import never_free_after_fork

_TYPES = {"int32": np.int32, "int64": np.int64, "float": np.float32, "bool": np.bool_}


class OnnxRuntime(Backend):
    def __init__(self, folder: Path, settings: Mapping[str, Any], threads: int) -> None:
        self._path, self._settings, self._threads = folder / settings["model"], settings, threads
        self._is_on_gpu = settings["provider"] == "CUDAExecutionProvider"
        self.batch_tokens = TOKENS_ON_A_GPU if self._is_on_gpu else TOKENS_A_THREAD * threads
        self._session, self._process, self._version = self._opened(), os.getpid(), self._version_on_disk()
        self._reopening: dict[int, Any] = {}  # a lock for each forked process
        inputs = self._session.get_inputs()  # their types read `tensor(int32)` or `optional(tensor(int32))`
        self._types = {value.name: _TYPES[value.type.rstrip(")").rpartition("(")[2]] for value in inputs}
        self._outputs = {value.name for value in self._session.get_outputs()}

    def describe(self) -> str:
        return f"ONNX Runtime {onnxruntime.__version__} runs {self._settings['model']} on {self._settings['provider']}."

    def on_tokens(self, output: str, ids: Rows, types: Rows | None) -> Sequence[np.ndarray]:
        batch = padded(ids, types, self._settings["pad_id"])
        if types is None:
            batch["token_type_ids"] = np.zeros_like(batch["input_ids"])
        names = [output] if output in self._outputs else list(SPANS)
        return unpadded(output, dict(zip(names, self._run(names, batch), strict=True)), ids)

    def on_pixels(self, output: str, pixels: np.ndarray) -> Sequence[np.ndarray]:
        return self._run([output], {"pixel_values": pixels})[0]

    def on_waveform(self, output: str, wave: np.ndarray) -> Sequence[np.ndarray]:
        return self._run([output], {"input_values": wave[None], "attention_mask": np.ones((1, len(wave)))})[0]

    def generate(self, ids: Rows, max_new_tokens: int) -> list[list[list[int]]]:
        continues = self._settings["continues_prompt"]
        batch = padded(ids, None, self._settings["pad_id"], on_left=continues)
        prompt = batch["input_ids"].shape[1] if continues else 1
        [sequences] = self._run(["sequences"], {**batch, "max_length": prompt + max_new_tokens})
        return sequences[:, :, prompt:].tolist()

    def decoder(self, audio: Any, config: Any, text: Callable[[list[int]], str]) -> tuple[Any, set[str]]:
        from .long_form import ExportedDecoder

        def search(return_timestamps: bool = True, **inputs: Any) -> tuple[np.ndarray, np.ndarray]:
            feeds = {**inputs, "logits_processor": return_timestamps}
            sequences, scores = self._run(["sequences", "sequence_scores"], feeds)
            return sequences[0], scores[0]

        decoder = ExportedDecoder(audio, config, search, text)
        return decoder, decoder.notes

    def _run(self, outputs: list[str], inputs: Mapping[str, Any]) -> list[Any]:
        """From those of the inputs that the file takes."""
        if self._process != os.getpid():
            self._after_fork()
        taken = inputs.keys() & self._types.keys()
        feeds: dict[str, Any] = {name: np.ascontiguousarray(inputs[name], self._types[name]) for name in taken}
        try:
            return self._session.run(outputs, feeds)
        except Exception as error:  # ONNX Runtime's have no base class of their own
            raise WorkbenchError(f"ONNX Runtime failed on these inputs. {explain(error)}") from error

    def _after_fork(self) -> None:
        """A forked worker has the session without its threads, so it opens its own, if the file is still the same."""
        with self._reopening.setdefault(os.getpid(), threading.Lock()):
            if self._process != os.getpid() and self._threads > 1 and self._version_on_disk() == self._version:
                self._session = self._opened()
            self._process = os.getpid()

    def _version_on_disk(self) -> int | None:
        return self._path.stat().st_mtime_ns if self._path.is_file() else None

    def _opened(self) -> onnxruntime.InferenceSession:
        provider, options = self._settings["provider"], onnxruntime.SessionOptions()
        # Given no number, it would pin a thread to each of the machine's cores, even those that we were not given.
        options.intra_op_num_threads = self._threads
        options.add_session_config_entry("session.force_spinning_stop", "1")  # its threads then sleep between calls
        options.log_severity_level = 4  # failures arrive as exceptions
        if self._is_on_gpu:
            onnxruntime.preload_dlls()
        try:
            session = onnxruntime.InferenceSession(self._path, options, [(provider, self._settings["options"])])
        except Exception as error:
            raise WorkbenchError(f"ONNX Runtime cannot open {self._path}. {explain(error)}") from error
        if session.get_providers()[0] != provider:
            raise WorkbenchError(f"ONNX Runtime could not load its {provider}, which this model was written for.")
        never_free_after_fork(session)
        return session
