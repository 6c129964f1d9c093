"""Measuring Whisper on whole recordings: the original's transcripts against each variant's."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any

import torch
from torch import Tensor

from workbench.data.batches import Workload, copied
from workbench.data.recordings import Clip
from workbench.data.transcripts import Transcript, transcribed, unusual_features
from workbench.measure.parity.checker import Run
from workbench.measure.parity.long_form import Transcription, first_window, whispers_generate
from workbench.measure.parity.teacher_forcing import sequences_in
from workbench.measure.parity.transcripts import TranscriptChecker
from workbench.measure.timing.profile import torch_profile
from workbench.models.generation import Decoding, decoding_of
from workbench.models.generation.followed import for_our_search
from workbench.models.generation.whisper import has_whispers_generate
from workbench.optimizations.base import Optimization, Variant
from workbench.optimizations.jagged.generation import backend_of
from workbench.optimizations.onnx.transcription import Transcriber
from workbench.records import Profile
from workbench.runs.measurement import Candidate
from workbench.runs.model_measurement import Original
from workbench.tasks import Batch


def wants_whole_recordings(original: Original) -> bool | None:
    """Always with timestamps, which can end a window early; never where they are off or cannot be; else if long."""
    decoding, subject = original.decoding, original.subject
    if not (decoding and decoding.whisper and hasattr(subject.tokenizer, "backend_tokenizer")):
        return False
    own = vars(subject.model.generation_config)  # Whisper's own generate() needs its tables
    has_tables = own.get("no_timestamps_token_id") and (own.get("lang_to_id") or not decoding.whisper.languages)
    if not has_tables or decoding.settings["num_return_sequences"] > 1 or unusual_features(subject):
        return False
    return decoding.timestamps or decoding.asked.get("return_timestamps")


@dataclass(frozen=True)
class OnRecordings(Original):
    """A batch is a clip, and a variant's `run` gives its transcript, from the raw audio."""

    decoding: Decoding

    @classmethod
    def instead_of(cls, original: Original) -> "OnRecordings":
        assert original.decoding
        subject, settings = original.subject, original.decoding.asked | {"return_timestamps": True}
        return cls(subject, decoding_of(subject.model, settings, subject.tokenizer))

    def prompt_for(self, batch: Any) -> Batch:
        return {}

    def one_call(self, batch: Any, start_s: float = 0.0) -> Batch:
        return first_window(self.subject, self.decoding, batch, start_s)

    def run_one_call(self, variant: Variant, batch: Batch) -> Any:
        assert variant.generate
        with warnings.catch_warnings(action="ignore"):  # that one window is not the whole recording
            return variant.generate(batch)

    def baseline(self) -> Candidate:
        return self._transcribing(super().baseline())

    def optimized(self, name: str, optimization: Optimization, refusal: str | None = None) -> Candidate:
        return self._transcribing(super().optimized(name, optimization, refusal))

    def checker(self, workload: Workload, baseline: Run) -> TranscriptChecker:
        return TranscriptChecker(self.subject, workload, baseline, self.decoding, self._without_bans)

    @cached_property
    def _without_bans(self) -> Callable[[Clip], str | None]:
        """Its answers are kept, since every variant's result shows them, and a recording can take minutes."""
        subject, free = self.subject, self.decoding.without_bans(self.subject.model)
        if not free:
            return lambda clip: None
        transcribe, generate = Transcription(subject, free), whispers_generate(subject, free, subject.model)
        return cache(lambda clip: transcribe(generate, clip).text)

    @cached_property
    def _transcription(self) -> Transcription:
        return Transcription(self.subject, self.decoding)

    def _transcribing(self, candidate: Candidate) -> Candidate:
        if not (variant := candidate.variant):
            return candidate
        run, how = self._way_of(variant)

        def profile(batch: Batch) -> Profile:
            window, device = self.one_call(batch), self.subject.device
            call = partial(variant.run, window)
            with warnings.catch_warnings(action="ignore"):  # that one window is not the whole recording
                found = variant.profile(window) if variant.profile else torch_profile(call, device)
            return replace(found, peak_bytes=None)  # one window's is not a recording's

        candidate.variant = replace(variant, run=run, describe=lambda: f"{variant.describe()} {how}", profile=profile)
        return candidate

    def _way_of(self, variant: Variant) -> tuple[Callable[[Clip], Transcript], str]:
        model = variant.model
        if isinstance(model, Transcriber):
            return lambda clip: model.transcribe_quietly(clip.audio), "Recordings go through its transcribe()."
        if backend := backend_of(model, for_our_search(self.decoding)):
            config, decode = self._transcription.config, self.subject.tokenizer.backend_tokenizer.decode
            how = "Recordings go through wb.jagged.transcribe(), as in a saved folder."
            return lambda clip: transcribed(backend, clip.audio, config, decode), how
        if has_whispers_generate(model):
            own = partial(self._transcription, whispers_generate(self.subject, self.decoding, model))
            return own, "Recordings go through Whisper's own long-form generate(), a window at a time."
        how = "Its generate() is called for each window of a recording."
        return partial(self._transcription, partial(self._one_window, variant)), how

    def _one_window(self, variant: Variant, features: Tensor, prompt: list[int | None], new_tokens: int) -> list[int]:
        assert variant.generate
        batch = {"input_features": features}
        if None in prompt:  # the language is detected with no prompt_ids in view
            start = self._unprompted.prompted(self.subject.model, batch)["decoder_input_ids"][0].tolist()
            prompt = [*prompt[: -len(start)], *start]
        batch["decoder_input_ids"] = torch.tensor([prompt], device=features.device)
        return sequences_in(variant.generate(copied(batch), max_new_tokens=new_tokens))[0].tolist()

    @cached_property
    def _unprompted(self) -> Decoding:
        """A window's prompt and limit are set by the long form."""
        given = {name: value for name, value in self.decoding.given.items() if name not in ("prompt_ids", "max_length")}
        return decoding_of(self.subject.model, given | {"max_new_tokens": 1})
