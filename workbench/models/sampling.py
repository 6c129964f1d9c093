"""How many inputs a run takes, and which of them it checks."""

import itertools
import os
from collections.abc import Iterable, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any, Literal, TypeAlias

import numpy as np

from workbench.errors import BadArgument
from workbench.models.tasks import Task

Sample: TypeAlias = int | Literal["auto", "all"]
MOST_INPUTS = 2_000_000
MOST_CHARACTERS = 10_000_000  # in one text
USUAL_TEXTS, USUAL_OTHERS = 1000, 100  # the second for audio, images and generation, which cost far more


def listed(inputs: Iterable[Any]) -> list[Any]:
    items = list(itertools.islice(inputs, MOST_INPUTS + 1))
    if len(items) > MOST_INPUTS:
        raise BadArgument(f"A run takes {MOST_INPUTS:,} inputs at most. Give a part of them.")
    if not items:
        raise BadArgument("There are no inputs. Give at least one, or use the built-in sample.")
    return items


def checked_sample(sample: Any) -> Sample:
    if isinstance(sample, Integral) and not isinstance(sample, bool) and int(sample) >= 1:
        return int(sample)
    if sample not in ("auto", "all"):
        raise BadArgument(f"sample must be a whole number from 1 up, 'auto' or 'all', not {sample!r}.")
    return sample


def sample_size(sample: Sample, task: Task, at_least: int = 0) -> int:
    if sample == "auto":
        return max(at_least, USUAL_TEXTS if task.takes_text and not task.generates else USUAL_OTHERS)
    return MOST_INPUTS if sample == "all" else sample


def across_lengths(lengths: Sequence[int], count: int) -> list[int]:
    """In their own order: the longest, and a seeded one from each of `count - 1` equal steps through the others."""
    if len(lengths) <= count:
        return list(range(len(lengths)))
    order = np.argsort(lengths, kind="stable")
    edges = np.linspace(0, len(order) - 1, count).astype(int)
    return sorted([*order[np.random.default_rng(0).integers(edges[:-1], edges[1:])].tolist(), int(order[-1])])


def length_of(item: Any, is_text: bool) -> int:
    """In bytes, which follow the length in tokens, samples or pixels well enough to sort by."""
    if not is_text and isinstance(item, str | os.PathLike):
        return Path(item).stat().st_size if os.path.isfile(item) else 0  # noqa: PTH113  (it takes any text)
    if isinstance(item, str):
        return len(item.encode(errors="replace"))
    if is_text and isinstance(item, tuple | list):
        return sum(length_of(part, True) for part in item)
    return getattr(item, "nbytes", 0)
