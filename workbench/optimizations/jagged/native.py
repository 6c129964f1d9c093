"""The engine for a CPU: the runtime's own kernels, as a saved folder runs them, between a converted model's tensors."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedConfig

from workbench.kernels import machine
from workbench.kernels.threads import TorchThreads
from workbench.models.anatomy import ANATOMY
from workbench.optimizations.packed.engine import Engine, Group
from workbench.optimizations.packed.packing import COLUMN, TOKEN, Packing
from workbench.runtime.kernels.steps import Arena
from workbench.runtime.native import layout
from workbench.runtime.native import stack as native
from workbench.runtime.native.front import FRONT, GROUP_TOKENS, Front, without_front
from workbench.runtime.native.stack import LAYERS, OTHER_EMBEDDINGS, WORDS, NativeStack
from workbench.runtime.ops import Embedding, Linear, OperatorList, of_kind
from workbench.units import size_text


def unsupported_reason(stack: OperatorList, precision: str) -> str | None:
    """Why our kernels do not run a list or an outline on this machine, if they do not."""
    return native.unsupported_reason(without_front(stack)) or machine.unsupported_reason(precision)


def refusal(precision: str, reason: str) -> str:
    return f"Our {precision} kernels are of no use here: {reason}."


def layer_bytes(stack: OperatorList) -> int:
    return sum(op.weight.nbytes for op in of_kind(Linear, chain(*set(stack.layers))))


def as_array(tensor: Tensor) -> np.ndarray:
    """A copy, since torch cannot watch memory for writes once NumPy has seen it."""
    return tensor.detach().clone().numpy()


def packed_part(stack: OperatorList, config: PreTrainedConfig) -> OperatorList:
    """Without the ends of the list that a converted model leaves to its own code."""
    is_whole = ANATOMY[config.model_type].is_plain_encoder or (stack.has_front and not FRONT.lacks(stack.embeddings))
    return replace(stack, head=()) if is_whole else replace(stack, embeddings=(), final=(), head=())


def without_float_words(stack: OperatorList) -> OperatorList:
    """The engine looks those up in the model's own table, which may be larger than all its layers."""
    words, *others = stack.embeddings or [None]
    if isinstance(words, Embedding) and words.row_scales is None:
        return replace(stack, embeddings=(replace(words, tokens=None, languages=None), *filter(None, others)))
    return stack


def packed(stack: OperatorList) -> OperatorList:
    return layout.packed(without_float_words(stack), Arena(), as_array)


class NativeEngine(Engine):
    """`stack` is the model's own list. `weights` is the one that runs, from `packed`, and may be in lower precision."""

    def __init__(self, stack: OperatorList, weights: OperatorList, note: str = "") -> None:
        target = machine.host()
        assert target
        threads, self.runs_front = TorchThreads(target), weights.has_front
        self.weights, self._native = weights, NativeStack(without_front(weights), target, threads)
        if self.runs_front:
            self._front = Front(weights.embeddings, self._native, target, threads)
        words = weights.find(Embedding)
        self.looks_up_words = bool(words and words.tokens is not None)
        super().__init__(replace(stack, after_first_layer=()), note)  # the native first layer includes that

    def translate(self, layer: tuple[object, ...]) -> tuple[object, ...]:
        return layer

    def describe(self) -> str:
        parts = (part for op in of_kind(Linear, chain(*set(self.weights.layers))) for part in op.weight.parts)
        size = size_text(sum(part.nbytes for part in parts))
        front = " They also run the front end, in float32, unless each layer's output is asked for." * self.runs_front
        return f"{self._layers_text}, with {self._native} on {size} of packed weights.{front}{self._note}"

    def encode_arrays(self, inputs: Sequence[Tensor], first_only: bool) -> list[dict[str, Tensor]]:
        """The buffers of each image or stretch of audio, as `Front.encode` gives them."""
        encoded = self._front.encode((given.numpy(force=True) for given in inputs), first_only)
        return [{name: torch.from_numpy(rows) for name, rows in buffers.items()} for buffers in encoded]

    def groups(self, packing: Packing) -> Iterator[Group]:
        for span, lengths in packing.groups(GROUP_TOKENS * torch.get_num_threads()):
            yield Group(torch.from_numpy(packing.table[:, span]), lengths)

    def embedded(self, group: Group, given: Tensor | None, embed: bool) -> Tensor:
        return self._up_to(LAYERS, group, given) if embed or given is None else given

    def output(self, group: Group, given: Tensor | None, embed: bool) -> Tensor:
        if embed:
            return self._up_to(None, group, given)
        return self._run(group, given, LAYERS, LAYERS + len(self.stack.layers))

    def layer(self, x: Tensor, index: int, group: Group) -> Tensor:
        return self._run(group, x, LAYERS + index, LAYERS + index + 1)

    def _up_to(self, stop: int | None, group: Group, words: Tensor | None) -> Tensor:
        if words is None and not self.looks_up_words:
            words = F.embedding(group.table[TOKEN], of_kind(Embedding, self.stack.embeddings)[0].tokens)
        return self._run(group, words, WORDS if words is None else OTHER_EMBEDDINGS, stop)

    def _run(self, group: Group, given: Tensor | None, start: int, stop: int | None) -> Tensor:
        values = None if given is None else given.numpy(force=True)
        kept: list[np.ndarray] | None = None if group.kept is None else []
        hidden = self._native.run(group.table.numpy()[COLUMN:], group.lengths, values, start, stop, kept)
        if group.kept is not None:
            group.kept += map(torch.from_numpy, kept or ())
        return torch.from_numpy(hidden)
