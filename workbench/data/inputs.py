"""From a user's inputs to batches on the model's device, by way of a sample where they are many."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any, Literal, TypeAlias

import numpy as np
import torch

from workbench.data import chat, samples
from workbench.data.batches import Workload, key_of, place
from workbench.data.preprocessing import check_texts, from_audio, from_images, from_texts, longest_input
from workbench.data.readers import Inputs, read_inputs
from workbench.data.recordings import as_recordings
from workbench.data.tables import is_frame
from workbench.errors import BadArgument, wording
from workbench.models.loading import Subject
from workbench.runtime.audio import MOST_CHANNELS
from workbench.tasks import Task, vocabulary_size
from workbench.tasks.metrics import by_query
from workbench.tasks.tensors import take_rows, token_mask

Sample: TypeAlias = int | Literal["auto", "all"]
MOST_INPUTS = 2_000_000
USUAL_TEXTS, USUAL_OTHERS = 1000, 100  # the second for audio, images and generation, which cost far more


def prepare(
    subject: Subject,
    inputs: Any,
    batch_size: int,
    max_length: int | None = None,
    new_tokens: int = 0,
    most: int = MOST_INPUTS,
    sort: bool = False,
    chat_template: bool = True,
    whole_recordings: bool | None = False,
) -> Workload:
    """Past `most` inputs, a sample is taken. Where a model continues a text, that leaves room for `new_tokens`.

    `chat_template` is for plain texts. `whole_recordings` is for Whisper, where None means if any is over one window.
    """
    source, notes = "", tuple[str, ...]()
    if inputs is None:
        source, inputs = samples.for_subject(subject, min(longest_input(subject), max_length or 512))
    else:
        source, notes, inputs = raw_items(inputs, subject.task.takes)

    if isinstance(inputs, Mapping):
        workload = _from_tensors(subject, inputs, batch_size, most)
    else:
        everything = _checked_items(subject, inputs)
        chosen = {number: everything[number] for number in _sample_of(everything, subject.task, most)}
        if subject.task.takes == "images":
            workload = from_images(subject, list(chosen.values()), batch_size, source, list(chosen))
        elif subject.task.takes_text:
            workload = from_texts(subject, chosen, batch_size, max_length, new_tokens, chat_template)
        else:
            whole = whole_recordings is not False and as_recordings(subject, chosen, bool(whole_recordings))
            workload = whole or from_audio(subject, chosen, batch_size)
        workload.given, workload.sample = len(everything), list(chosen)
    workload.source = source
    if len(workload.sample) < workload.given:
        how = wording("set sample='all', or --sample all", "tick “Check every input”")
        checked = f"{len(workload.sample):,} of {workload.given:,} inputs were checked"
        notes = (f"{checked}: a seeded sample across the lengths, with the longest. To check them all, {how}.", *notes)
    workload.notes[:0] = notes
    if sort:
        workload.sort(batch_size)
    workload.batches = [place(batch, subject.device, subject.dtype) for batch in workload.batches]
    return workload


def raw_items(inputs: Any, takes: str) -> tuple[str, tuple[str, ...], Any]:
    """Where a user's inputs are from, notes on reading them, and a list of them, unless they are a dict of tensors."""
    if isinstance(inputs, str | os.PathLike | Inputs) or is_frame(inputs):
        inputs = inputs if isinstance(inputs, Inputs) else read_inputs(inputs)
        return inputs.source, inputs.notes, _listed(inputs)
    if _is_one(inputs, takes):
        return "", (), [inputs]
    if isinstance(inputs, np.ndarray) and takes in ("text", "pairs"):
        inputs = inputs.tolist()
    if not hasattr(inputs, "__iter__"):
        raise BadArgument(f"inputs must be a list, a path or a dict of tensors, not {type(inputs).__name__}.")
    return "", (), inputs if isinstance(inputs, Mapping) else _listed(inputs)


def _is_one(inputs: Any, takes: str) -> bool:
    """Whether this is a single input, which iterating would take apart."""
    shape = inputs.shape if isinstance(inputs, np.ndarray | torch.Tensor) and inputs.dtype != object else None
    if isinstance(inputs, np.ndarray) and inputs.dtype.kind == "U":
        return False
    if takes == "images":
        return hasattr(inputs, "getbands") or bool(shape and (len(shape) == 2 or (len(shape) == 3 and shape[2] <= 4)))
    if takes == "audio":
        return bool(shape and (len(shape) == 1 or (len(shape) == 2 and shape[1] <= MOST_CHANNELS)))
    if chat.is_conversation(inputs):
        return all("role" in message for message in inputs)
    return takes == "pairs" and isinstance(inputs, tuple) and len(inputs) == 2 and isinstance(inputs[0], str)


def _checked_items(subject: Subject, items: list[Any]) -> list[Any]:
    if subject.task.takes_text:
        check_texts(subject, items)
    if subject.task.takes == "tensors":
        raise BadArgument(
            f"{subject.name} takes more than texts, audio or images alone. "
            "In Python, give inputs as the dict of tensors that its processor returns."
        )
    if subject.processor is None:
        raise BadArgument(
            f"{subject.name} has no tokenizer or processor. Pass one to wb.load(model, processor=...), "
            "or give inputs as a dict of tensors."
        )
    return items


def _sample_of(items: list[Any], task: Task, most: int) -> list[int]:
    lengths = [length_of(item, task.takes_text) for item in items]
    return (task.answer == "relevance" and _whole_queries(items, lengths, most)) or across_lengths(lengths, most)


def _from_tensors(subject: Subject, inputs: Mapping[str, Any], batch_size: int, most: int) -> Workload:
    try:
        tensors = {name: torch.as_tensor(value) for name, value in inputs.items()}
    except (TypeError, ValueError, RuntimeError) as error:
        raise BadArgument(f"A dict of inputs must hold tensors, as a tokenizer returns them: {error}.") from error
    counts = {len(value) if value.ndim > 1 else 0 for value in tensors.values()}
    if len(counts) != 1 or not (count := counts.pop()):
        shapes = ", ".join(f"{name} {tuple(value.shape)}" for name, value in tensors.items()) or "none"
        raise BadArgument(f"Input tensors must be (rows, ...), with the same rows. They are: {shapes}.")
    if (ids := tensors.get("input_ids")) is not None:
        vocabulary = vocabulary_size(subject.model.config)
        if not ids.numel() or ids.min() < 0 or ids.max() >= vocabulary:  # on CUDA a bad id poisons the process
            raise BadArgument(f"input_ids must be from 0 to {vocabulary - 1} for {subject.name}.")
        if ids.shape[-1] > (limit := longest_input(subject)):
            raise BadArgument(f"input_ids are {ids.shape[-1]} wide, and {subject.name} takes {limit} tokens at most.")
    mask = token_mask(tensors)
    sample = across_lengths([0] * count if mask is None else mask.sum(dim=1).tolist(), most)
    tensors = take_rows(tensors, sample)
    workload = Workload([], [f"row {row + 1}" for row in sample], is_raw=False, given=count, sample=sample)
    first = next(iter(tensors.values())).detach().cpu().contiguous().view(torch.uint8).numpy()
    workload.keys = [key_of(row.tobytes()) for row in first]
    workload.lengths = [] if mask is None else mask.sum(dim=1)[sample].tolist()
    return workload.fill(lambda rows: take_rows(tensors, list(rows)), batch_size)


def rereadable(inputs: Any) -> Any:
    """An iterator becomes a list, since a run reads its inputs again for a larger sample, or after an overflow."""
    return _listed(inputs) if isinstance(inputs, Iterator) else inputs


def _listed(inputs: Iterable[Any]) -> list[Any]:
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


def _whole_queries(pairs: Sequence[Any], lengths: Sequence[int], count: int) -> list[int]:
    """Up to `count` rows, as queries with all their documents, since a part of them would be an easier search."""
    searches = by_query([pair[0] if isinstance(pair, tuple | list) else "" for pair in pairs])
    if len(pairs) <= count or sum(map(len, searches)) < len(pairs) / 2 or max(map(len, searches)) > count:
        return []
    longest = [max(lengths[row] for row in rows) for rows in searches]
    chosen = across_lengths(longest, count // max(map(len, searches)))
    return sorted(row for number in chosen for row in searches[number])


def length_of(item: Any, is_text: bool) -> int:
    """In bytes, which follow the length in tokens, samples or pixels well enough to sort by."""
    if not is_text and isinstance(item, str | os.PathLike):
        return Path(item).stat().st_size if os.path.isfile(item) else 0  # noqa: PTH113  (it takes any text)
    if isinstance(item, str):
        return len(item.encode(errors="replace"))
    if is_text and chat.is_conversation(item):
        return length_of(chat.words_of(item), True)
    if is_text and isinstance(item, tuple | list):
        return sum(length_of(part, True) for part in item)
    return getattr(item, "nbytes", 0)
