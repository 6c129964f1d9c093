"""Models that take a waveform itself, as wav2vec2 does: speech recognition by CTC, and audio classifiers."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from ..audio import read_audio, read_blocks
from ..backends import LOGITS
from ..errors import BadArgument
from ..windows import WINDOW_S, long_enough, windows_of
from . import Answer, Pipeline, best_labels, is_one_recording

_LONGEST_CLIP_S = 120  # a classifier takes a clip whole, and the first convolution gives 7 MB for each second


class _Waveforms(Pipeline):
    """An input is a file, or an array of samples at the model's rate."""

    at_once = 1

    def _logits(self, wave: np.ndarray) -> np.ndarray:
        wave = long_enough(wave, self.settings["sampling_rate"])
        if self.settings["normalizes"]:
            wave = (wave - wave.mean()) / np.sqrt(wave.var() + 1e-7)
        return self.backend.on_waveform(LOGITS, wave)[0]

    def _answers(self, inputs: list[Any]) -> list[Answer]:
        notes: list[list[str]] = [[] for _ in inputs]  # on damage to a file
        answers = list(map(self._answer, inputs, notes))
        return [answer | ({"note": " ".join(own)} if own else {}) for answer, own in zip(answers, notes, strict=True)]

    def _answer(self, audio: Any, notes: list[str]) -> Answer:
        raise NotImplementedError

    def _is_one(self, inputs: Any) -> bool:
        return is_one_recording(inputs)


class ClassifyAudio(_Waveforms):
    def _answer(self, audio: Any, notes: list[str]) -> Answer:
        most = _LONGEST_CLIP_S * (rate := self.settings["sampling_rate"])
        if len(wave := read_audio(audio, rate, most=most + 1, note=notes.append)) > most:
            raise BadArgument(f"This model gives one label to a clip of up to {_LONGEST_CLIP_S} s. Cut it into parts.")
        return best_labels(self.settings, self._logits(wave))


class TranscribeCTC(_Waveforms):
    """A long recording is cut at pauses, as it is in a comparison."""

    def _answer(self, audio: Any, notes: list[str]) -> Answer:
        rate = self.settings["sampling_rate"]
        windows = _windows(read_blocks(audio, rate, note=notes.append), WINDOW_S * rate)
        texts = [ctc_text(self.settings, self._logits(window).argmax(axis=1).tolist()) for window in windows]
        return {"text": " ".join(filter(None, texts))}


def ctc_text(settings: Mapping[str, Any], ids: Iterable[int]) -> str:
    """From the best id of each frame. A run of one letter counts once, and the blank is an empty letter."""
    letters = (letter for letter, _ in itertools.groupby(map(settings["letters"].__getitem__, ids)))
    text = "".join(letters).strip()
    text = text.lower() if settings["lower_case"] else text
    for spaced in settings["spaced"]:
        text = text.replace(spaced, spaced.strip())
    return text


def _windows(blocks: Iterable[np.ndarray], longest: int) -> Iterator[np.ndarray]:
    """Those of the whole recording, of which it holds little more than one window at a time."""
    rest = np.empty(0, np.float32)
    for block in blocks:
        rest = np.concatenate([rest, block])
        *whole, (last, _) = windows_of(rest, longest, at_pauses=True)
        yield from (rest[start:end] for start, end in whole)
        rest = rest[last:]
    yield rest
