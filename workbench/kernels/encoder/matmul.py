"""Linear layers on packed tokens, through whichever of oneDNN and PyTorch's own matmul is faster."""

import math
import platform

import torch
import torch.nn.functional as F
from torch import Tensor

_HAS_ONEDNN = torch.backends.mkldnn.is_available() and platform.machine() in ("x86_64", "AMD64")
# Where oneDNN beats MKL, as measured on each kind of CPU: for weights at least so wide, up to so many tokens.
_GAINS: dict[str, dict[int, float]] = {
    "AVX2": {512: 128},
    "Intel AVX-512": {384: 56, 512: 128},
    "AMD AVX-512": {0: math.inf},
}
_MAKER = "AMD" if "AMD" in torch.cpu.get_capabilities().get("cpu_name", "") else "Intel"
_CPU = f"{_MAKER} AVX-512" if torch.backends.cpu.get_cpu_capability() == "AVX512" else "AVX2"


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`, through oneDNN where that is faster."""
    tokens = x.shape[:-1].numel()
    if not 0 < tokens <= _onednn_tokens(weight):
        return F.linear(x, weight, bias)
    # oneDNN compiles and keeps 0.6 MB of kernels for each shape, which over changing batches would pass a gigabyte.
    # So the tokens are rounded up by at most an eighth, which leaves 72 sizes up to 2,048 tokens.
    filler = round_up(tokens, 8) - tokens
    rows = torch.cat([x.flatten(0, -2), x.new_zeros(filler, x.shape[-1])]) if filler else x
    out = torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
    return out[:tokens].unflatten(0, x.shape[:-1]) if filler else out


def describe(weight: Tensor) -> str:
    """What `linear` runs with such a weight."""
    most = _onednn_tokens(weight)
    beyond = f" up to {most} tokens and PyTorch's beyond" if 0 < most < math.inf else ""
    return f"{'oneDNN' if most else 'PyTorch'}'s matmuls{beyond}"


def round_up(tokens: int, sizes: int, least_step: int = 1) -> int:
    """To one of so many sizes between each power of two and the next, which adds at most `tokens / sizes`."""
    step = max(least_step, (1 << tokens.bit_length()) // (2 * sizes))
    return -(-tokens // step) * step


def _onednn_tokens(weight: Tensor) -> float:
    """The most tokens that oneDNN multiplies by this weight."""
    if not (_HAS_ONEDNN and weight.is_cpu and weight.dtype == torch.float32 and weight.is_contiguous()):
        return 0
    return max((most for width, most in _GAINS[_CPU].items() if min(weight.shape) >= width), default=0)
