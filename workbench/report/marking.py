"""Where a variant's text, entities or segments are not the original's, in pieces for a template to mark."""

import bisect
import difflib
from collections.abc import Sequence
from typing import NamedTuple

from workbench.records import Entity, Recording, Result, Segment

MOST_RECORDINGS = 6  # on a page


def marked_words(text: str, other: str) -> list[tuple[str, bool]]:
    """The text in runs of words, each with whether the other text lacks it."""
    words = text.split(" ")
    edits = difflib.SequenceMatcher(None, words, other.split(" "), autojunk=False).get_opcodes()
    return [(" ".join(words[start:end]), kind != "equal") for kind, start, end, _, _ in edits if end > start]


def marked_entities(text: str, own: Sequence[Entity], other: Sequence[Entity]) -> list[tuple[str, str, bool]]:
    """The text in pieces, each with its kind if it is an entity, and whether the other side lacks that."""
    pieces, done = [], 0
    for entity in own:
        start = max(done, entity.start)  # two tokens may share a character
        pieces += [(text[done:start], "", False), (text[start : entity.end], entity.kind, entity not in other)]
        done = max(start, entity.end)
    return [*pieces, (text[done:], "", False)]


class Block(NamedTuple):
    segment: Segment
    differs: bool  # in its text or its times
    heard: str  # by the other side, at that time


class TimeLine(NamedTuple):
    recording: Recording
    lanes: tuple[list[Block], list[Block]]  # the original's, and the variant's

    @property
    def changes(self) -> list[Segment]:
        return [block.segment for lane in self.lanes[::-1] for block in lane if block.differs]


def time_lines(baseline: Result, result: Result) -> list[TimeLine]:
    """Those that differ come first."""
    lines = [
        TimeLine(want, (_lane(want.segments, got.segments), _lane(got.segments, want.segments)))
        for want, got in zip(baseline.recordings, result.recordings, strict=False)
    ]
    return sorted(lines, key=lambda line: not line.changes)[:MOST_RECORDINGS]


def _lane(own: Sequence[Segment], other: Sequence[Segment]) -> list[Block]:
    shared, starts, ends = set(other), [each.start for each in other], [each.end for each in other]

    def heard(segment: Segment) -> str:
        overlapping = other[bisect.bisect_right(ends, segment.start) : bisect.bisect_left(starts, segment.end)]
        return " ".join(each.text.strip() for each in overlapping)

    return [Block(each, each not in shared, each.text.strip() if each in shared else heard(each)) for each in own]
