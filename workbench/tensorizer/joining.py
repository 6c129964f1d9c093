"""Joining a tensorizer to its model, and writing either to a file."""

import os
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from workbench.errors import BadArgument, Unsupported
from workbench.files import as_path, staged
from workbench.measure.environment import exclusive
from workbench.measure.parity.differences import Differences
from workbench.measure.thresholds import FLOAT32_TOLERANCE
from workbench.models import loading
from workbench.models.anatomy import ANATOMY, unsupported_reason
from workbench.models.anatomy.lowering import encoder_of, outline
from workbench.models.loading import ModelLike
from workbench.optimizations.packed.conversion import revert
from workbench.runtime.ops import Embedding, OperatorList, of_kind
from workbench.tasks import task_of
from workbench.tasks.tensors import real_outputs
from workbench.tensorizer import torchscript
from workbench.tensorizer.building import Source
from workbench.tensorizer.encoder import JOINED_MODULE, TextModel
from workbench.tensorizer.probe import PROBE

CPU = torch.device("cpu")
# Post-norm encoders over a learned table of positions, whose tokenizers script.
JOINABLE = ("xlm", *(name for name, anatomy in ANATOMY.items() if anatomy.encoder == ANATOMY["xlm-roberta"].encoder))


def join(model: ModelLike, tensorizer: nn.Module | None = None, *, head: bool = True) -> Any:
    """One scripted module, in float32 on the CPU, from what `tensorize` takes to the model's logits.

    It gives the last hidden states if the model has no task head, or `head` is False. `tensorizer` defaults to
    `script(model)`.
    """
    torchscript.require()
    config, _ = loading.config_of(model)
    if config.model_type not in JOINABLE:
        raise Unsupported(f"A tensorizer can be joined to {', '.join(JOINABLE)}, and not to {config.model_type}.")
    operators = outline(config, ANATOMY[config.model_type].stacks[0])
    if reason := JOINED_MODULE.refusal(config.model_type, operators) or unsupported_reason(config):
        raise Unsupported(reason)
    source = None
    if tensorizer is None:
        source = Source.of(model)
        tensorizer = source.script()
    elif not all(hasattr(tensorizer, name) for name in ("tensorize", "max_length", "largest_id")):
        raise BadArgument(f"Expected an XLMTensorizer or the result of script(), and got {type(tensorizer).__name__}.")
    if isinstance(model, nn.Module):  # it needs no tokenizer
        model = loading.wrap(model)
    subject = loading.load(model, source and source.hub, device=CPU, dtype=torch.float32)
    if source and subject.sentences.lower_case:
        raise Unsupported(
            f"{subject.name} lower-cases texts before its tokenizer (do_lower_case), which a tensorizer does not. "
            "Lower-case them yourself, and give tensorizer=wb.tensorizer.script(model)."
        )
    for note in subject.notes:
        warnings.warn(note, stacklevel=2)

    with exclusive(CPU), torch.inference_mode(False), torch.no_grad():
        original = revert(subject.model)
        original = original if head else original.base_model
        stack, has_head = encoder_of(original), task_of(original).has_head
        if has_head and (not stack.head or JOINED_MODULE.lacks(stack.head)):
            name = type(original).__name__
            raise Unsupported(f"This {name}'s head is not covered. Leave it out with head=False, or --no-head.")
        _check_fit(tensorizer, stack)
        joined = torchscript.compiled(TextModel(tensorizer, stack, stack.head if has_head else ()))
        _verify(joined, original)
    return joined


def save(module: nn.Module, path: str | os.PathLike[str]) -> Path:
    """`torch.jit.save`, but an older file stays as it is until the new one is whole."""
    torchscript.require()
    path = as_path(path)
    with staged(path) as draft:
        torchscript.write(torchscript.compiled(module), draft)
    return path


def _check_fit(tensorizer: Any, stack: OperatorList) -> None:
    words = of_kind(Embedding, stack)[0]
    if tensorizer.max_length > stack.longest:
        raise BadArgument(f"max_length is {tensorizer.max_length}, and the model has {stack.longest} positions.")
    if tensorizer.largest_id >= (count := len(words.tokens)):
        raise BadArgument(
            f"The tensorizer gives ids up to {tensorizer.largest_id}, and the model has {count} embeddings."
        )
    for name, number in tensorizer.languages.items():
        if words.languages is not None and number >= (count := len(words.languages)):
            raise BadArgument(f"The language {name} has the id {number}, and the model has {count} languages.")


def _verify(joined: Any, model: PreTrainedModel) -> None:
    """On a ragged batch, against transformers' model on the tensorizer's own tensors."""
    tensorizer = joined.tensorizer
    rows = [["Yes"], [PROBE[0], "No"][: 2 if tensorizer.max_length >= 4 else 1], [""], [PROBE[0][:30]]]
    names = list(tensorizer.languages) or ["en"]
    call: dict[str, Any] = {"languages": [[names[-i % len(names)] for i in range(len(row))] for row in rows]}
    if joined.input_type() == "text":
        call["texts"] = rows
    else:
        call["tokens"] = [[text.split() for text in row] for row in rows]

    ids, mask, languages, _ = tensorizer(**call)
    extra = {"langs": languages} if joined.embeddings.reads_languages else {}
    outputs = model(input_ids=ids, attention_mask=mask, return_dict=False, **extra)
    expected = torch.stack(outputs[:2], dim=-1) if task_of(model).outputs[1:] else outputs[0]
    with warnings.catch_warnings(action="ignore"):  # torch calls nested tensors a prototype, once, on the first
        actual = joined(**call)
    differences = Differences()
    want, got = (real_outputs({"its output": output}, [mask.bool()], {}) for output in (expected, actual))
    differences.add(want, got, 0)
    if differences.fault or (error := differences.worst()["its output"][0]) > FLOAT32_TOLERANCE:
        cause = differences.fault or f"its output is off by {error:.1e}, over the {FLOAT32_TOLERANCE:.1e} allowed"
        raise Unsupported(f"The joined module differs from the model on a probe: {cause}.")
