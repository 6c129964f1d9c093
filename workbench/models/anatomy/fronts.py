"""The operators between an image or a waveform and the layers, and the pooling by attention that SigLIP has."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig

from workbench.models.anatomy.parts import BLANK, Reader, tensor_of
from workbench.models.anatomy.paths import PatchPaths, WavePaths
from workbench.runtime import ops
from workbench.runtime.ops import CHANGE, HIDDEN, INNER, KEY, NORMED, VALUE, Operator


def patches(read: Reader, paths: PatchPaths, config: PreTrainedConfig) -> ops.Patches:
    def of_module(module: Any) -> ops.Patches | None:
        if not _computes_as(module, nn.Conv2d) or module.stride != module.kernel_size:
            return None
        weight, size = tensor_of(module, "weight"), config.image_size
        size = (size, size) if isinstance(size, int) else tuple(size)
        table, *leading = (read.parameter(path).view(-1, len(weight)) for path in (paths.positions, *paths.leading))
        grid = table[len(leading) :].unflatten(0, (size[0] // weight.shape[2], -1))
        tokens = [token + position for token, position in zip(leading, table, strict=False)]
        tokens += [read.parameter(paths.registers)[0]] if paths.registers else []
        first = torch.cat([table[:0], *tokens])
        return ops.Patches(weight, tensor_of(module, "bias"), grid, first, size, paths.resizing)

    return read.find(paths.projection, of_module, ops.Patches(BLANK, BLANK, BLANK, BLANK, (1, 1), paths.resizing))


def convolution(read: Reader, path: str, activation: str | None = None, groups: int = 1) -> ops.Convolution:
    """`groups` is what the config says, for an outline."""

    def of_module(module: Any) -> ops.Convolution | None:
        if not _computes_as(module, nn.Conv1d):
            return None
        weight, bias = tensor_of(module, "weight"), tensor_of(module, "bias")
        return ops.Convolution(weight, bias, module.stride[0], module.padding[0], activation, module.groups)

    return read.find(path, of_module, ops.Convolution(BLANK, BLANK, 1, 0, activation, groups))


def from_waveform(read: Reader, paths: WavePaths, config: PreTrainedConfig) -> Iterator[Operator]:
    """Its features stay in NORMED, since wav2vec2 returns those too."""
    activation = ops.SAME_ACTIVATIONS.get(config.feat_extract_activation, config.feat_extract_activation)
    for number in range(len(config.conv_kernel)):
        layer = partial(paths.layers.format, number)
        if config.feat_extract_norm == "group" and number:
            yield convolution(read, layer("conv"), activation)
            continue
        yield convolution(read, layer("conv"))
        if config.feat_extract_norm == "group":
            yield read.find(layer("layer_norm"), _instance_norm, ops.InstanceNorm(BLANK, BLANK, 0))
        else:
            yield read.norm(layer("layer_norm"))
        yield ops.Activation(activation)
    if norm := read.norm(paths.norm):
        yield norm.on(HIDDEN, to=NORMED)
    yield read.linear(paths.projection).on(NORMED if norm else HIDDEN, to=HIDDEN)
    positions = convolution(read, paths.positions, groups=config.num_conv_pos_embedding_groups)
    yield replace(positions, same_length=True).on(HIDDEN, to=CHANGE)
    yield from (ops.Activation(activation).on(CHANGE), ops.Add().on(HIDDEN, CHANGE))


def attention_pooling(read: Reader, path: str, activation: str) -> Iterator[Operator]:
    """One learned query attends to every token. It is fixed, so one linear layer gives the scores of all its heads."""

    def projections(module: Any) -> tuple[ops.Linear, ...]:
        attention, heads = module.attention, (module.attention.num_heads, -1)
        queries, keys, values = map(ops.Linear, attention.in_proj_weight.chunk(3), attention.in_proj_bias.chunk(3))
        query = (queries.weight @ module.probe.flatten() + queries.bias) * attention.head_dim**-0.5
        scores = ops.Linear((query[:, None] * keys.weight).unflatten(0, heads).sum(dim=1), None)
        return scores, values, ops.Linear(attention.out_proj.weight, attention.out_proj.bias)

    scores, values, output = read.find(path, projections, [ops.Linear(BLANK, None)] * 3)
    yield from (scores.on(HIDDEN, to=KEY), values.on(HIDDEN, to=VALUE), ops.AttentionPool().on(KEY, VALUE, to=HIDDEN))
    yield from (output, read.norm(f"{path}.layernorm").on(HIDDEN, to=NORMED))
    up = replace(read.linear(f"{path}.mlp.fc1"), activation=ops.SAME_ACTIVATIONS.get(activation, activation))
    yield from (up.on(NORMED, to=INNER), read.linear(f"{path}.mlp.fc2").on(INNER, to=CHANGE))
    yield ops.Add().on(HIDDEN, CHANGE)


def _computes_as(module: nn.Module, kind: type[nn.Module]) -> bool:
    """A weight norm makes a subclass, which has the same `forward`."""
    return type(module).forward is kind.forward


def _instance_norm(module: Any) -> ops.InstanceNorm | None:
    is_by_channel = type(module) is nn.GroupNorm and module.num_groups == module.num_channels
    return ops.InstanceNorm(module.weight, module.bias, module.eps) if is_by_channel else None
