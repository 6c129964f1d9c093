"""From texts, audio and images to batches, through the model's processor."""

import copy
import inspect
import os
import re
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from transformers import PreTrainedConfig

from workbench.data.batches import Workload, key_of
from workbench.data.media_files import read_audio, read_image
from workbench.errors import BadArgument
from workbench.models.anatomy import ANATOMY
from workbench.models.loading import Subject
from workbench.tasks import Batch

UNLIMITED = 2**31
WINDOW_S = 30  # attention is quadratic in the length of a clip
MOST_CHANNELS = 8
MOST_CHARACTERS = 10_000_000  # in one text


def longest_input(subject: Subject) -> int:
    """In tokens."""
    return int(min(position_count(subject.model.config), getattr(subject.tokenizer, "model_max_length", UNLIMITED)))


def position_count(config: PreTrainedConfig) -> int:
    """The most tokens that a model has positions for."""
    positions = getattr(getattr(config, "text_config", config), "max_position_embeddings", None) or 0
    positions = positions if positions > 0 else UNLIMITED  # XLNet's is -1
    if (anatomy := ANATOMY.get(config.model_type)) and anatomy.encoder and anatomy.encoder.positions_skip_padding:
        positions -= config.pad_token_id + 1
    return positions


def check_texts(subject: Subject, items: list[Any]) -> None:
    for number, item in enumerate(items, 1):
        is_pair = isinstance(item, tuple | list) and len(item) == 2 and all(isinstance(part, str) for part in item)
        if not (isinstance(item, str) or is_pair):
            raise BadArgument(f"{subject.name} takes texts or pairs of texts, and input {number} is {item!r:.100}.")
        text = "".join(item) if is_pair else item
        if len(text) > MOST_CHARACTERS:
            raise BadArgument(f"Input {number} has {len(text):,} characters, and the limit is {MOST_CHARACTERS:,}.")
        if re.search("[\ud800-\udfff]", text):
            raise BadArgument(f"Input {number} holds half of a surrogate pair, as from a cut-off emoji. Remove that.")


def from_texts(
    subject: Subject, by_number: dict[int, Any], batch_size: int, max_length: int | None, new_tokens: int, source: str
) -> Workload:
    items: list[Any] = [item if isinstance(item, str) else tuple(item) for item in by_number.values()]
    tokenizer = copy.deepcopy(subject.tokenizer)  # padding and truncation settings stick to a tokenizer
    workload = Workload([], [item if isinstance(item, str) else " | ".join(item) for item in items], source)
    if subject.sentences.lower_case:
        items = [item.lower() if isinstance(item, str) else tuple(map(str.lower, item)) for item in items]
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.convert_ids_to_tokens(0)
        workload.notes.append(f"The tokenizer has no pad token, so {tokenizer.pad_token} pads.")
    if subject.task.continues_prompt:
        tokenizer.padding_side = "left"

    limit = longest_input(subject)
    if subject.task.continues_prompt and new_tokens < limit:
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
            number = list(by_number)[start + lengths.index(0)] + 1
            raise BadArgument(f"Input {number} is empty, and gives this model no token. Remove it.")
        workload.lengths += lengths
        workload.truncated += sum(length > limit for length in lengths)
    if workload.truncated:
        workload.notes.append(f"{workload.truncated} of {len(items)} inputs were truncated to {limit} tokens.")
    workload.keys = workload.texts = items

    def encode(rows: Sequence[int]) -> Batch:
        chosen = [items[row] for row in rows]
        return dict(tokenizer(chosen, padding=True, truncation=True, max_length=limit, return_tensors="pt"))

    return workload.fill(encode, batch_size)


def from_audio(subject: Subject, items: list[Any], batch_size: int, source: str) -> Workload:
    extractor, fixed = getattr(subject.processor, "feature_extractor", subject.processor), subject.task.generates
    rate, window = extractor.sampling_rate, extractor.n_samples if fixed else WINDOW_S * extractor.sampling_rate
    workload, windows, owners = Workload([], [], source), [], []
    for number, item in enumerate(items, 1):
        if isinstance(item, str | os.PathLike):
            label, wave = Path(item).name, read_audio(item, rate)
        else:
            label, wave = f"clip {number}", _mono(np.asarray(item))
        if wave.ndim != 1 or wave.dtype.kind != "f" or not len(wave) or not np.isfinite(wave).all():
            raise BadArgument(
                f"{label} is not audio: expected a file, or an array of finite float or int16 samples at {rate} Hz."
            )
        for start in range(0, len(wave), window):
            piece = wave[start : start + window]
            windows.append(np.pad(piece, (0, max(0, rate // 10 - len(piece)))))  # a convolution needs some samples
            owners.append(number - 1)
            workload.display_names.append(label if len(wave) <= window else f"{label} from {start // rate} s")
    if len(windows) > len(items):
        workload.notes.append(f"Audio over {window // rate} s was split, giving {len(windows)} windows in all.")
    workload.owners, workload.keys = owners, [key_of(piece.tobytes()) for piece in windows]
    workload.lengths = list(map(len, windows))
    options = {"sampling_rate": rate, "return_tensors": "pt"} | ({} if fixed else {"padding": True})

    def encode(rows: Sequence[int]) -> Batch:
        features = extractor([windows[row] for row in rows], **options)
        return {"input_features": features["input_features"]} if fixed else dict(features)

    return workload.fill(encode, batch_size)


def _mono(samples: np.ndarray) -> np.ndarray:
    """Channels may come first or last."""
    samples = samples / np.float32(2**15) if samples.dtype == np.int16 else samples
    has_channels = samples.ndim == 2 and samples.dtype.kind == "f" and 0 < min(samples.shape) <= MOST_CHANNELS
    return samples.mean(axis=int(np.argmin(samples.shape))) if has_channels else samples


def from_images(subject: Subject, items: list[Any], batch_size: int, source: str) -> Workload:
    is_file = [isinstance(item, str | os.PathLike) for item in items]
    names = [Path(item).name if is_file[row] else f"image {row + 1}" for row, item in enumerate(items)]
    keys: list[Hashable] = [""] * len(items)
    taken = inspect.signature(subject.model.forward).parameters

    def encode(rows: Sequence[int]) -> Batch:
        images = [read_image(items[row], names[row]) for row in rows]
        for row, image in zip(rows, images, strict=True):
            keys[row] = keys[row] or key_of(image.tobytes())
        tensors = subject.processor(images=images, return_tensors="pt")
        return {name: value for name, value in tensors.items() if name in taken}

    return Workload([], names, source, keys=keys).fill(encode, batch_size)
