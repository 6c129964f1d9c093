"""A report as text for a terminal, and as HTML for a notebook. Whatever a user wrote stays text."""

import difflib
import functools
from typing import TYPE_CHECKING, Any

from workbench.study import verdict

if TYPE_CHECKING:
    from workbench.study.report import Report, Result

MARKS = {"match": "✓", "close": "≈", "mismatch": "✕", "failed": "✕", "unsupported": "–"}


def as_text(report: "Report") -> str:
    table = [("variant", "status", "per batch", "speed-up", "conversion", "first call")]
    table += [(result.name, *cells(report, result)) for result in timed_rows(report)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = [report.verdict, "", *context(report), ""]
    lines += ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
    lines += ["", *(f"{result.name}: {details(result)}" for result in report.results[1:])]
    lines += [f"Note: {note}" for note in report.notes]
    return "\n".join(lines).rstrip()


def as_html(report: "Report") -> str:
    return str(html().report(report))


@functools.cache
def html() -> Any:
    """The macros of views.html.j2."""
    import jinja2

    environment = jinja2.Environment(loader=jinja2.PackageLoader("workbench.study", "."), autoescape=True)
    environment.globals |= {f.__name__: f for f in (cells, context, details, marked_words, timed_rows)}
    return environment.get_template("views.html.j2").make_module({"marks": MARKS})


def timed_rows(report: "Report") -> list["Result"]:
    baseline, *variants = report.results
    return [baseline, *([report.sorted_baseline] if report.sorted_baseline else []), *variants]


def cells(report: "Report", result: "Result") -> tuple[str, str, str, str, str]:
    """Its status, latency, speed-up, conversion time and first call."""
    is_baseline = result is report.results[0]
    device = "" if result.device_ms is None else f" (device {duration(result.device_ms)})"
    return (
        "" if is_baseline or result is report.sorted_baseline else result.status,
        duration(result.latency_ms) + device,
        "" if is_baseline else verdict.speed(result),
        duration(result.conversion_s and result.conversion_s * 1e3),
        duration(result.first_call_ms),
    )


def details(result: "Result") -> str:
    measures = [found.text for found in (result.parity.agreement, result.parity.ranking) if found]
    agreed = [f"{text[0].upper()}{text[1:]}." for text in measures if text[1:] not in result.reason]
    return " ".join(part for part in (result.reason, *agreed, result.ran) if part)


def context(report: "Report") -> list[str]:
    inputs = report.inputs
    padding = "" if inputs.padding is None else f", {inputs.padding:.0%} padding"
    settings = "".join(f", {name}={value}" for name, value in (report.generate or {}).items())
    source = f" from {inputs.source}" if inputs.source else ""
    rounds = len(report.results[0].rounds_ms)
    return [
        f"{report.model} · {report.task} · {report.dtype}{settings}",
        f"{_count(inputs.count, 'input')}{source}, in {_count(inputs.batches, 'batch')}{padding}",
        f"{'CPU' if report.device == 'cpu' else 'GPU'} times, {_count(rounds, 'round')} · {report.hardware}",
    ]


def duration(ms: float | None) -> str:
    if ms is None:
        return ""
    return f"{ms / 1e3:.2f} s" if ms >= 999.5 else f"{ms:.3g} ms"


def marked_words(text: str, other: str) -> list[tuple[str, bool]]:
    """The text in runs of words, each with whether the other text lacks it."""
    words = text.split(" ")
    edits = difflib.SequenceMatcher(None, words, other.split(" "), autojunk=False).get_opcodes()
    return [(" ".join(words[start:end]), kind != "equal") for kind, start, end, _, _ in edits if end > start]


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 'es' if noun.endswith('ch') else 's'}"
