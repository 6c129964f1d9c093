"""The public steps: each builds a module from a model, scripts it, and proves the scripted one."""

from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers import PreTrainedConfig

from workbench.errors import BadArgument
from workbench.models import loading
from workbench.models.loading import ModelLike, Subject
from workbench.tasks import Task
from workbench.tensorizer import torchscript
from workbench.tensorizer.probe import verify_tensorizer, verify_tokenizer
from workbench.tensorizer.reading import read_layout, read_tokenizer


@dataclass(frozen=True)
class Source:
    """What a tensorizer is built from. It takes no weights."""

    hub: Any
    config: PreTrainedConfig

    @classmethod
    def of(cls, model: ModelLike) -> "Source":
        torchscript.require()
        config, _ = loading.config_of(model)
        if isinstance(model, Subject | nn.Module):
            subject = loading.load(model)
            name, hub = subject.name, subject.tokenizer
        else:
            name, hub = config.name_or_path, loading.read_processor(config.name_or_path, Task("tokenizing", "text"))
        if not hasattr(hub, "get_vocab"):
            raise BadArgument(f"{name} has no tokenizer. Save one beside it, or pass wb.load(model, tokenizer).")
        return cls(hub, config)

    def script(self, max_length: int | None = None, input_type: str | None = None) -> Any:
        cutter = read_tokenizer(self.hub, input_type)
        scripted = torchscript.compiled(read_layout(self.hub, self.config, cutter, max_length))
        verify_tensorizer(self.hub, scripted)
        return scripted


def tokenizer(model: ModelLike, input_type: str | None = None) -> Any:
    """A model's tokenizer alone, scripted, for an `XLMTensorizer`. `tokenize(text)` gives pieces, and a call their ids.

    `input_type="tokens"` makes XLM-R's take words that are already split.
    """
    hub = Source.of(model).hub
    scripted = torchscript.compiled(read_tokenizer(hub, input_type))
    verify_tokenizer(hub, scripted)
    return scripted


def script(model: ModelLike, max_length: int | None = None, *, input_type: str | None = None) -> Any:
    """A model's scripted tensorizer, with the special tokens and the truncation of its Hub tokenizer.

    `max_length` defaults to the model's limit. No weights are downloaded.
    """
    return Source.of(model).script(max_length, input_type)
