"""Changes to a section of a list that several back ends make before they translate it."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from types import ModuleType

from . import KEY, QKV, QUERY, VALUE, Add, Array, Linear, Norm, Operator, Operators, Quantize, of_kind


def fuse_add_norm(operators: Operators) -> Operators:
    """A sum that is only there for the layer norm after it becomes that norm's two inputs."""
    fused: list[Operator] = []
    for op in operators:
        is_in_place = type(op) is Norm and op.bias is not None and op.inputs == (op.output,)
        if is_in_place and fused and isinstance(fused[-1], Add) and fused[-1].output == op.output:
            op = op.on(*fused.pop().inputs, to=op.output)
        fused.append(op)
    return tuple(fused)


def join_projections(layer: Operators, arrays: ModuleType) -> Operators:
    """With one linear layer for the query, key and value, which holds a copy. `arrays` is numpy or torch."""
    parts = [op for op in of_kind(Linear, layer) if op.output in (QUERY, KEY, VALUE)]
    joined = replace(parts[0], weight=arrays.concatenate([op.weight for op in parts]), output=QKV)
    if kinds := [op.bias.dtype for op in parts if op.bias is not None]:
        biases = [arrays.zeros_like(op.weight[:, 0], dtype=kinds[0]) if op.bias is None else op.bias for op in parts]
        joined = replace(joined, bias=arrays.concatenate(biases))
    if joined.scales is not None:
        joined = replace(joined, scales=arrays.concatenate([op.scales for op in parts]))
    return tuple(joined if op is parts[0] else op for op in layer if op not in parts[1:])


def rearrange(operators: Operators, changes: Mapping[str, Callable[[Array], Array]]) -> Iterator[Operator]:
    """Reorder or pad the channels of some buffers, in the linear layers that write and read them.

    `changes` has a function for each such buffer, which does that to the first axis of an array.
    """
    rounded: dict[str, Callable[[Array], Array]] = {}
    for op in operators:
        reads, writes = {**changes, **rounded}.get(op.inputs[0]), changes.get(op.output)
        if isinstance(op, Quantize):
            op, rounded = (op.with_arrays(reads), {op.output: reads}) if reads else (op, {})
        elif isinstance(op, Linear):
            op = replace(op, weight=reads(op.weight.T).T) if reads else op
            op = op.with_arrays(writes) if writes else op
        yield op
