"""What the Tensorizer tab found: our tokens beside the original tokenizer's, and what each takes."""

import statistics
from dataclasses import dataclass
from typing import NamedTuple

from workbench.report.components import ComponentRun
from workbench.report.phrases import NOISY, Headline
from workbench.stats import speedup
from workbench.units import counted, duration


class Token(NamedTuple):
    piece: str
    id: int
    language: int | None = None  # a Hub tokenizer gives neither of these
    position: int | None = None


class Column(NamedTuple):
    """One of the two is None where that side has no token to set against the other's."""

    scripted: Token | None
    hub: Token | None

    @property
    def same(self) -> bool:
        return bool(self.scripted and self.hub and self.scripted.id == self.hub.id)


@dataclass(frozen=True)
class Row:
    sentences: tuple[str, ...]
    columns: tuple[Column, ...]
    full: bool  # whether either side used all of max_length, and so may have cut the text

    @property
    def same(self) -> bool:
        return all(column.same for column in self.columns)


@dataclass(frozen=True, repr=False, kw_only=True)
class TokenizerRun(ComponentRun):
    """The times are for the whole batch, from strings to padded tensors, one for each round. There may be none."""

    TAB, TEMPLATE = "Tensorizer", "tokenization"

    rows: tuple[Row, ...]  # those that are shown; the three counts are of all
    count: int
    differing: int
    tokens: int
    scripted_ms: tuple[float, ...] = ()
    hub_ms: tuple[float, ...] = ()

    def summary(self) -> tuple[Headline, list[str]]:
        gain, timing = self._timing()
        rest = [timing, NOISY * self.noisy]
        if self.differing:
            where = f"{self.differing:,} of {counted(self.count, 'row')}"
            found = f"Our tensorizer's tokens differ from the original tokenizer's in {where}, where they are marked"
            return Headline("Our tensorizer gives other tokens than the original", "bad"), [found, *rest]
        found = f"Our tensorizer gives the same {counted(self.tokens, 'token')} as the original tokenizer"
        return Headline(f"Our tensorizer gives the original's tokens{gain}"), [found, *rest]

    def _timing(self) -> tuple[str, str]:
        """The end of the headline, and a sentence."""
        if not self.scripted_ms:
            return "", ""
        ratio, interval = speedup(self.scripted_ms, self.hub_ms)
        medians = (duration(statistics.median(rounds)) for rounds in (self.scripted_ms, self.hub_ms))
        both = "For all the rows together, ours takes {} and the original {}".format(*medians)
        if not ratio or not interval:
            return "", both
        if interval[0] <= 1 <= interval[1]:
            return "", f"{both}: no measurable difference"
        low, high = interval if ratio > 1 else (1 / interval[1], 1 / interval[0])
        lead = f"is {max(ratio, 1 / ratio):.1f}× as fast"
        gain, faster = (f", but the original {lead}", "the original") if ratio > 1 else (f", and {lead}", "ours")
        return gain, f"{both}: {faster} {lead} (95% interval: {low:.1f}–{high:.1f}×)"
