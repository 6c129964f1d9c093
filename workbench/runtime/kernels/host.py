"""Which target this machine's CPU is."""

import ctypes
import functools
import os
import platform
import sys

from llvmlite import binding

from .arm import Neon
from .target import Target
from .x86 import X86

_AVX2, _AVX512 = ("avx2", "fma", "bmi2", "f16c"), ("avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")
_LINUX_HWCAP, _LINUX_DOTPROD, _WINDOWS_DOTPROD = 16, 1 << 20, 43
NEEDED = "they need x86-64 with AVX2, or 64-bit ARM"


@functools.cache
def host() -> Target | None:
    """None where the kernels cannot run."""
    return _cpu() if _may_run_new_code() else None


def missing() -> str:
    """Why there is no `host`."""
    if not _may_run_new_code():
        return "they are compiled as they are needed, and this system forbids a process to run code that it has made"
    if os.environ.get("ATEN_CPU_CAPABILITY") == "default":
        return f"{NEEDED}, and ATEN_CPU_CAPABILITY=default rules out AVX2"
    return f"{NEEDED}, and this is {platform.machine()} without either"


def _may_run_new_code() -> bool:
    """SELinux can forbid it, as can systemd's MemoryDenyWriteExecute. A kernel's first call would then crash."""
    try:
        binding.check_jit_execution()
    except OSError:
        return False
    return True


def _cpu() -> Target | None:
    """Like torch's own kernels, ours keep to the cap in `ATEN_CPU_CAPABILITY`."""
    architecture, cap = binding.get_process_triple().partition("-")[0], os.environ.get("ATEN_CPU_CAPABILITY")
    if architecture in ("aarch64", "arm64"):
        return Neon(dotprod=_has_dotprod())
    if architecture != "x86_64" or cap == "default":
        return None
    has = binding.get_host_cpu_features().get
    if not all(map(has, _AVX2)):
        return None
    if all(map(has, _AVX512)):
        return X86(8) if cap == "avx2" else X86(16, bool(has("avx512vnni")), bool(has("avx512bf16")))
    return X86(8, bool(has("avxvnni")))


def _has_dotprod() -> bool:
    """The system is asked, since LLVM's list of features is empty on a Mac and under an emulator."""
    if sys.platform == "win32":
        return bool(ctypes.windll.kernel32.IsProcessorFeaturePresent(_WINDOWS_DOTPROD))
    if sys.platform == "linux":
        return bool(ctypes.CDLL(None).getauxval(ctypes.c_ulong(_LINUX_HWCAP)) & _LINUX_DOTPROD)
    return sys.platform == "darwin"
