"""A ragged sample for each task. The texts were written for this project, and the clips speak four of them."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from workbench.errors import BadArgument
from workbench.models.loading import Subject
from workbench.models.reading import read_inputs
from workbench.models.tasks import CONTINUE, task_of

FOLDER = Path(__file__).parent


def for_subject(subject: Subject, longest: int) -> tuple[str, Any]:
    """The sample and its name. A model with no processor gets seeded random tensors."""
    takes = subject.task.takes
    if takes == "tensors" or subject.processor is None:
        rows = 16 if takes in ("text", "pairs") and not subject.task.generates else 4
        longest = min(longest // 2 if subject.task.generates else longest, 128)
        return "random tensors", random_inputs(subject.model, [max(1, longest * 2 // (2 + i)) for i in range(rows)])
    if takes == "audio":
        return "the built-in sample", read_inputs(FOLDER)
    if takes == "pairs":
        return "the built-in sample", read_inputs(FOLDER / "pairs.tsv", text="question", pair="passage")
    texts = read_inputs(FOLDER / "texts.txt")
    return "the built-in sample", texts[:4] if subject.task.generates else texts


def random_inputs(model: PreTrainedModel, lengths: list[int]) -> dict[str, Tensor]:
    """Seeded inputs with a row for each length, which counts tokens, or for a waveform fiftieths of a second."""
    config, name, rows = model.config, model.main_input_name, len(lengths)
    if name == "input_ids":
        return random_tokens(config, lengths, left=task_of(model) is CONTINUE)
    shape: tuple[int, ...]
    if name == "pixel_values":
        size = getattr(config, "image_size", 224)
        shape = (rows, getattr(config, "num_channels", 3), *(size if isinstance(size, list | tuple) else (size, size)))
    elif name == "input_features" and hasattr(config, "max_source_positions"):
        shape = (rows, config.num_mel_bins, 2 * config.max_source_positions)
    elif name == "input_values" and hasattr(config, "conv_stride"):
        shape = (rows, 320 * (max(lengths) + 1))
    else:
        raise BadArgument(f"There is no built-in sample for {type(model).__name__}. Give inputs as a dict of tensors.")
    batch = {name: torch.randn(shape, generator=torch.Generator().manual_seed(0))}
    if getattr(config, "feat_extract_norm", None) == "layer":  # the other speech encoders are trained with no mask
        batch["attention_mask"] = (torch.arange(shape[1]) < 320 * (torch.tensor(lengths)[:, None] + 1)).long()
    return batch


def random_tokens(config: PreTrainedConfig, lengths: list[int], left: bool = False) -> dict[str, Tensor]:
    """Seeded rows of these lengths, padded on the right or the left."""
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    mask = mask.flip(1) if left else mask
    ids = torch.randint(config.vocab_size, mask.shape, generator=torch.Generator().manual_seed(0))
    return {"input_ids": ids.where(mask, getattr(config, "pad_token_id", None) or 0), "attention_mask": mask.long()}
