"""Whether our CPU kernels run on this machine, and in which precisions they pay.

They have run on real hardware only on x86-64 Linux. Anywhere else they are first tried in a child process, where a
crash cannot take a notebook down.
"""

import functools
import os
import platform
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import torch

from workbench.runtime.kernels import compiling
from workbench.runtime.kernels import host as _host
from workbench.runtime.kernels.target import Target
from workbench.runtime.kernels.x86 import X86

TRIAL_S = 120.0  # it takes a few, most of them to import torch and to compile


def host() -> Target | None:
    """None where they do not run."""
    return None if trial_failure() else _host.host()


def unsupported_reason(precision: str = "fp32") -> str | None:
    """Why this machine cannot gain from the kernels of a precision, if it cannot."""
    if not (target := host()):
        return trial_failure() or _host.missing()
    if precision == "bf16" and not target.is_native("bf16"):
        return f"this CPU has {target} and no bfloat16 instructions, so they would be slower than float32"
    return None


@functools.cache
def trial_failure() -> str | None:
    """Only a success is remembered on disk, so that one bad start does not turn the kernels off for good."""
    if not (target := _host.host()) or _is_known_to_work(target):
        return None
    sources = compiling.source_digest(Path(__file__).parent), compiling.source_digest(Path(__file__).with_name("cpu"))
    about = target, *sources, platform.platform(), sys.version, sys.prefix, torch.__version__
    passed = folder / f"passed_{compiling.fingerprint(*about)}" if (folder := compiling.user_folder()) else None
    with suppress(OSError):
        if passed and passed.exists():
            return None
    if not (failure := run_trial()) and passed:
        with suppress(OSError):
            passed.parent.mkdir(parents=True, exist_ok=True)
            passed.touch()
    return failure


def run_trial() -> str | None:
    """What went wrong in `trial.py`, if anything did."""
    command, environment = [sys.executable, "-P", "-m", "workbench.kernels.trial"], dict(os.environ)
    environment["PYTHONPATH"] = os.pathsep.join(os.fspath(folder) or os.curdir for folder in sys.path)
    try:
        ran = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, timeout=TRIAL_S)
    except subprocess.TimeoutExpired:
        return f"their trial on this machine gave no answer in {TRIAL_S:.0f} s"
    except OSError as error:
        return f"their trial on this machine could not start ({error})"
    if not (status := ran.returncode):
        return None
    if status == 1 and (said := ran.stderr.decode(errors="replace").strip()):
        return f"their trial on this machine failed ({said.splitlines()[-1][:200]})"
    cause = signal.strsignal(-status) if status < 0 else f"exit status {status:#x}"  # as Windows names its faults
    return f"their trial on this machine crashed ({cause})"


def _is_known_to_work(target: Target) -> bool:
    return sys.platform == "linux" and isinstance(target, X86)
