"""The engine for x86-64: a stack's layers as one program of our own kernels, on weights that are packed once."""

import itertools
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from workbench.kernels.encoder import x86
from workbench.kernels.encoder.int8 import Smoothing
from workbench.kernels.encoder.x86 import attention, tokens
from workbench.kernels.encoder.x86.functions import ACTIVATIONS
from workbench.kernels.encoder.x86.linear import Write, linear
from workbench.kernels.encoder.x86.program import Program
from workbench.kernels.encoder.x86.steps import Arena, Step, round_up
from workbench.models.parts import Dense, Layer, Norm, Stack, bias_of
from workbench.models.positions import Rotary, RotaryTable
from workbench.optimizations.packed.engine import Engine, Group
from workbench.optimizations.packed.packing import COLUMN, POSITION, Packing, host
from workbench.optimizations.quantization import Plan, describe_float
from workbench.units import size_text

GROUP_TOKENS = 1024  # for each thread
# The buffers. Those from ANGLES on hold the rotary angles, one for each set of frequencies.
HIDDEN, QKV, CONTEXT, NORMED, ROUNDED, INNER, ANGLES = range(7)


def unsupported_reason(stack: Stack, precision: str) -> str | None:
    """Why our kernels do not run this stack, if they do not."""
    weight = stack.layers[0].up.weight
    if not weight.is_cpu or weight.dtype != torch.float32:
        return f"they take float32 weights on a CPU, and these are {weight.dtype} on {weight.device}"
    if stack.activation not in ACTIVATIONS:
        return f"they lack the activation {stack.activation}"
    if stack.head_width > attention.WIDEST_HEAD:
        return f"they take heads up to {attention.WIDEST_HEAD} wide"
    return x86.unsupported_reason(precision)


def layer_bytes(stack: Stack) -> int:
    layers = {id(layer): layer for layer in stack.layers}.values()
    blocks = ((x.attention.query, x.attention.key, x.attention.value, x.attention.output) for x in layers)
    parts = itertools.chain(*blocks, *((layer.gate, layer.up, layer.down) for layer in layers))
    return sum(part.weight.nbytes for part in parts if part)


class NativeEngine(Engine):
    def __init__(self, stack: Stack, precision: str, plan: Plan | None = None) -> None:
        super().__init__(stack)
        isa = x86.host()
        assert isa
        self._isa, self._precision, self._plan, self._arena = isa, precision, plan, Arena()
        self._head = round_up(stack.head_width, attention.HEAD_STEP)
        self._rotaries = list(dict.fromkeys(layer.rotary for layer in stack.layers if layer.rotary))
        # Our kernel turns neighbours, so where a model turns two halves, they are interleaved.
        order = torch.arange(stack.head_width, device="cpu")
        halves = 2 * self._rotaries[0].pairs if self._rotaries and stack.paths.rotary else 0
        self._order = torch.cat([order[:halves].view(2, halves // 2).T.flatten(), order[halves:]])
        self.kept_in_float = plan.kept_in_float(stack) if plan else ()
        self.int8_errors = plan.errors(stack) if plan else ()

        written = {id(layer): layer for layer in stack.layers}  # a shared layer is packed once
        by_layer = {key: list(self._layer_steps(layer)) for key, layer in written.items()}
        steps, self._starts = list[Step](), [0]
        for layer in stack.layers:
            steps += by_layer[id(layer)]
            self._starts.append(len(steps))
        context, inner = stack.heads * self._head, max(len(layer.up.weight) for layer in stack.layers)
        widths = {HIDDEN: stack.width, QKV: sum(self._heads) * self._head, CONTEXT: context, NORMED: stack.width}
        widths |= {INNER: inner, ROUNDED: round_up(max(stack.width, context, inner)) // 2}
        widths |= {ANGLES + number: 2 * self._head for number in range(len(self._rotaries))}
        self._program = Program(isa, steps, widths, scratch=(NORMED, ROUNDED, INNER))

    def _joined(self) -> list[Dense]:
        """The packed weights take their place."""
        return []

    def describe(self) -> str:
        kept = f" {describe_float(self.kept_in_float, self._float)}"
        return (
            f"{self._layers_text}, with our own {self._precision} kernels for {self._isa} "
            f"on {size_text(self._arena.size)} of packed weights.{kept * bool(self._plan)}"
        )

    def groups(self, packing: Packing) -> Iterator[Group]:
        holes = (self.by_distance or self.stack.paths.causal) and packing.has_holes
        for span, lengths in packing.groups(GROUP_TOKENS * torch.get_num_threads()):
            table = packing.table[:, span]
            memo = {"segments": attention.segments(lengths, table[COLUMN] if holes else None)}
            yield Group(torch.from_numpy(table), lengths, memo=memo)

    def output(self, group: Group, x: Tensor | None, embed: bool) -> Tensor:
        x, done = self._embed(group.table, x) if embed or x is None else x, 0
        if self.stack.side_convolution:
            x, done = self._convolved(self._run(x, group, 0, 1), x, group.table), 1
        count = len(self.stack.layers)
        return self._finished(self._run(x, group, done, count) if done < count else x, embed)

    def layer(self, x: Tensor, index: int, group: Group, kept: list[Tensor] | None = None) -> Tensor:
        x = self._run(x, group, index, index + 1)
        if kept is not None:
            rows = self._program.workspace(len(x)).rows[QKV][: len(x), : sum(self._heads) * self._head]
            _, k, v = torch.from_numpy(rows).unflatten(1, (-1, self._head)).split(self._heads, dim=1)
            kept += [k[..., self._order.argsort()], v[..., : self.stack.head_width].clone()]
        return x

    def _run(self, x: Tensor, group: Group, first: int, stop: int) -> Tensor:
        space, (count, width) = self._program.workspace(len(x)), x.shape
        hidden = space.rows[HIDDEN][:count]
        hidden[:, :width], hidden[:, width:] = x.numpy(force=True), 0
        for number, rotary in enumerate(self._rotaries):
            if rotary not in group.memo:
                group.memo[rotary] = self._turns(rotary, group.table[POSITION]).numpy(force=True)
            space.rows[ANGLES + number][:count, : 2 * self._head] = group.memo[rotary]
        steps = range(self._starts[first], self._starts[stop])
        self._program.run(space, steps, group.memo["segments"], host(group.table)[COLUMN])
        return torch.from_numpy(hidden[:, :width].copy())

    def _turns(self, rotary: Rotary | RotaryTable, positions: Tensor) -> Tensor:
        """For each token, a padded head of cosines, and one of signed sines. Past the pairs, nothing turns."""
        (cos, sin), rest = rotary.angles(positions), (0, self._head - 2 * rotary.pairs)
        cosines, sines = (torch.stack(pair, dim=-1).flatten(1) for pair in ((cos, cos), (-sin, sin)))
        return torch.cat([F.pad(cosines, rest, value=1), F.pad(sines, rest)], dim=1)

    @property
    def _float(self) -> str:
        """The precision of a product that int8 would harm."""
        return "bf16" if self._isa.bf16 else "fp32"

    def _layer_steps(self, layer: Layer) -> Iterator[Step]:
        stack, block, arena = self.stack, layer.attention, self._arena
        before = stack.paths.norm_first
        parts = [(block.query, self._order), (block.key, self._order), (block.value, None)]
        weights = [self._by_head(part.weight, order) for part, order in parts]
        biases = [self._by_head(bias_of(part), order) for part, order in parts]
        qkv = Dense(torch.cat(weights), torch.cat(biases), block.query.module)
        yield from self._product(HIDDEN, block.norm if before else None, [(qkv, QKV, None, "set")])

        start, rotated = 0, (layer.rotary, layer.rotary, layer.rotary if stack.rotates_values else None)
        for heads, norm, rotary in zip(self._heads, (block.query_norm, block.key_norm, None), rotated, strict=True):
            columns = range(start, start := start + heads * self._head, self._head)
            if norm:
                norm = Norm(norm.weight[self._order], None if norm.bias is None else norm.bias[self._order], norm.eps)
            if norm or rotary:
                angles = ANGLES + self._rotaries.index(rotary) if rotary else None
                yield tokens.rotate(arena, QKV, columns, stack.head_width, norm, angles)
        spec = self._specs[id(layer)]
        yield attention.attention(arena, (QKV, CONTEXT), stack.heads, stack.key_heads, stack.head_width, spec)
        output = block.output._replace(weight=self._by_head(block.output.weight.T).T)
        yield from self._residual(CONTEXT, output, block.output_norm)

        first: list[tuple[Dense, int, str | None, Write]] = [(layer.gate or layer.up, INNER, stack.activation, "set")]
        first += [(layer.up, INNER, None, "multiply")] if layer.gate else []
        yield from self._product(HIDDEN, layer.norm if before else block.norm, first)
        yield from self._residual(INNER, layer.down, layer.down_norm)
        if not before:
            yield tokens.prepare(arena, stack.width, (HIDDEN, HIDDEN, ROUNDED), layer.norm, "fp32")

    def _residual(self, source: int, dense: Dense, norm: Norm | None) -> Iterator[Step]:
        """Add a block's last product to the hidden states, through a norm of its own if it has one."""
        if norm:
            yield from self._product(source, None, [(dense, NORMED, None, "set")])
            yield tokens.add_normed(self._arena, self.stack.width, (NORMED, HIDDEN), norm)
        else:
            yield from self._product(source, None, [(dense, HIDDEN, None, "add")])

    def _product(
        self, source: int, norm: Norm | None, layers: list[tuple[Dense, int, str | None, Write]]
    ) -> Iterator[Step]:
        """One pass that prepares the input, and then each layer that takes it, with its target and its epilogue."""
        first, precision, smoothing = layers[0][0], self._precision, None
        if self._plan and (not (smoothing := self._plan.smoothing(first)) or self._plan.in_float(first)):
            precision, smoothing = self._float, None
        if smoothing and source == CONTEXT:
            divisor = self._by_head(smoothing.divisor)
            smoothing = Smoothing(self._by_head(smoothing.center), divisor + (divisor == 0), smoothing.zero_point)
        normed = NORMED if norm and self.stack.paths.norm_first else source
        if norm or precision != "fp32":
            width = first.weight.shape[1]
            yield tokens.prepare(self._arena, width, (source, normed, ROUNDED), norm, precision, smoothing)
        for dense, target, activation, write in layers:
            weight, bias = smoothing.layer(dense.weight, dense.bias) if smoothing else (dense.weight, bias_of(dense))
            buffers, zero = (
                (normed if precision == "fp32" else ROUNDED, target),
                smoothing.zero_point if smoothing else 0,
            )
            yield from linear(self._arena, self._isa, weight, bias, buffers, precision, zero, activation, write)

    def _by_head(self, tensor: Tensor, order: Tensor | None = None) -> Tensor:
        """With each head along the first axis put in `order`, and padded."""
        heads = tensor.unflatten(0, (-1, self.stack.head_width))[:, slice(None) if order is None else order]
        filler = heads.new_zeros(len(heads), self._head - self.stack.head_width, *tensor.shape[1:])
        return torch.cat([heads, filler], dim=1).flatten(0, 1)
