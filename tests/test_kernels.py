"""Each Triton kernel against its PyTorch twin, and the twin against the arithmetic. With no GPU, Triton interprets."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from workbench.kernels import native

gpu = pytest.importorskip("workbench.kernels.gpu")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOLERANCES = {torch.float32: 1e-5, torch.float16: 4e-3}
LENGTHS = [[1], [64], [130, 65, 7, 7, 1]]


def values(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(DEVICE, dtype)


def tiles(lengths):
    return torch.from_numpy(gpu.tile_table(np.array(lengths))).to(DEVICE)


@pytest.mark.parametrize("lengths", LENGTHS)
def test_native_attention_is_softmax_within_each_segment(lengths):
    qkv, expected = values(sum(lengths), 3 * 2 * 8), []
    for segment in qkv.double().split(lengths):
        q, k, v = segment.view(-1, 3, 2, 8).unbind(1)
        weights = (torch.einsum("ihd,jhd->hij", q, k) / 8**0.5).softmax(-1)
        expected.append(torch.einsum("hij,jhd->ihd", weights, v).flatten(1))
    torch.testing.assert_close(native.attention(qkv, lengths, 2), torch.cat(expected).float())


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("head", [8, 26, 64])
@pytest.mark.parametrize("lengths", LENGTHS)
def test_triton_attention(lengths, head, dtype):
    qkv = values(sum(lengths), 3 * 2 * head, dtype=dtype)
    expected = native.attention(qkv.float(), lengths, 2)
    actual = gpu.attention(qkv, tiles(lengths), 2).float()
    torch.testing.assert_close(actual, expected, atol=TOLERANCES[dtype], rtol=TOLERANCES[dtype])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_triton_attention_keeps_nan_in_its_segment_and_skips_empty_tiles():
    qkv = values(15, 48) * 30
    qkv[5:9] = torch.nan
    actual = gpu.attention(qkv, torch.nn.functional.pad(tiles([5, 4, 6]), (0, 0, 0, 3)), 1)
    assert actual[5:9].isnan().all()
    rest = [*range(5), *range(9, 15)]
    torch.testing.assert_close(actual[rest], native.attention(qkv[rest], [5, 6], 1), atol=1e-2, rtol=1e-3)


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("width", [3, 64, 312])
def test_add_norm(width, dtype):
    x, residual = values(5, width, dtype=dtype) + 20, values(6, width, dtype=dtype)[:5]
    weight, bias = values(2, width, dtype=dtype)
    summed = x.double() + residual.double()
    centred = summed - summed.mean(1, keepdim=True)
    expected = (centred / (centred.square().mean(1, keepdim=True) + 0.01).sqrt() * weight + bias).float()
    twin = native.add_norm(x.float().clone(), residual.float(), weight.float(), bias.float(), 0.01)
    torch.testing.assert_close(twin, expected, atol=3e-5, rtol=1e-5)
    actual = gpu.add_norm(x, residual, weight, bias, 0.01).float()
    torch.testing.assert_close(actual, twin, atol=3 * TOLERANCES[dtype], rtol=TOLERANCES[dtype])


@pytest.mark.parametrize(("capability", "shared_bytes"), [(75, 64 * 1024), (90, 227 * 1024)])
def test_kernels_compile_and_fit_shared_memory(capability, shared_bytes, tmp_path):
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    script = Path(__file__).with_name("compile_kernels.py")
    result = subprocess.run([sys.executable, script, str(capability)], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    kernels = [line.split() for line in result.stdout.splitlines()]
    assert {name for name, _, _ in kernels} == {"_attention", "_add_norm"}
    assert all(int(binary) > 0 and int(shared) <= shared_bytes for _, binary, shared in kernels), kernels
