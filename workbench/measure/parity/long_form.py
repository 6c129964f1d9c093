"""A whole recording through a Whisper that has a `generate()`, on the features of its own processor."""

import copy
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from workbench.data.recordings import Clip
from workbench.data.transcripts import Transcript, long_form_of, transcript_of
from workbench.hub.reading import quiet
from workbench.measure.parity.teacher_forcing import sequences_in
from workbench.models.generation import Decoding
from workbench.models.loading import Subject
from workbench.runtime import long_form
from workbench.runtime.audio import Note, read_audio
from workbench.runtime.long_form import DYNAMIC_RANGE, HOP, RATE
from workbench.tasks import Batch

FRAMES_AT_ONCE, MARGIN = 60_000, 2  # the feature extractor takes some fifty times a frame's size while it works

# From a window's features, its prompt and the most new tokens, to the best sequence with its prompt.
# A None in the prompt stands for a language that is to be detected.
Generate = Callable[[Tensor, list[int | None], int], list[int]]


def features_of(subject: Subject, audio: Any, note: Note = warnings.warn) -> Tensor:
    """(1, mels, frames), by the model's own processor. A long recording goes through it in overlapping parts."""
    extractor, wave = subject.processor.feature_extractor, read_audio(audio, RATE, note=note)
    padding = "longest" if len(wave) > extractor.n_samples else "max_length"
    extract = partial(extractor, sampling_rate=RATE, truncation=False, padding=padding, return_tensors="pt")
    parts = []
    for start in range(0, max(1, len(wave) // HOP), FRAMES_AT_ONCE):
        before = min(start, MARGIN)
        found = extract(wave[(start - before) * HOP : (start + FRAMES_AT_ONCE + MARGIN) * HOP])["input_features"]
        parts.append(found[..., before : before + FRAMES_AT_ONCE])
    features = torch.cat(parts, dim=2)
    return features.clamp_(min=features.max() - DYNAMIC_RANGE / 4).to(subject.device, subject.dtype)


def window_of(subject: Subject, features: Tensor, seek: int, size: int) -> Tensor:
    whole = 2 * subject.model.config.max_source_positions
    return torch.nn.functional.pad(features[..., seek : seek + size], (0, whole - size))


def first_window(subject: Subject, decoding: Decoding, clip: Clip, start_s: float = 0.0) -> Batch:
    """For what is measured on one call of the model."""
    start, size = int(start_s * RATE), subject.processor.feature_extractor.n_samples
    wave = read_audio(clip.audio, RATE, most=start + size, note=lambda _: None)[start:]
    return decoding.prompted(subject.model, {"input_features": features_of(subject, wave)})


def whispers_generate(subject: Subject, decoding: Decoding, model: Any) -> Generate:
    """Whisper's own long-form `generate()`, stopped after each window. It makes its own prompt from the settings."""
    assert decoding.whisper
    codes, asked = {token: code for code, token in decoding.whisper.languages.items()}, decoding.whisper.prompt
    unused = {"do_sample", "temperature", "return_dict_in_generate", "max_length", "max_new_tokens"}
    unused |= set() if codes else {"language", "task"}
    arguments = {name: value for name, value in decoding.given.items() if name not in unused}
    arguments |= {"return_timestamps": True, "force_unique_generate_call": True}
    # A checkpoint's own thresholds would act before ours, and on this side only.
    config = arguments["generation_config"] = copy.copy(model.generation_config)
    config.no_speech_threshold = config.logprob_threshold = config.compression_ratio_threshold = None
    if prompt_ids := decoding.settings.get("prompt_ids"):
        arguments["prompt_ids"] = torch.tensor(prompt_ids, device=subject.device)
    if "forced_decoder_ids" in arguments:  # it reads these from a config only
        config.forced_decoder_ids = arguments.pop("forced_decoder_ids")

    def generate(features: Tensor, prompt: list[int | None], new_tokens: int) -> list[int]:
        detected = {}
        if prompt != asked(decoding.settings):  # naming the language keeps it from detecting that again
            language = next(codes[token] for token in prompt if token in codes)
            ids = torch.tensor([prompt], device=subject.device)
            detected = {"language": f"<|{language}|>", "decoder_input_ids": ids}
        with quiet():
            found = model.generate(features, max_new_tokens=new_tokens, **arguments | detected)
        return sequences_in(found)[0].tolist()

    return generate


class Transcription:
    """Transcribes clips with any `Generate`, which gives tokens and no probabilities.

    The original supplies those that tell speech from silence. They are kept, so that no timed call computes them.
    """

    def __init__(self, subject: Subject, decoding: Decoding, config: long_form.Config | None = None) -> None:
        self.subject, self.decoding = subject, decoding
        self.config = config or long_form_of(subject, decoding, decoding.settings)
        self._known: dict[Clip, dict[Any, Any]] = {}

    def __call__(self, generate: Generate, clip: Clip) -> Transcript:
        decoder = self.decoder(generate, clip)
        return transcript_of(list(long_form.transcribe(decoder, self.config)), self.config, decoder.text, [])

    def decoder(self, generate: Generate, clip: Clip) -> long_form.Decoder:
        return _Decoder(self, generate, clip, self._known.setdefault(clip, {}))


class _Decoder:
    """A `long_form.Decoder`. `known` has the original's probabilities for this clip, by window and tokens."""

    def __init__(self, of: Transcription, generate: Generate, clip: Clip, known: dict[Any, Any]) -> None:
        self._subject, self._decoding, self._config = of.subject, of.decoding, of.config
        self._generate, self._known = generate, known
        self._features = features_of(of.subject, clip.audio, note=lambda _: None)  # the report has it from the inputs
        self.frames, self.seconds = self._features.shape[2], clip.seconds

    def generate(self, seek: int, size: int, start: Sequence[int | None], max_length: int) -> tuple[list[int], float]:
        prompt = [*self._config.prompt_ids, *start]
        found = self._generate(window_of(self._subject, self._features, seek, size), prompt, max_length - len(prompt))
        found[len(prompt) :] = self._decoding.until_end(found[len(prompt) :])
        if not 0 <= min(found) <= max(found) < self._subject.model.config.vocab_size:
            return found, 0.0  # a broken variant's, which the check of its tokens will name
        if (key := (seek, size, *found)) not in self._known:
            logprobs = self._logprobs(seek, size, found[:-1])[len(prompt) - 1 :]
            chosen = torch.tensor(found[len(prompt) :], dtype=torch.long, device=logprobs.device)
            self._known[key] = float(logprobs.gather(1, chosen[:, None]).mean())
        return found, self._known[key]

    def after_start(self, seek: int, size: int) -> Mapping[int, float]:
        if (seek, size) not in self._known:
            (logprobs,), settings = self._logprobs(seek, size, self._config.start[:1]), self._decoding.settings
            banned = [*settings.get("suppress_tokens", ()), *settings.get("begin_suppress_tokens", ())]
            logprobs[[token for token in banned if token < len(logprobs)]] = -torch.inf
            values, tokens = logprobs.topk(self._config.candidates)
            self._known[seek, size] = dict(zip(tokens.tolist(), values.tolist(), strict=True))
        return self._known[seek, size]

    def text(self, tokens: list[int]) -> str:
        with quiet():
            return self._subject.tokenizer.decode(tokens, skip_special_tokens=True)

    @torch.no_grad()
    def _logprobs(self, seek: int, size: int, tokens: Sequence[int | None]) -> Tensor:
        """(tokens, vocabulary): for what follows each."""
        features = window_of(self._subject, self._features, seek, size)
        ids = torch.tensor([tokens], device=features.device)
        return self._subject.model(features, decoder_input_ids=ids, use_cache=False).logits[0].float().log_softmax(1)
