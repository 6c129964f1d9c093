"""The cells of a report's table and of a sweep's, for text and for HTML alike."""

from collections.abc import Callable
from typing import NamedTuple

from workbench.records import BASELINE, Comparison, Point, Result, Sweep
from workbench.report import verdict
from workbench.units import counted, duration, number, percent, points, size_text

MARKS = {"match": "✓", "close": "≈", "mismatch": "✕", "failed": "✕", "unsupported": "–"}


class Cell(NamedTuple):
    value: str = ""
    detail: str = ""  # in small print, or in brackets

    def __str__(self) -> str:
        return f"{self.value} ({self.detail})" if self.value and self.detail else self.value or self.detail


class Row(NamedTuple):
    result: Result
    status: str  # empty for the untouched model
    cells: list[Cell]


def timed_rows(report: Comparison) -> list[Result]:
    baseline, *variants = report.results
    return [baseline, *([report.sorted_baseline] if report.sorted_baseline else []), *variants]


def table(report: Comparison) -> tuple[list[Cell], list[Row]]:
    """Titles and rows. A column that has nothing is left out."""
    results, baseline = timed_rows(report), report.results[0]
    own = next((result.quality for result in report if result.quality), None)
    p95 = Cell("p95", f"budget {report.budget_ms:g} ms") if report.budget_ms else Cell("p95")
    columns: dict[Cell, Callable[[Result], Cell]] = {
        Cell("Per batch", f"of {report.inputs.batch_size}, from raw inputs" * bool(report.models)): _time,
        Cell("On the GPU"): lambda r: Cell(duration(r.timing.device_ms)),
        p95: _budget if report.budget_ms else lambda r: Cell(duration(r.timing.p95_ms)),
        Cell("Speed-up"): lambda r: Cell() if r is baseline else _ratio(r.timing.speedup, r.timing.speedup_interval),
        Cell("Sorted", "for bulk"): _bulk,
        Cell("New tokens/s"): lambda r: Cell("" if r.timing.tokens_per_s is None else number(r.timing.tokens_per_s)),
        Cell("First token"): lambda r: Cell(duration(r.timing.first_token_ms)),
        Cell("Quality", own.metric if own else ""): _quality,
        Cell("Folder"): lambda r: Cell(size_text(r.entry.folder_bytes) if r.entry and r.entry.folder_bytes else ""),
    }
    filled = {title: cells for title, cell in columns.items() if any(map(str, cells := list(map(cell, results))))}
    statuses = ["" if r is baseline or r is report.sorted_baseline else status(r) for r in results]
    return list(filled), [Row(r, statuses[i], [cells[i] for cells in filled.values()]) for i, r in enumerate(results)]


def table_key(report: Comparison) -> str:
    p95 = "of single calls, on batches of every length. Ranges are 95% intervals."
    if report.budget_ms:
        p95 = "the budget's: the inputs as often as they come, from raw inputs, so with tokenizing."
        p95 += " It is for one request at a time, with no queue. wb.capacity measures it under load."
    return f"Per batch is the median of the rounds. The p95 is {p95}"


def status(result: Result) -> str:
    return f"{MARKS[result.status]} {result.status}"


def evidence(result: Result) -> str:
    """Why it has its status, and how alike its answers are."""
    measures = [found.text for found in (result.parity.agreement, result.parity.ranking) if found]
    others = result.quality.others if result.quality else ()
    measures += [f"{found.metric} {percent(found.value)}" for found in others]
    agreed = [f"{capital(text)}." for text in measures if text[1:] not in result.reason]
    return " ".join(filter(None, (result.reason, *agreed, *result.parity.skipped)))


def costs(result: Result) -> str:
    """What is paid once, and what it holds."""
    parts = {
        "conversion": duration(result.costs.conversion_s and result.costs.conversion_s * 1e3),
        "first call": duration(result.costs.first_call_ms),
        "one call's memory beyond the weights": result.costs.peak_bytes and size_text(result.costs.peak_bytes),
        "file": result.costs.file and size_text(result.costs.file.size_bytes),
    }
    said = [", ".join(f"{name} {value}" for name, value in parts.items() if value)]
    if found := result.generated:
        flaws = [f"{count:,} {what}" for what, count in (("empty", found.empty), ("cut off", found.cut_off)) if count]
        said += [", ".join([f"{found.new_tokens:,} new tokens in {counted(found.sequences, 'sequence')}", *flaws])]
    return " ".join(f"{capital(sentence)}." for sentence in said if sentence)


def capital(text: str) -> str:
    """Names such as chrF and nDCG keep their case."""
    return text[0].upper() + text[1:] if text.split()[0].islower() else text


def _time(result: Result) -> Cell:
    rate = result.timing.throughput
    return Cell(duration(result.timing.latency_ms), f"{number(rate)} inputs/s" if rate else "")


def _ratio(median: float | None, interval: tuple[float, float] | None) -> Cell:
    if median is None or interval is None:
        return Cell("" if median is None else f"about {median:.2f}×")
    low, high = interval
    digits = 2 if low < 10 else 1
    doubt = f", {verdict.IN_NOISE}" if low <= 1 <= high else ""
    return Cell(f"{median:.{digits}f}×", f"{low:.{digits}f}–{high:.{digits}f}×{doubt}")


def _bulk(result: Result) -> Cell:
    """Its time stands beside it, to hold against the sorted baseline's."""
    if not (bulk := result.timing.bulk):
        return Cell()
    ratio = _ratio(bulk.speedup, bulk.interval)
    return Cell(ratio.value, ", ".join(filter(None, (duration(bulk.latency_ms), ratio.detail))))


def _quality(result: Result) -> Cell:
    if not (quality := result.quality):
        return Cell()
    if max(map(abs, quality.interval)) < 5e-6:  # it would read as zeros
        return Cell(percent(quality.value))
    low, high = map(points, quality.interval)
    interval = f", {low} to {high}" * (quality.count > 1)
    return Cell(percent(quality.value), f"loss {points(quality.drop)}{interval}")


def _budget(result: Result) -> Cell:
    if not (budget := result.timing.budget):
        return Cell()
    return Cell(duration(budget.p95_ms), budget.answer + f", n={budget.samples}" * bool(budget.samples))


def sweep_table(curves: Sweep) -> tuple[list[Cell], list[list[Cell]]]:
    names = list(dict.fromkeys(result.name for point in curves for result in point))
    has_tokens = any(point.length for point in curves)
    rows = []
    for point in sorted(curves, key=lambda point: point.shape):
        cells = {result.name: point_cell(result) for result in point}
        padding = "" if point.real_padding is None else f"{point.real_padding:.0%}"
        sizes = [str(point.batch_size), *[str(point.length or ""), padding] * has_tokens]
        rows.append([*map(Cell, sizes), *(cells.get(name, Cell()) for name in names), _winner(point)])
    return [*map(Cell, ["Batch", *["Length", "Padding"] * has_tokens, *names, "Best choice"])], rows


def point_cell(result: Result) -> Cell:
    if result.timing.latency_ms is None:
        return Cell(status(result), result.reason)
    if result.name == BASELINE:
        return Cell(duration(result.timing.latency_ms))
    speed = Cell("fell back") if result.detoured else _ratio(result.timing.speedup, result.timing.speedup_interval)
    parity = MARKS[result.status] if result.status == "match" else status(result)
    return Cell(f"{duration(result.timing.latency_ms)} {parity}", ", ".join(filter(None, speed)))


def _winner(point: Point) -> Cell:
    if point.starved:
        return Cell("⚠ unreliable", "other processes starved its threads")
    return Cell(point.winner or "", "; ".join(["⚠ noisy"] * point.noisy + verdict.passed_over(point)))
