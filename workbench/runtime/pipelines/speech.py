"""Whisper on recordings of any length, and their subtitles."""

import html
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from .. import long_form
from ..backends import Backend
from ..errors import BadArgument
from ..tokenizing import Tokenizing
from . import Answer, Pipeline, is_one_recording


class Transcribe(Pipeline):
    """An input is a file, or an array of samples at 16 kHz."""

    options, at_once = ("language", "prompt", "subtitles"), 1

    def __init__(self, settings: Mapping[str, Any], tokenizer: bytes, backend: Backend, threads: int) -> None:
        super().__init__(settings, tokenizer, backend, threads)
        self._tokenizer = Tokenizing(tokenizer, settings, threads).tokenizer
        self._config = long_form.Config(**settings["long_form"])

    def _answers(
        self, inputs: list[Any], language: str | None = None, prompt: str | None = None, subtitles: str | None = None
    ) -> list[Answer]:
        if subtitles not in (None, "srt", "vtt"):
            raise BadArgument(f"subtitles must be 'srt' or 'vtt', not {subtitles!r}.")
        config, starts = self._config, self.settings["languages"]
        if language:
            code = self.settings["language_codes"].get(str(language).lower(), str(language).lower())
            if code not in starts:
                raise BadArgument(f"The model knows no language {code!r}. It knows: {' '.join(starts)}.")
            config = replace(config, start=starts[code])
        if prompt is not None:
            config = replace(config, prompt_ids=long_form.prompt_ids(prompt, self._tokenizer, config.positions))
        answers = [self._transcript(audio, config) for audio in inputs]
        for answer in answers if subtitles else ():
            answer["subtitles"] = as_subtitles(answer["segments"], is_vtt=subtitles == "vtt")
        return answers

    def _transcript(self, audio: Any, config: long_form.Config) -> Answer:
        decode = self._tokenizer.decode
        decoder, notes = self.backend.decoder(audio, config, decode)
        windows = list(long_form.transcribe(decoder, config))
        spans = [span for window in windows for span in window.spans]
        segments = [{"start": span.start, "end": span.end, "text": decode(span.tokens).strip()} for span in spans]
        answer = {
            "text": decode([token for span in spans for token in span.tokens]).strip(),
            "language": long_form.language_of(windows, config),
            "segments": [segment for segment in segments if segment["text"]],
        }
        note = " ".join(filter(None, [*notes, long_form.cut_off_note(windows)]))
        return answer | ({"note": note} if note else {})

    def _is_one(self, inputs: Any) -> bool:
        return is_one_recording(inputs)


def as_subtitles(segments: Sequence[Mapping[str, Any]], is_vtt: bool) -> str:
    """A SubRip or WebVTT file. Each cue's text is one line, with nothing that a player would read as its syntax."""
    cues = ["WEBVTT\n\n"] * is_vtt
    for number, segment in enumerate(segments, 1):
        text = " ".join(segment["text"].split())
        text = html.escape(text, quote=False) if is_vtt else text.replace("-->", "→")
        start, end = (_timestamp(segment[edge], "." if is_vtt else ",") for edge in ("start", "end"))
        cues.append(f"{number}\n{start} --> {end}\n{text}\n\n")
    return "".join(cues)


def _timestamp(seconds: float, decimal_mark: str) -> str:
    minutes, milliseconds = divmod(round(1000 * seconds), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds // 1000:02}{decimal_mark}{milliseconds % 1000:03}"
