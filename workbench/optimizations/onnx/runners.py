"""Exported files, called the way their transformers models are."""

from typing import Any

import torch
from torch import Tensor
from transformers.utils import ModelOutput

from workbench.errors import BadArgument
from workbench.optimizations.onnx.session import Session


class Runner:
    def __init__(self, session: Session) -> None:
        self.session, self._about = session, session.about

    @property
    def provider(self) -> str:
        """The execution provider that really runs the file."""
        return self.session.provider

    @property
    def precision(self) -> str:
        return self.session.precision

    @property
    def fused(self) -> dict[str, int]:
        """How many of each of ONNX Runtime's fused operators the file holds."""
        return self._about["fused"]

    @property
    def inputs(self) -> dict[str, str]:
        """The file's inputs, with their types and shapes."""
        return self.session.inputs

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._about['model_type']}, {self.precision}, {self.provider})"

    @staticmethod
    def _tensor(name: str, values: Any) -> Tensor:
        try:
            return torch.as_tensor(values)
        except (TypeError, ValueError, RuntimeError) as error:
            raise BadArgument(
                f"{name} must be an array of numbers, and this {type(values).__name__} is none. "
                "Pass what the processor returns with padding on, as **batch."
            ) from error

    def _checked_ids(self, name: str, values: Any) -> Tensor:
        ids, limit = self._tensor(name, values), self._about["vocabulary"]
        if ids.ndim != 2 or not ids.numel() or ids.is_floating_point():
            raise BadArgument(f"{name} must be whole numbers of shape (batch, length), not {tuple(ids.shape)}.")
        least, most = torch.stack(ids.aminmax()).tolist()
        if least < 0 or most >= limit:  # on CUDA, a lookup out of range gives zeros and no error
            raise BadArgument(f"{name} must be from 0 to {limit - 1}.")
        return ids

    def _text_feeds(self, input_ids: Any, attention_mask: Any) -> dict[str, Tensor]:
        ids = self._checked_ids("input_ids", input_ids)
        mask = torch.ones_like(ids) if attention_mask is None else self._tensor("attention_mask", attention_mask) != 0
        if mask.shape != ids.shape:
            raise BadArgument(f"attention_mask is {tuple(mask.shape)}, and input_ids are {tuple(ids.shape)}.")
        if (longest := self._about.get("longest_input")) and ids.shape[1] > longest:
            raise BadArgument(f"input_ids are {ids.shape[1]} wide, and the model takes {longest} tokens at most.")
        return {"input_ids": ids, "attention_mask": mask}

    def _named(self, first: Any, given: dict[str, Any]) -> dict[str, Any]:
        """The arguments by name. One that came without a name is the file's first input."""
        name = next(iter(self.inputs))
        given = {key: value for key, value in given.items() if value is not None}
        if (first is None) == (name not in given):
            raise BadArgument(f"This file takes {name}, first or by that name.")
        return {name: first, **given}


class Encoder(Runner):
    def __call__(self, inputs: Any = None, attention_mask: Any = None, **others: Any) -> ModelOutput:
        """The model's outputs under their usual names, in float32."""
        feeds = self._named(inputs, {"attention_mask": attention_mask, **others})
        if "input_ids" in feeds:
            feeds |= self._text_feeds(feeds["input_ids"], attention_mask)
            if "token_type_ids" not in self.inputs:  # as the model itself ignores them
                feeds.pop("token_type_ids", None)
        first = self._tensor(*next(iter(feeds.items())))
        if "attention_mask" in self.inputs and "attention_mask" not in feeds:
            feeds["attention_mask"] = torch.ones_like(first)
        if "token_type_ids" in self.inputs and "token_type_ids" not in feeds:
            feeds["token_type_ids"] = torch.zeros_like(first)
        if unknown := feeds.keys() - self.inputs.keys():
            raise BadArgument(f"This file has no input {unknown.pop()}. It has: {', '.join(self.inputs)}.")
        return ModelOutput(self.session.run(feeds, dict(zip(("batch", "length"), first.shape, strict=False))))
