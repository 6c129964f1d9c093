"""From a user's inputs to batches of tensors on the model's device."""

import copy
import inspect
import os
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from workbench.errors import BadArgument
from workbench.models import samples
from workbench.models.anatomy import ANATOMY
from workbench.models.loading import Subject
from workbench.models.positions import token_mask
from workbench.models.reading import read_audio, read_image, read_inputs
from workbench.models.tasks import CONTINUE, vocabulary_size

Batch: TypeAlias = dict[str, Tensor]
WINDOW_S = 30  # attention is quadratic in the length of a clip


@dataclass
class Workload:
    batches: list[Batch]
    labels: list[str]  # for each row, what a person would call it
    source: str
    notes: list[str] = field(default_factory=list)
    truncated: int = 0
    queries: list[str] | None = None  # of pairs, the first text of each
    owners: list[int] | None = None  # for each row, the input that it is a part of, where inputs were split
    keys: list[Hashable] = field(default_factory=list)  # equal for rows that are the same
    is_raw: bool = True  # whether `encode` starts from texts, samples or pictures
    encode: Callable[[Sequence[int]], Batch] = field(init=False)  # any rows as one batch, on the host

    def fill(self, encode: Callable[[Sequence[int]], Batch], batch_size: int) -> "Workload":
        self.encode, rows = encode, range(len(self.labels))
        self.batches = [encode(rows[start : start + batch_size]) for start in rows[::batch_size]]
        return self


def prepare(subject: Subject, inputs: Any, batch_size: int, max_length: int | None, new_tokens: int = 0) -> Workload:
    """Where a model continues its input, a text is truncated to leave room for `new_tokens`."""
    source = ""
    if inputs is None:
        source, inputs = samples.for_subject(subject, min(longest_input(subject), max_length or 512))
    elif isinstance(inputs, str | os.PathLike):
        source, inputs = Path(inputs).name, read_inputs(inputs)
    elif isinstance(inputs, np.ndarray) and inputs.dtype.kind == "f" and inputs.ndim == 1:
        inputs = [inputs]

    if isinstance(inputs, Mapping):
        workload = _from_tensors(subject, inputs, batch_size, source)
    elif not hasattr(inputs, "__iter__"):
        raise BadArgument(f"inputs must be a list, a path or a dict of tensors, not {type(inputs).__name__}.")
    elif not (items := list(inputs)):
        raise BadArgument("There are no inputs. Give at least one, or use the built-in sample.")
    elif subject.task.takes == "tensors":
        raise BadArgument(
            f"{subject.name} takes more than texts, audio or images alone. "
            "In Python, give inputs as the dict of tensors that its processor returns."
        )
    elif subject.processor is None:
        raise BadArgument(
            f"{subject.name} has no tokenizer or processor. Pass one to wb.load(model, processor=...), "
            "or give inputs as a dict of tensors."
        )
    elif subject.task.takes == "audio":
        workload = _from_audio(subject, items, batch_size, source)
    elif subject.task.takes == "images":
        workload = _from_images(subject, items, batch_size, source)
    else:
        workload = _from_texts(subject, items, batch_size, max_length, new_tokens, source)
    workload.batches = [place(batch, subject.device, subject.dtype) for batch in workload.batches]
    return workload


def place(batch: Batch, device: torch.device, dtype: torch.dtype) -> Batch:
    return {name: value.to(device, dtype if value.is_floating_point() else None) for name, value in batch.items()}


def copied(batch: Batch) -> Batch:
    """For a variant, so that one that writes to its inputs spoils no other's."""
    return {name: value.clone() for name, value in batch.items()}


def rows_in(batch: Batch) -> int:
    return len(next(iter(batch.values())))


def padding_share(batches: Sequence[Batch]) -> float | None:
    masks = [mask for batch in batches if (mask := token_mask(batch)) is not None]
    return 1 - sum(int(mask.sum()) for mask in masks) / sum(mask.numel() for mask in masks) if masks else None


def sorted_by_length(batches: Sequence[Batch]) -> list[Batch] | None:
    """The same rows, batched again longest first. None where there is nothing to sort."""
    rows = []
    for batch in batches:
        mask = token_mask(batch)
        if mask is None or any(value.shape != mask.shape for value in batch.values()):
            return None
        rows += [{name: value[i][mask[i]] for name, value in batch.items()} for i in range(len(mask))]
    if len(batches) < 2 or "attention_mask" not in batches[0]:
        return None
    rows.sort(key=lambda row: -len(row["input_ids"]))
    size = rows_in(batches[0])
    return [
        {name: torch.nn.utils.rnn.pad_sequence([row[name] for row in rows[i : i + size]], True) for name in rows[0]}
        for i in range(0, len(rows), size)
    ]


def longest_input(subject: Subject) -> int:
    """In tokens."""
    config = subject.model.config
    unlimited = 2**31
    positions = getattr(getattr(config, "text_config", config), "max_position_embeddings", None) or unlimited
    if (anatomy := ANATOMY.get(config.model_type)) and anatomy.encoder and anatomy.encoder.positions_skip_padding:
        positions -= config.pad_token_id + 1
    return int(min(positions, getattr(subject.tokenizer, "model_max_length", unlimited)))


def _from_texts(
    subject: Subject, items: list[Any], batch_size: int, max_length: int | None, new_tokens: int, source: str
) -> Workload:
    items = [item if isinstance(item, str) else tuple(item) if isinstance(item, list) else item for item in items]
    for number, item in enumerate(items, 1):
        is_pair = isinstance(item, tuple) and len(item) == 2 and all(isinstance(part, str) for part in item)
        if not (isinstance(item, str) or is_pair):
            raise BadArgument(f"{subject.name} takes texts or pairs of texts, and input {number} is {item!r:.100}.")
        if re.search("[\ud800-\udfff]", "".join(item)):
            raise BadArgument(f"Input {number} holds half of a surrogate pair, as from a cut-off emoji. Remove that.")
    tokenizer = copy.deepcopy(subject.tokenizer)  # padding and truncation settings stick to a tokenizer
    workload = Workload([], [item if isinstance(item, str) else " | ".join(item) for item in items], source)
    if all(isinstance(item, tuple) for item in items):
        workload.queries = [item[0] for item in items]
    if subject.sentences.lower_case:
        items = [item.lower() if isinstance(item, str) else tuple(map(str.lower, item)) for item in items]
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.convert_ids_to_tokens(0)
        workload.notes.append(f"The tokenizer has no pad token, so {tokenizer.pad_token} pads.")
    if subject.task is CONTINUE:
        tokenizer.padding_side = "left"

    limit = longest_input(subject)
    if subject.task is CONTINUE and new_tokens < limit:
        limit -= new_tokens
    if max_length is not None:
        least = tokenizer.num_special_tokens_to_add(pair=True) + 1
        if not least <= max_length <= limit:
            raise BadArgument(f"max_length must be from {least} to {limit} for {subject.name}, not {max_length}.")
    limit = max_length or min(limit, subject.sentences.longest or limit)
    for start in range(0, len(items), batch_size):
        chunk = items[start : start + batch_size]
        lengths = [len(ids) for ids in tokenizer(chunk, verbose=False)["input_ids"]]
        if 0 in lengths:
            raise BadArgument(
                f"Input {start + lengths.index(0) + 1} is empty, and gives this model no token. Remove it."
            )
        workload.truncated += sum(length > limit for length in lengths)
    if workload.truncated:
        workload.notes.append(f"{workload.truncated} of {len(items)} inputs were truncated to {limit} tokens.")
    workload.keys = items

    def encode(rows: Sequence[int]) -> Batch:
        chosen = [items[row] for row in rows]
        return dict(tokenizer(chosen, padding=True, truncation=True, max_length=limit, return_tensors="pt"))

    return workload.fill(encode, batch_size)


def _from_audio(subject: Subject, items: list[Any], batch_size: int, source: str) -> Workload:
    extractor, fixed = getattr(subject.processor, "feature_extractor", subject.processor), subject.task.generates
    rate, window = extractor.sampling_rate, extractor.n_samples if fixed else WINDOW_S * extractor.sampling_rate
    workload, windows, owners = Workload([], [], source), [], []
    for number, item in enumerate(items, 1):
        if isinstance(item, str | os.PathLike):
            label, wave = Path(item).name, read_audio(item, rate)
        else:
            label, wave = f"clip {number}", np.asarray(item)
        if wave.ndim != 1 or wave.dtype.kind != "f" or not len(wave) or not np.isfinite(wave).all():
            raise BadArgument(f"{label} is not audio: expected a file, or a row of finite float samples at {rate} Hz.")
        for start in range(0, len(wave), window):
            piece = wave[start : start + window]
            windows.append(np.pad(piece, (0, max(0, rate // 10 - len(piece)))))  # a convolution needs some samples
            owners.append(number - 1)
            workload.labels.append(label if len(wave) <= window else f"{label} from {start // rate} s")
    if len(windows) > len(items):
        workload.notes.append(f"Audio over {window // rate} s was split, giving {len(windows)} windows in all.")
    workload.owners, workload.keys = owners, [hash(piece.tobytes()) for piece in windows]
    options = {"sampling_rate": rate, "return_tensors": "pt"} | ({} if fixed else {"padding": True})

    def encode(rows: Sequence[int]) -> Batch:
        features = extractor([windows[row] for row in rows], **options)
        return {"input_features": features["input_features"]} if fixed else dict(features)

    return workload.fill(encode, batch_size)


def _from_images(subject: Subject, items: list[Any], batch_size: int, source: str) -> Workload:
    is_file = [isinstance(item, str | os.PathLike) for item in items]
    names = [Path(item).name if is_file[row] else f"image {row + 1}" for row, item in enumerate(items)]
    keys: list[Hashable] = [item if is_file[row] else id(item) for row, item in enumerate(items)]
    taken = inspect.signature(subject.model.forward).parameters

    def encode(rows: Sequence[int]) -> Batch:
        tensors = subject.processor(images=[read_image(items[row], names[row]) for row in rows], return_tensors="pt")
        return {name: value for name, value in tensors.items() if name in taken}

    return Workload([], names, source, keys=keys).fill(encode, batch_size)


def _from_tensors(subject: Subject, inputs: Mapping[str, Any], batch_size: int, source: str) -> Workload:
    try:
        tensors = {name: torch.as_tensor(value) for name, value in inputs.items()}
    except (TypeError, ValueError, RuntimeError) as error:
        raise BadArgument(f"A dict of inputs must hold tensors, as a tokenizer returns them: {error}.") from error
    counts = {len(value) if value.ndim > 1 else 0 for value in tensors.values()}
    if len(counts) != 1 or not (count := counts.pop()):
        shapes = ", ".join(f"{name} {tuple(value.shape)}" for name, value in tensors.items()) or "none"
        raise BadArgument(f"Input tensors must be (rows, ...), with the same rows. They are: {shapes}.")
    if (ids := tensors.get("input_ids")) is not None:
        vocabulary = vocabulary_size(subject.model)
        if not ids.numel() or ids.min() < 0 or ids.max() >= vocabulary:  # on CUDA a bad id poisons the process
            raise BadArgument(f"input_ids must be from 0 to {vocabulary - 1} for {subject.name}.")
        if ids.shape[-1] > (limit := longest_input(subject)):
            raise BadArgument(f"input_ids are {ids.shape[-1]} wide, and {subject.name} takes {limit} tokens at most.")
    workload = Workload([], [f"row {row + 1}" for row in range(count)], source, is_raw=False)
    first = next(iter(tensors.values())).detach().cpu().contiguous().view(torch.uint8).numpy()
    workload.keys = [hash(row.tobytes()) for row in first]
    return workload.fill(lambda rows: {name: value[list(rows)] for name, value in tensors.items()}, batch_size)
