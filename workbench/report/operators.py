"""What the Kernel tab found about one jagged operator."""

from dataclasses import dataclass

from workbench.records import Result
from workbench.report.verdict import NO_DIFFERENCE, NOISY, UNRELIABLE, ratio
from workbench.report.views import templates


@dataclass(frozen=True)
class OperatorReport:
    """The first result is ours, and the baseline of the others. The floors are only timed; the first is a copy."""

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
        """How ours compares with a peer, or nothing while there are too few rounds to tell."""
        if not (peer.timing.speedup and peer.timing.speedup_interval) or peer is self.results[0]:
            return ""
        low, high = peer.timing.speedup_interval
        return ratio(1 / peer.timing.speedup, 1 / high, 1 / low)

    @property
    def verdict(self) -> str:
        ours, *peers = self.results
        if ours.status != "match":
            return f"{self.operator} does not give the reference's answers."
        text = f"{'' if self.complete else 'So far, '}{self.operator} matches the reference"
        if self.starved:
            return f"{text}. {UNRELIABLE}."
        if peers := [peer for peer in peers if peer.status == "match" and self.lead(peer)]:
            best = max(peers, key=lambda peer: peer.timing.speedup or 0)
            lead = self.lead(best)
            how = f"shows {lead} from" if lead.startswith(NO_DIFFERENCE) else f"runs at {lead} the speed of"
            where = "CPU" if self.device == "cpu" else self.hardware
            text += f", and on this {where} {how} its fastest peer, {best.name}"
        if self.floors and (copy := self.floors[0].timing.speedup) and self.operator != "jagged_attention":
            text += f". It reaches {1 / copy:.0%} of a copy's bandwidth"  # attention is bound by arithmetic instead
        return f"{text}. {NOISY}." if self.noisy else f"{text}."

    def as_html(self) -> str:
        return templates().get_template("operators.html.j2").render(report=self)
