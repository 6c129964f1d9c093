"""A model's answers in words: those that changed, and their score against a user's labels."""

from collections.abc import Sequence

from workbench.data.batches import Workload
from workbench.errors import BadArgument
from workbench.models.loading import Subject
from workbench.report.data import Change, Score

MOST_CHANGES = 50


def changes(workload: Workload, expected: Sequence[str], actual: Sequence[str]) -> tuple[Change, ...]:
    rows = [row for row, (want, got) in enumerate(zip(expected, actual, strict=False)) if want != got]
    return tuple(
        Change(workload.number(row), workload.display_names[row][:200], expected[row][:500], actual[row][:500])
        for row in rows[:MOST_CHANGES]
    )


class Scorer:
    def __init__(self, subject: Subject, workload: Workload, labels: Sequence[str]) -> None:
        if len(labels) != workload.given:
            raise BadArgument(f"There are {len(labels)} labels for {workload.given} inputs. Read the file again.")
        self._task, self._owners = subject.task, workload.owners or range(len(workload.display_names))
        self._labels = self._task.read_labels([labels[i] for i in workload.sample], subject.model.config, subject.name)

    def score(self, answers: Sequence[str] | None, baseline: Score | None = None) -> Score | None:
        """None until every row has its answer."""
        if len(answers or ()) != len(self._owners):
            return None
        windows: list[list[str]] = [[] for _ in self._labels]  # a long clip was split into rows
        for owner, answer in zip(self._owners, answers or (), strict=True):
            windows[owner].append(answer)
        measure, value = self._task.score(self._labels, windows)
        return Score(measure, value, value - baseline.value if baseline else 0.0)
