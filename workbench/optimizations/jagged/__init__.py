"""Encoders on packed tokens, with no work spent on padding."""

from importlib.util import find_spec

from workbench.models.parts import Stack
from workbench.optimizations.conversion import Conversion
from workbench.optimizations.engine import Engine
from workbench.optimizations.jagged.packed import PackedEngine


def make_engine(stack: Stack) -> Engine:
    if stack.layers[0].up.weight.is_cuda and find_spec("triton"):
        from workbench.optimizations.jagged.graphed import GraphedEngine

        return GraphedEngine(stack)
    return PackedEngine(stack)


JAGGED = Conversion("jagged", make_engine, "Runs on packed tokens, with no work spent on padding.")
