"""What the Kernel tab found about one jagged operator."""

from dataclasses import dataclass

from workbench.records import Result
from workbench.report.components import ComponentRun
from workbench.report.phrases import NOISY, RETRY, STARVED, UNRELIABLE, Headline, ratio, times


@dataclass(frozen=True, repr=False, kw_only=True)
class OperatorRun(ComponentRun):
    """The first result is ours, which the others are timed against. The floors are only timed; the first is a copy."""

    TAB, TEMPLATE = "Kernel", "operators"

    device: str
    least_bytes: int  # the real inputs and the output, once each; the copy moves as many
    results: tuple[Result, ...]
    floors: tuple[Result, ...] = ()
    starved: bool = False

    def bandwidth(self, result: Result) -> float:
        """In GB/s. Every result is credited with the same bytes, so padding counts against it."""
        return self.least_bytes / result.timing.latency_ms / 1e6 if result.timing.latency_ms else 0.0

    def lead(self, peer: Result) -> str:
        """Our speed-up over a peer, with its 95% interval; or nothing while there are too few rounds to tell."""
        return ratio(*found) if (found := self._speedup(peer)) else ""

    def _speedup(self, peer: Result) -> tuple[float, float, float] | None:
        if not (peer.timing.speedup and peer.timing.speedup_interval) or peer is self.results[0]:
            return None
        low, high = peer.timing.speedup_interval
        return 1 / peer.timing.speedup, 1 / high, 1 / low

    def summary(self) -> tuple[Headline, list[str]]:
        if self.results[0].status != "match":
            wrong = f"Our {self.model} gives wrong answers"
            return Headline(wrong, "bad"), [wrong, self.results[0].reason]
        ours = f"{'Our' if self.complete else 'So far, our'} {self.model}"
        said = [f"{ours} gives the right answers"]
        if self.starved:
            return Headline(f"No winner: {STARVED}", "bad"), [*said, UNRELIABLE, RETRY]
        headline, right = Headline(said[0]), [peer for peer in self.results if peer.status == "match"]
        if timed := {peer.name: found for peer in right if (found := self._speedup(peer))}:
            median, low, high = timed[name := min(timed, key=timed.__getitem__)]
            how = f"{times(median)} as fast as" if low > 1 else f"slower, at {times(median)} the speed of"
            how = "not measurably faster or slower than" if low <= 1 <= high else how
            headline = Headline(f"{ours} is {how} “{name}”", "good" if low > 1 and self.complete else "plain")
            where = "CPU" if self.device == "cpu" else self.hardware
            said.append(
                f"On this {where}, “{name}” is the fastest other way that was timed. Ours has {median:.2f}× its speed "
                f"(95% interval: {low:.2f}–{high:.2f}×)"
            )
        # Attention is bound by arithmetic, and not by memory.
        if self.floors and (copy := self.floors[0].timing.speedup) and self.model != "jagged_attention":
            said.append(f"It gets through its data at {1 / copy:.0%} of the speed of simply copying it")
        return headline, [*said, *[NOISY] * self.noisy]
