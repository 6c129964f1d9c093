"""A last check after the timing, for a variant whose answer depends on its earlier calls, as through a stale buffer."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from workbench.measure.findings import Finding
from workbench.models.batches import copied, rows_in, size_of
from workbench.models.generation import Decoding
from workbench.models.loading import Subject
from workbench.models.workload import Workload
from workbench.study.entry import Entry
from workbench.study.report import Result
from workbench.study.trial import failure, judge_for

GROWTH = 3  # allowed to an error that was already accepted: one batch is too few inputs to set the bar again


def recheck(
    subject: Subject,
    workload: Workload,
    timed: Sequence[int],
    decoding: Decoding | None,
    entries: Sequence[Entry],
    pause: Callable[[], None],
) -> None:
    """Run the smallest of the `timed` batches with its rows reversed: the shape is the same, and the contents are not.

    The first of `entries` is the baseline.
    """
    baseline, *others = entries
    doubted = [e for e in others if e.result.kept_parity and e.variant and not (decoding and e.variant.lossy)]
    if not (doubted and baseline.variant):
        return
    batches = workload.batches
    index = min(timed, key=lambda index: (rows_in(batches[index]) < 2, size_of(batches[index])))
    first, batch = sum(map(rows_in, batches[:index])), batches[index]
    rows = range(first, first + rows_in(batch))[::-1]
    reversed_batch = {name: value.flip(0) for name, value in batch.items()}
    again = Workload(
        [reversed_batch], [workload.labels[row] for row in rows], "", sample=list(map(workload.number, rows))
    )
    pause()
    judge = judge_for(subject, again, decoding, baseline.variant.run)
    for entry in doubted:
        pause()
        assert entry.variant
        try:
            run = entry.variant.run
            finding = judge.judge(lambda batch: run(copied(batch)))  # noqa: B023
        except Exception as error:
            entry.end(failure(entry.result.name, error))
            continue
        if finding.status == "mismatch" and not _is_no_worse(finding, entry.result):
            reason = f"It was right at first, but not on a batch in reverse order after the timing: {finding.reason}"
            entry.result = replace(entry.result, status="mismatch", reason=reason, parity=finding.parity, score=None)


def _is_no_worse(finding: Finding, result: Result) -> bool:
    now, before = finding.parity, result.parity
    return now.max_abs is not None and (now.max_rel or 0) <= GROWTH * max(before.max_rel or 0, before.tolerance or 0)
