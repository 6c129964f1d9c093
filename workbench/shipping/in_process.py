"""Any model that is called as the original is, as a back end for the runtime's pipelines."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from workbench.data.batches import place
from workbench.data.recordings import Clip
from workbench.hub.reading import quiet
from workbench.measure.parity.long_form import Transcription
from workbench.measure.parity.teacher_forcing import sequences_in
from workbench.models.generation import decoding_of
from workbench.models.loading import Subject
from workbench.models.pooling import Pooling
from workbench.optimizations.onnx.generation_runner import Generator
from workbench.optimizations.packed.conversion import describe
from workbench.runtime import backends, long_form
from workbench.runtime.audio import read_audio
from workbench.runtime.backends import EMBEDDING, SPANS, Backend, Rows, padded, unpadded
from workbench.runtime.ops import Pool
from workbench.shipping.bundle import Bundle
from workbench.tasks.tensors import Batch, named


class InProcess(Backend):
    """`device` and `dtype` are for the inputs of a model that does not tell its own. Whisper needs its `processor`."""

    def __init__(self, model: Any, bundle: Bundle, device: torch.device, dtype: torch.dtype, processor: Any) -> None:
        self._model, self._settings, self._processor = model, bundle.settings, processor
        self._device, self._dtype, self._pooling = device, dtype, _as_pooling(bundle)
        is_on_gpu, threads = device.type == "cuda", torch.get_num_threads()
        self.batch_tokens = backends.TOKENS_ON_A_GPU if is_on_gpu else backends.TOKENS_A_THREAD * threads

    def describe(self) -> str:
        return f"A {type(self._model).__name__} runs in the workbench. {describe(self._model)}".strip()

    @torch.no_grad()
    def on_tokens(self, output: str, ids: Rows, types: Rows | None) -> Sequence[np.ndarray]:
        batch = self._tensors(padded(ids, types, self._settings["pad_id"]))
        names = SPANS if self._settings["pipeline"] == "answer_question" else [output]
        if self._pooling:
            outputs = named(self._model(**batch), [self._pooling.source])
            if EMBEDDING not in outputs:  # an ONNX file pools by itself
                outputs[EMBEDDING] = self._pooling(outputs[self._pooling.source], batch["attention_mask"])
        else:
            outputs = named(self._model(**batch), names)
        return unpadded(output, {name: _as_array(outputs[name]) for name in names}, ids)

    @torch.no_grad()
    def on_pixels(self, output: str, pixels: np.ndarray) -> Sequence[np.ndarray]:
        return list(_as_array(named(self._model(**self._tensors({"pixel_values": pixels})), [output])[output]))

    @torch.no_grad()
    def on_waveform(self, output: str, wave: np.ndarray) -> Sequence[np.ndarray]:
        mask = {"attention_mask": np.ones((1, len(wave)), np.int64)} if self._settings["takes_mask"] else {}
        batch = self._tensors({"input_values": wave[None], **mask})
        return list(_as_array(named(self._model(**batch), [output])[output]))

    @torch.no_grad()
    def generate(self, ids: Rows, max_new_tokens: int) -> list[list[list[int]]]:
        continues = self._settings["continues_prompt"]
        batch = self._tensors(padded(ids, None, self._settings["pad_id"], on_left=continues))
        with quiet():
            found = self._model.generate(**batch, **self._settings["generate"], max_new_tokens=max_new_tokens)
        prompt = batch["input_ids"].shape[1] if continues else 1
        return sequences_in(found)[:, prompt:].unflatten(0, (len(ids), -1)).tolist()

    def decoder(
        self, audio: Any, config: long_form.Config, text: Callable[[list[int]], str]
    ) -> tuple[long_form.Decoder, set[str]]:
        if isinstance(self._model, Generator):
            exported = long_form.ExportedDecoder(audio, config, self._search, text)
            return exported, exported.notes
        model, notes = self._model, set[str]()
        wave = read_audio(audio, long_form.RATE, note=notes.add)
        own = {"return_timestamps": True, "num_return_sequences": 1, "max_new_tokens": 1}
        decoding = decoding_of(model, self._settings["generate"] | own)

        @torch.no_grad()
        def generate(features: Tensor, prompt: list[int | None], new_tokens: int) -> list[int]:
            batch = {"input_features": features}
            if None in prompt:  # the language is detected with no prompt in view
                start = decoding.prompted(model, batch)["decoder_input_ids"][0].tolist()
                prompt = [*prompt[: -len(start)], *start]
            batch["decoder_input_ids"] = torch.tensor([prompt], device=features.device)
            with quiet():
                return decoding.generate(model, batch, max_new_tokens=new_tokens)[0].tolist()

        transcription = Transcription(Subject("", model, self._processor), decoding, config)
        return transcription.decoder(generate, Clip("", wave, len(wave) / long_form.RATE, windows=1)), notes

    def _search(self, return_timestamps: bool = True, **inputs: Any) -> tuple[Tensor, Tensor]:
        """One window through an ONNX file, without its runner's warning that a window is not the whole recording."""
        own = {"return_timestamps": return_timestamps, "prompt_ids": [], "return_dict_in_generate": True}
        found = Generator.generate(self._model, **own, **inputs)
        return found["sequences"], found["sequences_scores"]

    def _tensors(self, arrays: Mapping[str, np.ndarray]) -> Batch:
        device, dtype = getattr(self._model, "device", self._device), getattr(self._model, "dtype", self._dtype)
        return place({name: torch.from_numpy(array) for name, array in arrays.items()}, device, dtype)


def _as_pooling(bundle: Bundle) -> Pooling | None:
    if not bundle.pooling:
        return None
    pool, *steps = (op.with_arrays(torch.tensor) for op in bundle.pooling)
    assert isinstance(pool, Pool)
    return Pooling(pool.modes, tuple(steps), pool.prompt_length, pool.splade_logs)


def _as_array(values: Tensor) -> np.ndarray:
    return values.to("cpu", torch.float32).numpy()
