"""The packed encoder on CUDA: Triton kernels, replayed through CUDA graphs.

A graph has fixed shapes, so the tokens and the attention tiles are rounded up to a bucket. All that a call needs then
goes to the device in one copy, and the call is that copy, one replay, and the scatter into a fresh padded output.
"""

import gc
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from workbench.kernels.encoder import triton_ops
from workbench.kernels.encoder.matmul import round_up
from workbench.models.parts import Dense, Stack
from workbench.optimizations.packed.engine import TANH_GELUS, Engine, Group
from workbench.optimizations.packed.packing import COLUMN, FIELDS, PLACE, Packing, unpack

MOST_GRAPHS = 64
MOST_GRAPHED_TOKENS = 2**16  # past this, launches are lost in the arithmetic, and a graph would only hold memory


def bucket(tokens: int) -> int:
    """Round up by at most a sixteenth, and to a multiple of 32."""
    return round_up(tokens, 16, least_step=32)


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
        with _undisturbed(), torch.cuda.graph(graph, self._pool, self._side, capture_error_mode="thread_local"):
            run()
        return graph.replay

    def take_turn(self) -> None:
        """Wait for the last call, if that was on another stream: the buffers are shared."""
        if (current := torch.cuda.current_stream(self._device)) != self._last:
            current.wait_stream(self._last)
            self._last = current


@contextmanager
def _undisturbed() -> Iterator[None]:
    """Around a capture.

    A collection in the middle could destroy an older graph, which spoils the capture. And torch frees its cuBLAS
    workspaces at any time, so the graph must be made to take one from its own pool, as torch.compile's graphs are.
    """
    with ExitStack() as after:
        if gc.isenabled():
            gc.disable()
            after.callback(gc.enable)
        torch._C._cuda_clearCublasWorkspaces()
        after.callback(torch._C._cuda_clearCublasWorkspaces)
        yield


@dataclass(frozen=True)
class _Graph:
    replay: Callable[[], None]
    plan: Tensor  # its input: a packing's table, then the tile table, both padded with zeros
    tokens: Tensor  # (tokens, width): its output, and before that the hidden states or embeddings that it was given


class GraphedEngine(Engine):
    add_norm = staticmethod(triton_ops.add_norm)

    def __init__(self, stack: Stack) -> None:
        super().__init__(stack)
        first = stack.layers[0]
        takes_gelu = (first.gate or first.up).bias is not None  # as an epilogue of the product, in its tanh form
        self._swaps_gelu = takes_gelu and stack.activation == "gelu" and self.dtype.itemsize < 4
        self._gelu_in_product = self._swaps_gelu or (takes_gelu and stack.activation in TANH_GELUS)
        self._recorder = Recorder(self.device)
        self._graphs: OrderedDict[tuple[int, int, bool, bool], _Graph] = OrderedDict()
        self._buffer = first.down.weight.new_empty(0, stack.width)
        _ = self.qkv  # joined now, so that no capture does it
        self._lock = threading.Lock()

    def describe(self) -> str:
        norm = "" if self.stack.paths.norm_first else " and residual-plus-norm"
        gelu = ", and tanh GELU inside the matrix product" if self._swaps_gelu else ""
        return (
            f"{self._layers_text}, with Triton for attention"
            f"{norm}{gelu}. Batches up to {MOST_GRAPHED_TOKENS:,} tokens replay a CUDA graph, unless a cache or every "
            "layer's output is asked for."
        )

    def groups(self, packing: Packing) -> Iterator[Group]:
        table, tiles = (
            torch.from_numpy(a).to(self.device) for a in (packing.table, triton_ops.tile_table(packing.lengths))
        )
        yield _group(table, tiles)

    def encode(self, packing: Packing, given: Tensor | None, embed: bool, every_layer: bool = False) -> list[Tensor]:
        count = packing.count
        with torch.cuda.device_of(self._buffer):
            if every_layer or count > MOST_GRAPHED_TOKENS:
                return super().encode(packing, given, embed, every_layer)
            tiles = triton_ops.tile_table(packing.lengths)
            size, tile_count = bucket(count), 1 << (len(tiles) - 1).bit_length()
            split = len(FIELDS) * size
            plan = np.zeros(split + 3 * tile_count, np.int64)
            plan[:split].reshape(-1, size)[:, :count] = packing.table
            plan[split : split + tiles.size] = tiles.ravel()
            with self._lock:
                self._recorder.take_turn()
                graph = self._graph((size, tile_count, given is not None, embed))
                graph.plan.copy_(torch.from_numpy(plan))
                places, tokens = graph.plan[PLACE * size :][:count], graph.tokens[:count]
                if given is not None:
                    torch.index_select(given.flatten(0, 1).to(tokens.dtype), 0, places, out=tokens)
                graph.replay()
                return [unpack(tokens, places, packing.shape)]

    def up_projection(self, x: Tensor, dense: Dense) -> Tensor:
        if self._gelu_in_product and dense.bias is not None:
            return torch._addmm_activation(dense.bias, x, dense.weight.t(), use_gelu=True)
        return super().up_projection(x, dense)

    def _graph(self, key: tuple[int, int, bool, bool]) -> _Graph:
        if key not in self._graphs:
            with torch.inference_mode(False), torch.no_grad():  # the buffers outlive this call's mode
                self._graphs[key] = self._capture(*key)
            if len(self._graphs) > MOST_GRAPHS:
                self._graphs.popitem(last=False)
        self._graphs.move_to_end(key)
        return self._graphs[key]

    def _capture(self, size: int, tile_count: int, is_given: bool, embed: bool) -> _Graph:
        if len(self._buffer) < size:  # graphs share buffers, which double, so all add up to twice the largest
            self._buffer = self._buffer.new_zeros(1 << (size - 1).bit_length(), self.stack.width)
        tokens, split = self._buffer[:size], len(FIELDS) * size
        plan = torch.zeros(split + 3 * tile_count, dtype=torch.int64, device=self.device)

        def run() -> None:
            # Filler tokens are in no tile. What they hold, NaN included, stays in their own rows.
            group = _group(plan[:split].view(-1, size), plan[split:].view(tile_count, 3))
            tokens.copy_(self.output(group, tokens if is_given else None, embed))

        return _Graph(self._recorder.capture(run), plan, tokens)


def _group(table: Tensor, tiles: Tensor) -> Group:
    return Group(table, [], triton_ops.Tiles(tiles, table[COLUMN]).attend)
