"""From a converted model to the runtime's generator, on the weights that its fast path has packed already."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import Cache, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput

from workbench.data.samples import random_tokens
from workbench.errors import Unsupported
from workbench.kernels import machine
from workbench.kernels.encoder.int8 import quantize_weights
from workbench.kernels.threads import TorchThreads
from workbench.models.anatomy import ANATOMY
from workbench.models.anatomy.lowering import decoder_of, encoder_of, outline, stack_of
from workbench.models.anatomy.parts import root_of
from workbench.optimizations.jagged import native
from workbench.optimizations.probe import probe_batch, verify_logits
from workbench.runtime.kernels.steps import Arena
from workbench.runtime.native import decoder, layout
from workbench.runtime.native.generator import NativeGenerator
from workbench.runtime.ops import Embedding, Linear, OperatorList, Screen, of_kind
from workbench.runtime.ops.panels import Panels
from workbench.tasks import Task

_SCREENED_AT_ONCE = 1024  # tokens of the vocabulary
# Rounding a token of n values twice leaves an error under √n / 25,000 of its length, and summing in float32 far less.
_TOKEN_ERROR = 1 / 20_000
_PROBE_STEPS = 3


def unsupported_reason(config: PreTrainedConfig, task: Task) -> str | None:
    """Why our kernels do not run the steps of a model that generates, if they do not."""
    anatomy = ANATOMY.get(config.model_type)
    if not (anatomy and anatomy.decoder):
        return f"they do not know {config.model_type}'s decoder"
    in_encoder = native.unsupported_reason(outline(config, anatomy.encoder), "fp32") if anatomy.encoder else None
    in_decoder = decoder.unsupported_reason(outline(config, anatomy.decoder, task))
    return in_encoder or in_decoder or machine.unsupported_reason()


def generator_of(model: PreTrainedModel, first: native.NativeEngine, conversion: Any) -> NativeGenerator:
    """`first` is the engine of its encoder, or of a decoder's prompts. `conversion` packs an encoder's decoder."""
    target, paths = machine.host(), ANATOMY[model.config.model_type].decoder
    assert target and paths
    own, (root, config) = decoder_of(model), root_of(model, paths)
    inside = first.weights
    if own.memory:
        inside = conversion.weights(root, native.packed_part(stack_of(root, paths, config), config))
    encoder = _encoder(model, first, of_kind(Embedding, own)[0].tokens) if own.memory else None
    return NativeGenerator(whole_decoder(own, inside), encoder, target, TorchThreads(target))


def whole_decoder(own: OperatorList, inside: OperatorList) -> OperatorList:
    """From the model's own list, and its layers and memory as they were packed. The output layer is never rounded."""
    whole = layout.packed_decoder(own, inside, arena := Arena(), native.as_array)
    return replace(whole, head=(_screen(of_kind(Linear, own.head)[-1].weight, arena), *whole.head))


def step_bytes(generator: NativeGenerator, tokens: int = 0) -> int:
    """What one step of greedy search reads: the weights, and the keys and values of so many tokens."""
    stack, sizes = generator.decoder.stack, generator.decoder.stack.attention
    matrices: list[Linear | Screen] = [*of_kind(Linear, chain(*stack.layers)), *of_kind(Screen, stack.head)]
    cached = 2 * len(stack.layers) * sizes.key_heads * sizes.head_width * generator.decoder.cache_dtype.itemsize
    return sum(part.nbytes for op in matrices for part in op.weight.parts) + tokens * cached


def _encoder(model: PreTrainedModel, first: native.NativeEngine, decoder_words: Tensor) -> OperatorList:
    if first.runs_front:
        return first.weights
    own = encoder_of(model)
    own = native.without_float_words(own) if of_kind(Embedding, own)[0].tokens is decoder_words else own
    ends = layout.packed(replace(own, layers=own.layers[:1]), Arena(), native.as_array)
    return replace(ends, layers=first.weights.layers)


def _screen(weight: Tensor, arena: Arena) -> Screen:
    """By the Cauchy-Schwarz inequality, a logit is off by at most the length of its row's error times the input's."""

    def rounded(rows: Tensor) -> tuple[Tensor, ...]:
        levels, scales = quantize_weights(rows, narrow=True)
        of_weights = (levels * scales[:, None]).sub_(rows).norm(dim=1)
        return levels, scales, of_weights + rows.norm(dim=1) * rows.shape[1] ** 0.5 * _TOKEN_ERROR

    parts = (rounded(rows.contiguous()) for rows in weight.detach().split(_SCREENED_AT_ONCE))
    levels, scales, errors = (torch.cat(each).numpy() for each in zip(*parts, strict=True))
    return Screen(Panels.of(levels, "int8", None, arena.copy), scales, errors)


def verify(generator: NativeGenerator, original: PreTrainedModel, simulation: PreTrainedModel | None = None) -> None:
    """Raise `Unsupported` unless a prompt and a few steps give the original's logits, or a lossy one's simulation's."""
    config, source = original.config, dict[str, Any]()
    if not config.is_encoder_decoder:
        ids = probe_batch(original)["input_ids"][1:2]
        steps = generator.start(1)
    elif original.main_input_name == "input_ids":
        source["input_ids"] = ids = random_tokens(config, [_PROBE_STEPS + 4])["input_ids"]
        steps = generator.start(generator.encode(ids.tolist()))
    else:  # the encoder has been proved, and a window of audio takes long
        encoded = torch.randn(1, 7, generator.decoder.stack.width, generator=torch.Generator().manual_seed(0))
        source["encoder_outputs"], ids = BaseModelOutput(encoded), torch.arange(1, _PROBE_STEPS + 3)[None]
        steps = generator.start([encoded[0].numpy()])
    ids = ids[:, : generator.decoder.longest] % generator.decoder.vocabulary
    first = 1 if generator.decoder.stream else max(1, ids.shape[1] - _PROBE_STEPS)
    pieces, found = [ids[:, :first], *ids[:, first:].split(1, dim=1)], list[np.ndarray]()
    for piece in pieces:
        steps.feed(piece.tolist())
        found.append(steps.logits().values)
    expected = [torch.cat(list(_stepwise(model, source, pieces))) for model in (original, simulation) if model]
    try:
        verify_logits(torch.from_numpy(np.concatenate(found)), *expected)
    except Unsupported as error:
        raise Unsupported(f"In the steps of generation: {error}") from error


def _stepwise(model: PreTrainedModel, source: dict[str, Any], pieces: list[Tensor]) -> Iterator[Tensor]:
    name, kept = "decoder_input_ids" if source else "input_ids", dict[str, Any]()
    for piece in pieces:
        with torch.no_grad():
            outputs = model(**source, **kept, **{name: piece}, use_cache=True, return_dict=True)
        kept = {key: value for key, value in outputs.items() if isinstance(value, Cache)}
        yield outputs.logits[:, -1]
