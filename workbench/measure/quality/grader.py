"""A variant's quality in the task's own metric, and the one rule that judges every lossy variant."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from workbench import quality_words
from workbench.data.batches import Workload
from workbench.errors import wording
from workbench.measure.parity.checker import Finding, Predictions, rows_of
from workbench.measure.quality import changes
from workbench.measure.quality.labels import Scorer
from workbench.measure.thresholds import LABELLED_MAX_DROP
from workbench.models.loading import Subject
from workbench.records import Chance, Parity, Quality, Status
from workbench.stats import inputs_to_decide, paired_bootstrap
from workbench.tasks.tallies import Tally
from workbench.units import limit_text


class Grader:
    """Give it the original's predictions first. With no `max_drop`, each metric has its default."""

    def __init__(self, subject: Subject, workload: Workload, max_drop: float | None = None) -> None:
        self.rows, self._max_drop = rows_of(subject, workload), max_drop
        self._task, self._workload, self._baseline = subject.task, workload.without_repeats(), Predictions()
        self._scorer = Scorer(subject.task, self.rows, self._workload) if self.rows.has_labels else None
        self.chance: Chance | None = None

    def set_baseline(self, found: Predictions) -> None:
        """Where the original is not surely better than chance on the labels, any change to it could pass for a gain."""
        self._baseline, self.chance = found, None
        if not (self._scorer and (tallies := self._scorer.tallies(found))):
            return
        own, is_perfect = tallies[0], tallies[0].total == (not tallies[0].lower_is_better)
        if not is_perfect and (lead := self._compared(own, self._scorer.by_chance(found), True)).interval[0] <= 1e-9:
            self.chance = Chance(own.metric, own.total, lead.value)

    def quality(self, found: Predictions) -> Quality | None:
        """Against the labels once every input has been run, if they can decide, and else against the original."""
        scorer = self._scorer
        by_labels = self._paired(scorer.tallies, found, labelled=True) if scorer else []
        by_original = [] if by_labels and not self.chance else self._paired(self._against_original, found, False)
        if not (qualities := by_original + by_labels):
            return None
        first, *others = qualities
        return replace(first, others=tuple(replace(other, max_drop=None, needed=None) for other in others))

    def _paired(
        self, tallies: Callable[[Predictions], list[Tally]], found: Predictions, labelled: bool
    ) -> list[Quality]:
        own, other = tallies(self._baseline), tallies(found)
        if not (own and other) or len(own[0].counts) != len(other[0].counts):
            return []
        return [self._compared(*pair, labelled) for pair in zip(own, other, strict=True)]

    def with_changes(self, parity: Parity, found: Predictions) -> Parity:
        """The answers, searches and entities that are not the original's. A generator's texts are listed anyway."""
        task, workload, own = self._task, self._workload, self._baseline
        if found.answers and own.answers and not task.generates:
            parity = replace(parity, changed=changes.changed_answers(workload, own.answers, found.answers))
        if own.values is None or found.values is None or len(own.values) != len(found.values):
            return parity
        if task.answer == "entities":
            tagged = changes.tagged_texts(workload, self.rows.tokenizer, own.values, found.values)
            return replace(parity, entities=tagged)
        labels = self._scorer.labels if self._scorer else None
        searches = (task.searches(side.values, self.rows, labels) for side in (own, found))
        return replace(parity, searches=changes.changed_searches(workload, *searches))

    def judge_lossy(self, finding: Finding, quality: Quality | None) -> tuple[Status, str]:
        """For a variant that is not the original by the strict rule."""
        if finding.is_broken:
            return "mismatch", f"{max(finding.faults, key=lambda fault: fault.excess).reason}."
        if quality is None or quality.max_drop is None:
            return "mismatch", "Its outputs differ, and these inputs are too few to measure any quality on."
        summary = quality_words.judged(quality)
        if not quality.is_within:
            return "mismatch", summary
        # A limit beyond the default accepts a model that computes something else, as after pruning.
        usual = self._against_original(self._baseline)[0].max_drop
        least = max((fault.least_limit(usual) for fault in finding.faults), default=0.0)
        if least > quality.max_drop + 1e-9:
            enough = math.ceil(100 * least) / 100
            cause = next(fault.reason for fault in finding.faults if fault.least_limit(usual) > quality.max_drop + 1e-9)
            limit = wording(f"max_drop to {enough:g}", f"“Quality limit” to {limit_text(enough)}")
            advice = f" If it is meant, set {limit} or more." if least <= 1 else ""
            return "mismatch", f"{cause}, which is more than rounding explains.{advice} {summary}"
        return "close", summary

    def _against_original(self, found: Predictions) -> list[Tally]:
        right, answers = self._baseline.answers, found.answers
        has_texts = right and answers and len(right) == len(answers)
        return (self._task.text_quality(right or (), answers or ()) if has_texts else []) or list(found.tallies)

    def _compared(self, baseline: Tally, found: Tally, labelled: bool) -> Quality:
        sign, split = -1 if found.lower_is_better else 1, baseline.counts.shape[1]

        def drop(sums: np.ndarray) -> float:
            return float(sign * (baseline.value(sums[:split]) - found.value(sums[split:]))) + 0.0

        counts = np.hstack([baseline.counts, found.counts])
        fall, count = drop(counts.sum(axis=0)), max(baseline.count, found.count)
        low, high = paired_bootstrap(counts, drop)
        interval = min(low, fall), max(high, fall)
        usual = LABELLED_MAX_DROP if labelled else found.max_drop
        limit = usual if self._max_drop is None else self._max_drop
        needed = inputs_to_decide(count, fall, interval, limit)
        if needed and found.most:
            needed = min(needed, found.most)
        about = found.metric, found.total, baseline.total, fall, interval
        return Quality(*about, count, found.unit, labelled, limit, needed)
