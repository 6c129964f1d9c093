"""The matrix products of six layers on a CPU: jagged's choice beside MKL and oneDNN alone. It needs x86."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from common import announce, measure
from torch import Tensor

from workbench.kernels.encoder import matmul


def onednn(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def multiply(linear: Callable[..., Tensor], inputs: dict[int, Tensor], layers: list[tuple[Tensor, Tensor]]) -> None:
    for weight, bias in layers:
        linear(inputs[weight.shape[1]], weight, bias)


def run_case(width: int, tokens: int) -> None:
    shapes = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)] * 6
    layers = [(torch.randn(shape), torch.randn(shape[0])) for shape in shapes]
    inputs = {size: torch.randn(tokens, size) for size in (width, 4 * width)}
    ways = {"MKL": F.linear, "oneDNN": onednn, "jagged": matmul.linear}
    calls = {name: partial(multiply, linear, inputs, layers) for name, linear in ways.items()}
    for call in calls.values():
        call()
    measure(f"{tokens:,} tokens, {width} wide", calls, torch.device("cpu"), 10)


if __name__ == "__main__":
    announce(torch.device("cpu"))
    for width in (384, 768):
        for tokens in (16, 120, 1100):
            run_case(width, tokens)
