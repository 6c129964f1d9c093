"""What the Kernel tab found about one jagged operator."""

from dataclasses import dataclass

from workbench.records import Result
from workbench.report.phrases import NOISY, UNRELIABLE, ratio
from workbench.report.views import templates


@dataclass(frozen=True)
class OperatorReport:
    """The first result is ours, which the others are timed against. The floors are only timed; the first is a copy."""

    operator: str
    inputs: str  # their sizes in words
    device: str
    hardware: str
    least_bytes: int  # the real inputs and the output, once each; the copy moves as many
    results: tuple[Result, ...] = ()
    floors: tuple[Result, ...] = ()
    notes: tuple[str, ...] = ()
    complete: bool = False
    noisy: bool = False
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

    @property
    def verdict(self) -> str:
        if self.results[0].status != "match":
            return f"Our {self.operator} gives wrong answers."
        said = [f"{'Our' if self.complete else 'So far, our'} {self.operator} gives the right answers"]
        if self.starved:
            return f"{said[0]}. {UNRELIABLE}. Run it again on a quiet machine."
        said += self._against_the_fastest()
        # Attention is bound by arithmetic, and not by memory.
        if self.floors and (copy := self.floors[0].timing.speedup) and self.operator != "jagged_attention":
            said.append(f"It gets through its data at {1 / copy:.0%} of the speed of simply copying it")
        return ". ".join([*said, *[NOISY] * self.noisy]) + "."

    def _against_the_fastest(self) -> list[str]:
        right = [peer for peer in self.results if peer.status == "match"]
        if not (timed := {peer.name: found for peer in right if (found := self._speedup(peer))}):
            return []
        median, low, high = timed[name := min(timed, key=timed.__getitem__)]
        how = f"{median:.2f}× as fast as" if low > 1 else f"slower, at {median:.2f}× the speed of"
        how = "not measurably faster or slower than" if low <= 1 <= high else how
        where = "CPU" if self.device == "cpu" else self.hardware
        other = f"the fastest other way that was timed, “{name}”"
        return [f"On this {where} it is {how} {other} (95% interval: {low:.2f}–{high:.2f}×)"]

    def as_html(self) -> str:
        return templates().get_template("operators.html.j2").render(report=self)
