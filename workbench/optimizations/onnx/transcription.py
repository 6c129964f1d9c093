"""The runner of an exported Whisper: a generator that takes audio, builds Whisper's prompt, and transcribes."""

import warnings
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from workbench.data.transcripts import Transcript, long_form_config, transcript_of, transcription_settings
from workbench.errors import BadArgument
from workbench.models.generation.settings import check_search
from workbench.models.generation.whisper_tokens import HOP, WhisperTokens
from workbench.optimizations.onnx.generation_runner import Generator
from workbench.runtime import long_form
from workbench.runtime.search.processors import as_list


class Transcriber(Generator):
    def generate(self, inputs: Any = None, **arguments: Any) -> Any:
        """`Generator.generate` on one window of each input. It also takes Whisper's settings, such as `language`."""
        found = super().generate(inputs, **arguments)
        self._warn_of_unheard_speech(getattr(found, "sequences", found))
        return found

    def detect_language(self, inputs: Any) -> Tensor:
        """(batch,): the token of each row's language. It costs a run of the encoder."""
        prompt = self._whisper.prompt(self._about["settings"])
        if None not in prompt:
            raise BadArgument("This file does not detect the language. Give language, such as 'fr'.")
        brief = {"max_new_tokens": 1, "min_new_tokens": 0, "num_beams": 1, "num_return_sequences": 1}
        return self.exchange(**self._named(inputs, brief))[1]["sequences"][:, 0, prompt.index(None)].long()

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
        given = transcription_settings(**settings)
        if setting := self._about.get("unusual_features"):
            raise BadArgument(f"transcribe makes Whisper's usual features, and this checkpoint has another {setting}.")
        tokenizer = self._text_tokenizer
        if prompt is not None:
            given["prompt_ids"] = long_form.prompt_ids(prompt, tokenizer, self._about["positions"])
        ours = {name: given.pop(name) for name in ("prompt_ids", "max_length", "max_new_tokens") if name in given}
        config = self._long_form_config(given | ours)

        def search(return_timestamps: bool = True, **inputs: Any) -> tuple[Tensor, Tensor]:
            """The test for speech has no timestamps, and none of this call's bans."""
            settings = given if return_timestamps else {"return_timestamps": False}
            return self._search(self._named(None, settings | {"prompt_ids": []} | inputs))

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
        return long_form_config(self._whisper, settings, self._text_tokenizer, *sizes, "waveform" in self.inputs)

    def _source_feeds(self, source: Any, mask: Any) -> dict[str, Tensor]:
        values, (mels, frames) = self._tensor("The audio", source), self._about["features"]
        if "waveform" in self.inputs:
            fits, wanted = values.ndim == 2 and values.shape[1] <= frames * HOP, f"samples up to {frames * HOP:,}"
        else:
            fits, wanted = values.shape[1:] == (mels, frames), f"{mels}, {frames}"
        name = next(iter(self.inputs))
        if not fits or not values.numel():
            raise BadArgument(
                f"{name} must be (batch, {wanted}), not {tuple(values.shape)}. Split longer audio, or call transcribe."
            )
        return {name: values}

    def _prompt_feeds(
        self, given: Any, source: Tensor, settings: dict[str, Any], changes: dict[str, Any]
    ) -> tuple[dict[str, Tensor], int]:
        feeds = {"logits_processor": torch.tensor([bool(settings.get("return_timestamps"))])}
        if given is not None:
            if changes.get("prompt_ids"):
                raise BadArgument(
                    "decoder_input_ids is the whole prompt. Put prompt_ids at its start, or give one only."
                )
            prompt = self._prompt_rows("decoder_input_ids", given, len(source))
        elif None in (own := self._own_prompt(settings)):
            return feeds, len(own)
        else:
            rows = self._whisper_prompts(settings)
            if rows[1:] and (len(rows) != len(source) or None in settings["language"]):
                raise BadArgument(
                    f"language must be one language, or a list with one for each of {len(source)} inputs."
                )
            if None in rows[0]:
                detected = self.detect_language(source).tolist()
                rows = [[language if token is None else token for token in rows[0]] for language in detected]
            prompt = self._prompt_rows("prompt_ids", rows, len(source))
        return {"decoder_input_ids": prompt, **feeds}, prompt.shape[1]

    @cached_property
    def _whisper(self) -> WhisperTokens:
        return WhisperTokens(**self._about["whisper"])

    def _whisper_prompts(self, settings: dict[str, Any]) -> list[list[int | None]]:
        """One for all rows, or one for each, where each has its language."""
        tokens, forced = self._whisper, settings.get("forced_decoder_ids")
        tokens = tokens if forced == self._about["settings"].get("forced_decoder_ids") else tokens.forcing(forced or ())
        return [tokens.prompt(settings | {"language": each}) for each in as_list(settings.get("language")) or [None]]

    def _own_prompt(self, settings: dict[str, Any]) -> list[int | None]:
        """The prompt that the file makes when it is given none, if that is the one for these settings. Else empty."""
        own = self._whisper.prompt(self._about["settings"] | {"return_timestamps": settings.get("return_timestamps")})
        return own if self._whisper_prompts(settings) == [own] else []

    def _warn_of_unheard_speech(self, sequences: Tensor) -> None:
        """With timestamps, Whisper may stop in the middle of a window, and count on being called again from there."""
        if (no_timestamps := self._whisper.no_timestamps) is None:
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
