"""Encoder layers as PyTorch's fused layer, on nested tensors."""

from workbench.optimizations.bettertransformer.fused import FusedEngine
from workbench.optimizations.conversion import Conversion

BETTERTRANSFORMER = Conversion(
    "bettertransformer", FusedEngine, "Runs each layer as PyTorch's fused encoder layer, on nested tensors."
)
