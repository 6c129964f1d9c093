"""Whether a variant of Whisper gives the original's transcripts of whole recordings."""

import itertools
import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch

from workbench.data.batches import Workload
from workbench.data.recordings import Clip
from workbench.data.transcripts import Transcript
from workbench.measure.parity.checker import Calls, Check, Checker, Fault, Finding, Predictions, Run
from workbench.measure.parity.long_form import features_of, window_of
from workbench.measure.parity.tokens import TokenChecker, parity_of, score_drift
from workbench.models.generation import Decoding, decoding_of
from workbench.models.loading import Subject
from workbench.records import Generated, Recording, TextPair
from workbench.runtime.long_form import FRAME_RATE

MOST_SEGMENTS = 3000  # that a report holds of one variant, unless its first recording has more


class TranscriptChecker(Checker):
    """Where two transcripts part, the original decodes each of the variant's own windows, to tell ties from faults."""

    def __init__(
        self,
        subject: Subject,
        workload: Workload,
        baseline: Run,
        decoding: Decoding,
        without_bans: Callable[[Clip], str | None],
    ) -> None:
        """`without_bans` gives a clip's text when no words are banned, or None if none are."""
        self._subject, self._workload, self._without_bans = subject, workload, without_bans
        self._clips: list[Clip] = workload.batches
        self._expected: list[Transcript] = list(map(baseline, self._clips))
        pairs = zip(self._clips, self._expected, strict=True)
        self.notes = [f"{clip.name}: {note}" for clip, transcript in pairs for note in transcript.notes][:3]
        # The long form's `max_length` grows from one window to the next.
        limit = {} if "max_new_tokens" in decoding.settings else {"max_length": decoding.positions}
        self._decoding = decoding_of(subject.model, decoding.given | limit)

    @cached_property
    def own(self) -> Finding:
        return self._finding(self._expected, {})

    def start(self, calls: Calls) -> Check:
        actual = list(map(calls.run, self._clips))
        rows = [row for row, transcript in enumerate(actual) if _heard(transcript) != _heard(self._expected[row])]
        by_window = partial(self._by_window, generate=calls.generate)
        return Check(lambda: self._finding(actual, {row: by_window(row, actual[row]) for row in rows}))

    def _by_window(self, row: int, actual: Transcript, generate: Callable[..., Any] | None) -> Finding:
        """On the windows that the original did not go through in the same way."""
        expected, number = self._expected[row], self._workload.number(row)
        known = [window[:3] for window in expected.windows]
        if not (windows := [window for window in actual.windows if window[:3] not in known]):
            if missing := [window for window in expected.windows if window[:3] not in _heard(actual)[1]]:
                reason = f"Input {number + 1}: From {missing[0].seek / FRAME_RATE:.0f} s, it takes speech for silence."
                fault = Fault("lost inputs", reason, excess=0.0, share=len(missing) / self._windows)
                return Finding("mismatch", reason, faults=[fault])
            reason = f"For input {number + 1} it has the original's tokens, but not all of its text"
            return Finding.of_broken_output(reason)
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
        finding = checker.check(lambda _: next(sequences), generate=generate)
        self._stable_dtype = self._stable_dtype or checker.stable_dtype
        pairs = finding.parity.texts or ()
        starts_alike = windows[0][:2] in [window[:2] for window in known]
        if finding.status != "mismatch" and not (starts_alike and any(not pair.same for pair in pairs)):
            reason = (
                f"Input {number + 1}: {names[0]}, it does not go through the recording as the original does, "
                "and no near-tie explains that."
            )
            finding = replace(finding, status="mismatch", reason=reason)
        scaled = [replace(fault, share=fault.share * len(windows) / self._windows) for fault in finding.faults]
        return replace(finding, faults=scaled)

    @cached_property
    def _windows(self) -> int:
        """Of all the recordings. A fault's share is one of these."""
        return max(1, sum(len(transcript.windows) for transcript in self._expected))

    def _finding(self, actual: Sequence[Transcript], differing: dict[int, Finding]) -> Finding:
        texts = []
        for row, (clip, want, got) in enumerate(zip(self._clips, self._expected, actual, strict=True)):
            finding = differing.get(row)
            pair = TextPair(clip.name[:200], want.text, got.text, not finding, without_bans=self._without_bans(clip))
            windows = [each for each in finding.parity.texts or () if each.divergence] if finding else []
            if first := min(windows, key=lambda each: bool(each.divergence and each.divergence.is_tie), default=None):
                pair = replace(pair, explanation=f"{first.label}: {first.explanation}", divergence=first.divergence)
            texts.append(pair)
        counts = [sum(len(window.tokens) for window in transcript.windows) for transcript in actual]
        empty = sum(not each.text for each in actual)
        cut_off = sum(any(window.cut_off for window in each.windows) for each in actual)
        faults = [finding.reason for finding in differing.values() if finding.status == "mismatch"]
        ties = f"Near-ties flipped on {len(differing)} of {len(actual)} recordings."
        return Finding(
            "mismatch" if faults else "close" if differing else "match",
            faults[0] if faults else ties if differing else "Every token and timestamp is the original's.",
            parity_of(texts, "recordings"),
            *_joined_faults(list(differing.values())),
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


def _joined_faults(findings: Sequence[Finding]) -> tuple[list[Fault], float, float]:
    """With the worst and the typical error. Lost windows add up, and drift is judged on the typical recording."""
    typical = statistics.median_low([finding.typical_error for finding in findings] or [0.0])
    faults = [fault for finding in findings for fault in finding.faults if fault.rule != "drift"]
    lost = sum(fault.share for fault in faults)
    faults = [replace(fault, share=lost) if fault.share else fault for fault in faults]
    return faults + score_drift(typical), max((finding.worst_error for finding in findings), default=0.0), typical
