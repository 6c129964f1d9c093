"""Where this CPU lacks a dot-product instruction, kernels get its definition in its place."""

import functools
from contextlib import contextmanager

import pytest

from workbench.kernels.encoder import x86
from workbench.kernels.encoder.x86 import language as k

_HOST, _INTRINSIC, _FEATURES = x86.host(), k.intrinsic, k._features


def _intrinsic(name, result, *arguments):
    if "vpdpbusd" in name and not (_HOST.vnni and _HOST.lanes == k.isa().lanes):
        total, a, b = arguments
        for shift in (0, 8, 16, 24):
            total += ((a >> shift) & 255) * ((((b >> shift) & 255) + 128 & 255) - 128)
        return total
    if "dpbf16ps" in name and not _HOST.bf16:
        total, a, b = arguments
        for half in (lambda x: x & -65536, lambda x: x << 16):
            total = k.fma(half(a).view(k.vector()), half(b).view(k.vector()), total)
        return total
    return _INTRINSIC(name, result, *arguments)


@contextmanager
def emulating():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(k, "intrinsic", _intrinsic)
        patch.setattr(k, "_features", lambda isa: [f for f in _FEATURES(isa) if f in _FEATURES(_HOST)])
        patch.setattr(k, "compiled", functools.cache(k.compiled.__wrapped__))
        yield
