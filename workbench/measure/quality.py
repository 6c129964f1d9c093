"""A variant's quality in the task's own metric, and the one rule that judges every lossy variant."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from workbench.data.batches import Workload
from workbench.errors import wording
from workbench.measure import changes
from workbench.measure.finding import Finding, Predictions
from workbench.measure.labels import Scorer, rows_of
from workbench.models.loading import Subject
from workbench.report import verdict
from workbench.report.data import Parity, Quality, Score, Status
from workbench.stats import inputs_to_decide, paired_bootstrap
from workbench.tasks.tallies import Tally

LABELLED_MAX_DROP = 0.02  # tighter than against the original, where a change for the better counts as a fall too


class Grader:
    """Set `baseline` to the untouched model's predictions first. With no `max_drop`, each metric has its default."""

    def __init__(
        self,
        subject: Subject,
        workload: Workload,
        labels: Sequence[object] | None = None,
        max_drop: float | None = None,
    ) -> None:
        self.rows, self._max_drop = rows_of(subject, workload, labels is not None), max_drop
        self._scorer = None if labels is None else Scorer(subject.task, self.rows, workload, labels)
        self._task, self._workload, self.baseline = subject.task, workload, Predictions()

    def quality(self, found: Predictions) -> Quality | None:
        """Against the labels once every input has been run, if there are any, and else against the original."""
        scorer, labelled = self._scorer, True
        sides = [scorer.tallies(side) if scorer else [] for side in (self.baseline, found)]
        if not all(sides):
            sides, labelled = [self._against_original(side) for side in (self.baseline, found)], False
        if not all(sides) or len(sides[0][0].counts) != len(sides[1][0].counts):
            return None
        first, *others = (self._compared(own, other, labelled) for own, other in zip(*sides, strict=True))
        return replace(first, others=tuple(replace(other, max_drop=None, needed=None) for other in others))

    def score(self, found: Predictions) -> Score | None:
        if not (self._scorer and (tally := self._scorer.score(found)) and (own := self._scorer.score(self.baseline))):
            return None
        return Score(tally.metric, tally.total, tally.total - own.total)

    def with_changes(self, parity: Parity, found: Predictions) -> Parity:
        """The answers, searches and entities that are not the original's. A generator's texts are listed anyway."""
        task, workload, own = self._task, self._workload, self.baseline
        if found.answers and own.answers and not task.generates:
            parity = replace(parity, changed=changes.changed_answers(workload, own.answers, found.answers))
        if own.values is None or found.values is None or len(own.values) != len(found.values):
            return parity
        if task.finds_entities:
            tagged = changes.tagged_texts(workload, self.rows.tokenizer, own.values, found.values)
            return replace(parity, entities=tagged)
        labels = self._scorer.labels if self._scorer else None
        searches = (task.searches(side.values, self.rows, labels) for side in (own, found))
        return replace(parity, searches=changes.changed_searches(workload, *searches))

    def judge_lossy(self, finding: Finding, quality: Quality | None) -> tuple[Status, str]:
        """For a variant that is not the original by the strict rule."""
        damage = finding.damage
        if damage.fault:
            return "mismatch", f"{damage.fault}."
        if quality is None or quality.max_drop is None:
            return "mismatch", "Its outputs differ, and these inputs are too few to measure any quality on."
        summary = f"Lossy: {verdict.quality_against_limit(quality)}."
        if not quality.is_within:
            return "mismatch", f"{summary} {verdict.too_few(quality)}".strip()
        # A limit beyond the default accepts a model that computes something else, as after pruning.
        usual = self._against_original(finding.predictions)[0].max_drop
        needs = (usual + damage.lost, damage.lost_reason), (usual * damage.drift, damage.drift_reason)
        least, cause = max(needs)
        if least > max(usual, quality.max_drop) + 1e-9:
            points = math.ceil(100 * least)
            limit = wording(f"max_drop to {points / 100:g}", f"“Quality limit” to {points}")
            advice = f" If it is meant, set {limit} or more." if least <= 1 else ""
            return "mismatch", f"{cause}, which is more than rounding explains.{advice} {summary}"
        return "close", f"{summary} {verdict.too_few(quality)}".strip()

    def _against_original(self, found: Predictions) -> list[Tally]:
        right, answers = self.baseline.answers, found.answers
        has_texts = right and answers and len(right) == len(answers)
        return (self._task.text_quality(right or (), answers or ()) if has_texts else []) or list(found.tallies)

    def _compared(self, baseline: Tally, found: Tally, labelled: bool) -> Quality:
        sign, split = -1 if found.lower_is_better else 1, baseline.counts.shape[1]

        def drop(sums: np.ndarray) -> float:
            return float(sign * (baseline.value(sums[:split]) - found.value(sums[split:]))) + 0.0

        counts = np.hstack([baseline.counts, found.counts])
        fall, count = drop(counts.sum(axis=0)), int(counts.any(axis=1).sum())
        low, high = paired_bootstrap(counts, drop)
        interval = min(low, fall), max(high, fall)
        usual = LABELLED_MAX_DROP if labelled else found.max_drop
        limit = usual if self._max_drop is None else self._max_drop
        needed = inputs_to_decide(count, fall, interval, limit)
        about = found.metric, found.total, baseline.total, fall, interval
        return Quality(*about, count, found.unit, labelled, limit, needed)
