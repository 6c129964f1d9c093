"""Whether a variant of Whisper gives the original's transcripts of whole recordings."""

import bisect
import copy
import itertools
import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from workbench.data.audio import read_audio
from workbench.data.batches import RECORDING, Clip, Workload
from workbench.data.long_form import DYNAMIC_RANGE, FRAME_RATE, HOP, RATE, Span, Window, split
from workbench.data.transcripts import Transcript, transcript_of
from workbench.hub.reading import quiet
from workbench.measure.finding import Damage, Finding, Predictions
from workbench.measure.forcing import sequences_in
from workbench.measure.reference import Run
from workbench.measure.tokens import TokenChecker, parity_of
from workbench.models.generation import Decoding
from workbench.models.loading import Subject
from workbench.report.data import Generated, Recording, TextPair
from workbench.tasks import Batch

FRAMES_AT_ONCE, MARGIN = 60_000, 2  # the feature extractor takes some fifty times a frame's size while it works
MOST_SEGMENTS = 3000  # that a report holds of one variant, unless its first recording has more


def features_of(subject: Subject, audio: Any) -> Tensor:
    """(1, mels, frames), by the model's own processor. A long recording goes through it in overlapping parts."""
    extractor, wave = subject.processor.feature_extractor, read_audio(audio, RATE)
    padding = "longest" if len(wave) > extractor.n_samples else "max_length"
    extract = partial(extractor, sampling_rate=RATE, truncation=False, padding=padding, return_tensors="pt")
    parts = []
    for start in range(0, max(1, len(wave) // HOP), FRAMES_AT_ONCE):
        before = min(start, MARGIN)
        found = extract(wave[(start - before) * HOP : (start + FRAMES_AT_ONCE + MARGIN) * HOP])["input_features"]
        parts.append(found[..., before : before + FRAMES_AT_ONCE])
    features = torch.cat(parts, dim=2)
    return features.clamp_(min=features.max() - DYNAMIC_RANGE / 4).to(subject.device, subject.dtype)


def generate_long_form(subject: Subject, decoding: Decoding, model: Any, clip: Clip) -> Transcript:
    """By Whisper's own `generate()`, from the raw recording."""
    assert decoding.whisper and decoding.whisper.no_timestamps is not None
    first_timestamp, seeks = decoding.whisper.no_timestamps + 1, list[int]()
    unused = {"do_sample", "temperature", "return_dict_in_generate", "return_timestamps"}
    unused |= set() if decoding.whisper.languages else {"language", "task"}
    arguments = {name: value for name, value in decoding.given.items() if name not in unused}
    if prompt_ids := decoding.settings.get("prompt_ids"):
        arguments["prompt_ids"] = torch.tensor(prompt_ids, device=subject.device)
    if "forced_decoder_ids" in arguments:  # it reads these from a config only
        arguments["generation_config"] = copy.copy(model.generation_config)
        arguments["generation_config"].forced_decoder_ids = arguments.pop("forced_decoder_ids")
    with quiet():
        (segments,) = model.generate(
            features_of(subject, clip.audio),
            return_timestamps=True,
            return_segments=True,
            monitor_progress=lambda progress: seeks.append(int(progress[0, 0])),
            **arguments,
        )["segments"]

    def seek_of(segment: dict[str, Any]) -> int:
        return seeks[bisect.bisect(seeks, round(float(segment["start"]) * FRAME_RATE)) - 1]

    def span_of(segment: dict[str, Any]) -> Span:
        start, end = (min(round(float(segment[edge]), 2), clip.seconds) for edge in ("start", "end"))
        return Span(start, end, [token for token in segment["tokens"].tolist() if token < first_timestamp])

    windows = []
    for _, group in itertools.groupby(segments, key=lambda segment: id(segment["result"])):
        first, *others = group
        result, length = sequences_in(first["result"]).tolist(), first["idxs"][0]
        tokens = decoding.until_end(result[length:])
        skipped = tokens[-1] not in decoding.end_tokens and split(tokens, first_timestamp, 0)[1] is None
        windows.append(Window(seek_of(first), result[:length], tokens, [*map(span_of, [first, *others])], skipped))
    return in_words(subject, windows)


def in_words(subject: Subject, windows: Sequence[Window]) -> Transcript:
    with quiet():
        return transcript_of(windows, partial(subject.tokenizer.decode, skip_special_tokens=True))


class TranscriptChecker:
    """Where two transcripts part, the original hears each of the variant's own windows, to tell ties from faults."""

    def __init__(
        self,
        subject: Subject,
        workload: Workload,
        baseline: Run,
        decoding: Decoding,
        clips: Sequence[Clip],
        without_bans: Sequence[str | None],
    ) -> None:
        """`without_bans` has each clip's text when no words are banned, or None if none are."""
        self._subject, self._workload = subject, workload
        numbers = [int(batch[RECORDING][0, 0]) for batch in workload.batches]
        self._clips, self._without_bans = [clips[n] for n in numbers], [without_bans[n] for n in numbers]
        self._expected: list[Transcript] = list(map(baseline, workload.batches))
        self.stable_dtype: str | None = None
        # The long form's `max_length` grows from one window to the next.
        limit = {} if "max_new_tokens" in decoding.settings else {"max_length": decoding.positions}
        self._decoding = Decoding(subject.model, decoding.given | limit)

    @cached_property
    def baseline(self) -> Predictions:
        return Predictions(answers=[transcript.text for transcript in self._expected])

    @property
    def own(self) -> Finding:
        """What the original generated."""
        return self._finding(self._expected, {})

    @property
    def notes(self) -> list[str]:
        pairs = zip(self._clips, self._expected, strict=True)
        return [f"{clip.name}: {note}" for clip, transcript in pairs for note in transcript.notes][:3]

    def check(self, run: Run, generate: Callable[..., Any] | None = None) -> Finding:
        actual = list(map(run, self._workload.batches))
        rows = [row for row, transcript in enumerate(actual) if _heard(transcript) != _heard(self._expected[row])]
        return self._finding(actual, {row: self._by_window(row, actual[row], generate) for row in rows})

    def _by_window(self, row: int, actual: Transcript, generate: Callable[..., Any] | None) -> Finding:
        """On the windows that the original did not go through in the same way. Its `lost` is a count of windows."""
        expected, number = self._expected[row], self._workload.number(row)
        known = [window[:3] for window in expected.windows]
        if not (windows := [window for window in actual.windows if window[:3] not in known]):
            return Finding.of_fault(f"For input {number + 1} it has the original's tokens, but not all of its text")
        features = features_of(self._subject, self._clips[row].audio)
        size = 2 * self._subject.model.config.max_source_positions
        features = torch.nn.functional.pad(features, (0, size))
        batches = [
            {
                "input_features": features[..., window.seek : window.seek + size],
                "decoder_input_ids": torch.tensor([window.prompt], device=features.device),
            }
            for window in windows
        ]
        names = [f"From {window.seek / FRAME_RATE:.0f} s" for window in windows]
        workload = Workload(batches, names, "", sample=[number] * len(windows))
        original = partial(self._decoding.generate, self._subject.model)
        checker = TokenChecker(self._subject, workload, original, self._decoding)
        sequences = (torch.tensor([window.prompt + window.tokens]) for window in windows)
        finding = checker.check(lambda _: next(sequences), generate)
        self.stable_dtype = self.stable_dtype or checker.stable_dtype
        pairs = finding.parity.texts or ()
        starts_alike = windows[0][:2] in [window[:2] for window in known]
        if finding.status != "mismatch" and not (starts_alike and any(not pair.same for pair in pairs)):
            reason = (
                f"Input {number + 1}: {names[0]}, it does not go through the recording as Whisper's own generate() "
                "does, and no near-tie explains that."
            )
            finding = replace(finding, status="mismatch", reason=reason)
        return replace(finding, damage=replace(finding.damage, lost=finding.damage.lost * len(windows)))

    def _finding(self, actual: Sequence[Transcript], differing: dict[int, Finding]) -> Finding:
        texts = []
        for row, (clip, want, got) in enumerate(zip(self._clips, self._expected, actual, strict=True)):
            pair = TextPair(
                clip.name[:200], want.text, got.text, row not in differing, without_bans=self._without_bans[row]
            )
            windows = (
                [each for each in differing[row].parity.texts or () if each.divergence] if row in differing else []
            )
            if first := min(windows, key=lambda each: bool(each.divergence and each.divergence.is_tie), default=None):
                pair = replace(pair, explanation=f"{first.label}: {first.explanation}", divergence=first.divergence)
            texts.append(pair)
        counts = [sum(len(window.tokens) for window in transcript.windows) for transcript in actual]
        empty, cut_off = sum(not each.text for each in actual), sum(bool(each.notes) for each in actual)
        faults = [finding.reason for finding in differing.values() if finding.status == "mismatch"]
        ties = f"Near-ties flipped on {len(differing)} of {len(actual)} recordings."
        return Finding(
            "mismatch" if faults else "close" if differing else "match",
            faults[0] if faults else ties if differing else "Every token and timestamp is the original's.",
            parity_of(texts, "recordings"),
            _summed([finding.damage for finding in differing.values()], sum(len(each.windows) for each in actual)),
            Predictions(answers=[transcript.text for transcript in actual]),
            Generated(len(actual), sum(counts), empty, cut_off),
            tuple(counts),
            self._recordings(actual),
        )

    def _recordings(self, transcripts: Sequence[Transcript]) -> tuple[Recording, ...]:
        totals = itertools.accumulate(len(transcript.segments) for transcript in transcripts)
        count = max(1, sum(total <= MOST_SEGMENTS for total in totals))
        pairs = zip(self._clips[:count], transcripts, strict=False)
        return tuple(Recording(clip.name[:200], clip.seconds, transcript.segments) for clip, transcript in pairs)


def first_window(subject: Subject, decoding: Decoding, clip: Clip) -> Batch:
    """For what is measured on one call of the model."""
    extractor = subject.processor.feature_extractor
    wave = read_audio(clip.audio, RATE, most=extractor.n_samples)
    return decoding.prompted(subject.model, {"input_features": features_of(subject, wave)})


def _heard(transcript: Transcript) -> object:
    return transcript.text, [window[:3] for window in transcript.windows]


def _summed(damages: Sequence[Damage], windows: int) -> Damage:
    if not damages:
        return Damage()
    typical = statistics.median_low(damage.drift for damage in damages)
    return Damage(
        next((damage.fault for damage in damages if damage.fault), ""),
        sum(damage.lost for damage in damages) / windows,
        max(damages, key=lambda damage: damage.lost).lost_reason,
        typical,
        next(damage.drift_reason for damage in damages if damage.drift == typical),
        sum(damage.worst for damage in damages),
    )
