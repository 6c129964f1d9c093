"""The encoder on packed tokens, through PyTorch's own operators."""

import sys
from collections.abc import Callable, Iterator

from torch import Tensor

from workbench.kernels import native
from workbench.optimizations.engine import Engine, LayerWeights
from workbench.optimizations.packing import Packing

CPU_GROUP_TOKENS = 2048  # so that activations stay in cache, and in memory that the allocator reuses


class PackedEngine(Engine):
    def describe(self) -> str:
        layers = f"{len(self.weights)} of {len(self.weights)} layers on packed tokens"
        if self.device.type == "cuda":
            return f"{layers}, through PyTorch's own operators and without CUDA graphs, as Triton is not installed."
        products = "oneDNN's" if native.uses_onednn(self.weights[0].up[0]) else "PyTorch's"
        return f"{layers}, with {products} matrix products and attention on each row at its own length."

    def groups(self, packing: Packing) -> Iterator[tuple[slice, list[int]]]:
        return packing.groups(CPU_GROUP_TOKENS if self.device.type == "cpu" else sys.maxsize)

    def layers(self, tokens: Tensor, lengths: list[int]) -> Iterator[Tensor]:
        return self._layers(tokens, native.Segments(lengths).attend)

    def _layers(self, x: Tensor, attend: Callable[..., Tensor]) -> Iterator[Tensor]:
        for weights in self.weights:
            mixed = attend(*native.linear(x, *weights.qkv).unflatten(1, (3, self.stack.heads, -1)).unbind(1)).flatten(1)
            x = self.add_norm(native.linear(mixed, *weights.output), x, *weights.attention_norm)
            x = self.add_norm(native.linear(self._widen(x, weights), *weights.down), x, *weights.norm)
            yield x

    def _widen(self, x: Tensor, weights: LayerWeights) -> Tensor:
        return self.activate(native.linear(x, *weights.up))
