"""What `capacity` found, in words and as the cells of a table."""

from workbench.capacity_records import CapacityRun, Layout
from workbench.report.phrases import NEXT
from workbench.units import counted, duration, number


def layout_name(layout: Layout) -> str:
    if layout.processes > 1:
        return f"{layout.processes} processes of {counted(layout.threads, 'thread')} each"
    return f"one process of {counted(layout.threads, 'thread')}"


def idle_miss(layout: Layout, budget_ms: float) -> str:
    return (
        f"With {layout_name(layout)}, even one request at a time has a p95 of {duration(layout.idle_p95_ms)}, so no "
        f"rate meets the budget of {budget_ms:g} ms."
    )


def headline(run: CapacityRun) -> str:
    budget = f"{run.p95_ms:g} ms"
    if run.requests_per_s:
        where = counted(run.cores, "core") if run.device == "cpu" else "this GPU"
        return f"It answers {number(run.requests_per_s)} requests a second on {where}, 95% of them within {budget}"
    return f"It {'misses' if run.complete else 'is not shown to meet'} the budget of {budget} at any rate of requests"


def findings(run: CapacityRun) -> list[str]:
    said, best = [run.failure] if run.failure else [], run.best
    if not run.complete:
        said.append("The run has not reached its end, so these figures are rough.")
    if run.others_share:
        said.append(f"Other programs took {run.others_share:.0%} of the machine. Run it again on a quiet one.")
    if best and best.requests_per_s:
        said.append(
            f"With {layout_name(best)}, it answers {_rate(run, best)} with a p95 of {run.p95_ms:g} ms. "
            f"They came at random times, and were drawn from {counted(run.inputs, 'input')}."
        )
    for layout in run.layouts:
        if layout.idle_p95_ms > run.p95_ms:
            said.append(idle_miss(layout, run.p95_ms))
        elif not layout.requests_per_s:
            rates = [point.requests_per_s for point in layout.points]
            least = f"even {number(min(rates))} requests a second missed it" if rates else "no rate was tried"
            said.append(f"With {layout_name(layout)}, {least}. One at a time has {duration(layout.idle_p95_ms)}.")
        elif best and layout is not best:
            is_sure = layout.interval[1] < best.interval[0]
            verdict = f"so {layout_name(best)} is better" if is_sure else "which is not surely less"
            said.append(f"With {layout_name(layout)}, it answers {_rate(run, layout)}, {verdict}.")
    if not (best and best.requests_per_s):
        return [*said, f"{NEXT}raise the budget, or try a smaller model or shorter inputs."] if run.complete else said
    if best.first_token_p95_ms is not None:
        said.append(f"At that rate, 95% get their first token within {duration(best.first_token_p95_ms)}.")
    if run.device == "cpu" and run.complete:
        rate = float(f"{10 * best.requests_per_s:.1g}")
        said.append(
            f"{NEXT}work out the cores for your own traffic. For example, {number(rate)} requests a second would take "
            f"about {counted(run.scaled_cores(rate), 'core')} like these, an estimate beyond the {run.cores} measured."
        )
    return said


def table(run: CapacityRun) -> list[list[str]]:
    """The titles, and then a row for each trial."""
    rows = [["Run as", "Requests a second", "Median", "p95", "Budget", "Mean batch", "Requests"]]
    for layout in run.layouts:
        answer = {True: "✓ met", False: "✕ missed"}
        idle = duration(layout.idle_p95_ms), answer[layout.idle_p95_ms <= run.p95_ms]
        rows.append([layout_name(layout), "one at a time", "", *idle, "1", ""])
        for point in sorted(layout.points, key=lambda point: point.requests_per_s):
            times = duration(point.p50_ms), duration(point.p95_ms)
            kept = "✕ overloaded" if point.overloaded else answer[point.p95_ms <= run.p95_ms]
            rows.append(["", number(point.requests_per_s), *times, kept, f"{point.mean_batch:.1f}", f"{point.count:,}"])
    return rows


def context(run: CapacityRun) -> list[str]:
    source = f" from {run.source}" * bool(run.source) + "".join(f", {k}={v}" for k, v in run.options.items())
    return [
        f"{run.model} · {run.hardware}",
        f"Requests came at random times, and were drawn from {counted(run.inputs, 'input')}{source}. Those that waited "
        "were batched. The times leave out any network and web server.",
    ]


def _rate(run: CapacityRun, layout: Layout) -> str:
    low, high = map(number, layout.interval)
    kind = "95% interval" if run.complete else "roughly"
    return f"{number(layout.requests_per_s)} requests a second ({kind} {low}–{high})"
