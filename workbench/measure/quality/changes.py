"""What a user would see change: answers in words, the results of searches, and entities."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from workbench.data.batches import Workload
from workbench.records import Change, ChangedSearch, Entity, Move, TaggedText
from workbench.tasks.base import Search
from workbench.tasks.metrics import TIE
from workbench.tasks.tallies import TOP, entities

MOST_ANSWERS, MOST_SEARCHES, MOST_TAGGED = 50, 8, 20
FEWEST_TAGGED = 3  # texts whose entities did not change fill the list up to this
MOST_CHARACTERS = 500  # of a tagged text
Tags = Sequence[Sequence[str]]  # for each row, one for each token


def changed_answers(workload: Workload, expected: Sequence[str], actual: Sequence[str]) -> tuple[Change, ...]:
    rows = [row for row, (want, got) in enumerate(zip(expected, actual, strict=False)) if want != got]
    return tuple(
        Change(workload.number(row), workload.display_names[row][:200], expected[row][:500], actual[row][:500])
        for row in sorted(rows, key=workload.number)[:MOST_ANSWERS]
    )


def changed_searches(
    workload: Workload, expected: Sequence[Search], actual: Sequence[Search]
) -> tuple[ChangedSearch, ...]:
    """The most changed first. A move counts by the change in its reciprocal rank, so the first results count most."""

    def name(search: Search, row: int, part: int) -> str:
        text = workload.texts[row][part] if search.is_of_pairs else workload.display_names[row]
        return text if len(text) < 200 else f"{text[:199]}…"

    found = []
    for want, got in zip(expected, actual, strict=True):
        rows = want.rows.tolist()
        moves = [Move(workload.number(rows[i]), name(want, rows[i], 1), *ranks) for i, *ranks in _moves(want, got)]
        query = "" if want.query is None else name(want, want.query, 0)
        found += [ChangedSearch(query, min(TOP, len(rows)), tuple(moves))] if moves else []
    found.sort(key=lambda search: -sum(abs(1 / move.expected - 1 / move.actual) for move in search.moves))
    return tuple(found[:MOST_SEARCHES])


def _moves(want: Search, got: Search) -> list[tuple[int, int, int]]:
    """Each result in either top whose place changed, with its two ranks from 1. Equal scores have no order."""
    orders = [np.argsort(-np.nan_to_num(search.scores), kind="stable") for search in (want, got)]
    before, after = (order.argsort() for order in orders)
    has_moved = np.abs(want.scores[orders[0][after]] - want.scores) > TIE * np.abs(want.scores).max()
    shown = orders[0][(has_moved & (np.minimum(before, after) < TOP))[orders[0]]]
    return [(int(i), int(before[i]) + 1, int(after[i]) + 1) for i in shown]


def tagged_texts(workload: Workload, tokenizer: Any, expected: Tags, actual: Tags) -> tuple[TaggedText, ...]:
    """Those whose entities changed come first. Nothing for pairs, or where the tokenizer tells no offsets."""
    if not (getattr(tokenizer, "is_fast", False) and {*map(type, workload.texts)} == {str}):
        return ()
    spans = [(entities(want), entities(got)) for want, got in zip(expected, actual, strict=True)]
    rows = sorted((row for row, sides in enumerate(spans) if any(sides)), key=workload.number)
    changed = [row for row in rows if spans[row][0] != spans[row][1]][:MOST_TAGGED]
    same = [row for row in rows if spans[row][0] == spans[row][1]][: max(0, FEWEST_TAGGED - len(changed))]
    found = []
    for row in changed + same:
        text, count = workload.texts[row], len(expected[row])
        offsets = tokenizer(text, truncation=True, max_length=count, return_offsets_mapping=True)["offset_mapping"]
        if len(offsets) != count:  # as when a prompt was put before it
            return ()
        sides = [[_in_characters(span, offsets) for span in side] for side in spans[row]]
        found.append(_excerpt(workload.number(row), text, *sides))
    return tuple(found)


def _in_characters(span: tuple[str, int, int], offsets: Sequence[tuple[int, int]]) -> Entity:
    """A special token has no characters, so an entity of it alone is empty, after those of the tokens before it."""
    kind, first, stop = span
    end = max(end for _, end in offsets[:stop])
    return Entity(kind, min((a for a, b in offsets[first:stop] if b > a), default=end), end)


def _excerpt(number: int, text: str, expected: list[Entity], actual: list[Entity]) -> TaggedText:
    """A long text is cut to the part around its first change."""
    first = min({*expected} ^ {*actual} or expected, key=lambda entity: entity.start)
    start = max(0, min(first.start - MOST_CHARACTERS // 4, len(text) - MOST_CHARACTERS))
    stop, lead = start + MOST_CHARACTERS, "…" * bool(start)

    def inside(side: list[Entity]) -> tuple[Entity, ...]:
        kept, shift = [entity for entity in side if start <= entity.start <= stop], len(lead) - start
        return tuple(Entity(each.kind, each.start + shift, min(each.end, stop) + shift) for each in kept)

    return TaggedText(number, lead + text[start:stop] + "…" * (stop < len(text)), inside(expected), inside(actual))
