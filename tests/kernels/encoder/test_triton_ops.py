"""Each Triton kernel against its PyTorch version, and that against the arithmetic. With no GPU, Triton interprets."""

import numpy as np
import pytest
import torch

from workbench.kernels.encoder import torch_ops
from workbench.runtime.ops import Attention, RelativeEmbeddings

gpu = pytest.importorskip("workbench.kernels.encoder.triton_ops")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOLERANCES = {torch.float32: 1e-5, torch.float16: 4e-3}


def values(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(DEVICE, dtype)


def table(lengths):
    return torch.from_numpy(gpu.tile_table(np.array(lengths))).to(DEVICE)


def projections(tokens, head, key_heads=2, dtype=torch.float32):
    """Views into one product's output, as the encoder has them."""
    return values(tokens, 2 + 2 * key_heads, head, dtype=dtype).split([2, key_heads, key_heads], dim=1)


def arithmetic(q, k, v, lengths, columns, spec):
    expected = []
    for a, b, c, places in zip(*(x.split(lengths) for x in (q.double(), k.double(), v.double(), columns)), strict=True):
        b, c = (x.repeat_interleave(a.shape[1] // x.shape[1], dim=1) for x in (b, c))
        scores, distances = (
            torch.einsum("ihd,jhd->hij", a, b) * (spec.scale or a.shape[2] ** -0.5),
            places - places[:, None],
        )
        if spec.bias is not None:
            scores += spec.bias[:, distances.clamp(-5, 5) + 5]
        if relative := spec.relative:
            buckets = relative.buckets[distances.clamp(-5, 5) + 5]
            terms = torch.einsum("ihd,hijd->hij", a, relative.keys[:, buckets].double())
            scores += spec.scale * (terms + torch.einsum("jhd,hijd->hij", b, relative.queries[:, buckets].double()))
        hidden = (distances.abs() > (spec.window or 10**6)) | ((distances > 0) & spec.causal)
        expected.append(torch.einsum("hij,jhd->ihd", scores.masked_fill(hidden, -torch.inf).softmax(-1), c))
    return torch.cat(expected).float()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, about a tile's filler
@pytest.mark.parametrize("holes", [False, True])
@pytest.mark.parametrize("kind", ["plain", "causal", "window", "bias", "relative", "all"])
@pytest.mark.slow
def test_attention_is_softmax_within_each_segment(kind, holes):
    buckets = torch.arange(1, 12, device=DEVICE).clamp(max=10) // 2
    spec = {
        "plain": Attention(),
        "causal": Attention(causal=True),
        "window": Attention(window=9),
        "bias": Attention(scale=1.0, bias=values(2, 11)),
        "relative": Attention(0.2, relative=RelativeEmbeddings(*values(2, 2, 6, 8), buckets)),
        "all": Attention(0.2, True, 70, values(2, 11)),
    }[kind]
    lengths = [270, 7, 7, 1]
    columns = torch.cat([torch.arange(n) + holes * (torch.arange(n) // (i + 2)) for i, n in enumerate(lengths)])
    columns, (q, k, v) = columns.to(DEVICE), projections(sum(lengths), 8, key_heads=2 if spec.relative else 1 + holes)
    expected, given = arithmetic(q, k, v, lengths, columns, spec), columns if holes else None
    padded = torch_ops.PaddedSegments(lengths, given, torch.device(DEVICE))
    for rows in (torch_ops.Segments(lengths, given), padded, gpu.Tiles(table(lengths), columns)):
        torch.testing.assert_close(rows.attend(q, k, v, spec), expected)


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(("lengths", "head"), [([1], 8), ([64], 64), ([70, 17], 128), ([130, 65, 7, 7, 1], 26)])
def test_triton_attention_at_awkward_sizes(lengths, head, dtype):
    qkv = projections(sum(lengths), head, dtype=dtype)
    expected = torch_ops.Segments(lengths).attend(*(x.float() for x in qkv), Attention())
    actual = gpu.Tiles(table(lengths)).attend(*qkv, Attention()).float()
    torch.testing.assert_close(actual, expected, atol=TOLERANCES[dtype], rtol=TOLERANCES[dtype])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_triton_attention_keeps_nan_in_its_segment_and_skips_empty_tiles():
    qkv = values(15, 3, 16) * 30
    qkv[5:9] = torch.nan
    actual = gpu.Tiles(torch.nn.functional.pad(table([5, 4, 6]), (0, 0, 0, 3))).attend(
        *qkv.split(1, dim=1), Attention()
    )
    assert actual[5:9].isnan().all()
    rest = [*range(5), *range(9, 15)]
    expected = torch_ops.Segments([5, 6]).attend(*qkv[rest].split(1, dim=1), Attention())
    torch.testing.assert_close(actual[rest], expected, atol=1e-2, rtol=1e-3)


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("width", [3, 64, 312])
def test_add_norm(width, dtype):
    x, residual = values(5, width, dtype=dtype) + 20, values(6, width, dtype=dtype)[:5]
    weight, bias = values(2, width, dtype=dtype)
    summed = x.double() + residual.double()
    centred = summed - summed.mean(1, keepdim=True)
    expected = (centred / (centred.square().mean(1, keepdim=True) + 0.01).sqrt() * weight + bias).float()
    shared_copy = torch_ops.add_norm(x.float().clone(), residual.float(), weight.float(), bias.float(), 0.01)
    torch.testing.assert_close(shared_copy, expected, atol=3e-5, rtol=1e-5)
    actual = gpu.add_norm(x, residual, weight, bias, 0.01).float()
    torch.testing.assert_close(actual, shared_copy, atol=3 * TOLERANCES[dtype], rtol=TOLERANCES[dtype])


def test_wide_heads_get_larger_blocks_on_a_larger_gpu():
    parts = projections(4, 128, dtype=torch.float16)
    assert [gpu.attention_settings(*parts, Attention(), major)["KEYS"] for major in (7, 8, 9)] == [16, 32, 64]
