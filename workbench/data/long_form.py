"""Whisper on a recording of any length, as transformers' long-form `generate()` goes through one.

The model hears one window at a time, and writes timestamps around what it hears. The next window starts at the end of
the last finished segment, so no word is cut. A bundle ships this file, so it imports neither torch nor transformers.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from workbench.data.audio import read_blocks
from workbench.errors import BadArgument

RATE, HOP, FFT = 16000, 160, 400  # samples: in a second, from one frame to the next, and in a frame
FRAME_RATE, FRAMES_PER_TIMESTAMP = RATE // HOP, 2
DYNAMIC_RANGE = 8  # powers of ten below the recording's loudest value, at which the features are clipped

# From one window's inputs, by their names in an exported file, to the best sequence with its prompt.
Generate = Callable[[dict[str, Any]], list[int]]


@dataclass(frozen=True)
class Config:
    mels: int
    frames: int  # in a window
    positions: int  # of the decoder
    end: int
    first_timestamp: int
    start: Sequence[int | None]  # the tokens for the start, the language and the task. None is to be detected.
    prompt_ids: Sequence[int]  # before those, in every window
    max_length: int
    max_new_tokens: int | None
    waveform: bool = False  # whether the model takes samples, and makes its own features


class Span(NamedTuple):
    start: float  # seconds into the recording
    end: float
    tokens: list[int]  # of text, with no timestamps


class Window(NamedTuple):
    seek: int  # its first frame
    prompt: list[int]
    tokens: list[int]  # all that were generated, with the end token unless the length limit came first
    spans: list[Span]
    skipped: bool = False  # whether the length limit left some of its audio unheard


def transcribe(audio: Any, generate: Generate, config: Config) -> Iterator[Window]:
    """Memory holds one window, however long the file or the array."""
    source = Source(audio, config)
    seek, start, max_length = 0, list(config.start), config.max_length
    while seek < source.frames:
        inputs, size = source.window(seek), min(config.frames, source.frames - seek)
        if None in start and config.prompt_ids:  # the language is detected with no prompt in view
            start = list(generate({**inputs, "max_length": len(start) + 1})[: len(start)])
        length = len(config.prompt_ids) + len(start)
        if config.max_new_tokens:
            max_length = min(length + config.max_new_tokens, config.positions)
        else:  # transformers raises the limit by the prompt's length, in each window again
            max_length = min(max_length + min(length, config.positions // 2 - 1), config.positions)
        inputs |= {} if None in start else {"decoder_input_ids": [[*config.prompt_ids, *start]]}
        found = generate({**inputs, "max_length": max_length})
        prompt, tokens = found[:length], list(itertools.takewhile(lambda token: token != config.end, found[length:]))
        start, ended = list(prompt[len(config.prompt_ids) :]), len(found) > length + len(tokens)
        pieces, advance = split(tokens, config.first_timestamp, size)
        spans = [Span(source.seconds_at(seek + a), source.seconds_at(seek + b), text) for a, b, text in pieces]
        yield Window(seek, prompt, tokens + [config.end] * ended, spans, skipped=not ended and advance is None)
        seek += advance or size


def split(tokens: list[int], first_timestamp: int, size: int) -> tuple[list[tuple[int, int, list[int]]], int | None]:
    """A window's segments, each with its first and last frame; and the frame to go on from, if not the window's end.

    Two timestamps in a row close a segment and open another. If the last one is left open, it is heard again.
    """
    marks = [(place, (token - first_timestamp) * FRAMES_PER_TIMESTAMP) for place, token in enumerate(tokens)]
    frame_at = {place: frame for place, frame in marks if frame >= 0}

    def text(start: int, end: int) -> list[int]:
        return [token for token in tokens[start:end] if token < first_timestamp]

    closings = [place for place in frame_at if place + 1 in frame_at]
    if not closings:
        return [(0, max(frame_at.values(), default=0) or size, text(0, len(tokens)))], None
    is_finished = len(tokens) - 1 in frame_at and len(tokens) - 2 not in frame_at
    closings += [len(tokens) - 1] * is_finished
    openings = [0, *(place + 1 for place in closings[:-1])]
    pieces = [(frame_at.get(a, 0), frame_at[b], text(a, b)) for a, b in zip(openings, closings, strict=True)]
    return pieces, None if is_finished else pieces[-1][1]


def skipped_note(windows: Sequence[Window]) -> str | None:
    if not (starts := [window.seek / FRAME_RATE for window in windows if window.skipped]):
        return None
    return (
        f"Speech may be missing: {len(starts)} of {len(windows)} windows reached the length limit before their end, "
        f"the first from {starts[0]:.0f} s. Allow more new tokens, or shorten the prompt."
    )


def prompt_ids(prompt: str, tokenizer: Any, positions: int) -> list[int]:
    """As `WhisperTokenizer.get_prompt_ids`, from a `tokenizers.Tokenizer`."""
    if not isinstance(prompt, str):
        raise BadArgument(f"prompt must be a text, such as a list of names with commas between, not {prompt!r:.100}.")
    if not prompt.strip():
        return []
    ids, most = tokenizer.encode(f" {prompt.strip()}", add_special_tokens=False).ids, positions // 2 - 1
    if special := [token for token in ids if token in tokenizer.get_added_tokens_decoder()]:
        raise BadArgument(f"The prompt holds the special token {tokenizer.id_to_token(special[0])}. Remove it.")
    if len(ids) > most:
        raise BadArgument(f"The prompt has {len(ids)} tokens, and Whisper takes {most} at most. Shorten it.")
    if (opening := tokenizer.token_to_id("<|startofprev|>")) is None:
        raise BadArgument("This checkpoint's tokenizer has no <|startofprev|>, so it takes no prompt.")
    return [opening, *ids]


class Source:
    """A recording as the model's inputs. It is read twice, since the features are clipped by its loudest value."""

    def __init__(self, audio: Any, config: Config) -> None:
        self._audio, self._config, self._filters = audio, config, mel_filters(config.mels)
        self._peak = max(float(block.max()) for block in self._energies())
        self.frames = max(self._samples // HOP, config.frames)
        self._blocks = read_blocks(audio, RATE) if config.waveform else self._energies()
        self._held, self._first = next(self._blocks), 0

    def seconds_at(self, frame: int) -> float:
        return min(frame / FRAME_RATE, self.seconds)

    def window(self, seek: int) -> dict[str, Any]:
        """Ask for them in order."""
        size = self._config.frames
        if self._config.waveform:
            samples = self._take(seek * HOP, size * HOP)
            return {"waveform": np.pad(samples, (0, size * HOP - len(samples)))[None]}
        floor = max(self._peak / 10**DYNAMIC_RANGE, 1e-10)
        features = (np.log10(np.maximum(self._take(seek, size), floor)) + 4) / 4
        return {"input_features": np.pad(features.T, ((0, 0), (0, size - len(features))))[None]}

    def _take(self, start: int, count: int) -> np.ndarray:
        parts, end = [self._held], self._first + len(self._held)
        while end < start + count and (block := next(self._blocks, None)) is not None:
            parts.append(block)
            end += len(block)
        self._held, self._first = np.concatenate(parts)[start - self._first :], min(start, end)
        return self._held[:count]

    def _energies(self) -> Iterator[np.ndarray]:
        """The mel spectrogram, as (frames, mels) blocks."""
        held, taper = np.empty(0, np.float32), np.hanning(FFT + 1)[:-1].astype(np.float32)
        for block in self._padded():
            held = np.concatenate([held, block])
            if (count := (len(held) - FFT) // HOP) > 0:  # one fewer than fit: Whisper drops a recording's last frame
                frames = np.lib.stride_tricks.sliding_window_view(held, FFT)[: count * HOP : HOP]
                spectrum = np.fft.rfft(frames * taper).astype(np.complex64, copy=False)
                power = (spectrum.real**2 + spectrum.imag**2).T.copy()
                # Band by band: a matrix product would wake NumPy's threads, which then spin against the model's.
                yield np.stack([np.einsum("b,bf", weights, power[bins]) for bins, weights in self._filters], axis=1)
                held = held[count * HOP :]

    def _padded(self) -> Iterator[np.ndarray]:
        """The samples, filled with silence to one window, and mirrored for half a frame at either end."""
        blocks, half, least = read_blocks(self._audio, RATE), FFT // 2, self._config.frames * HOP
        head = np.empty(0, np.float32)
        while len(head) < least and (block := next(blocks, None)) is not None:
            head = np.concatenate([head, block])
        count, head = len(head), np.pad(head, (0, max(0, least - len(head))))
        yield np.pad(head, (half, 0), "reflect")
        tail = head[-half - 1 :]
        for block in blocks:
            count, tail = count + len(block), np.concatenate([tail, block[-half - 1 :]])[-half - 1 :]
            yield block
        self._samples, self.seconds = count, count / RATE
        yield tail[-2::-1]


def mel_filters(count: int) -> list[tuple[slice, np.ndarray]]:
    """Each band's bins and weights: triangles of equal area on Slaney's scale, which is linear up to 1 kHz."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(RATE / 2 / 1000) / step, count + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp(step * (mels - 15)))
    hertz, filters = np.fft.rfftfreq(FFT, 1 / RATE), []
    for low, middle, high in zip(edges, edges[1:], edges[2:], strict=False):
        bins = slice(*np.searchsorted(hertz, [low, high]))
        filters.append((bins, np.interp(hertz[bins], [low, middle, high], [0, 2 / (high - low), 0]).astype(np.float32)))
    return filters
