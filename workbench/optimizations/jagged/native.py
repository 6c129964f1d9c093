"""The engine for x86-64: a list's layers as one program of our own kernels, on weights that are packed once."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import accumulate, chain
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from workbench.errors import Unsupported
from workbench.kernels.encoder import x86
from workbench.kernels.encoder.x86 import attention, tokens
from workbench.kernels.encoder.x86.functions import ACTIVATIONS
from workbench.kernels.encoder.x86.linear import Write, linear
from workbench.kernels.encoder.x86.program import Program
from workbench.kernels.encoder.x86.steps import Arena, Step, round_up
from workbench.optimizations.packed import engine
from workbench.optimizations.packed.engine import Engine, Group
from workbench.optimizations.packed.packing import COLUMN, POSITION, Packing, host
from workbench.runtime import ops
from workbench.runtime.ops import (
    Add,
    Attention,
    HeadNorm,
    Linear,
    Multiply,
    Norm,
    OperatorList,
    Quantize,
    Rotary,
    of_kind,
)
from workbench.runtime.ops.backend import Backend
from workbench.runtime.ops.passes import rearrange
from workbench.units import size_text

# Of the layers. The other sections of a list run in PyTorch.
KERNELS = Backend(
    "our kernels",
    {Norm, HeadNorm, Quantize, Linear, Rotary, Attention, Add, Multiply},
    "frequencies table limit scale causal window bias relative fills_cache",
    ACTIVATIONS,
)
GROUP_TOKENS = 1024  # for each thread
# The program's buffers. Those from ANGLES on hold the rotary angles, one for each set of them.
HIDDEN, QKV, CONTEXT, NORMED, ROUNDED, INNER, ANGLES = range(7)
_BUFFERS = {ops.HIDDEN: HIDDEN, engine.QKV: QKV, ops.CONTEXT: CONTEXT, ops.ROUNDED: ROUNDED, ops.INNER: INNER}
_BUFFERS |= {ops.NORMED: NORMED, ops.CHANGE: NORMED}  # a block has read its norm before it writes its change


def unsupported_reason(stack: OperatorList, precision: str) -> str | None:
    """Why our kernels do not run the layers of a list or an outline on this machine, if they do not."""
    if missing := KERNELS.lacks(chain(*stack.layers)):
        return f"they lack {missing}"
    if stack.attention.head_width > attention.WIDEST_HEAD:
        return f"they take heads up to {attention.WIDEST_HEAD} wide"
    return x86.unsupported_reason(precision)


def refusal(precision: str, reason: str) -> str:
    return f"Our {precision} kernels are of no use here: {reason}."


def layer_bytes(stack: OperatorList) -> int:
    return sum(op.weight.nbytes for op in of_kind(Linear, chain(*set(stack.layers))))


class NativeEngine(Engine):
    """The list says in which precision each linear layer runs. `stack.layers` then holds the steps of each layer."""

    def __init__(self, stack: OperatorList, note: str = "") -> None:
        roundings, sizes, isa = of_kind(Quantize, stack), stack.attention, x86.host()
        self._precision = max((op.precision for op in roundings), default="fp32")  # int8, if any layer is in it
        for precision in {"fp32", *(op.precision for op in roundings)}:
            if reason := unsupported_reason(stack, precision):
                raise Unsupported(refusal(precision, reason))
        assert isa
        if not isa.vnni and any(op.precision == "int8" and not op.narrow for op in roundings):
            raise Unsupported(f"These int8 weights need VNNI, and this CPU has {isa}. Quantize the model here.")
        self._isa, self._arena, self._sizes = isa, Arena(), sizes
        self._head = round_up(sizes.head_width, attention.HEAD_STEP)
        self._rotaries = {op.angles_id: op for op in of_kind(Rotary, stack)}
        # Our kernel turns neighbours, so where a model turns two halves, they are interleaved.
        order, rotary = torch.arange(sizes.head_width, device="cpu"), stack.find(Rotary)
        halves = 2 * rotary.pairs if rotary and rotary.frequencies is not None else 0
        self._order = torch.cat([order[:halves].view(2, halves // 2).T.flatten(), order[halves:]])
        super().__init__(stack, note)

        layers: Any = self.stack.layers
        self._starts = [0, *accumulate(map(len, layers))]
        context = sizes.heads * self._head
        inner = max(len(op.weight) for op in of_kind(Linear, chain(*stack.layers)) if op.output == ops.INNER)
        widths = {HIDDEN: self.width, QKV: sum(self._heads) * self._head, CONTEXT: context, NORMED: self.width}
        widths |= {INNER: inner, ROUNDED: round_up(max(self.width, context, inner)) // 2}
        widths |= {ANGLES + number: 2 * self._head for number in range(len(self._rotaries))}
        self._program = Program(isa, list(chain(*layers)), widths, scratch=(NORMED, ROUNDED, INNER))

    def translate(self, layer: ops.Operators) -> Iterator[Step]:
        """Neighbouring operators share a step where one kernel does both."""
        arena, turned, padded = self._arena, partial(self._by_head, order=self._order), partial(self._by_head)
        changes = {ops.QUERY: turned, ops.KEY: turned, ops.VALUE: padded, ops.CONTEXT: padded}
        rounding: Quantize | None = None
        rest: Any = engine.join_projections(tuple(rearrange(layer, changes)))
        while rest:
            match rest:
                case [HeadNorm() as norm, Rotary() as rotary, *rest]:
                    yield self._on_heads(norm.output, norm, rotary)
                case [HeadNorm() as norm, *rest]:
                    yield self._on_heads(norm.output, norm, None)
                case [Rotary() as rotary, *rest]:
                    yield self._on_heads(rotary.output, None, rotary)
                case [Norm(output=ops.CHANGE) as norm, Add(), *rest]:
                    yield tokens.add_normed(arena, (NORMED, HIDDEN), norm)
                case [Norm() as norm, Quantize() as rounding, Linear() as op, *_]:
                    yield tokens.prepare(arena, op.weight.shape[1], (*_buffers(norm), ROUNDED), norm, rounding)
                    rest = rest[2:]
                case [Norm() as norm, *rest]:
                    yield tokens.prepare(arena, len(norm.weight), (*_buffers(norm), ROUNDED), norm, None)
                case [Quantize() as rounding, Linear() as op, *_]:
                    source, rest = _BUFFERS[rounding.inputs[0]], rest[1:]
                    yield tokens.prepare(arena, op.weight.shape[1], (source, source, ROUNDED), None, rounding)
                case [Linear() as op, Add() | Multiply() as then, *rest]:
                    write: Write = "add" if isinstance(then, Add) else "multiply"
                    yield from self._linear(replace(op, output=then.output), rounding, write)
                case [Linear() as op, *rest]:
                    yield from self._linear(op, rounding, "set")
                case [Attention() as op, *rest]:
                    yield attention.attention(arena, (QKV, CONTEXT), op)
                case _:
                    raise Unsupported(f"Our kernels have no step that starts with {type(rest[0]).__name__}.")

    def describe(self) -> str:
        return (
            f"{self._layers_text}, with our own {self._precision} kernels for {self._isa} "
            f"on {size_text(self._arena.size)} of packed weights.{self._note}"
        )

    def groups(self, packing: Packing) -> Iterator[Group]:
        holes = (self.by_distance or self._sizes.causal) and packing.has_holes
        for span, lengths in packing.groups(GROUP_TOKENS * torch.get_num_threads()):
            table = packing.table[:, span]
            memo = {"segments": attention.segments(lengths, table[COLUMN] if holes else None)}
            yield Group(torch.from_numpy(table), lengths, memo=memo)

    def output(self, group: Group, given: Tensor | None, embed: bool) -> Tensor:
        stack, x, done = self.stack, self.embedded(group, given, embed), 0
        if stack.after_first_layer:
            x, done = self.run(stack.after_first_layer, group, hidden=self.layer(x, 0, group), embedded=x), 1
        x = self._run_layers(x, group, done, len(stack.layers)) if done < len(stack.layers) else x
        return self.run(stack.final, group, hidden=x) if embed else x

    def layer(self, x: Tensor, index: int, group: Group) -> Tensor:
        x = self._run_layers(x, group, index, index + 1)
        if group.kept is not None:
            rows = self._program.workspace(len(x)).rows[QKV][: len(x), : sum(self._heads) * self._head]
            _, k, v = torch.from_numpy(rows).unflatten(1, (-1, self._head)).split(self._heads, dim=1)
            group.kept += [k[..., self._order.argsort()], v[..., : len(self._order)].clone()]
        return x

    def _run_layers(self, x: Tensor, group: Group, first: int, stop: int) -> Tensor:
        space, (count, width) = self._program.workspace(len(x)), x.shape
        hidden = space.rows[HIDDEN][:count]
        hidden[:, :width], hidden[:, width:] = x.numpy(force=True), 0
        for number, (key, rotary) in enumerate(self._rotaries.items()):
            if key not in group.memo:
                group.memo[key] = self._turns(rotary, group.table[POSITION]).numpy(force=True)
            space.rows[ANGLES + number][:count, : 2 * self._head] = group.memo[key]
        steps = range(self._starts[first], self._starts[stop])
        self._program.run(space, steps, group.memo["segments"], host(group.table)[COLUMN])
        return torch.from_numpy(hidden[:, :width].copy())

    def _turns(self, rotary: Rotary, positions: Tensor) -> Tensor:
        """For each token, a padded head of cosines, and one of signed sines. Past the pairs, nothing turns."""
        (cos, sin), rest = engine.angles(rotary, positions), (0, self._head - 2 * rotary.pairs)
        cosines, sines = (torch.stack(pair, dim=-1).flatten(1) for pair in ((cos, cos), (-sin, sin)))
        return torch.cat([F.pad(cosines, rest, value=1), F.pad(sines, rest)], dim=1)

    def _linear(self, op: Linear, rounding: Quantize | None, write: Write) -> Iterator[Step]:
        return linear(self._arena, self._isa, op, _buffers(op), rounding if ops.ROUNDED in op.inputs else None, write)

    def _on_heads(self, buffer: str, norm: Norm | None, rotary: Rotary | None) -> Step:
        """On the query's, the key's or the value's part of QKV."""
        place = (ops.QUERY, ops.KEY, ops.VALUE).index(buffer)
        start = self._head * sum(self._heads[:place])
        columns = range(start, start + self._head * self._heads[place], self._head)
        angles = ANGLES + list(self._rotaries).index(rotary.angles_id) if rotary else None
        norm = norm and norm.with_arrays(lambda values: values[self._order])
        return tokens.rotate(self._arena, QKV, columns, len(self._order), norm, angles)

    def _by_head(self, tensor: Tensor, order: Tensor | None = None) -> Tensor:
        """With each head along the first axis put in `order`, and padded."""
        heads = tensor.unflatten(0, (-1, len(self._order)))[:, slice(None) if order is None else order]
        filler = heads.new_zeros(len(heads), self._head - len(self._order), *tensor.shape[1:])
        return torch.cat([heads, filler], dim=1).flatten(0, 1)


def _buffers(op: ops.Operator) -> tuple[int, int]:
    return _BUFFERS[op.inputs[0]], _BUFFERS[op.output]
