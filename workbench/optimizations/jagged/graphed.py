"""The packed encoder on CUDA: Triton kernels, replayed through CUDA graphs.

A graph has fixed shapes, so the tokens and the attention tiles are rounded up to a bucket. All that a call needs then
goes to the device in one copy, and the call is that copy, one replay, and the scatter into a fresh padded output.
"""

import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from workbench.kernels import gpu
from workbench.models.parts import Stack
from workbench.optimizations.engine import LayerWeights
from workbench.optimizations.jagged.packed import PackedEngine
from workbench.optimizations.packing import Packing, unpack

MOST_GRAPHS = 64
MOST_GRAPHED_TOKENS = 2**16  # past this, launches are lost in the arithmetic, and a graph would only hold memory


def bucket(tokens: int) -> int:
    """Round up by at most a sixteenth, and to a multiple of 32."""
    step = max(32, 1 << max(0, tokens.bit_length() - 5))
    return -(-tokens // step) * step


class Recorder:
    """Captures CUDA graphs into one memory pool. They may share it, as each result is copied out before the next."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._pool = device, torch.cuda.graph_pool_handle()
        self._side, self._last = torch.cuda.Stream(device), torch.cuda.current_stream(device)

    def capture(self, run: Callable[[], object]) -> Callable[[], None]:
        current = torch.cuda.current_stream(self._device)
        self._side.wait_stream(current)
        with torch.cuda.stream(self._side):
            run()  # compiles the kernels and sets up cuBLAS, neither of which can be captured
        current.wait_stream(self._side)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._pool, self._side, capture_error_mode="thread_local"):
            run()
        return graph.replay

    def take_turn(self) -> None:
        """Wait for the last call, if that was on another stream: the buffers are shared."""
        if (current := torch.cuda.current_stream(self._device)) != self._last:
            current.wait_stream(self._last)
            self._last = current


@dataclass(frozen=True)
class _Graph:
    replay: Callable[[], None]
    plan: Tensor  # its input: a packing's table, then the tile table, both padded with zeros
    output: Tensor  # (tokens, width)


class GraphedEngine(PackedEngine):
    add_norm = staticmethod(gpu.add_norm)

    def __init__(self, stack: Stack) -> None:
        super().__init__(stack)
        self._tanh_gelu = stack.activation == "gelu" and self.dtype.itemsize < 4
        self._recorder = Recorder(self.device)
        self._graphs: OrderedDict[tuple[int, int], _Graph] = OrderedDict()
        self._output = torch.empty(0, stack.width, dtype=self.dtype, device=self.device)
        self._lock = threading.Lock()

    def describe(self) -> str:
        gelu = ", and tanh GELU inside the matrix product" if self._tanh_gelu else ""
        return (
            f"{len(self.weights)} of {len(self.weights)} layers on packed tokens, with Triton kernels for attention "
            f"and residual-plus-norm{gelu}. Batches up to {MOST_GRAPHED_TOKENS:,} tokens replay a CUDA graph."
        )

    def layers(self, tokens: Tensor, lengths: list[int]) -> Iterator[Tensor]:
        return self._tiled_layers(tokens, torch.from_numpy(gpu.tile_table(np.array(lengths))).to(self.device))

    def encode(self, packing: Packing, embeds: Tensor | None, every_layer: bool) -> list[Tensor]:
        count = packing.table.shape[1]
        with torch.cuda.device_of(self._output):  # Triton launches on the current device
            if every_layer or embeds is not None or count > MOST_GRAPHED_TOKENS:
                return super().encode(packing, embeds, every_layer)
            tiles = gpu.tile_table(packing.lengths)
            size, tile_count = bucket(count), 1 << (len(tiles) - 1).bit_length()
            plan = np.zeros(4 * size + 3 * tile_count, np.int64)
            plan[: 4 * size].reshape(4, size)[:, :count] = packing.table
            plan[4 * size : 4 * size + tiles.size] = tiles.ravel()
            with self._lock:
                self._recorder.take_turn()
                graph = self._graph(size, tile_count)
                graph.plan.copy_(torch.from_numpy(plan))
                graph.replay()
                return [unpack(graph.output[:count], graph.plan[:count], packing.shape)]

    def _graph(self, size: int, tile_count: int) -> _Graph:
        key = size, tile_count
        if key not in self._graphs:
            with torch.inference_mode(False), torch.no_grad():  # the buffers outlive this call's mode
                self._graphs[key] = self._capture(size, tile_count)
            if len(self._graphs) > MOST_GRAPHS:
                self._graphs.popitem(last=False)
        self._graphs.move_to_end(key)
        return self._graphs[key]

    def _capture(self, size: int, tile_count: int) -> _Graph:
        if len(self._output) < size:  # graphs share output buffers, which double, so all add up to twice the largest
            self._output = self._output.new_empty(1 << (size - 1).bit_length(), self.stack.width)
        output = self._output[:size]
        plan = torch.zeros(4 * size + 3 * tile_count, dtype=torch.int64, device=self.device)
        table, tiles = plan[: 4 * size].view(4, size), plan[4 * size :].view(tile_count, 3)

        def run() -> None:
            # Filler tokens are in no tile. What they hold, NaN included, stays in their own rows.
            output.copy_(deque(self._tiled_layers(self.embed(table), tiles), maxlen=1)[0])

        return _Graph(self._recorder.capture(run), plan, output)

    def _tiled_layers(self, tokens: Tensor, tiles: Tensor) -> Iterator[Tensor]:
        return self._layers(tokens, gpu.Tiles(tiles).attend)

    def _widen(self, x: Tensor, weights: LayerWeights) -> Tensor:
        if self._tanh_gelu:
            weight, bias = weights.up
            return torch._addmm_activation(bias, x, weight.t(), use_gelu=True)
        return super()._widen(x, weights)
