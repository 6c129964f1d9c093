"""What a race of one operator found."""

import statistics
from dataclasses import dataclass, field

from workbench.measure.intervals import speedup
from workbench.study.operators.workload import Workload
from workbench.study.verdict import NO_DIFFERENCE, ratio


@dataclass
class Entry:
    """`status` is match, mismatch, unsupported or failed. `error` is the worst row's, relative to the reference."""

    name: str
    status: str = "match"
    note: str = ""
    error: float | None = None
    rounds_ms: list[float] = field(default_factory=list)

    @property
    def ms(self) -> float | None:
        return statistics.median(self.rounds_ms) if self.rounds_ms else None


@dataclass
class OperatorReport:
    """The first entry is ours. `copy` moves `least_bytes` too, half in and half out, between buffers that exist."""

    workload: Workload
    hardware: str
    least_bytes: int  # the real inputs and the output, once each
    tolerance: float
    entries: list[Entry] = field(default_factory=list)
    copy: Entry = field(default_factory=lambda: Entry("copy"))
    floors: list[Entry] = field(default_factory=list)
    complete: bool = False

    def bandwidth(self, entry: Entry) -> float | None:
        """In GB/s. Every entry is credited with the same bytes, so padding counts against it."""
        return entry.ms and self.least_bytes / entry.ms / 1e6

    def lead(self, peer: Entry) -> str:
        """How ours compares with a peer, or nothing while there are too few rounds to tell."""
        median, interval = speedup(peer.rounds_ms, self.entries[0].rounds_ms) if peer.rounds_ms else (None, None)
        if not (median and interval) or peer is self.entries[0]:
            return ""
        return ratio(median, *interval)

    @property
    def verdict(self) -> str:
        ours, name = self.entries[0], self.workload.operator
        if ours.status != "match":
            return f"{name} does not give the reference's answers."
        clauses = [f"{name} matches the reference"]
        where = "on this CPU" if self.workload.device.type == "cpu" else f"on this {self.hardware}"
        if peers := [peer for peer in self.entries[1:] if peer.status == "match" and self.lead(peer)]:
            best = min(peers, key=lambda peer: peer.ms or 0)
            lead = self.lead(best)
            how = f"shows {lead} from" if lead.startswith(NO_DIFFERENCE) else f"runs at {lead} the speed of"
            clauses.append(f"{where} {how} its fastest peer, {best.name}")
        share = ""
        if self.copy.ms and ours.ms and name != "jagged_attention":  # which arithmetic limits, not memory
            share = f" It reaches {self.copy.ms / ours.ms:.0%} of a copy's bandwidth."
        return f"{'' if self.complete else 'So far, '}{', and '.join(clauses)}.{share}"
