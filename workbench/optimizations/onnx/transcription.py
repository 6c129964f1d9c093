"""`transcribe`, for the runner of an exported Whisper."""

import warnings
from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any

from torch import Tensor

from workbench.data import long_form
from workbench.data.transcripts import Transcript, long_form_config, transcript_of
from workbench.errors import BadArgument
from workbench.models.generation import check_search, plain_settings
from workbench.models.whisper import WhisperTokens
from workbench.optimizations.onnx.runners import Runner

_FIXED = {"return_timestamps": True, "num_return_sequences": 1, "return_dict_in_generate": False}
_PER_WINDOW = ("inputs", "input_features", "waveform", "decoder_input_ids")


class Transcriber(Runner, ABC):
    @abstractmethod
    def generate(self, inputs: Any = None, **arguments: Any) -> Any: ...

    def transcribe(
        self,
        audio: Any,
        language: str | None = None,
        prompt: str | None = None,
        num_beams: int | None = None,
        **settings: Any,
    ) -> Transcript:
        """The text of a recording of any length, its segments and its language. Stretches with no speech are skipped.

        `audio` is a file, or an array of samples at 16 kHz. `prompt` is a text with names and terms as they should be
        spelled. Other `settings`, such as `task` and `ban_words`, are those of `generate`, for each window.
        """
        transcript = self.transcribe_quietly(audio, prompt, language=language, num_beams=num_beams, **settings)
        for note in transcript.notes:
            warnings.warn(note, stacklevel=2)
        return transcript

    def transcribe_quietly(self, audio: Any, prompt: str | None = None, **settings: Any) -> Transcript:
        """`transcribe`, with its warnings left in the transcript's `notes`."""
        if "whisper" not in self._about:
            raise BadArgument(f"Only Whisper transcribes, and this file is {self._about['model_type']}. Call generate.")
        given = {name: value for name, value in settings.items() if value is not None}
        refused = [name for name, value in _FIXED.items() if given.get(name, value) != value]
        if refused := refused + [name for name in _PER_WINDOW if name in given]:
            raise BadArgument(f"transcribe sets {refused[0]} itself. To set it, call generate on one window.")
        if setting := self._about.get("unusual_features"):
            raise BadArgument(f"transcribe makes Whisper's usual features, and this checkpoint has another {setting}.")
        tokenizer, given = self._text_tokenizer, plain_settings(given) | _FIXED
        if prompt is not None:
            given["prompt_ids"] = long_form.prompt_ids(prompt, tokenizer, self._about["positions"])
        ours = {name: given.pop(name) for name in ("prompt_ids", "max_length", "max_new_tokens") if name in given}
        config = self._long_form_config(given | ours)

        def search(**inputs: Any) -> tuple[Tensor, Tensor]:
            return self._search(self._named(None, given | {"prompt_ids": []} | inputs))

        decoder = long_form.ExportedDecoder(audio, config, search, tokenizer.decode)
        windows = list(long_form.transcribe(decoder, config))
        notes = [
            "This file makes each window's features by itself, so the text may differ from transformers', which scales "
            "them over the whole recording. For its very text, export without waveform."
        ]
        notes = notes if config.waveform and decoder.frames > config.frames else []
        return transcript_of(windows, config, decoder.text, [*decoder.notes, *notes])

    def _long_form_config(self, changes: dict[str, Any]) -> long_form.Config:
        check_search(changes)
        about = self._about
        settings = about["settings"] | ({"max_new_tokens": None} if "max_length" in changes else {}) | changes
        mels, frames = about["features"]
        sizes = mels, frames, about["positions"], about["end_tokens"][0]
        tokens = WhisperTokens(**about["whisper"])
        return long_form_config(tokens, settings, self._text_tokenizer, *sizes, "waveform" in self.inputs)

    @abstractmethod
    def _search(self, given: dict[str, Any]) -> tuple[Tensor, Tensor]:
        """`generate`'s sequences and their scores."""

    def _warn_of_unheard_speech(self, sequences: Tensor) -> None:
        """With timestamps, Whisper may stop in the middle of a window, and count on being called again from there."""
        if (no_timestamps := self._about.get("whisper", {}).get("no_timestamps")) is None:
            return
        is_timed = (sequences > no_timestamps).any(dim=1) & (sequences != no_timestamps).all(dim=1)
        for row in sequences[is_timed].tolist():
            start = next(place for place, token in enumerate(row) if token > no_timestamps)
            tokens = [token for token in row[start:] if token not in self._about["end_tokens"]]
            if long_form.split(tokens, no_timestamps + 1, 0)[1]:
                advice = "generate() hears one window, and stopped at an open segment, so speech after it is missing."
                warnings.warn(f"{advice} transcribe() goes on from there.", stacklevel=3)
                return

    @cached_property
    def _text_tokenizer(self) -> Any:
        from tokenizers import Tokenizer

        if not (stored := self._about.get("tokenizer")):
            raise BadArgument(
                "This file holds no tokenizer, so it cannot write text. Export it again from "
                "wb.load(model, processor=...), with the processor of the model that it was trained from."
            )
        tokenizer = Tokenizer.from_str(stored)
        tokenizer.no_padding()
        tokenizer.no_truncation()
        return tokenizer
