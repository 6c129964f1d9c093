"""A model's answers, scored against a user's labels."""

import random
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from workbench.data.batches import Workload
from workbench.data.readers import Inputs
from workbench.errors import BadArgument
from workbench.measure.parity.checker import Predictions
from workbench.measure.thresholds import SHUFFLES
from workbench.tasks.base import Answers, Rows, Task
from workbench.tasks.definitions import relevance
from workbench.tasks.labels import bad_label
from workbench.tasks.tallies import Tally


class Scorer:
    """For a workload with labels and no repeats. It finds nothing until every row has been run."""

    def __init__(self, task: Task, rows: Rows, workload: Workload) -> None:
        assert workload.labels is not None
        self._task, self._rows, self._windows = task, rows, defaultdict[int, list[int]](list)
        for row in range(rows.count):  # a long clip was split into rows
            self._windows[workload.number(row)].append(row)
        self.labels = task.read_labels([workload.labels[number] for number in self._windows], rows)

    def tallies(self, found: Predictions) -> list[Tally]:
        answers = self._by_input(found)
        if not (answers or (found.values is not None and len(found.values) == self._rows.count)):
            return []
        return self._task.labelled_quality(self.labels, answers, found.values, self._rows)

    def by_chance(self, found: Predictions) -> Tally:
        """The first metric without reading the inputs: from shuffled answers, or the commonest label if that is better.

        A single input has no other answer to get, and gets an empty one.
        """
        count, draws, tallies = self._rows.count, np.random.default_rng(0), []
        for _ in range(SHUFFLES):
            order = draws.permutation(count)
            others = np.roll(order, 1)[order.argsort()].tolist()  # no row keeps its own
            tallies.append(self.tallies(found.of_rows(others) if count > 1 else replace(found, answers=[""]))[0])
        guesses = [replace(tallies[0], counts=np.mean([tally.counts for tally in tallies], axis=0))]
        if self._task.pools and isinstance(self.labels[0], str) and count > 1:
            guesses.append(self.tallies(replace(found, answers=[statistics.mode(self.labels)] * count))[0])
        return max(guesses, key=lambda tally: tally.total)

    def _by_input(self, found: Predictions) -> Answers:
        if found.answers is None or len(found.answers) != self._rows.count:
            return []
        return [[found.answers[row] for row in rows] for rows in self._windows.values()]


def as_searches(model: str, inputs: Inputs, labels: Sequence[str], most: int) -> tuple[Inputs, list[Any], str]:
    """For an embedder: the queries and then the texts to search, with their labels, and a note on them.

    A row is a query whose label is a text to find, or a query and a text whose label is its relevance. Past `most`
    texts in all, a seeded sample of the queries is taken, each with all of its texts.
    """
    relevant: dict[str, dict[str, float]] = defaultdict(dict)
    for item, label in zip(inputs, labels, strict=True):
        if not (isinstance(item, tuple) or any(map(str.isalpha, label))):
            raise bad_label(
                label,
                f"{model} is an embedder, so a label is a text that the query should find, not {label!r:.80}. For "
                "grades of relevance, give the texts as the pair column. Or leave out the label column.",
            )
        if isinstance(item, tuple):
            relevant[item[0]][item[1]] = relevance(label, model)
        else:
            relevant[item] |= dict.fromkeys(map(str, getattr(label, "parts", [label])), 1.0)  # a list names several
    queries = [query for query, gains in relevant.items() if any(gains.values())]
    chosen, texts = set[str](), set[str]()
    for query in random.Random(0).sample(list(relevant), len(relevant)):
        if len(chosen) + len(texts) >= most and len(texts) > 1 and not chosen.isdisjoint(queries):
            break
        chosen.add(query)
        texts.update(relevant[query])
    asked = [query for query in queries if query in chosen]
    searched = list(dict.fromkeys(text for gains in relevant.values() for text in gains if text in texts))
    if not asked or len(searched) < 2:
        raise BadArgument(
            "There is nothing to search for. Give at least two texts, and a query that one is relevant to."
        )
    count = f"{len(asked):,}" if asked == queries else f"A seeded sample of {len(asked):,} of the {len(queries):,}"
    note = f"{count} queries each search the same {len(searched):,} texts. Inputs are numbered with the queries first."
    texts_in_all = Inputs([*asked, *searched], origin=inputs.origin)
    texts_in_all.source, texts_in_all.notes = inputs.source, inputs.notes
    return texts_in_all, [*(relevant[query] for query in asked), *searched], note
