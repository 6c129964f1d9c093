"""A ragged sample for each task. The texts were written for this project, and the clips speak four of them."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from workbench.errors import BadArgument
from workbench.models.loading import Subject
from workbench.models.reading import read_inputs

FOLDER = Path(__file__).parent


def for_subject(subject: Subject, longest: int) -> tuple[str, Any]:
    """The sample and its name. A model with no processor gets seeded random tensors."""
    config, takes = subject.model.config, subject.task.takes
    if takes == "tensors":
        raise BadArgument(
            f"There is no built-in sample for {type(subject.model).__name__}. Give inputs as a dict of tensors."
        )
    if subject.processor is None and takes == "audio":
        return "random features", random_features(config, 4)
    if subject.processor is None:
        return "random tokens", random_tokens(config, [max(1, min(longest, 128) * 2 // (2 + i)) for i in range(16)])
    if takes == "audio":
        return "the built-in sample", read_inputs(FOLDER)
    if takes == "pairs":
        return "the built-in sample", read_inputs(FOLDER / "pairs.tsv", text="question", pair="passage")
    texts = read_inputs(FOLDER / "texts.txt")
    return "the built-in sample", texts[:4] if subject.task.generates else texts


def random_tokens(config: PreTrainedConfig, lengths: list[int]) -> dict[str, Tensor]:
    """Seeded rows of these lengths, padded on the right."""
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    ids = torch.randint(config.vocab_size, mask.shape, generator=torch.Generator().manual_seed(0))
    return {"input_ids": ids.where(mask, getattr(config, "pad_token_id", None) or 0), "attention_mask": mask.long()}


def random_features(config: PreTrainedConfig, rows: int) -> dict[str, Tensor]:
    shape = (rows, config.num_mel_bins, 2 * config.max_source_positions)
    return {"input_features": torch.randn(shape, generator=torch.Generator().manual_seed(0))}
