"""A report as text for a terminal, and as HTML for a notebook. Whatever a user wrote stays text."""

import functools
import zlib
from collections.abc import Sequence
from importlib import resources
from typing import Any

from workbench.capacity_records import CapacityRun
from workbench.records import BASELINE, SORTED_BASELINE, Comparison, Sweep
from workbench.report import capacity_words, glossary, identity, marking, phrases, tables, verdict
from workbench.report.components import ComponentRun
from workbench.report.headline import headline
from workbench.units import clock, counted, duration
from workbench.variants import VARIANTS

SHOWN_CHANGES = 5
_LOOKS = {BASELINE: ("#8c939d", "circle"), SORTED_BASELINE: ("#b9bec6", "circle-open")}
_LOOKS |= {name: (spec.colour, spec.marker) for name, spec in VARIANTS.items()}
_OTHERS = (("#aa4499", "pentagon"), ("#999933", "cross"), ("#a6761d", "hourglass"), ("#44aabb", "bowtie"))


def as_text(report: identity.Run) -> str:
    if isinstance(report, ComponentRun):
        return "\n".join([*identity.label(report), *(f"Note: {note}" for note in report.notes)])
    if isinstance(report, CapacityRun):
        return "\n".join([*capacity_words.context(report), "", *_aligned(capacity_words.table(report))])
    if isinstance(report, Sweep):
        return sweep_as_text(report)
    titles, rows = tables.table(report)
    cells = [["Variant", "Answers", *titles], *([row.result.title, row.status, *row.cells] for row in rows)]
    lines = [*context(report), "", *_aligned(cells), "", tables.table_key(report), ""]
    lines += [" ".join(filter(None, (f"{r.title}:", tables.evidence(r), r.ran, tables.costs(r)))) for r in report]
    for result in report:
        changed = result.parity.changed[:SHOWN_CHANGES]
        lines += [f"{result.title} changes input {c.row + 1} from {c.expected!r} to {c.actual!r}." for c in changed]
    for result in report:
        if shares := [f"{operator.name} {operator.share:.0%}" for operator in result.costs.operators[:4]]:
            lines.append(f"Time in {result.title}: {', '.join(shares)}.")
    lines += [f"Note: {note}" for note in report.notes]
    return "\n".join(lines).rstrip()


def sweep_as_text(curves: Sweep) -> str:
    titles, rows = tables.sweep_table(curves)
    notes = (f"Note: {note}" for note in sweep_notes(curves))
    return "\n".join([*_aligned([titles, *rows]), *notes])


@functools.cache
def templates() -> Any:
    import jinja2

    environment = jinja2.Environment(loader=jinja2.PackageLoader("workbench.report", "."), autoescape=True)
    helpers: list[Any] = [clock, colour, context, duration, headline, html, sweep_notes, verdict.findings]
    helpers += [tables.costs, tables.evidence, tables.sweep_table, tables.table, tables.table_key]
    helpers += [glossary.explained, identity.label, identity.unlike_settings, identity.unlike_work]
    helpers += [marking.marked_entities, marking.marked_words, marking.time_lines]
    environment.globals |= {helper.__name__: helper for helper in helpers} | {"marks": tables.MARKS}
    environment.globals |= {"capacity_words": capacity_words, "NEXT": phrases.NEXT, "set": set}
    return environment


def html(name: str = "views") -> Any:
    """The macros of a template."""
    return templates().get_template(f"{name}.html.j2").module


def style() -> str:
    return asset("results.css")


def asset(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


def sweep_notes(curves: Sweep) -> list[str]:
    """What each variant ran, the sweep's own notes, and those of its points."""
    ran = dict.fromkeys(f"{r.name}: {r.ran}" for point in curves for r in point.results[1:] if r.ran)
    return [*ran, *curves.notes, *(f"At {shape_name(p.shape)}: {note}" for p in curves for note in p.notes)]


def shape_name(shape: tuple[Any, ...]) -> str:
    return ", ".join(axis_value(axis, value) for axis, value in enumerate(shape) if value is not None)


def axis_value(axis: int, value: Any) -> str:
    return f"{100 * value:.3g}% padding" if axis == 2 else f"length {value}" if axis else f"batch {value}"


def context(report: Comparison) -> list[str]:
    inputs = report.inputs
    padding = "" if inputs.padding is None else f", {inputs.padding:.0%} padding"
    padding = " sorted by length" * (inputs.sorted and inputs.padding is not None) + padding
    settings = "".join(f", {name}={value}" for name, value in (report.generate or {}).items())
    source = (f" of {inputs.given:,}" if inputs.given else "") + (f" from {inputs.source}" if inputs.source else "")
    rounds = len(report.results[0].timing.rounds_ms)
    return [
        f"{', '.join(report.models) or report.model} · {report.task} · {report.dtype}{settings}",
        f"{counted(inputs.count, 'input')}{source}, in {counted(inputs.batches, 'batch')}{padding}",
        f"{'CPU' if report.device == 'cpu' else 'GPU'} times, {counted(rounds, 'round')} · {report.hardware}",
    ]


def _aligned(cells: Sequence[Sequence[object]]) -> list[str]:
    rows = [list(map(str, row)) for row in cells]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def colour(name: str) -> str:
    return _look(name)[0]


def symbol(name: str) -> str:
    return _look(name)[1]


def _look(name: str) -> tuple[str, str]:
    own = _LOOKS.get(name) or _LOOKS.get(name.partition(" ")[2])  # among several models, the model's name comes first
    return own or _OTHERS[zlib.crc32(name.encode(errors="replace")) % len(_OTHERS)]
