"""A comparison's findings in words: what won and by how much, what that costs, what to do next, and then the rest."""

import math
from collections.abc import Sequence

from workbench import quality_words
from workbench.capacity_records import CapacityRun
from workbench.records import BASELINE, BUILT_IN_SAMPLE, Comparison, Objective, Result, Sweep, direction, title_of
from workbench.report import budget_words, capacity_words, phrases, sweep_words
from workbench.report.components import ComponentRun
from workbench.report.phrases import NEXT, as_fast, as_sentence, called, clause, is_lower, unproved
from workbench.units import counted, duration, limit_text, percent

LITTLE_PADDING = 0.2
MOSTLY_MATMULS = 0.6
_ON_YOUR_OWN = "run it on your own inputs, which decide both speed and quality"


def findings(run: Comparison | Sweep | CapacityRun | ComponentRun) -> list[str]:
    """The verdict, in items of a sentence or a few."""
    if isinstance(run, Comparison):
        items = _of_report(run)
    elif isinstance(run, ComponentRun):
        items = run.summary()[1]
    else:
        items = sweep_words.findings(run) if isinstance(run, Sweep) else capacity_words.findings(run)
    return [as_sentence(item) for item in items if item]


def _of_report(report: Comparison) -> list[str]:
    objective, is_over = report.objective, report.complete or report.stopped
    lead, rest = _of_choice(report, objective) if objective and is_over else _of_comparison(report)
    if not lead:
        lead, rest = rest[:1], rest[1:]
    if not (report.complete or (objective and is_over)):
        lead[0] = f"So far: {as_sentence(lead[0])}"
    budget, warnings = budget_words.findings(report), phrases.at_chance(report.chance) + _caveats(report)
    lead = budget + lead if budget_words.missed(report) and not report.starved else lead + budget
    noise = [f"{phrases.NOISY}, so its times are less sure"] * (report.noisy and not report.starved)
    return [*lead, *warnings, _next_step(report) if is_over else "", *rest, *noise]


def _of_comparison(report: Comparison) -> tuple[list[str], list[str]]:
    """What stands before the next step, and what after it."""
    variants, best = report.results[1:], report.winner
    kept = [result for result in variants if result.kept_parity]
    timed = [result for result in kept if direction(result) is not None and _could_win(report, result)]
    lead, rest = list[str](), list[str]()
    if report.starved:
        lead = [phrases.UNRELIABLE, *_passed(report, kept)]
    elif best:
        lead, rest = [_speed(report, best), _cost(report, best)], _about_the_winner(report, best)
    elif timed:
        level, slower = ([result for result in timed if direction(result) == way] for way in (0, -1))
        clauses = clause(level, "makes", "make", phrases.NO_DIFFERENCE)
        clauses += clause(slower, "is", "are", "slower than the original")
        lead = [f"Nothing measurably helps {_where(report)}: {'; '.join(clauses)}", *_why(report, level)]
    elif kept and not any(result.is_unproved for result in kept):
        lead = [*_passed(report, kept), "There are too few timing rounds to tell the speed"]

    rest += clause([r for r in kept if not report.allows(r)], "is", "are", "lossy, and no loss is allowed")
    rest += unproved(filter(report.allows, kept)) + _unsure_gains(report) + _fallbacks(kept)
    wrong = [result for result in variants if result.status == "mismatch"]
    costly = [result for result in wrong if result.quality and not result.quality.is_within]
    unsure = ", though the inputs are too few to be sure" * any(r.quality and r.quality.needed for r in costly)
    rest += clause(costly, "loses", "lose", f"more than the quality limit allows{unsure}")
    rest += clause([r for r in wrong if r not in costly], "does", "do", "not give the original's answers")
    rest += clause([r for r in variants if r.status == "failed"], "failed", "failed")
    if not (lead or rest):
        lead = clause(variants, "does", "do", "not support this model") or ["Only the original ran"]
    return lead, rest


def _of_choice(report: Comparison, objective: Objective) -> tuple[list[str], list[str]]:
    """What `optimize` took, and then the lossy variant that would have been faster still."""
    if report.stopped or report.starved:
        return [f"{'The run was stopped early' if report.stopped else phrases.UNRELIABLE}. The original stays"], []
    kind = "that is shown to be within the quality limit" if objective.max_drop else "lossless"
    lead, rest = [f"Nothing {kind} was surely faster {_where(report)}, so the original stays"], list[str]()
    if best := report.winner:
        lead, rest = [_speed(report, best), _cost(report, best)], _fallbacks([best])
    rival = _faster_rival(report, objective)
    if rival and rival.is_unproved and objective.max_drop:
        rest += unproved([rival])
    elif rival and (quality := rival.quality):
        enough = max(1, math.ceil(100 * quality.at_worst - 1e-7)) / 100
        allowing = f"A quality limit of {limit_text(enough)} (max_drop={enough:g}) would allow it."
        rest.append(
            f"{rival.title} is {phrases.times(rival.timing.speedup or 1)} as fast, but it is lossy. "
            + (f"{quality_words.measured(quality)} {allowing}" if rival.kept_parity else rival.reason)
        )
    return lead, rest + (_of_models(report) if report.models else _unsure_gains(report))


def _faster_rival(report: Comparison, objective: Objective) -> Result | None:
    best = report.winner
    lossy = [r for r in report if r.name in objective.lossy and r.timing.speedup and r.quality and r is not best]
    gains = [r for r in lossy if (r.timing.speedup_interval or (0, 0))[0] > ((best and best.timing.speedup) or 1)]
    gains = [r for r in gains if r.kept_parity] or gains
    gains = [r for r in gains if not report.models or (r.kept_parity and not _could_win(report, r))]
    return max(gains, key=lambda result: result.timing.speedup or 0, default=None)


def _speed(report: Comparison, best: Result) -> str:
    inputs, own = report.inputs, report.results[0]
    size = min(inputs.batch_size, inputs.count)
    is_sorted = inputs.sorted and inputs.batches > 1 and inputs.padding is not None  # images have no length
    work = f"a batch of {size:,} inputs{' of similar length' * is_sorted}" if size > 1 else "one input"
    return (
        f"{best.title} takes {duration(best.timing.latency_ms)} for {work} {_where(report)}, and the original takes "
        f"{duration(own.timing.latency_ms)}. That is {as_fast(best.timing.speedup, best.timing.speedup_interval)}"
    )


def _cost(report: Comparison, best: Result) -> str:
    """What the variant does to the answers, and on how many inputs that was seen."""
    quality = best.quality
    if best.lossy and quality:
        lacks_labels = not (quality.labelled or report.chance)
        return f"{quality_words.judged(quality)} {quality_words.NOT_ACCURACY * lacks_labels}".strip()
    said = f"It costs no quality: it gives the original's answers on {_checked(report)}."
    if best.status != "match":
        said = f"Its answers are close to the original's on {_checked(report)}, but not identical. {best.reason}"
    return f"{said} {quality_words.measured(quality)}" if quality and quality.labelled else said


def _checked(report: Comparison) -> str:
    count, given = report.inputs.count, report.inputs.given
    if not report.complete:
        return "the inputs that were checked"
    if given:
        return f"a sample of {count:,} of the {given:,} inputs"
    return f"all {count:,} inputs" if count > 1 else "the one input"


def _passed(report: Comparison, kept: Sequence[Result]) -> list[str]:
    same = [result for result in kept if result.status == "match"]
    said = clause(same, "gives", "give", f"the original's answers on {_checked(report)}")
    return said + clause(
        [result for result in kept if result.status != "match"], "stays", "stay", "close to the original"
    )


def _where(report: Comparison) -> str:
    return "on this CPU" if report.device == "cpu" else f"on this {report.hardware}"


def _next_step(report: Comparison) -> str:
    if report.starved:
        return phrases.RETRY
    needs = [r.quality for r in report if r.is_unproved and report.allows(r) and direction(r) == 1]
    short = [quality for quality in needs if quality and (quality.needed or 0) > quality.count]
    if report.stopped:
        step = "run it to its end before you rely on it"
    elif budget_words.missed(report):
        step = f"try {'a smaller batch size, ' * (report.inputs.batch_size > 1)}a smaller model or a larger budget"
    elif budget_words.is_unsure(report):
        step = "run it on more inputs, or at a smaller batch size, to learn whether the budget is met"
    elif report.winner and report.objective:
        own = f"{_ON_YOUR_OWN}. Then " * (report.inputs.source == BUILT_IN_SAMPLE)
        step = f"{own}measure the winner's capacity, and ship it as a folder"
    elif report.winner and report.inputs.source == BUILT_IN_SAMPLE:
        step = _ON_YOUR_OWN
    elif report.winner:
        step = "get a folder to ship from Find the best, or copy the winner's lines from the Code tab. "
        step += "In Python, those are wb.optimize and report.winner.code"
    elif short:
        step = f"run it on about {min(quality.needed or 0 for quality in short):,} {short[0].unit}, which would decide"
    elif report.objective and not report.objective.max_drop:
        step = "keep the original, or set a quality limit, which lets lossy variants such as int8 win"
    else:
        step = "keep the original, or try other variants or a smaller model"
    return NEXT + step


def finalists(report: Comparison) -> list[Result]:
    """Of each model, its fastest variant that could win, or else its fastest of all, or else why it has none."""

    def rank(result: Result) -> tuple[bool, bool, float]:
        return result is not report.winner, not _could_win(report, result), result.timing.latency_ms or math.inf

    by_model: dict[str, list[Result]] = {}
    for result in report:
        by_model.setdefault(report.entry_of(result.name).label, []).append(result)
    return [min(results, key=rank) for results in by_model.values()]


def _of_models(report: Comparison) -> list[str]:
    """What the original is, how each other model did, and what quality means."""
    own, best = report.results[0].quality, report.winner
    said = [f"The original is {report.entry_of(BASELINE).label}, the first of the models"]
    for result in (result for result in finalists(report) if result is not best):
        entry, quality = report.entry_of(result.name), result.quality
        if not (result.timing.latency_ms and quality):
            said.append(f"{entry.label} could not be measured. {result.reason}")
            continue
        side = "over" if not quality.is_within else "not shown to be within" if result.is_unproved else "within"
        why = f", which is {side} the quality limit of {limit_text(quality.max_drop)}" if quality.max_drop else ""
        why = why if report.allows(result) else ", but it may not win, since no loss is allowed"
        if best and _ties(report, result, best):
            why += ". Its speed is the winner's, within the noise"
        loss = quality_words.change(quality.drop) if result.lossy else "no loss"
        said.append(
            f"{entry.label} does best as {title_of(entry.variant)}. That takes {duration(result.timing.latency_ms)}, "
            f"with {loss}{why}"
        )
    if own and own.labelled:
        said.append(f"On your labels for {own.count:,} {own.unit}, the original's {own.metric} is {percent(own.value)}")
    elif own:
        said.append("Without labels, any difference from the original counts as a loss, even a better model's")
    return said


def speed_and_cost(report: Comparison, name: str) -> str:
    """For whoever receives this variant's folder. The original has neither to tell of."""
    if name == BASELINE or name not in report or not (saved := report[name]).timing.speedup:
        return ""
    return f"{as_sentence(_speed(report, saved))} {_cost(report, saved)}"


def instead_of_winner(report: Comparison, saved: Result) -> str:
    """The verdict of a folder that holds another variant than the one that `optimize` took."""
    said = [f"This is {called(saved)}, which was saved in place of {called(budget_words.choice(report))}."]
    if saved.name != BASELINE and saved.timing.speedup:
        said.append(f"Against the original, it is {as_fast(saved.timing.speedup, saved.timing.speedup_interval)}.")
    if saved.lossy and saved.quality:
        said.append(quality_words.judged(saved.quality))
    return " ".join(said)


def repaid_after(baseline: Result, result: Result) -> int | None:
    """The calls whose savings add up to the conversion and a slow first call. None unless it is surely faster."""
    gain, baseline_ms = result.timing.speedup, baseline.timing.latency_ms
    if direction(result) != 1 or not (gain and baseline_ms) or result.costs.conversion_s is None:
        return None
    saved_ms = baseline_ms * (1 - 1 / gain)
    slow_start_ms = max(0.0, (result.costs.first_call_ms or 0) - (baseline.costs.first_call_ms or 0))
    return max(1, math.ceil((1e3 * result.costs.conversion_s + slow_start_ms) / saved_ms))


def _could_win(report: Comparison, result: Result) -> bool:
    return result.kept_parity and report.allows(result) and not result.is_unproved


def _unsure_gains(report: Comparison) -> list[str]:
    """Why a variant did not win, though it passed and its median is the lower."""
    leader = budget_words.choice(report)
    unsure = [r for r in report.results[1:] if r.kept_parity and direction(r) == 0 and is_lower(r, leader)]
    than = f"than {called(leader)}, but within the noise"
    return [] if report.starved else clause(unsure, "has a lower median time", "have lower median times", than)


def _fallbacks(results: Sequence[Result]) -> list[str]:
    found = [result for result in results if result.detoured]
    return clause(found, "fell", "fell", "back to the original on some or all of these inputs")


def _about_the_winner(report: Comparison, best: Result) -> list[str]:
    alone, sentences = report.sorted_baseline, _if_sorted(report, best)
    rivals = [result for result in report.results[1:] if result is not best and _ties(report, result, best)]
    sentences += clause(rivals, "is", "are", "not measurably slower")
    if calls := repaid_after(report.results[0], best):
        sentences.append(
            f"Converting the model takes {duration(1e3 * (best.costs.conversion_s or 0))}, once. The time that "
            f"{best.title} saves makes up for that after {counted(calls, 'batch')}"
        )
    by_sorting = alone.timing.speedup if alone and direction(alone) == 1 else None
    if by_sorting and best.timing.speedup and not best.timing.bulk:
        share = (1 - 1 / by_sorting) / (1 - 1 / best.timing.speedup)  # of the time that the winner saves
        if share > 0.5:
            gain = "all" if share >= 1 else "most"
            sentences.append(f"Sorting the inputs by length alone gives {by_sorting:.2f}×, {gain} of that gain")
    return sentences


def _if_sorted(report: Comparison, best: Result) -> list[str]:
    if not ((own := best.timing.bulk) and own.interval):
        return []
    said = (
        f"These batches take the inputs in their order, as a server must, so they are {report.inputs.padding:.0%} "
        "padding. An offline job can sort its inputs by length first, which helps the original too. Then "
        f"{best.title} is {as_fast(own.speedup, own.interval)}"
    )
    gains = {result.name: result.timing.bulk for result in report if _could_win(report, result) and result.timing.bulk}
    name = max(gains, key=lambda name: gains[name].speedup)
    if name != best.name and (interval := gains[name].interval) and interval[0] > 1:
        said += f", and {name} is {as_fast(gains[name].speedup, interval)}"
    return [said]


def _caveats(report: Comparison) -> list[str]:
    """What makes the original itself a poor standard."""
    sentences, own = [], report.results[0].generated
    if better := report.stable_dtype:
        sentences.append(f"In {report.dtype} the original is itself too unstable to judge by: use {better}")
    if own and own.empty:
        nothing = ", so this run says nothing about generating" * (own.empty == own.sequences)
        sentences.append(f"The original's output is empty for {own.empty:,} of {own.sequences:,} sequences{nothing}")
    if own and own.cut_off:
        sentences.append(f"The length limit cut off {own.cut_off:,} of the original's {own.sequences:,} outputs")
    return sentences


def _ties(report: Comparison, result: Result, best: Result) -> bool:
    return _could_win(report, result) and direction(result) == 1 and not report.is_surely_slower(result, best)


def _why(report: Comparison, level: list[Result]) -> list[str]:
    padding, matmuls = report.inputs.padding, report.results[0].costs.product_share
    causes = []
    if padding is None or padding < LITTLE_PADDING:
        causes.append(f"there is little padding to drop ({padding:.0%})" if padding else "there is no padding to drop")
    if matmuls and matmuls >= MOSTLY_MATMULS:
        causes.append(f"the original spends {matmuls:.0%} of its time in matmuls, which every variant must do too")
    if any(high > 1.5 * low for low, high in filter(None, (result.timing.speedup_interval for result in level))):
        causes.append("the times vary too much to show a small gain")
    return [f"Here {', and '.join(causes)}"] if causes else []
