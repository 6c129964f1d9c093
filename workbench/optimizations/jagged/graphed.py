"""The packed encoder on CUDA, replayed through CUDA graphs.

A graph has fixed shapes, so the tokens are rounded up to a bucket, and each bucket has one graph. All that a call needs
goes to the device in one copy, and the call is that copy, one replay, and the scatter into a fresh padded output.
"""

import gc
import threading
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from workbench.errors import explain
from workbench.kernels.compiling import CAPTURE_FAILED
from workbench.kernels.encoder.matmul import round_up
from workbench.optimizations.packed.engine import Attend, Engine, Group
from workbench.optimizations.packed.packing import COLUMN, FIELDS, PLACE, Packing, pinned, to_device, unpack
from workbench.runtime.ops import INNER, Linear, OperatorList, of_kind

MOST_GRAPHED_TOKENS = 2**16  # past this, launches are lost in the arithmetic, and a graph would only hold memory
Capacity = tuple[int, ...]  # the sizes that attention's launch is fixed at, such as its number of tiles
_CAPTURING = threading.Lock()  # torch allows one capture at a time in a process


class CaptureError(Exception):
    """Work that runs by itself could not be captured."""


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
        # Two recorders may have been given the same side stream, so the first run takes the lock too. A capture that
        # fails leaves its own stream current, until the outer context puts the caller's back.
        with _CAPTURING, torch.cuda.stream(current):
            self._side.wait_stream(current)
            with torch.cuda.stream(self._side):
                run()  # compiles the kernels and sets up cuBLAS, neither of which can be captured
            current.wait_stream(self._side)
            graph = torch.cuda.CUDAGraph()
            try:
                with _undisturbed(), torch.cuda.graph(graph, self._pool, self._side, capture_error_mode="thread_local"):
                    run()
            except RuntimeError as error:
                raise CaptureError(explain(error)[:200]) from error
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
    capacity: Capacity
    plan: Tensor  # its input: a packing's table, padded with zeros, and then attention's layout
    tokens: Tensor  # (tokens, width): its output, and before that the hidden states or embeddings that it was given


class GraphedEngine(Engine, ABC):
    """A subclass brings an attention kernel that finds its rows in a table on the device."""

    def __init__(self, stack: OperatorList, kernels: str) -> None:
        super().__init__(stack, kernels)
        linears = of_kind(Linear, stack.layers[0])
        up = next(op for op in linears if op.output == INNER)
        takes_gelu = up.bias is not None  # as an epilogue of the matmul, in its tanh form
        self._swaps_gelu = takes_gelu and up.activation == "gelu" and self.dtype.itemsize < 4
        self._gelu_in_matmul = self._swaps_gelu or (takes_gelu and up.activation == "gelu_new")
        self._recorder = Recorder(self.device)
        self._graphs: dict[tuple[int, bool, bool], _Graph] = {}
        self._buffer = linears[-1].weight.new_empty(0, self.width)
        self._lock = threading.Lock()
        self._failure = ""  # why it no longer uses graphs

    @abstractmethod
    def needs(self, lengths: np.ndarray) -> Capacity:
        """The least capacity that takes rows of such lengths."""

    @abstractmethod
    def layout(self, lengths: np.ndarray, capacity: Capacity) -> np.ndarray:
        """The kernel's table of those rows, flat, in a size that follows from the capacity alone."""

    @abstractmethod
    def attention(self, layout: Tensor, capacity: Capacity, columns: Tensor) -> Attend: ...

    def describe(self) -> str:
        gelu = ", and tanh GELU inside the matmul" if self._swaps_gelu else ""
        graphs = self._failure or (
            f"Batches up to {MOST_GRAPHED_TOKENS:,} tokens replay a CUDA graph, unless a cache or every layer's output "
            "is asked for."
        )
        return f"{self._layers_text}, with {self._note}{gelu}. {graphs}"

    def groups(self, packing: Packing) -> Iterator[Group]:
        capacity = self.needs(packing.lengths)
        plan = to_device(self._plan(packing, packing.count, capacity), self.device)
        yield self._group(plan, packing.count, capacity)

    def encode(self, packing: Packing, given: Tensor | None, embed: bool, every_layer: bool = False) -> list[Tensor]:
        with torch.cuda.device_of(self._buffer):
            if not (every_layer or self._failure or packing.count > MOST_GRAPHED_TOKENS):
                try:
                    return [self._replayed(packing, given, embed)]
                except CaptureError as error:
                    self._failure = f"It runs without CUDA graphs, as {CAPTURE_FAILED} ({error})."
                    warnings.warn(f"jagged: {self._failure}", stacklevel=2)
            return super().encode(packing, given, embed, every_layer)

    def _replayed(self, packing: Packing, given: Tensor | None, embed: bool) -> Tensor:
        count, size = packing.count, bucket(packing.count)
        with self._lock:
            self._recorder.take_turn()
            graph = self._graph(size, self.needs(packing.lengths), given is not None, embed)
            graph.plan.copy_(pinned(self._plan(packing, size, graph.capacity), self.device), non_blocking=True)
            places, tokens = graph.plan[PLACE * size :][:count], graph.tokens[:count]
            if given is not None:
                torch.index_select(given.flatten(0, 1).to(tokens.dtype), 0, places, out=tokens)
            graph.replay()
            return unpack(tokens, places, packing.shape)

    def linear(self, op: Linear, x: Tensor) -> Tensor:
        if self._gelu_in_matmul and op.output == INNER and op.bias is not None:
            return torch._addmm_activation(op.bias, x, op.weight.t(), use_gelu=True)
        return super().linear(op, x)

    def _plan(self, packing: Packing, size: int, capacity: Capacity) -> np.ndarray:
        layout = self.layout(packing.lengths, capacity)
        plan = np.zeros(len(FIELDS) * size + len(layout), np.int64)
        plan[: -len(layout)].reshape(-1, size)[:, : packing.count] = packing.table
        plan[-len(layout) :] = layout
        return plan

    def _group(self, plan: Tensor, size: int, capacity: Capacity) -> Group:
        table = plan[: len(FIELDS) * size].view(-1, size)
        return Group(table, [], self.attention(plan[table.numel() :], capacity, table[COLUMN]))

    def _graph(self, size: int, needs: Capacity, is_given: bool, embed: bool) -> _Graph:
        """No graph is ever dropped but for one of more capacity, so a steady stream of batches soon captures none."""
        graph = self._graphs.get((size, is_given, embed))
        if graph and all(need <= most for need, most in zip(needs, graph.capacity, strict=True)):
            return graph
        capacity = tuple(map(_power_of_2, map(max, needs, graph.capacity if graph else needs)))
        with torch.inference_mode(False), torch.no_grad():  # the buffers outlive this call's mode
            if len(self._buffer) < size:
                # Graphs share this buffer and their pool, and a smaller one's tensors fit where a larger one's were.
                # With each power of two captured first, all of them need twice the memory of the largest.
                self._buffer = self._buffer.new_zeros(_power_of_2(size), self.width)
                if size < len(self._buffer):
                    self._graph(len(self._buffer), needs, is_given, embed)
            self._graphs[size, is_given, embed] = graph = self._capture(size, capacity, is_given, embed)
        return graph

    def _capture(self, size: int, capacity: Capacity, is_given: bool, embed: bool) -> _Graph:
        tokens, no_rows = self._buffer[:size], self.layout(np.zeros(0, np.int64), capacity)
        plan = torch.zeros(len(FIELDS) * size + len(no_rows), dtype=torch.int64, device=self.device)

        def run() -> None:
            # Filler tokens are in no row. What they hold, NaN included, stays with them.
            tokens.copy_(self.output(self._group(plan, size, capacity), tokens if is_given else None, embed))

        return _Graph(self._recorder.capture(run), capacity, plan, tokens)


def _power_of_2(size: int) -> int:
    return 1 << (size - 1).bit_length()
