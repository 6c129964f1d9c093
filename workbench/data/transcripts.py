"""A recording's transcript, from the windows that Whisper went through."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from workbench.data.long_form import Config, Window, skipped_note
from workbench.errors import Unsupported
from workbench.models.generation import Decoding
from workbench.models.loading import Subject
from workbench.models.whisper import WhisperTokens, other_feature_setting
from workbench.report.data import Segment


@dataclass(frozen=True)
class Transcript:
    text: str
    segments: tuple[Segment, ...]
    notes: tuple[str, ...] = ()  # where speech may be missing
    windows: tuple[Window, ...] = field(default=(), repr=False, compare=False)

    def __str__(self) -> str:
        return self.text


def transcript_of(
    windows: Sequence[Window], decode: Callable[[list[int]], str], notes: Sequence[str] = ()
) -> Transcript:
    spans = [span for window in windows for span in window.spans]
    segments = (Segment(span.start, span.end, text) for span in spans if (text := decode(span.tokens).strip()))
    text = decode([token for span in spans for token in span.tokens]).strip()
    return Transcript(text, tuple(segments), tuple(filter(None, [*notes, skipped_note(windows)])), tuple(windows))


def long_form_config(
    tokens: WhisperTokens,
    settings: Mapping[str, Any],
    mels: int,
    frames: int,
    positions: int,
    end: int,
    waveform: bool = False,
) -> Config:
    """From a checkpoint's special tokens and its generation settings."""
    start = tokens.prompt({**settings, "prompt_ids": [], "return_timestamps": True})
    assert tokens.no_timestamps is not None
    limits = settings.get("max_length") or positions, settings.get("max_new_tokens")
    prompt_ids = settings.get("prompt_ids") or []
    return Config(mels, frames, positions, end, tokens.no_timestamps + 1, start, prompt_ids, *limits, waveform)


def unusual_features(subject: Subject) -> str | None:
    """A setting of the checkpoint's feature extractor that `long_form` does not follow."""
    extractor = getattr(subject.processor, "feature_extractor", subject.processor)
    return other_feature_setting(extractor, subject.model.config.num_mel_bins)


def long_form_of(subject: Subject, decoding: Decoding, settings: Mapping[str, Any]) -> Config:
    assert decoding.whisper
    if setting := unusual_features(subject):
        raise Unsupported(f"Whole recordings get Whisper's usual features, and this checkpoint has another {setting}.")
    config = subject.model.config
    sizes = config.num_mel_bins, 2 * config.max_source_positions, config.max_target_positions
    return long_form_config(decoding.whisper, settings, *sizes, decoding.end_tokens[0])
