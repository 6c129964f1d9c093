"""What tells one run from another: its label, and what two runs differ in."""

from contextlib import suppress
from datetime import datetime
from typing import NamedTuple

from workbench.capacity_records import CapacityRun
from workbench.records import Comparison, Sweep
from workbench.report.components import ComponentRun
from workbench.units import counted, limit_text, listed

Run = Comparison | Sweep | CapacityRun | ComponentRun
# The parts of a fingerprint, in words.
_WORK = {
    "model": "model",
    "inputs": "inputs",
    "labels": "labels",
    "max_length": "length limit",
    "generate": "generation settings",
}


class Label(NamedTuple):
    title: str
    details: str


def label(run: Run) -> Label:
    stopped = " (stopped)" * (not run.complete)
    if isinstance(run, ComponentRun):
        details = filter(None, [run.inputs, run.hardware, when(run)])
        return Label(f"{run.TAB}{stopped} · {short_name(run.model)}", " · ".join(details))
    if isinstance(run, CapacityRun):
        inputs = [counted(run.inputs, "input") + f" from {run.source}" * bool(run.source), run.hardware, when(run)]
        return Label(f"Capacity{stopped} · {short_name(run.model)}", " · ".join(inputs))
    if isinstance(run, Sweep):
        done = f"{len(run)} of " * (not run.complete)
        kind, inputs = "Sweep", [done + counted(len(run.planned), "point"), _named("inputs", run.source, run)]
    else:
        kind = f"Best for {run.objective.goal}" if run.objective else "Comparison"
        inputs = [_named(counted(run.inputs.count, "input"), run.inputs.source, run), f"batch {run.inputs.batch_size}"]
        inputs += ["sorted"] * (run.inputs.sorted and run.inputs.padding is not None)
        inputs += [f"budget {run.budget_ms:g} ms"] if run.budget_ms else []
        inputs += [f"quality limit {limit_text(run.objective.max_drop)}"] if run.objective else []
        inputs += [f"{name}={value}" for name, value in (run.generate or {}).items()]
    title = f"{kind}{stopped} · {short_name(run.model)} · "
    details = filter(None, [*inputs, run.dtype, run.hardware, when(run)])
    rivals = [f"against {short_name(model)}" for model in getattr(run, "models", ())[1:]]
    return Label(title + (", ".join(rivals or run.variants) or "the original only"), " · ".join(details))


def short_name(model: str) -> str:
    return model.rstrip("/").rpartition("/")[2]


def when(run: Run) -> str:
    """In this machine's time zone, which is named."""
    with suppress(ValueError, OverflowError):
        return f"{datetime.fromisoformat(run.created).astimezone():%Y-%m-%d %H:%M:%S %Z}"
    return run.created


def _named(inputs: str, source: str, run: Comparison | Sweep) -> str:
    """The start of their digest tells apart two sets of typed texts, or two versions of a file."""
    digest = (run.fingerprint or {}).get("inputs", "")[:4]
    return inputs + f" from {source}" * bool(source) + f" (checksum {digest})" * bool(digest)


def unlike_work(first: Run, second: Run) -> str:
    """A warning, unless both runs surely had the same model and inputs."""
    if isinstance(first, ComponentRun) or isinstance(second, ComponentRun):
        return "A run of a kernel or a tensorizer shares no chart with another, so one follows the other."
    if isinstance(first, CapacityRun) or isinstance(second, CapacityRun):
        return "A run of capacity has a chart of its own, so one follows the other."
    if isinstance(first, Sweep) != isinstance(second, Sweep):
        return "A sweep and a comparison cannot share a chart, so one follows the other."
    a, b = first.fingerprint, second.fingerprint
    if not (a and b):
        if first.model != second.model:
            return "These runs differ in model, so their times do not measure the same work."
        return f"Run {'B' if a else 'A'} was saved with no digest of its inputs, so the two may not be the same work."
    differs = {part: a.get(part) != b.get(part) for part in _WORK}
    if first.dtype != second.dtype:  # the digest of the weights follows their rounding
        differs["model"] = short_name(first.model) != short_name(second.model)
    found = [words for part, words in _WORK.items() if differs[part]]
    return f"These runs differ in {listed(found)}, so they do not measure the same work." if found else ""


def unlike_settings(first: Run, second: Run) -> str:
    """What was changed between two runs, which is what an overlay shows the effect of."""

    def settings(run: Run) -> dict[str, object]:
        found: dict[str, object] = {"hardware": run.hardware}
        found |= {"budget": run.p95_ms} if isinstance(run, CapacityRun) else {}
        found |= {"precision": run.dtype} if isinstance(run, Comparison | Sweep) else {}
        if isinstance(run, Comparison):
            found |= {"batch size": run.inputs.batch_size, "order": "sorted" if run.inputs.sorted else "as given"}
        return found | (run.versions or {})

    a, b = settings(first), settings(second)
    found = [f"{name} {a[name]} → {b[name]}" for name in a if name in b and a[name] != b[name]]
    return f"From A to B: {'; '.join(found)}." if found else ""
