"""A report as text for a terminal, and as HTML for a notebook. Whatever a user wrote stays text."""

import difflib
import functools
import zlib
from collections.abc import Callable
from typing import Any

from workbench.report import verdict
from workbench.report.data import Comparison, Point, Result, Sweep
from workbench.units import duration, number, size_text

MARKS = {"match": "✓", "close": "≈", "mismatch": "✕", "failed": "✕", "unsupported": "–"}
SHOWN_CHANGES = 5
Table = tuple[list[str], list[tuple[Result, list[str]]]]  # titles, and each result with its cells
# Each variant's one colour and marker. Colour-blind readers can tell the colours apart.
_OWN = {
    "baseline": ("#8c939d", "circle"),
    "sorted baseline": ("#b9bec6", "circle-open"),
    "bettertransformer": ("#0072b2", "square"),
    "jagged": ("#009e73", "diamond"),
    "onnx": ("#e69f00", "triangle-up"),
    "onnx:fp32": ("#b8860b", "triangle-left"),
    "onnx:fp16": ("#ddcc77", "triangle-right"),
    "onnx:int8": ("#d55e00", "triangle-down"),
    "compile": ("#56b4e9", "hexagon"),
}
_OTHERS = (("#cc79a7", "star"), ("#aa4499", "pentagon"), ("#999933", "cross"), ("#8877dd", "hourglass"))


def as_text(report: Comparison) -> str:
    lines = [verdict.of_report(report), "", *context(report)]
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


def sweep_as_text(curves: Sweep) -> str:
    return "\n".join(
        [
            verdict.of_sweep(curves),
            "",
            *_aligned(sweep_table(curves)),
            *(f"Note: {note}" for note in sweep_notes(curves)),
        ]
    )


@functools.cache
def templates() -> Any:
    import jinja2

    environment = jinja2.Environment(loader=jinja2.PackageLoader("workbench.report", "."), autoescape=True)
    helpers: tuple[Any, ...] = colour, context, details, duration, marked_words, sweep_notes, sweep_table, tables
    environment.globals |= {helper.__name__: helper for helper in helpers} | {
        "verdict": verdict.of_report,
        "marks": MARKS,
    }
    return environment


def html(name: str = "views") -> Any:
    """The macros of a template."""
    return templates().get_template(f"{name}.html.j2").module


def timed_rows(report: Comparison) -> list[Result]:
    baseline, *variants = report.results
    return [baseline, *([report.sorted_baseline] if report.sorted_baseline else []), *variants]


def tables(report: Comparison) -> tuple[Table, Table]:
    """The findings, and the figures beside them. A column that has nothing is left out."""
    rows, baseline = timed_rows(report), report.results[0]
    own, score = baseline.quality, baseline.score

    def table(columns: dict[str, Callable[[Result], str]]) -> Table:
        cells = {title: found for title, cell in columns.items() if any(found := list(map(cell, rows)))}
        return list(cells), [(result, [column[i] for column in cells.values()]) for i, result in enumerate(rows)]

    findings: dict[str, Callable[[Result], str]] = {
        "Parity": lambda r: "" if r is baseline or r is report.sorted_baseline else f"{MARKS[r.status]} {r.status}",
        "Per batch": lambda r: duration(r.latency_ms) + (f" (device {duration(r.device_ms)})" if r.device_ms else ""),
        "Speed-up": lambda r: "" if r is baseline else verdict.speed(r),
        "Sorted, for bulk": lambda r: (
            verdict.ratio(r.bulk.speedup, *r.bulk.interval) if r.bulk and r.bulk.interval else ""
        ),
        _capital(own.metric) if own else "Quality": _quality,
        **({_capital(score.measure): verdict.score} if score and not (own and own.value == score.value) else {}),
        f"Budget of {report.budget_ms or 0:g} ms": _budget,
    }
    figures: dict[str, Callable[[Result], str]] = {
        "p50": lambda r: duration(r.p50_ms),
        "p95": lambda r: duration(r.p95_ms),
        "Inputs/s": lambda r: "" if r.throughput is None else number(r.throughput),
        "New tokens": _new_tokens,
        "New tokens/s": lambda r: "" if r.tokens_per_s is None else number(r.tokens_per_s),
        "First token": lambda r: duration(r.first_token_ms),
        "Peak memory": lambda r: size_text(r.peak_bytes) if r.peak_bytes else "",
        "Conversion": lambda r: duration(r.conversion_s and r.conversion_s * 1e3),
        "First call": lambda r: duration(r.first_call_ms),
        "File": lambda r: size_text(r.file.size_bytes) if r.file else "",
    }
    return table(findings), table(figures)


def sweep_table(curves: Sweep) -> list[list[str]]:
    """With its titles as the first row."""
    names = list(dict.fromkeys(result.name for point in curves for result in point))
    rows = [["Batch size", "Length", "Padding", *names, "Fastest"]]
    for point in sorted(curves, key=lambda point: point.shape):
        cells = {result.name: point_cell(result) for result in point}
        padding = "" if point.real_padding is None else f"{point.real_padding:.0%}"
        sizes = str(point.batch_size), str(point.length or ""), padding
        rows.append([*sizes, *(cells.get(name, "") for name in names), winner_cell(point)])
    return rows


def sweep_notes(curves: Sweep) -> list[str]:
    """What each variant ran, the sweep's own notes, and those of its points."""
    ran = dict.fromkeys(f"{r.name}: {r.ran}" for point in curves for r in point.results[1:] if r.ran)
    return [*ran, *curves.notes, *(f"At {shape_name(p.shape)}: {note}" for p in curves for note in p.notes)]


def shape_name(shape: tuple[Any, ...]) -> str:
    return ", ".join(axis_value(axis, value) for axis, value in enumerate(shape) if value is not None)


def axis_value(axis: int, value: Any) -> str:
    return f"{value:.0%} padding" if axis == 2 else f"length {value}" if axis else f"batch {value}"


def winner_cell(point: Point) -> str:
    return "⚠ unreliable" if point.starved else (point.winner or "") + " ⚠ noisy" * point.noisy


def point_cell(result: Result) -> str:
    if result.latency_ms is None:
        return f"{MARKS[result.status]} {result.reason}"
    if result.name == "baseline":
        return duration(result.latency_ms)
    speed = "fell back" if result.detoured else verdict.speed(result).replace(verdict.NO_DIFFERENCE, "level")
    parity = MARKS[result.status] if result.status == "match" else f"{MARKS[result.status]} {result.status}"
    return f"{duration(result.latency_ms)} · {speed} {parity}"


def operators(result: Result) -> str:
    return ", ".join(f"{operator.name} {operator.share:.0%}" for operator in result.operators[:4])


def details(result: Result) -> str:
    measures = [found.text for found in (result.parity.agreement, result.parity.ranking) if found]
    others = result.quality.others if result.quality else ()
    measures += [f"{found.metric} {verdict.percent(found.value)}" for found in others]
    agreed = [f"{_capital(text)}." for text in measures if text[1:] not in result.reason]
    return " ".join(part for part in (result.reason, *agreed, result.ran) if part)


def context(report: Comparison) -> list[str]:
    inputs = report.inputs
    padding = "" if inputs.padding is None else f", {inputs.padding:.0%} padding"
    padding = " sorted by length" * inputs.sorted + padding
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


def _quality(result: Result) -> str:
    if not (quality := result.quality):
        return ""
    if quality.interval == (0, 0):
        return verdict.percent(quality.value)
    low, high = map(verdict.points, quality.interval)
    return f"{verdict.percent(quality.value)} (loss {verdict.points(quality.drop)}, {low} to {high})"


def _new_tokens(result: Result) -> str:
    if not (found := result.generated):
        return ""
    flaws = [f"{count:,} {what}" for what, count in (("empty", found.empty), ("cut off", found.cut_off)) if count]
    return ", ".join([f"{found.new_tokens:,} in {_count(found.sequences, 'sequence')}", *flaws])


def _capital(text: str) -> str:
    """Names such as chrF and nDCG keep their case."""
    return text[0].upper() + text[1:] if text.split()[0].islower() else text


def _budget(result: Result) -> str:
    budget = result.budget
    if budget is None or budget.p95_ms is None:
        return budget.answer if budget else ""
    return f"{budget.answer} (p95 {duration(budget.p95_ms)}, n={budget.samples})"


def _aligned(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 'es' if noun.endswith('ch') else 's'}"


def colour(name: str) -> str:
    return _look(name)[0]


def symbol(name: str) -> str:
    return _look(name)[1]


def _look(name: str) -> tuple[str, str]:
    return _OWN.get(name) or _OTHERS[zlib.crc32(name.encode(errors="replace")) % len(_OTHERS)]
