"""The targets that kernels are tested for, and how a test runs one that is not this machine's."""

import atexit
import os
import pickle
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
from llvmlite import binding

from workbench.runtime.kernels import compiling
from workbench.runtime.kernels.arm import Neon
from workbench.runtime.kernels.host import host
from workbench.runtime.kernels.x86 import X86

HOST, ROOT = host(), Path(__file__).parents[2]
ARM_PYTHON = ROOT / ".venv-arm" / "python"
# LLVM's names for other systems. On Windows, llvmlite adds "-elf", since it loads no other format there.
WINDOWS, WINDOWS_ON_ARM = "x86_64-pc-windows-msvc-elf", "aarch64-pc-windows-msvc-elf"
INTEL_MAC, MAC, LINUX_ON_ARM = "x86_64-apple-darwin22.0.0", "arm64-apple-darwin23.0.0", "aarch64-unknown-linux-gnu"
_PROCESSES = {}


class Emulated(X86):
    """It has the tiles and weights of VNNI or BF16, on a CPU that lacks the instruction."""

    @property
    def cpu(self):
        return X86(self.lanes).cpu

    def dot(self, *arguments):
        return X86(self.lanes).dot(*arguments)


def x86_targets():
    if not isinstance(HOST, X86):
        return []
    has_short_vnni = binding.get_host_cpu_features().get("avxvnni")
    found = [X86(8), (X86 if has_short_vnni else Emulated)(8, vnni=True)]
    if HOST.lanes == 16:
        found += [X86(16), (X86 if HOST.vnni else Emulated)(16, vnni=True)]
        found += [(X86 if HOST.bf16 else Emulated)(16, vnni=True, bf16=True)]
    return found


ARM = [Neon(), Neon(dotprod=True)]
TARGETS = [*x86_targets(), *ARM]
PLAIN = [target for target in TARGETS if not target.is_native("int8")]  # one of each width of vector


def runs_here(target):
    return HOST.dotprod >= target.dotprod if isinstance(target, Neon) and isinstance(HOST, Neon) else target not in ARM


def arm_command(target):
    """A Python on an emulated CPU that has just what the target needs, and its environment."""
    if not ARM_PYTHON.exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs the ARM Python that `make arm` sets up")
    return ARM_PYTHON, os.environ | {"QEMU_CPU": "neoverse-n1" if target.dotprod else "cortex-a72"}


def in_process(target, function, *arguments):
    """`function(target, *arguments)` in a long-lived process with no torch, which is under qemu if it must be."""
    kind = None if runs_here(target) else target
    if kind not in _PROCESSES or _PROCESSES[kind].has_ended:
        _PROCESSES[kind] = _Process(*(arm_command(kind) if kind else (sys.executable, os.environ)))
    return _PROCESSES[kind].call(function, target, *arguments)


def machine_code(kernel, target, triple, name):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    return compiling.machine_code(kernel, target, triple, name)


class _Process:
    """Compiling is slow under qemu, so it asks this process for each kernel's machine code."""

    def __init__(self, python, environment):
        self._cache = tempfile.TemporaryDirectory()
        environment = environment | {"PYTHONPATH": str(ROOT), "XDG_CACHE_HOME": self._cache.name}
        command, pipe = [python, Path(__file__).with_name("kernel_server.py")], subprocess.PIPE
        self._process = subprocess.Popen(command, env=environment, stdin=pipe, stdout=pipe)
        atexit.register(self._process.communicate)

    @property
    def has_ended(self):
        return self._process.poll() is not None

    def call(self, *request):
        with suppress(EOFError):
            kind, content = self._ask(request)
            while kind == "compile":
                kind, content = self._ask(machine_code(*content))
            assert kind == "result", content
            return content
        pytest.fail(f"The kernel's process died with status {self._process.wait()}.")

    def _ask(self, message):
        self._process.stdin.write(pickle.dumps(message))
        self._process.stdin.flush()
        return pickle.load(self._process.stdout)
