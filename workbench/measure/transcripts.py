"""Whether a variant of Whisper gives the original's transcripts of whole recordings."""

import itertools
import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch

from workbench.data.batches import RECORDING, Clip, Workload
from workbench.data.long_form import FRAME_RATE
from workbench.data.transcripts import Transcript
from workbench.measure.finding import Damage, Finding, Predictions
from workbench.measure.long_form import features_of, window_of
from workbench.measure.reference import Run
from workbench.measure.tokens import TokenChecker, parity_of
from workbench.models.generation import Decoding
from workbench.models.loading import Subject
from workbench.report.data import Generated, Parity, Recording, TextPair

MOST_SEGMENTS = 3000  # that a report holds of one variant, unless its first recording has more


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
        return Predictions(answers=[self._expected[row].text for row in self._workload.distinct_rows])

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
            if missing := [window for window in expected.windows if window[:3] not in _heard(actual)[1]]:
                reason = f"Input {number + 1}: From {missing[0].seek / FRAME_RATE:.0f} s, it takes speech for silence."
                return Finding("mismatch", reason, Parity(), Damage(lost=len(missing), lost_reason=reason))
            return Finding.of_fault(f"For input {number + 1} it has the original's tokens, but not all of its text")
        features = features_of(self._subject, self._clips[row].audio, note=lambda _: None)  # the report has it
        batches = [
            {
                "input_features": window_of(self._subject, features, window.seek, window.size),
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
                f"Input {number + 1}: {names[0]}, it does not go through the recording as the original does, "
                "and no near-tie explains that."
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
        empty = sum(not each.text for each in actual)
        cut_off = sum(any(window.cut_off for window in each.windows) for each in actual)
        heard = sum(max(len(a.windows), len(b.windows)) for a, b in zip(actual, self._expected, strict=True))
        faults = [finding.reason for finding in differing.values() if finding.status == "mismatch"]
        ties = f"Near-ties flipped on {len(differing)} of {len(actual)} recordings."
        return Finding(
            "mismatch" if faults else "close" if differing else "match",
            faults[0] if faults else ties if differing else "Every token and timestamp is the original's.",
            parity_of(texts, "recordings"),
            _summed([finding.damage for finding in differing.values()], heard),
            Predictions(answers=[actual[row].text for row in self._workload.distinct_rows]),
            Generated(len(actual), sum(counts), empty, cut_off),
            tuple(counts),
            self._recordings(actual),
        )

    def _recordings(self, transcripts: Sequence[Transcript]) -> tuple[Recording, ...]:
        totals = itertools.accumulate(len(transcript.segments) for transcript in transcripts)
        count = max(1, sum(total <= MOST_SEGMENTS for total in totals))
        pairs = zip(self._clips[:count], transcripts, strict=False)
        return tuple(Recording(clip.name[:200], clip.seconds, transcript.segments) for clip, transcript in pairs)


def _heard(transcript: Transcript) -> tuple[str, list[Any]]:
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
