"""Whisper on a recording of any length.

The model hears one window at a time, and writes timestamps around what it hears. The next window starts at the end of
the last finished segment, so no word is cut. That is how transformers' long-form `generate()` goes through speech.
Beyond it, a window with no speech is skipped, and one with more text than fits is heard again in halves.
"""

import itertools
import math
import tempfile
import weakref
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple, Protocol

import numpy as np

from .audio import read_blocks
from .errors import BadArgument

RATE, HOP, FFT = 16000, 160, 400  # samples: in a second, from one frame to the next, and in a frame
FRAME_RATE, FRAMES_PER_TIMESTAMP = RATE // HOP, 2
DYNAMIC_RANGE = 8  # powers of ten below the recording's loudest value, at which the features are clipped
NO_SPEECH_THRESHOLD, LOGPROB_THRESHOLD, COMPRESSION_RATIO_THRESHOLD = 0.6, -1.0, 2.4  # those of OpenAI's Whisper
_KEPT_IN_MEMORY = 2**20  # bytes of a spectrogram, which is about one window's
_MOST_HALVINGS = 3  # from 30 s to under 4 s
_SENTENCE = 20  # tokens. What Whisper makes up with confidence, such as "Thanks for watching!", is shorter or repeats.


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
    length_penalty: float = 1.0
    no_speech: int | None = None  # the token, if its probability can be found
    languages: Mapping[str, int] = field(default_factory=dict)  # an English-only checkpoint has its start token as "en"

    @property
    def candidates(self) -> int:
        """How many of the likeliest tokens after the start token cover all that can follow it in speech."""
        return len(self.languages) + 32


class Span(NamedTuple):
    start: float  # seconds into the recording
    end: float
    tokens: list[int]  # of text, with no timestamps


class Window(NamedTuple):
    seek: int  # its first frame
    prompt: list[int]
    tokens: list[int]  # all that were generated, with the end token unless the length limit came first
    size: int  # its frames of audio, which padding follows
    spans: list[Span]
    cut_off: bool  # whether the length limit left some of its audio unheard


class Decoder(Protocol):
    """A model on one recording. A window is `size` frames from `seek` on, and `seek` never falls."""

    frames: int
    seconds: float

    def generate(self, seek: int, size: int, start: Sequence[int | None], max_length: int) -> tuple[list[int], float]:
        """The best sequence with its prompt, and the average log-probability of the tokens that were generated."""

    def after_start(self, seek: int, size: int) -> Mapping[int, float]:
        """The log-probabilities of the `candidates` likeliest tokens after the start token, of those not banned."""

    def text(self, tokens: list[int], /) -> str: ...


def transcribe(decoder: Decoder, config: Config) -> Iterator[Window]:
    """The windows that hold speech. One that gives a clear sentence costs one call of the model."""
    seek, halvings, start, max_length = 0, 0, list(config.start), config.max_length
    length = len(config.prompt_ids) + len(start)
    while seek < decoder.frames:
        size = min(config.frames >> halvings, decoder.frames - seek)
        if config.max_new_tokens:
            max_length = min(length + config.max_new_tokens, config.positions)
        else:  # transformers raises the limit by the prompt's length, in each window again
            max_length = min(max_length + min(length, config.positions // 2 - 1), config.positions)
        found, logprob = decoder.generate(seek, size, start, max_length)
        prompt, tokens = found[:length], list(itertools.takewhile(lambda token: token != config.end, found[length:]))
        words, ended = [token for token in tokens if token < config.first_timestamp], len(found) > length + len(tokens)
        pieces, advance = split(tokens, config.first_timestamp, size)
        cut_off = not ended and advance is None

        is_doubtful = logprob < LOGPROB_THRESHOLD or _repeats(decoder.text(words))
        if is_doubtful and _has_no_speech(decoder, config, seek, size):
            # Speech that starts near the window's end is easily missed, so the last sixth is heard again.
            seek, halvings = seek + (size if seek + size == decoder.frames else size - size // 6), 0
            continue
        if cut_off and not config.max_new_tokens and halvings < _MOST_HALVINGS:
            halvings += 1
            continue

        ends = [[min((seek + frame) / FRAME_RATE, decoder.seconds) for frame in piece[:2]] for piece in pieces]
        spans = [Span(begin, end, piece[2]) for (begin, end), piece in zip(ends, pieces, strict=True)]
        yield Window(seek, prompt, tokens + [config.end] * ended, size, spans, cut_off)
        following = seek + (advance or size)
        if None in start and following < decoder.frames:  # the first window with speech sets the others' language
            is_speech = is_doubtful or len(words) >= _SENTENCE
            if is_speech or not _has_no_speech(decoder, config, seek, size):
                start = list(prompt[len(config.prompt_ids) :])
        seek, halvings = following, 0


def _repeats(text: str) -> bool:
    """Each turn of a loop makes the next one likelier, so its log-probability is no sign of speech."""
    return len(text.encode()) / len(zlib.compress(text.encode())) > COMPRESSION_RATIO_THRESHOLD


def _has_no_speech(decoder: Decoder, config: Config, seek: int, size: int) -> bool:
    """The search bans the no-speech token, so its probability is what the likeliest other tokens leave over.

    That holds if the tokens past those count for nothing, as they do unless a model is untrained or broken.
    """
    if config.no_speech is None:
        return False
    others = [math.exp(value) for token, value in decoder.after_start(seek, size).items() if token != config.no_speech]
    return min(others) < max(others) / 100 and 1 - sum(others) > NO_SPEECH_THRESHOLD


def language_of(windows: Sequence[Window], config: Config) -> str | None:
    """Its code. None if it was to be detected, and there is no speech."""
    start = max(windows, key=lambda window: len(window.tokens)).prompt if windows else config.start
    return next((code for code, token in config.languages.items() if token in start), None)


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


def cut_off_note(windows: Sequence[Window]) -> str | None:
    if not (starts := [window.seek / FRAME_RATE for window in windows if window.cut_off]):
        return None
    return (
        f"Speech may be missing: {len(starts)} of {len(windows)} windows reached the length limit before their end, "
        f"the first from {starts[0]:.0f} s. If you set max_new_tokens, raise it or leave it out."
    )


def no_speech_token(tokenizer: Any) -> int | None:
    """From a `tokenizers.Tokenizer`. Whisper's vocabularies have two names for it."""
    return tokenizer.token_to_id("<|nospeech|>") or tokenizer.token_to_id("<|nocaptions|>")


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


class ExportedDecoder:
    """An exported file as a `Decoder`. Memory holds one window, however long the file or the array.

    `search` goes from `generate`'s arguments for one window to its sequences, best first, and their scores.
    """

    def __init__(
        self, audio: Any, config: Config, search: Callable[..., tuple[Any, Any]], text: Callable[[list[int]], str]
    ) -> None:
        self._source, self._config, self._search, self.text = Source(audio, config), config, search, text
        self.frames, self.seconds, self.notes = self._source.frames, self._source.seconds, self._source.notes

    def generate(self, seek: int, size: int, start: Sequence[int | None], max_length: int) -> tuple[list[int], float]:
        config, inputs = self._config, self._source.window(seek, size)
        if None in start and config.prompt_ids:  # the language is detected with no prompt in view
            start = self._search(**inputs, max_length=len(start) + 1)[0][0].tolist()[: len(start)]
        inputs |= {} if None in start else {"decoder_input_ids": [[*config.prompt_ids, *start]]}
        sequences, scores = self._search(**inputs, max_length=max_length)
        found, length = sequences[0].tolist(), len(config.prompt_ids) + len(start)
        count = found[length:].index(config.end) + 1 if config.end in found[length:] else len(found) - length
        return found, float(scores[0]) * count ** (config.length_penalty - 1)

    def after_start(self, seek: int, size: int) -> Mapping[int, float]:
        """One step of a wide beam search."""
        step = {"decoder_input_ids": [self._config.start[:1]], "max_length": 2, "return_timestamps": False}
        beams = dict.fromkeys(("num_beams", "num_return_sequences"), self._config.candidates)
        sequences, scores = self._search(**self._source.window(seek, size), **step, **beams)
        return dict(zip(sequences[:, 1].tolist(), scores.tolist(), strict=True))


class Source:
    """A recording as the model's inputs. It is read to its end first, since its loudest value clips the features.

    Its spectrogram waits in a temporary file meanwhile. Where none can be written, the recording is read again.
    """

    def __init__(self, audio: Any, config: Config) -> None:
        self._audio, self._config, self._filters = audio, config, mel_filters(config.mels)
        self.notes = set[str]()  # on damage, which each reading of the file finds again
        kept, self._peak = tempfile.SpooledTemporaryFile(_KEPT_IN_MEMORY), 0.0  # noqa: SIM115
        weakref.finalize(self, _close, kept)
        for block in self._energies():
            self._peak = max(self._peak, float(block.max()))
            try:
                if not (config.waveform or kept.closed):
                    kept.write(block.data)
                    kept.flush()
            except OSError:
                _close(kept)
        self.frames = max(self._samples // HOP, config.frames)
        self._blocks = self._read() if config.waveform else self._energies() if kept.closed else _rows(kept, config)
        self._held, self._first = next(self._blocks), 0

    def window(self, seek: int, size: int) -> dict[str, Any]:
        """`size` frames, padded to a whole window. Ask for them in order."""
        whole = self._config.frames
        if self._config.waveform:
            samples = self._take(seek * HOP, size * HOP)
            return {"waveform": np.pad(samples, (0, whole * HOP - len(samples)))[None]}
        floor = max(self._peak / 10**DYNAMIC_RANGE, 1e-10)
        features = (np.log10(np.maximum(self._take(seek, size), floor)) + 4) / 4
        return {"input_features": np.pad(features.T, ((0, 0), (0, whole - len(features))))[None]}

    def _read(self) -> Iterator[np.ndarray]:
        return read_blocks(self._audio, RATE, note=self.notes.add)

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
        blocks, half, least = self._read(), FFT // 2, self._config.frames * HOP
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


def _rows(file: IO[bytes], config: Config) -> Iterator[np.ndarray]:
    file.seek(0)
    while content := file.read(4 * config.mels * config.frames):
        yield np.frombuffer(content, np.float32).reshape(-1, config.mels)


def _close(file: IO[bytes]) -> None:
    with suppress(OSError):  # on a full disk it fails to write what is left
        file.close()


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
