"""A report's findings in words."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

from workbench.capacity_records import CapacityRun
from workbench.records import BASELINE, Chance, Comparison, Objective, Point, Quality, Result, Sweep, direction
from workbench.report import capacity_words
from workbench.stats import FEWEST_TO_MEET, limit_to_be_sure
from workbench.units import counted, duration, percent, points

NO_DIFFERENCE = "no measurable difference"
IN_NOISE = "within the noise"
NOISY = "The run was noisy"
UNRELIABLE = "The ranking is unreliable, so no winner is named: other processes starved this run's threads"
LITTLE_PADDING = 0.2
MOSTLY_MATMULS = 0.6
WORK = {"throughput": "batches sorted by length", "latency": "one input at a time"}  # by goal


def repaid_after(baseline: Result, result: Result) -> int | None:
    """The calls whose savings add up to the conversion and a slow first call. None unless it is surely faster."""
    gain, baseline_ms = result.timing.speedup, baseline.timing.latency_ms
    if direction(result) != 1 or not (gain and baseline_ms) or result.costs.conversion_s is None:
        return None
    saved_ms = baseline_ms * (1 - 1 / gain)
    slow_start_ms = max(0.0, (result.costs.first_call_ms or 0) - (baseline.costs.first_call_ms or 0))
    return max(1, math.ceil((1e3 * result.costs.conversion_s + slow_start_ms) / saved_ms))


def speed(result: Result) -> str:
    if result.timing.speedup is None:
        return ""
    if result.timing.speedup_interval is None:
        return f"about {result.timing.speedup:.2f}×"
    return ratio(result.timing.speedup, *result.timing.speedup_interval)


def ratio(median: float, low: float, high: float) -> str:
    return f"{NO_DIFFERENCE if low <= 1 <= high else f'{median:.2f}×'} ({low:.2f}–{high:.2f}×)"


def at_chance(chance: Chance | None) -> list[str]:
    if chance is None:
        return []
    return [
        f"The labels decide nothing: the original's {chance.metric} on them is {percent(chance.value)}, which is not "
        f"surely better than the {percent(chance.by_chance)} that guessing gets. They may be the wrong "
        "ones, or too few. Quality is judged against the original's answers instead."
    ]


def unproved(results: Iterable[Result]) -> list[str]:
    """For each of these that passed on too few inputs, why it cannot win and what would decide."""
    sentences = []
    for result in results:
        if result.is_unproved and (quality := result.quality):
            gain = f"{speed(result)} the original's speed and " * (direction(result) == 1)
            sentences.append(
                f"{result.name} has {gain}{_loss(quality)}, but cannot win, as it is not shown to be within the limit "
                f"of {100 * (quality.max_drop or 0):g}. {quality.doubt}"
            )
    return sentences


def _loss(quality: Quality) -> str:
    if "agreement" in quality.metric:  # with another model
        return f"a loss of {points(quality.drop)} points of quality"
    return f"a {'gain' if quality.drop < 0 else 'loss'} of {points(abs(quality.drop))} points in {quality.metric}"


def findings(report: Comparison | Sweep | CapacityRun) -> list[str]:
    """The verdict, sentence by sentence. A sweep's is one paragraph."""
    if isinstance(report, CapacityRun):
        return capacity_words.findings(report)
    if isinstance(report, Sweep):
        return [_of_sweep(report)]
    objective, is_over = report.objective, report.complete or report.stopped
    sentences = _of_choice(report, objective) if objective and is_over else _of_comparison(report)
    sentences += at_chance(report.chance) + _caveats(report) + _budget(report)
    if report.noisy and not report.starved:
        sentences.append(NOISY)
    if not (report.complete or (objective and is_over)):
        sentences[0] = f"So far: {sentences[0]}"
    return [f"{sentence.removesuffix('.')}." for sentence in sentences if sentence]


def _of_comparison(report: Comparison) -> list[str]:
    variants, best = report.results[1:], report.winner
    kept = [result for result in variants if result.kept_parity]
    timed = [result for result in kept if direction(result) is not None and _could_win(report, result)]
    where = "on this CPU" if report.device == "cpu" else f"on this {report.hardware}"

    if report.starved:
        sentences = [UNRELIABLE, *_clause(kept, "keeps", "keep", "parity")]
    elif best:
        same = "keeps parity" if best.status == "match" else "stays close to the original, though not identical"
        sentences = [f"{best.name} runs at {speed(best)} the speed of transformers {where} and {same}"]
        sentences += _about_the_winner(report, best)
    elif timed:
        level, slower = ([result for result in timed if direction(result) == way] for way in (0, -1))
        clauses = _clause(level, "makes", "make", NO_DIFFERENCE)
        clauses += _clause(slower, "is", "are", "slower than transformers")
        sentences = [f"Nothing measurably helps {where}: {'; '.join(clauses)}", *_why(report, level)]
    elif not any(result.is_unproved for result in kept):
        sentences = _clause(kept, "keeps", "keep", "parity, with too few timing rounds to tell the speed")
    else:
        sentences = []

    sentences += _clause([r for r in kept if not report.allows(r)], "is", "are", "lossy, and no loss is allowed")
    sentences += unproved(filter(report.allows, kept)) + _unsure_gains(report) + _fallbacks(kept)
    wrong = [result for result in variants if result.status == "mismatch"]
    costly = [result for result in wrong if result.quality and not result.quality.is_within]
    unsure = ", though the inputs are too few to be sure" * any(r.quality and r.quality.needed for r in costly)
    sentences += _clause(costly, "loses", "lose", f"more quality than the limit allows{unsure}")
    sentences += _clause([r for r in wrong if r not in costly], "does", "do", "not give the original's answers")
    sentences += _clause([r for r in variants if r.status == "failed"], "failed", "failed")
    return sentences or _clause(variants, "does", "do", "not support this model") or ["Only the baseline ran"]


def _of_choice(report: Comparison, objective: Objective) -> list[str]:
    """What `optimize` took, and the lossy variant that would have been faster still."""
    if report.stopped or report.starved:
        cause = "The run was stopped early" if report.stopped else "Other processes starved the run"
        return [f"{cause}, so the original stays"]
    best, work = report.winner, WORK[objective.goal]
    kind = "that is shown to keep the quality" if objective.max_drop else "lossless"
    said = [f"Nothing {kind} was surely faster on {work}, so the original stays"]
    if best:
        said = [f"{best.name} has {speed(best)} the original's speed on {work}"]
        if best.lossy and best.quality:
            said += [] if report.models else [f"It has {best.quality.against_limit}"]
        else:
            said.append("Its answers are the original's" if best.status == "match" else best.reason)
        said += _fallbacks([best])
    lossy = [r for r in report if r.name in objective.lossy and r.timing.speedup and r.quality and r is not best]
    gains = [r for r in lossy if (r.timing.speedup_interval or (0, 0))[0] > ((best and best.timing.speedup) or 1)]
    gains = [r for r in gains if r.kept_parity] or gains
    gains = [r for r in gains if not report.models or (r.kept_parity and not _could_win(report, r))]
    rival = max(gains, key=lambda result: result.timing.speedup or 0, default=None)
    if rival and rival.is_unproved and objective.max_drop:
        said += unproved([rival])
    elif rival and (quality := rival.quality):
        said.append(f"{rival.name} is lossy, and would have {speed(rival)}, for {_loss(quality)}")
        enough = max(1, math.ceil(100 * limit_to_be_sure(quality.count, quality.interval) - 1e-7))
        limit = f"a quality limit of {counted(enough, 'point')} (max_drop={enough / 100:g})"
        allowing = f"On these {quality.count:,} {quality.unit}, {limit} would allow it"
        said.append(allowing if rival.kept_parity else quality.doubt or f"It did not pass: {rival.reason}")
    return said + (_of_models(report) if report.models else _unsure_gains(report))


def finalists(report: Comparison) -> list[Result]:
    """Of each model, its fastest variant that could win, or else its fastest of all, or else why it has none."""

    def rank(result: Result) -> tuple[bool, bool, float]:
        return result is not report.winner, not _could_win(report, result), result.timing.latency_ms or math.inf

    by_model: dict[str, list[Result]] = {}
    for result in report:
        by_model.setdefault(report.entry_of(result.name).label, []).append(result)
    return [min(results, key=rank) for results in by_model.values()]


def _of_models(report: Comparison) -> list[str]:
    """What the original is, how each model did, and what quality means."""
    own, first = report.results[0].quality, report.entry_of(BASELINE).label
    said = [f"The original is {first}, as transformers runs it"]
    for result in sorted(finalists(report), key=lambda result: result is not report.winner):
        entry, quality = report.entry_of(result.name), result.quality
        if not (result.timing.latency_ms and quality):
            said.append(f"{entry.label} could not be measured. {result.reason}")
            continue
        low, high = map(points, quality.interval)
        loss = f"loses {points(quality.drop)} points of quality ({low} to {high})" if quality.drop else "loses nothing"
        if quality.drop < 0:
            loss = f"gains {points(-quality.drop)} points of quality"
        side = "over" if not quality.is_within else "not shown to be within" if result.is_unproved else "within"
        why = f", which is {side} the limit of {100 * quality.max_drop:g}" if quality.max_drop else ""
        why = why if report.allows(result) else ", but it may not win, since no loss is allowed"
        if (best := report.winner) and result is not best and _ties(report, result, best):
            why += ". Its speed is the winner's, within the noise"
        time = duration(result.timing.latency_ms / report.inputs.batch_size)
        said.append(f"{entry.label} as {entry.variant} takes {time} for each input, and {loss}{why}")
    if own and own.labelled:
        said.append(
            f"Quality is {own.metric} on your labels for {own.count:,} {own.unit}. {first} has {percent(own.value)}"
        )
    elif own:
        said.append(f"Quality is {own.metric}, on {own.count:,} {own.unit}. Only labels can tell which model is right")
    return said


def instead_of_winner(report: Comparison, saved: Result) -> str:
    """The verdict of a folder that holds another variant than the one that `optimize` took."""
    said = [f"This is {saved.name}, which was saved in place of {report.winner.name if report.winner else BASELINE}."]
    if saved.name != BASELINE and speed(saved):
        said.append(f"Its speed against the original's is {speed(saved)}.")
    if saved.lossy and saved.quality:
        said += [f"It has {saved.quality.against_limit}.", saved.quality.doubt]
    return " ".join(filter(None, said))


def _could_win(report: Comparison, result: Result) -> bool:
    return result.kept_parity and report.allows(result) and not result.is_unproved


def _unsure_gains(report: Comparison) -> list[str]:
    """Why a variant did not win, though it kept parity and its median is the lower."""
    leader = report.winner or report.results[0]
    unsure = [r for r in report.results[1:] if r.kept_parity and direction(r) == 0 and _is_lower(r, leader)]
    than = f"than {'the baseline' if leader.name == BASELINE else leader.name}, but within the noise"
    return [] if report.starved else _clause(unsure, "has a lower median time", "have lower median times", than)


def _is_lower(result: Result, other: Result) -> bool:
    return 0 < (result.timing.latency_ms or 0) < (other.timing.latency_ms or 0)


def _fallbacks(results: Sequence[Result]) -> list[str]:
    found = [result for result in results if result.detoured]
    return _clause(found, "fell", "fell", "back to the original model on some or all of these inputs")


def passed_over(point: Point) -> list[str]:
    """For each variant whose time is lower than the winner's, why it did not win."""

    def why(result: Result) -> str:
        if result.detoured:
            return "fell back to the original"
        if result.is_unproved:
            return "is not shown to be within the quality limit"
        return "is lower only within the noise" if result.kept_parity else "is faster, but loses parity"

    return [f"{r.name} {why(r)}" for r in point if point.winner and _is_lower(r, point[point.winner])]


def _of_sweep(curves: Sweep) -> str:
    total, wins = len(curves), Counter(point.winner for point in curves if not point.starved)
    if not total:
        return "No point was measured."
    results = [result for point in curves for result in point.results[1:]]
    failures, unbeaten = wins.pop(None, 0), wins.pop(BASELINE, 0)
    counts = Counter({f"{name} is fastest": count for name, count in wins.most_common()})
    counts["no variant is surely faster" if results else "only the baseline ran"] = unbeaten
    counts["the ranking is unreliable, as other processes starved its threads,"] = sum(p.starved for p in curves)
    counts["the timing was noisy"] = sum(point.noisy and not point.starved for point in curves)
    counts["the untouched model fails"] = failures
    counts.update(f"{r.name} fell back to the original" for r in results if r.detoured)
    faults = [f"{r.name} {'loses parity' if r.status == 'mismatch' else 'fails'}" for r in results if not r.kept_parity]
    counts.update(faults)
    lead, among, where = "In this sweep,", counted(total, "point"), "every point"
    if not curves.complete:
        lead = f"{'Stopped' if curves.stopped else 'So far,'} with {total} of {len(curves.planned)} points measured:"
        among, where = "them", "each of them"
    clauses = [f"{what} at {n} of {among}" for what, n in counts.items() if n]
    said = [f"{lead} {'; '.join(clauses)}."]
    if results and not (faults or failures or any(r.is_unproved for r in results)):
        said.append(f"Parity holds at {where}.")
    said += [f"On the inputs themselves, {r.name} did not pass. {r.reason}" for r in curves.judged if not r.kept_parity]
    return " ".join([*said, *unproved(curves.judged), *at_chance(curves.chance)])


def _about_the_winner(report: Comparison, best: Result) -> list[str]:
    quality, alone, sentences = best.quality, report.sorted_baseline, _serving_and_bulk(report, best)
    if quality and best.lossy:
        sentences.append(f"It has {quality.against_limit}")
    rivals = [result for result in report.results[1:] if result is not best and _ties(report, result, best)]
    sentences += _clause(rivals, "is", "are", "not measurably slower")
    if calls := repaid_after(report.results[0], best):
        sentences.append(f"Converting takes {best.costs.conversion_s:,.2f} s, repaid after {counted(calls, 'call')}")
    if quality and quality.labelled and not best.lossy:
        moved = f"goes from {percent(quality.baseline)} to" if quality.drop else "stays at"
        sentences.append(f"The {quality.metric} {moved} {percent(quality.value)}")
    by_sorting = alone.timing.speedup if alone and direction(alone) == 1 else None
    if by_sorting and best.timing.speedup and not best.timing.bulk:
        share = (1 - 1 / by_sorting) / (1 - 1 / best.timing.speedup)  # of the time that the winner saves
        if share > 0.5:
            gain = "all" if share >= 1 else "most"
            sentences.append(f"Sorting the inputs by length alone gives {by_sorting:.2f}×, {gain} of that gain")
    return sentences


def _serving_and_bulk(report: Comparison, best: Result) -> list[str]:
    if report.inputs.sorted and report.inputs.batches > 1:
        return ["That is on batches sorted by length, which fits bulk work"]
    if not ((own := best.timing.bulk) and own.interval):
        return []
    serving = f"That is on batches as they come, at {report.inputs.padding:.0%} padding, which fits serving"
    bulk = f"For bulk work, with both sides sorted by length, it is {ratio(own.speedup, *own.interval)}"
    gains = {result.name: result.timing.bulk for result in report if _could_win(report, result) and result.timing.bulk}
    name = max(gains, key=lambda name: gains[name].speedup)
    if name != best.name and (interval := gains[name].interval) and interval[0] > 1:
        bulk += f", and {name} has {ratio(gains[name].speedup, *interval)}"
    return [serving, bulk]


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
        causes.append(f"the baseline is already bound by matmuls ({matmuls:.0%} of its time)")
    if any(high > 1.5 * low for low, high in filter(None, (result.timing.speedup_interval for result in level))):
        causes.append("the timings are too spread out to show a small gain")
    return [f"Here {', and '.join(causes)}"] if causes else []


def _budget(report: Comparison) -> list[str]:
    def answered(answer: str) -> list[Result]:
        return [r for r in report if r.kept_parity and r.timing.budget and r.timing.budget.answer == answer]

    clauses = _clause(answered("meets"), "meets", "meet", "it") + _clause(answered("misses"), "misses", "miss", "it")
    if (unsure := answered("too few samples")) and (budget := unsure[0].timing.budget):
        need = f"meeting it takes {FEWEST_TO_MEET}" if budget.samples < FEWEST_TO_MEET else "the p95 is close to it"
        clauses += _clause(unsure, "has", "have", f"too few samples ({budget.samples} batches, and {need})")
    if not clauses:
        return []
    return [f"Against a p95 budget of {report.budget_ms:g} ms for one request at a time, {'; '.join(clauses)}"]


def listed(words: Sequence[str]) -> str:
    *others, last = words
    return f"{', '.join(others)} and {last}" if others else last


def _clause(results: Sequence[Result], one: str, many: str, rest: str = "") -> list[str]:
    """Their names, the verb for one or for many, and the rest. With no results there is nothing to say."""
    names = [result.name for result in results]
    return [f"{listed(names)} {many if names[1:] else one} {rest}".rstrip()] if names else []
