"""From texts, audio and images to batches, through the model's processor."""

import inspect
import os
import re
from collections.abc import Hashable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from workbench.data import chat
from workbench.data.batches import Workload, key_of
from workbench.errors import BadArgument, wording
from workbench.models.anatomy import ANATOMY
from workbench.models.loading import Subject
from workbench.runtime.audio import read_audio
from workbench.runtime.images import read_image
from workbench.runtime.tokenizing import within_reach
from workbench.runtime.windows import WINDOW_S, long_enough, windows_of
from workbench.tasks import Batch

UNLIMITED = 2**31
MOST_CHARACTERS = 10_000_000  # in one text
MOST_TOKENS = 2**20  # of one text


def longest_input(subject: Subject) -> int:
    """In tokens."""
    return int(min(position_count(subject.model.config), getattr(subject.tokenizer, "model_max_length", UNLIMITED)))


def token_limit(subject: Subject, max_length: int | None, new_tokens: int) -> int:
    """What texts are truncated to. Where a model continues a text, that leaves room for `new_tokens`."""
    limit = longest_input(subject)
    if subject.task.continues_prompt and new_tokens < limit:
        limit -= new_tokens
    if max_length is not None:
        least = subject.tokenizer.num_special_tokens_to_add(pair=True) + 1
        if not least <= max_length <= limit:
            raise BadArgument(f"max_length must be from {least} to {limit} for {subject.name}, not {max_length}.")
    return max_length or min(limit, subject.sentences.longest or limit)


def position_count(config: PreTrainedConfig) -> int:
    """The most tokens that a model has positions for."""
    positions = getattr(getattr(config, "text_config", config), "max_position_embeddings", None) or 0
    positions = positions if positions > 0 else UNLIMITED  # XLNet's is -1
    anatomy = ANATOMY.get(config.model_type)
    return positions - anatomy.reserved_positions(config) if anatomy else positions


def check_texts(subject: Subject, items: list[Any]) -> None:
    for number, item in enumerate(items, 1):
        is_pair = isinstance(item, tuple | list) and len(item) == 2 and all(isinstance(part, str) for part in item)
        if chat.is_conversation(item):
            chat.check_conversation(subject, number, item)
        elif not (isinstance(item, str) or is_pair):
            kinds = "lists of messages" if chat.has_template(subject) else "pairs of texts"
            raise BadArgument(f"{subject.name} takes texts or {kinds}, and input {number} is {item!r:.100}.")
        text = "".join(item) if is_pair else _display_name(item)
        if len(text) > MOST_CHARACTERS:
            raise BadArgument(f"Input {number} has {len(text):,} characters, and the limit is {MOST_CHARACTERS:,}.")
        if re.search("[\ud800-\udfff]", text):
            raise BadArgument(f"Input {number} holds half of a surrogate pair, as from a cut-off emoji. Remove that.")


def from_texts(
    subject: Subject, by_number: dict[int, Any], batch_size: int, max_length: int | None, new_tokens: int, as_chat: bool
) -> Workload:
    items: list[Any] = [item if isinstance(item, str) else tuple(item) for item in by_number.values()]
    tokenizer = subject.sentences.tokenizer(subject.tokenizer)
    workload = Workload(display_names=list(map(_display_name, items)), items=items)
    prompts, workload.notes = chat.prompts(subject, by_number, as_chat)
    if prompts:  # a cut must spare the prompt's end, which asks for the answer
        items, tokenizer.truncation_side = list(prompts), "left"
    tokenize = partial(tokenizer, add_special_tokens=not prompts)
    prompted = list(map(subject.sentences.prompted, items))
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.convert_ids_to_tokens(0)
        workload.notes.append(f"The tokenizer has no pad token, so {tokenizer.pad_token} pads.")
    if subject.task.continues_prompt:
        tokenizer.padding_side = "left"

    limit = token_limit(subject, max_length, new_tokens)
    from_end = tokenizer.truncation_side == "left"
    prompted = [_within_reach(item, tokenizer, limit, from_end) for item in prompted]
    for start in range(0, len(items), batch_size):
        chunk = prompted[start : start + batch_size]
        lengths = [len(ids) for ids in tokenize(chunk, verbose=False)["input_ids"]]
        if 0 in lengths:
            number = list(by_number)[start + lengths.index(0)] + 1
            raise BadArgument(f"Input {number} is empty, and gives this model no token. Remove it.")
        workload.lengths += lengths
        workload.truncated += sum(length > limit for length in lengths)
    if workload.truncated:
        kept = f"their last {limit}" if prompts else limit
        workload.notes.append(f"{workload.truncated} of {len(items)} inputs were truncated to {kept} tokens.")
    workload.texts = items  # a template may hold today's date, so a chat's key is what was given
    workload.keys = [("chat", name) for name in workload.display_names] if prompts else items

    def encode(rows: Sequence[int]) -> Batch:
        chosen = [prompted[row] for row in rows]
        return dict(tokenize(chosen, padding=True, truncation=True, max_length=limit, return_tensors="pt"))

    return workload.fill(encode, batch_size)


def _within_reach(item: Any, tokenizer: Any, limit: int, from_end: bool) -> Any:
    if not isinstance(item, str):
        return tuple(_within_reach(part, tokenizer, limit, from_end) for part in item)

    def count_tokens(part: str) -> int:
        count = len(tokenizer(part, add_special_tokens=False, verbose=False)["input_ids"])
        if MOST_TOKENS < count <= 2 * limit:
            advice = wording("Set max_length, or --max-length.", "Give a part of it.")
            raise BadArgument(f"“{item[:40]}…” has over {MOST_TOKENS:,} tokens, and this model cuts none. {advice}")
        return count

    return within_reach(item, count_tokens, limit, from_end)


def _display_name(item: Any) -> str:
    return item if isinstance(item, str) else chat.words_of(item) if chat.is_conversation(item) else " | ".join(item)


def media_name(noun: str, number: int, item: Any) -> str:
    return Path(item).name if isinstance(item, str | os.PathLike) else f"{noun} {number + 1}"


def from_audio(subject: Subject, by_number: dict[int, Any], batch_size: int) -> Workload:
    extractor, fixed = getattr(subject.processor, "feature_extractor", subject.processor), subject.task.generates
    rate, window = extractor.sampling_rate, extractor.n_samples if fixed else WINDOW_S * extractor.sampling_rate
    workload, windows, owners = Workload(), [], []
    for owner, (number, item) in enumerate(by_number.items()):
        wave = read_audio(item, rate, label := media_name("clip", number, item), note=workload.notes.append)
        for start, end in windows_of(wave, window, at_pauses=subject.task.writes_text):
            windows.append(long_enough(wave[start:end], rate))
            owners.append(owner)
            workload.display_names.append(label if len(wave) <= window else f"{label} from {start // rate} s")
    if len(windows) > len(by_number):
        where = " at pauses" * subject.task.writes_text
        workload.notes.append(f"Audio over {window // rate} s was split{where}, giving {len(windows)} windows in all.")
    workload.owners, workload.keys = owners, [key_of(piece.tobytes()) for piece in windows]
    workload.items, workload.lengths = windows, list(map(len, windows))
    options = {"sampling_rate": rate, "return_tensors": "pt"} | ({} if fixed else {"padding": True})

    def encode(rows: Sequence[int]) -> Batch:
        features = extractor([windows[row] for row in rows], **options)
        return {"input_features": features["input_features"]} if fixed else dict(features)

    return workload.fill(encode, batch_size)


def from_images(
    subject: Subject, items: list[Any], batch_size: int, source: str, numbers: Sequence[int] = ()
) -> Workload:
    """Where the images are a sample, `numbers` has each one's place among those that were given."""
    names = [media_name("image", numbers[row] if numbers else row, item) for row, item in enumerate(items)]
    keys: list[Hashable] = [""] * len(items)
    taken = inspect.signature(subject.model.forward).parameters

    def encode(rows: Sequence[int]) -> Batch:
        images = [read_image(items[row], names[row]) for row in rows]
        for row, image in zip(rows, images, strict=True):
            keys[row] = keys[row] or key_of(image.tobytes())
        tensors = subject.processor(images=images, return_tensors="pt")
        return {name: value for name, value in tensors.items() if name in taken}

    return Workload([], names, source, items=items, keys=keys).fill(encode, batch_size)
