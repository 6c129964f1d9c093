"""From texts and pairs to batches."""

import copy
import re
from collections.abc import Sequence
from typing import Any

from transformers import PreTrainedConfig

from workbench.errors import BadArgument
from workbench.models.anatomy import ANATOMY
from workbench.models.loading import Subject
from workbench.models.sampling import MOST_CHARACTERS
from workbench.models.tasks import CONTINUE
from workbench.models.workload import Batch, Workload

UNLIMITED = 2**31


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
            number = list(by_number)[start + lengths.index(0)] + 1
            raise BadArgument(f"Input {number} is empty, and gives this model no token. Remove it.")
        workload.truncated += sum(length > limit for length in lengths)
    if workload.truncated:
        workload.notes.append(f"{workload.truncated} of {len(items)} inputs were truncated to {limit} tokens.")
    workload.keys = items

    def encode(rows: Sequence[int]) -> Batch:
        chosen = [items[row] for row in rows]
        return dict(tokenizer(chosen, padding=True, truncation=True, max_length=limit, return_tensors="pt"))

    return workload.fill(encode, batch_size)
