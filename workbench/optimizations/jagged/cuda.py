"""The packed engines for CUDA, and which of them a stack gets."""

from importlib import import_module

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from workbench.kernels.compiling import TritonAttempt, is_before_ampere
from workbench.kernels.encoder import varlen
from workbench.kernels.encoder.torch_ops import triton_unsupported_reason
from workbench.optimizations.jagged.graphed import Capacity, GraphedEngine
from workbench.optimizations.packed.engine import Attend, Engine
from workbench.optimizations.packed.packing import pack
from workbench.runtime.ops import Add, OperatorList


def cuda_engine(stack: OperatorList) -> Engine:
    weight, head_width = stack.weight, stack.attention.head_width
    if not (reason := triton_unsupported_reason(weight, head_width)):
        engine = TritonEngine(stack)
        with TritonAttempt("PyTorch's own attention") as attempt:
            engine.compile()
            return engine
        reason = attempt.failure
    eager = EagerEngine(stack, reason)
    dtypes = (torch.float32, torch.float16, *(() if is_before_ampere(weight.device) else (torch.bfloat16,)))
    if eager.by_distance or weight.dtype not in dtypes or head_width % varlen.HEAD_STEP:
        return eager
    return VarlenEngine(stack, reason)


class TritonEngine(GraphedEngine):
    def __init__(self, stack: OperatorList) -> None:
        norm_first = isinstance(stack.layers[0][-1], Add)
        super().__init__(stack, "Triton for attention" + ("" if norm_first else " and residual-plus-norm"))
        self._kernels = import_module("workbench.kernels.encoder.triton_ops")  # Triton is not installed everywhere
        self.add_norm = self._kernels.add_norm

    def compile(self) -> None:
        """Send two tokens through every layer. That copies no weight, so it is hidden from `WeightSnapshot`."""
        tokens = self.stack.weight.new_zeros(2, self.width)
        with torch.cuda.device_of(tokens), _disable_current_modes():
            self.output(next(self.groups(pack((1, 2), None))), tokens, embed=False)

    def needs(self, lengths: np.ndarray) -> Capacity:
        return (int((-(-lengths // self._kernels.TILE)).sum()),)

    def layout(self, lengths: np.ndarray, capacity: Capacity) -> np.ndarray:
        layout, tiles = np.zeros(3 * capacity[0], np.int64), self._kernels.tile_table(lengths)
        layout[: tiles.size] = tiles.ravel()
        return layout

    def attention(self, layout: Tensor, capacity: Capacity, columns: Tensor) -> Attend:
        return self._kernels.Tiles(layout.view(-1, 3), columns).attend


class VarlenEngine(GraphedEngine):
    def __init__(self, stack: OperatorList, reason: str) -> None:
        super().__init__(stack, f"PyTorch's variable-length attention (as {reason})")

    def needs(self, lengths: np.ndarray) -> Capacity:
        return len(lengths), int(lengths.max(initial=1))

    def layout(self, lengths: np.ndarray, capacity: Capacity) -> np.ndarray:
        return varlen.offsets_of(lengths, capacity[0])

    def attention(self, layout: Tensor, capacity: Capacity, columns: Tensor) -> Attend:
        return varlen.Offsets(layout, capacity[1]).attend


class EagerEngine(Engine):
    def describe(self) -> str:
        return (
            f"{self._layers_text}, through PyTorch's own operators, with attention on padded rows and without CUDA "
            f"graphs, as {self._note}."
        )
