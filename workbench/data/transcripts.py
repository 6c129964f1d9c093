"""A recording's transcript, from the windows that Whisper went through."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from workbench.errors import BadArgument, Unsupported
from workbench.models.generation import Decoding
from workbench.models.generation.settings import plain_settings
from workbench.models.generation.whisper_tokens import WhisperTokens, other_feature_setting
from workbench.models.loading import Subject
from workbench.records import Segment
from workbench.runtime.backends import Backend
from workbench.runtime.long_form import Config, Window, cut_off_note, language_of, no_speech_token, transcribe

_FIXED = {"return_timestamps": True, "num_return_sequences": 1, "return_dict_in_generate": False}
_PER_WINDOW = ("inputs", "input_features", "waveform", "decoder_input_ids")


@dataclass(frozen=True)
class Transcript:
    text: str
    segments: tuple[Segment, ...]
    notes: tuple[str, ...] = ()  # where speech may be missing
    windows: tuple[Window, ...] = field(default=(), repr=False, compare=False)  # those with speech
    language: str | None = None  # its code, such as "en". None if none was given and there is no speech.

    def __str__(self) -> str:
        return self.text


def transcript_of(
    windows: Sequence[Window], config: Config, decode: Callable[[list[int]], str], notes: Iterable[str]
) -> Transcript:
    spans = [span for window in windows for span in window.spans]
    segments = (Segment(span.start, span.end, text) for span in spans if (text := decode(span.tokens).strip()))
    text = decode([token for span in spans for token in span.tokens]).strip()
    notes = tuple(filter(None, [*notes, cut_off_note(windows)]))
    return Transcript(text, tuple(segments), notes, tuple(windows), language_of(windows, config))


def transcription_settings(**settings: Any) -> dict[str, Any]:
    """From those of a call of `transcribe` to those of `generate` for each window."""
    given = {name: value for name, value in settings.items() if value is not None}
    refused = [name for name, value in _FIXED.items() if given.get(name, value) != value]
    if refused := refused + [name for name in _PER_WINDOW if name in given]:
        raise BadArgument(f"transcribe sets {refused[0]} itself. To set it, call generate on one window.")
    return plain_settings(given) | _FIXED


def transcribed(backend: Backend, audio: Any, config: Config, decode: Callable[[list[int]], str]) -> Transcript:
    decoder, notes = backend.decoder(audio, config, decode)
    return transcript_of(list(transcribe(decoder, config)), config, decode, notes)


def long_form_config(
    tokens: WhisperTokens,
    settings: Mapping[str, Any],
    tokenizer: Any,
    mels: int,
    frames: int,
    positions: int,
    end: int,
    waveform: bool = False,
) -> Config:
    """From a checkpoint's special tokens, its generation settings and its `tokenizers.Tokenizer`."""
    start = tokens.prompt({**settings, "prompt_ids": [], "return_timestamps": True})
    assert tokens.no_timestamps is not None
    # The probability of a token that is banned would count towards that of no speech.
    banned = {*settings.get("suppress_tokens", ()), *settings.get("begin_suppress_tokens", ())}
    is_unknown = banned.intersection(tokens.languages.values() or [tokens.no_timestamps])
    return Config(
        mels,
        frames,
        positions,
        end,
        first_timestamp=tokens.no_timestamps + 1,
        start=start,
        prompt_ids=settings.get("prompt_ids") or [],
        max_length=settings.get("max_length") or positions,
        max_new_tokens=settings.get("max_new_tokens"),
        waveform=waveform,
        length_penalty=settings["length_penalty"],
        no_speech=None if is_unknown else no_speech_token(tokenizer),
        languages={"en": tokens.start} if tokens.english_only else tokens.languages,
    )


def unusual_features(subject: Subject) -> str | None:
    """A setting of the checkpoint's feature extractor that `long_form` does not follow."""
    extractor = getattr(subject.processor, "feature_extractor", subject.processor)
    return other_feature_setting(extractor, subject.model.config.num_mel_bins)


def long_form_of(subject: Subject, decoding: Decoding, settings: Mapping[str, Any]) -> Config:
    assert decoding.whisper
    if setting := unusual_features(subject):
        raise Unsupported(f"Whole recordings get Whisper's usual features, and this checkpoint has another {setting}.")
    config, tokenizer = subject.model.config, subject.tokenizer.backend_tokenizer
    sizes = config.num_mel_bins, 2 * config.max_source_positions, config.max_target_positions
    return long_form_config(decoding.whisper, settings, tokenizer, *sizes, decoding.end_tokens[0])
