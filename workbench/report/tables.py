"""The cells of a report's table and of a sweep's, for text and for HTML alike."""

from collections.abc import Callable
from typing import NamedTuple

from workbench import quality_words
from workbench.records import BASELINE, Comparison, Point, Quality, Result, Sweep, title_of
from workbench.report import phrases, sweep_words
from workbench.units import capital, counted, duration, number, percent, size_text

MARKS = {"match": "✓", "close": "≈", "mismatch": "✕", "failed": "✕", "unsupported": "–"}
BUDGET_ANSWERS = {"meets": "✓ meets it", "misses": "✕ misses it", "too few samples": "not sure"}


class Cell(NamedTuple):
    value: str = ""
    detail: str = ""  # in small print, or in brackets
    is_bad: bool = False

    def __str__(self) -> str:
        return f"{self.value} ({self.detail})" if self.value and self.detail else self.value or self.detail


class Row(NamedTuple):
    result: Result
    status: str  # empty for the original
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
        Cell("Speed-up", "if both sort by length"): _bulk,
        Cell("New tokens/s"): lambda r: Cell("" if r.timing.tokens_per_s is None else number(r.timing.tokens_per_s)),
        Cell("First token"): lambda r: Cell(duration(r.timing.first_token_ms)),
        Cell(*quality_words.heading(own) if own else ()): _quality,
        Cell("Folder"): lambda r: Cell(size_text(r.entry.folder_bytes) if r.entry and r.entry.folder_bytes else ""),
    }
    filled = {title: cells for title, cell in columns.items() if any(map(str, cells := list(map(cell, results))))}
    statuses = ["" if r is baseline or r is report.sorted_baseline else status(r) for r in results]
    return list(filled), [Row(r, statuses[i], [cells[i] for cells in filled.values()]) for i, r in enumerate(results)]


def table_key(report: Comparison) -> str:
    p95 = "is the time within which 95 of 100 batches finish."
    if report.budget_ms:
        p95 += " It starts from raw inputs. Under load, requests also queue: a run of capacity measures that."
    own = next((result.quality for result in report if result.quality), None)
    agreement = " Without labels, this table cannot show how often an answer is right." * bool(own and not own.labelled)
    return f"Per batch is the median over the rounds, and each range is a 95% interval. The p95 {p95}{agreement}"


def status(result: Result) -> str:
    return f"{MARKS[result.status]} {result.status}"


def evidence(result: Result) -> str:
    """Why it has its status, and how alike its answers are."""
    measures = [found.text for found in (result.parity.agreement, result.parity.ranking) if found]
    others = result.quality.others if result.quality else ()
    measures += [briefly(other) for other in others if other.labelled or result.name != BASELINE]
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


def _time(result: Result) -> Cell:
    rate = result.timing.throughput
    return Cell(duration(result.timing.latency_ms), f"{number(rate)} inputs/s" if rate else "")


def _ratio(median: float | None, interval: tuple[float, float] | None) -> Cell:
    if median is None or interval is None:
        return Cell("" if median is None else f"about {median:.2f}×")
    value, span = phrases.in_digits(median, *interval)
    return Cell(value, span + f", {phrases.IN_NOISE}" * (interval[0] <= 1 <= interval[1]))


def _bulk(result: Result) -> Cell:
    """Its time stands beside it, to hold against the sorted original's."""
    if not (bulk := result.timing.bulk):
        return Cell()
    ratio = _ratio(bulk.speedup, bulk.interval)
    return Cell(ratio.value, ", ".join(filter(None, (duration(bulk.latency_ms), ratio.detail))))


def _quality(result: Result) -> Cell:
    """Against itself, the original would seem always to be right. So it has a figure only on labels."""
    quality = result.quality
    if not quality or (result.name == BASELINE and not quality.labelled and quality_words.is_perfect(quality)):
        return Cell()
    if not (result.lossy or max(map(abs, quality.interval)) >= 5e-6):
        return Cell(percent(quality.value))
    worst = f", at worst {percent(quality.at_worst)}"
    worst *= quality.count > 1 and quality.drop >= 0
    return Cell(percent(quality.value), quality_words.change(quality.drop) + worst, not quality.is_within)


def _budget(result: Result) -> Cell:
    if not (budget := result.timing.budget):
        return Cell()
    detail = f"{BUDGET_ANSWERS[budget.answer]}; {counted(budget.samples, 'batch')} timed"
    return Cell(duration(budget.p95_ms), detail, budget.answer == "misses")


def briefly(quality: Quality) -> str:
    against = "on your labels" if quality.labelled else "against the original"
    return f"{quality.metric} {against} {percent(quality.value)}"


def sweep_table(curves: Sweep) -> tuple[list[Cell], list[list[Cell]]]:
    names = list(dict.fromkeys(result.name for point in curves for result in point))
    has_tokens = any(point.length for point in curves)
    rows = []
    for point in sorted(curves, key=lambda point: point.shape):
        cells = {result.name: point_cell(result) for result in point}
        padding = "" if point.real_padding is None else f"{point.real_padding:.0%}"
        sizes = [str(point.batch_size), *[str(point.length or ""), padding] * has_tokens]
        rows.append([*map(Cell, sizes), *(cells.get(name, Cell()) for name in names), _winner(point)])
    return [*map(Cell, ["Batch", *["Length", "Padding"] * has_tokens, *map(title_of, names), "Best choice"])], rows


def point_cell(result: Result) -> Cell:
    if result.timing.latency_ms is None:
        return Cell(status(result), result.reason)
    if result.name == BASELINE:
        return Cell(duration(result.timing.latency_ms))
    speed = Cell("fell back") if result.detoured else _ratio(result.timing.speedup, result.timing.speedup_interval)
    parity = MARKS[result.status] if result.status == "match" else status(result)
    return Cell(f"{duration(result.timing.latency_ms)} {parity}", ", ".join(filter(None, speed[:2])))


def _winner(point: Point) -> Cell:
    if point.starved:
        return Cell("⚠ unreliable", phrases.STARVED)
    return Cell(title_of(point.winner or ""), "; ".join(["⚠ noisy"] * point.noisy + sweep_words.passed_over(point)))
