"""From a user's inputs to batches of tensors on the model's device."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from workbench.errors import BadArgument
from workbench.models import samples
from workbench.models.batches import place
from workbench.models.loading import Subject
from workbench.models.media import MOST_CHANNELS, from_audio, from_images
from workbench.models.positions import token_mask
from workbench.models.reading import read_inputs
from workbench.models.sampling import MOST_INPUTS, across_lengths, length_of, listed
from workbench.models.tasks import vocabulary_size
from workbench.models.texts import check_texts, from_texts, longest_input
from workbench.models.workload import Workload


def prepare(
    subject: Subject, inputs: Any, batch_size: int, max_length: int | None, new_tokens: int = 0, most: int = MOST_INPUTS
) -> Workload:
    """Past `most` inputs, a sample is taken. Where a model continues a text, that leaves room for `new_tokens`."""
    source = ""
    if inputs is None:
        source, inputs = samples.for_subject(subject, min(longest_input(subject), max_length or 512))
    elif isinstance(inputs, str | os.PathLike):
        source, inputs = Path(inputs).name, read_inputs(inputs)
    elif origin := getattr(inputs, "origin", None) if isinstance(inputs, list) else None:
        source = Path(origin["path"]).name
    elif hasattr(inputs, "columns"):  # iterating over it would give their names
        raise BadArgument(f"inputs is a whole {type(inputs).__name__}. Give one of its columns, or zip two for pairs.")
    elif _is_one(inputs, subject.task.takes):
        inputs = [inputs]
    elif isinstance(inputs, np.ndarray) and subject.task.takes_text:
        inputs = inputs.tolist()

    if isinstance(inputs, Mapping):
        workload = _from_tensors(subject, inputs, batch_size, most, source)
    else:
        workload = _from_items(subject, inputs, batch_size, max_length, new_tokens, most, source)
    if len(workload.sample) < workload.given:
        workload.notes.insert(
            0,
            f"{len(workload.sample):,} of {workload.given:,} inputs were checked: a seeded sample across the lengths, "
            "with the longest. To check them all, set sample='all', or --sample all.",
        )
    workload.batches = [place(batch, subject.device, subject.dtype) for batch in workload.batches]
    return workload


def _is_one(inputs: Any, takes: str) -> bool:
    """Whether this is a single input, which iterating would take apart."""
    shape = inputs.shape if isinstance(inputs, np.ndarray | torch.Tensor) and inputs.dtype != object else None
    if isinstance(inputs, np.ndarray) and inputs.dtype.kind == "U":
        return False
    if takes == "images":
        return hasattr(inputs, "getbands") or bool(shape and (len(shape) == 2 or (len(shape) == 3 and shape[2] <= 4)))
    if takes == "audio":
        return bool(shape and (len(shape) == 1 or (len(shape) == 2 and shape[1] <= MOST_CHANNELS)))
    return takes == "pairs" and isinstance(inputs, tuple) and len(inputs) == 2 and isinstance(inputs[0], str)


def _from_items(
    subject: Subject, inputs: Any, batch_size: int, max_length: int | None, new_tokens: int, most: int, source: str
) -> Workload:
    if not hasattr(inputs, "__iter__"):
        raise BadArgument(f"inputs must be a list, a path or a dict of tensors, not {type(inputs).__name__}.")
    everything, is_text = listed(inputs), subject.task.takes_text
    sample = across_lengths([length_of(item, is_text) for item in everything], most)
    items = [everything[number] for number in sample]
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
    if subject.task.takes == "audio":
        workload = from_audio(subject, items, batch_size, source)
    elif subject.task.takes == "images":
        workload = from_images(subject, items, batch_size, source)
    else:
        check_texts(subject, everything)
        workload = from_texts(
            subject, dict(zip(sample, items, strict=True)), batch_size, max_length, new_tokens, source
        )
    workload.given, workload.sample = len(everything), sample
    return workload


def _from_tensors(subject: Subject, inputs: Mapping[str, Any], batch_size: int, most: int, source: str) -> Workload:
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
    tensors = {name: value[sample] for name, value in tensors.items()}
    workload = Workload([], [f"row {row + 1}" for row in sample], source, is_raw=False, given=count, sample=sample)
    first = next(iter(tensors.values())).detach().cpu().contiguous().view(torch.uint8).numpy()
    workload.keys = [hash(row.tobytes()) for row in first]
    return workload.fill(lambda rows: {name: value[list(rows)] for name, value in tensors.items()}, batch_size)
