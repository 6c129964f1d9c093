"""A report as text for a terminal, and as HTML for a notebook. Whatever a user wrote stays text."""

import difflib
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from workbench.study import verdict
from workbench.study.palette import colour
from workbench.units import duration, number, size_text

if TYPE_CHECKING:
    from workbench.study.curves import Curves
    from workbench.study.report import Report, Result

MARKS = {"match": "✓", "close": "≈", "mismatch": "✕", "failed": "✕", "unsupported": "–"}
SHOWN_CHANGES = 5
Table = tuple[list[str], list[tuple["Result", list[str]]]]  # titles, and each result with its cells


def as_text(report: "Report") -> str:
    lines = [report.verdict, "", *context(report)]
    for titles, rows in tables(report):
        lines += [
            "",
            *_aligned([["Variant", *titles], *([result.name, *cells] for result, cells in rows if any(cells))]),
        ]
    lines += ["", *(f"{result.name}: {details(result)}" for result in report.results[1:])]
    for result in report:
        changed = result.parity.changed[:SHOWN_CHANGES]
        lines += [f"{result.name} changes input {c.row + 1} from {c.expected!r} to {c.actual!r}." for c in changed]
    lines += [f"Time in {result.name}: {operators(result)}." for result in report if result.operators]
    lines += [f"Note: {note}" for note in report.notes]
    return "\n".join(lines).rstrip()


def sweep_as_text(curves: "Curves") -> str:
    return "\n".join([curves.verdict, "", *_aligned(sweep_table(curves)), *(f"Note: {note}" for note in curves.notes)])


def as_html(report: "Report") -> str:
    return str(html().report(report))


def templates() -> Any:
    import jinja2

    return jinja2.Environment(loader=jinja2.PackageLoader("workbench.study", "."), autoescape=True)


@functools.cache
def html() -> Any:
    """The macros of views.html.j2."""
    environment = templates()
    environment.globals |= {f.__name__: f for f in (context, details, marked_words, sweep_table, tables)}
    return environment.get_template("views.html.j2").make_module({"colour": colour})


def timed_rows(report: "Report") -> list["Result"]:
    baseline, *variants = report.results
    return [baseline, *([report.sorted_baseline] if report.sorted_baseline else []), *variants]


def tables(report: "Report") -> tuple[Table, Table]:
    """The findings, and the figures beside them. A column that has nothing is left out."""
    rows, baseline = timed_rows(report), report.results[0]

    def table(columns: dict[str, Callable[["Result"], str]]) -> Table:
        cells = {title: found for title, cell in columns.items() if any(found := list(map(cell, rows)))}
        return list(cells), [(result, [column[i] for column in cells.values()]) for i, result in enumerate(rows)]

    findings: dict[str, Callable[[Result], str]] = {
        "Parity": lambda r: "" if r is baseline or r is report.sorted_baseline else f"{MARKS[r.status]} {r.status}",
        "Per batch": lambda r: duration(r.latency_ms) + (f" (device {duration(r.device_ms)})" if r.device_ms else ""),
        "Speed-up": lambda r: "" if r is baseline else verdict.speed(r),
        baseline.score.measure.capitalize() if baseline.score else "": verdict.score,
        f"Budget of {report.budget_ms or 0:g} ms": _budget,
    }
    figures: dict[str, Callable[[Result], str]] = {
        "p50": lambda r: duration(r.p50_ms),
        "p95": lambda r: duration(r.p95_ms),
        "Inputs/s": lambda r: "" if r.throughput is None else number(r.throughput),
        "Peak memory": lambda r: size_text(r.peak_bytes) if r.peak_bytes else "",
        "Conversion": lambda r: duration(r.conversion_s and r.conversion_s * 1e3),
        "First call": lambda r: duration(r.first_call_ms),
        "File": lambda r: size_text(r.file.size_bytes) if r.file else "",
    }
    return table(findings), table(figures)


def sweep_table(curves: "Curves") -> list[list[str]]:
    """With its titles as the first row."""
    names = list(dict.fromkeys(result.name for point in curves for result in point))
    rows = [["Batch size", "Length", "Padding", *names, "Fastest"]]
    for point in sorted(curves, key=lambda point: point.shape):
        cells = {result.name: point_cell(result) for result in point}
        padding = "" if point.real_padding is None else f"{point.real_padding:.0%}"
        rows.append(
            [
                str(point.batch_size),
                str(point.length or ""),
                padding,
                *(cells.get(n, "") for n in names),
                point.winner or "",
            ]
        )
    return rows


def point_cell(result: "Result") -> str:
    if result.latency_ms is None:
        return f"{MARKS[result.status]} {result.reason}"
    if result.name == "baseline":
        return duration(result.latency_ms)
    speed = f"{result.speedup:.2f}×" if verdict.direction(result) else "level"
    parity = MARKS[result.status] if result.status == "match" else f"{MARKS[result.status]} {result.status}"
    return f"{duration(result.latency_ms)} · {speed} {parity}"


def operators(result: "Result") -> str:
    return ", ".join(f"{operator.name} {operator.share:.0%}" for operator in result.operators[:4])


def details(result: "Result") -> str:
    measures = [found.text for found in (result.parity.agreement, result.parity.ranking) if found]
    agreed = [f"{text[0].upper()}{text[1:]}." for text in measures if text[1:] not in result.reason]
    return " ".join(part for part in (result.reason, *agreed, result.ran) if part)


def context(report: "Report") -> list[str]:
    inputs = report.inputs
    padding = "" if inputs.padding is None else f", {inputs.padding:.0%} padding"
    settings = "".join(f", {name}={value}" for name, value in (report.generate or {}).items())
    source = (f" of {inputs.given:,}" if inputs.given else "") + (f" from {inputs.source}" if inputs.source else "")
    rounds = len(report.results[0].rounds_ms)
    return [
        f"{report.model} · {report.task} · {report.dtype}{settings}",
        f"{_count(inputs.count, 'input')}{source}, in {_count(inputs.batches, 'batch')}{padding}",
        f"{'CPU' if report.device == 'cpu' else 'GPU'} times, {_count(rounds, 'round')} · {report.hardware}",
    ]


def marked_words(text: str, other: str) -> list[tuple[str, bool]]:
    """The text in runs of words, each with whether the other text lacks it."""
    words = text.split(" ")
    edits = difflib.SequenceMatcher(None, words, other.split(" "), autojunk=False).get_opcodes()
    return [(" ".join(words[start:end]), kind != "equal") for kind, start, end, _, _ in edits if end > start]


def _budget(result: "Result") -> str:
    budget = result.budget
    if budget is None or budget.p95_ms is None:
        return budget.answer if budget else ""
    return f"{budget.answer} (p95 {duration(budget.p95_ms)}, n={budget.samples})"


def _aligned(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 'es' if noun.endswith('ch') else 's'}"
