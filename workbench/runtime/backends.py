"""What a pipeline asks of whatever computes its model, and our own kernels as one such back end."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from .errors import Unsupported

if TYPE_CHECKING:
    from . import long_form

Rows: TypeAlias = Sequence[Sequence[int]]  # of any lengths, with no padding
# The outputs that a pipeline asks for, as transformers and sentence-transformers name them.
LOGITS, HIDDEN_STATES, POOLED, EMBEDDING = "logits", "last_hidden_state", "pooler_output", "sentence_embedding"
SPANS = ("start_logits", "end_logits")  # in question answering, they are the two columns of LOGITS
VARIANT, POOLING, KERNELS = "variant", "pooling", "kernels"  # in a saved folder
TOKENS_A_THREAD, TOKENS_ON_A_GPU = 1024, 16384  # in a good batch


class Backend:
    """Its methods may be called from several threads at once, and in a forked worker."""

    batch_tokens = TOKENS_A_THREAD
    samples = False  # whether it streams, and its `generate` takes the fields of `Sampling` too

    def describe(self) -> str:
        """What runs, in a sentence."""
        raise NotImplementedError

    def on_tokens(self, output: str, ids: Rows, types: Rows | None) -> Sequence[np.ndarray]:
        """That output for each row, in float32: (width,) if it is pooled, and else (tokens, width)."""
        raise self._lacks("texts")

    def on_pixels(self, output: str, pixels: np.ndarray) -> Sequence[np.ndarray]:
        """The same for (images, channels, height, width)."""
        raise self._lacks("images")

    def on_waveform(self, output: str, wave: np.ndarray) -> Sequence[np.ndarray]:
        """The same for the samples of one clip, as a batch of one."""
        raise self._lacks("waveforms")

    def stream(self, ids: Sequence[int], max_new_tokens: int, **sampling: Any) -> Iterator[int]:
        """Where it `samples`: each new token of one row, as soon as it is known."""
        raise NotImplementedError

    def generate(self, ids: Rows, max_new_tokens: int) -> list[list[list[int]]]:
        """For each row, the new tokens of each returned sequence, best first. Any tokens may follow an end token."""
        raise self._lacks("prompts to generate from")

    def decoder(
        self, audio: Any, config: "long_form.Config", text: Callable[[list[int]], str]
    ) -> tuple["long_form.Decoder", set[str]]:
        """Whisper on one recording, and the set that gathers notes on damage to its file."""
        raise self._lacks("recordings")

    def _lacks(self, what: str) -> Unsupported:
        return Unsupported(f"{type(self).__name__} takes no {what}. Save the folder again.")


class Kernels(Backend):
    """A saved operator list on our own kernels. It has one output, which is the one that its pipeline reads."""

    def __init__(self, folder: Path, settings: Mapping[str, Any], threads: int) -> None:
        from .native import NativeModel

        self._model = NativeModel.load(folder / VARIANT, threads, read_pooling(folder, settings), folder / KERNELS)
        self.batch_tokens = TOKENS_A_THREAD * threads

    def describe(self) -> str:
        return f"It runs on {self._model.describe()}."

    def on_tokens(self, output: str, ids: Rows, types: Rows | None) -> Sequence[np.ndarray]:
        return self._model(ids, types)

    def on_pixels(self, output: str, pixels: np.ndarray) -> Sequence[np.ndarray]:
        return self._model.on_arrays(list(pixels))

    def on_waveform(self, output: str, wave: np.ndarray) -> Sequence[np.ndarray]:
        return self._model.on_arrays([wave])


def read_pooling(folder: Path, settings: Mapping[str, Any]) -> tuple[Any, ...]:
    """An embedder's operators from tokens to a sentence's embedding. An ONNX file holds its own."""
    if settings.get("output") != EMBEDDING or settings["backend"] == "onnx":
        return ()
    from .ops import storage

    return storage.load(folder / POOLING).head


def padded(ids: Rows, types: Rows | None, pad_id: int, on_left: bool = False) -> dict[str, np.ndarray]:
    """The model's usual inputs, as (rows, length) in int64."""
    shape = len(ids), max(map(len, ids))
    batch = {"input_ids": np.full(shape, pad_id, np.int64), "attention_mask": np.zeros(shape, np.int64)}
    if types is not None:
        batch["token_type_ids"] = np.zeros(shape, np.int64)
    for number, row in enumerate(ids):
        real = number, slice(shape[1] - len(row), None) if on_left else slice(len(row))
        batch["input_ids"][real], batch["attention_mask"][real] = row, 1
        if types is not None:
            batch["token_type_ids"][real] = types[number]
    return batch


def unpadded(output: str, outputs: Mapping[str, np.ndarray], ids: Rows) -> Sequence[np.ndarray]:
    """One of the outputs of a batch that was padded on the right, row by row."""
    values: Any = outputs[output] if output in outputs else np.stack([outputs[name] for name in SPANS], axis=-1)
    return values if values.ndim == 2 else [row[: len(own)] for row, own in zip(values, ids, strict=True)]
