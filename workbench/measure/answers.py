"""A model's answer to each input in words: to list those that changed, and to score them against a user's labels."""

import statistics
import unicodedata
from collections.abc import Sequence

import regex
import torch
from torch import Tensor

from workbench.errors import BadArgument
from workbench.measure.differences import Outputs, Vectors
from workbench.measure.findings import Change, Score
from workbench.models import tasks
from workbench.models.loading import Subject
from workbench.models.positions import token_mask
from workbench.models.workload import Batch, Workload

MOST_CHANGES = 50
WORD_ERRORS = "word error rate"
_ONE_LABEL = (tasks.CLASSIFY, tasks.CLASSIFY_AUDIO, tasks.CLASSIFY_IMAGE)
_UNSPACED = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]")


def in_words(subject: Subject, batch: Batch, outputs: Outputs) -> list[str] | None:
    """One for each row. None for a task whose answer is a vector, or needs a tokenizer that is not there."""
    task, names, mask = subject.task, subject.model.config.id2label, token_mask(batch)
    if task in _ONE_LABEL and tasks.is_multi_label(subject.model.config):
        marks = (outputs["logits"].values > 0).tolist()
        return [", ".join(names[label] for label, has in enumerate(row) if has) for row in marks]
    if task in _ONE_LABEL:
        return [names[label] for label in outputs["logits"].values.argmax(dim=1).tolist()]
    if task is tasks.RANK:
        return [str(int(score > 0)) for score in outputs["logits"].values[:, 0].tolist()]
    if task not in (tasks.SPELL, tasks.TAG, tasks.ANSWER) or not hasattr(subject.tokenizer, "decode"):
        return None
    decode = subject.tokenizer.decode
    if task is tasks.SPELL:
        return [decode(frames.argmax(dim=1).tolist()) for frames in _by_row(outputs["logits"])]
    if mask is None or "input_ids" not in batch:
        return None
    rows = [ids[real].tolist() for ids, real in zip(batch["input_ids"], mask, strict=True)]
    if task is tasks.TAG:  # label 0 is the one for no entity
        tags = [logits.argmax(dim=1).tolist() for logits in _by_row(outputs["logits"])]
        marked = [
            [f"{decode([i])}: {names[tag]}" for i, tag in zip(*row, strict=True) if tag]
            for row in zip(rows, tags, strict=True)
        ]
        return [", ".join(row) for row in marked]
    ends = [
        [int(row.argmax()) if len(row) else 0 for row in _by_row(outputs[f"{end}_logits"])] for end in ("start", "end")
    ]
    return [decode(ids[start : end + 1], skip_special_tokens=True) for ids, start, end in zip(rows, *ends, strict=True)]


def changes(workload: Workload, expected: Sequence[str], actual: Sequence[str]) -> tuple[Change, ...]:
    rows = [row for row, (want, got) in enumerate(zip(expected, actual, strict=False)) if want != got]
    return tuple(
        Change(workload.number(row), workload.labels[row][:200], expected[row][:500], actual[row][:500])
        for row in rows[:MOST_CHANGES]
    )


class Scorer:
    """Accuracy, or word error rate, against a user's labels."""

    def __init__(self, subject: Subject, workload: Workload, labels: Sequence[str]) -> None:
        task, self._owners = subject.task, workload.owners or range(len(workload.labels))
        if len(labels) != workload.given:
            raise BadArgument(f"There are {len(labels)} labels for {workload.given} inputs. Read the file again.")
        labels = [labels[number] for number in workload.sample]
        self._by_words = task.generates or task is tasks.SPELL
        if tasks.is_multi_label(subject.model.config):
            raise BadArgument("Labels cannot be scored for several labels an input. Leave out the label column.")
        if not (self._by_words or task in (*_ONE_LABEL, tasks.RANK, tasks.ANSWER)):
            raise BadArgument(f"Labels cannot be scored for {task.name}. Leave out the label column.")
        self._plain = _plain_span if task is tasks.ANSWER else str
        self._labels = list(labels)
        if task in (*_ONE_LABEL, tasks.RANK):
            names = {0: "0", 1: "1"} if task is tasks.RANK else subject.model.config.id2label
            known = {str(number): name for number, name in names.items()} | {_key(n): n for n in names.values()}
            spelt = list(map(_key, labels))
            if unknown := [label for label, key in zip(labels, spelt, strict=True) if key not in known]:
                choices = ", ".join(list(names.values())[:12])
                raise BadArgument(f"{unknown[0]!r} is not a label of {subject.name}. Use {choices}, or their numbers.")
            self._labels = [known[key] for key in spelt]

    def score(self, answers: Sequence[str], baseline: Score | None = None) -> Score:
        windows: list[list[str]] = [[] for _ in self._labels]  # a long clip was split into rows
        for owner, answer in zip(self._owners, answers, strict=True):
            windows[owner].append(answer)
        if self._by_words:
            value = word_error_rate(self._labels, list(map(" ".join, windows)))
        else:
            pairs = zip(self._labels, map(statistics.mode, windows), strict=True)
            value = statistics.fmean(self._plain(right) == self._plain(found) for right, found in pairs)
        return Score(WORD_ERRORS if self._by_words else "accuracy", value, value - baseline.value if baseline else 0.0)


def word_error_rate(right: Sequence[str], found: Sequence[str]) -> float:
    """Case and punctuation are ignored. In a script that has no spaces, each character counts as a word."""
    import jiwer

    plain = jiwer.Compose([jiwer.ToLowerCase(), jiwer.RemovePunctuation(), jiwer.RemoveWhiteSpace(True)])
    return float(jiwer.wer(*(plain([_UNSPACED.sub(r" \g<0> ", text) for text in side]) for side in (right, found))))


def _key(label: str) -> str:
    return label.casefold().removesuffix(".0")


def _plain_span(text: str) -> str:
    """Decoding puts spaces around punctuation, and may have lost the case and the accents."""
    return regex.sub(
        r"^\p{P}+|\p{P}+$", "", regex.sub(r"[\s\p{Mn}]", "", unicodedata.normalize("NFKD", text.casefold()))
    )


def _by_row(vectors: Vectors) -> Sequence[Tensor]:
    return vectors.values.split(torch.bincount(vectors.rows, minlength=vectors.shape[0]).tolist())
