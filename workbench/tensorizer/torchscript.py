"""Compiling and saving TorchScript, which is deprecated, and may be missing."""

import platform
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

from workbench.errors import Unsupported, explain

Method = TypeVar("Method", bound=Callable[..., Any])


def exported(method: Method) -> Method:
    """`torch.jit.export`, but a torch without it can still import this package, and be told so by `require`."""
    return getattr(torch.jit, "export", lambda method: method)(method)


def require() -> None:
    """Compile a tiny module, since TorchScript can be absent, switched off, or unable to read this Python's syntax."""
    try:
        if not isinstance(compiled(_Canary()), torch.jit.ScriptModule):
            raise RuntimeError("PYTORCH_JIT=0 switches it off")
    except Exception as error:
        raise Unsupported(
            f"The tensorizer needs TorchScript, which does not work in torch {torch.__version__} on Python "
            f"{platform.python_version()} ({explain(error)}). Use torch 2.11 to 2.13 on Python 3.11 to 3.13."
        ) from error


def compiled(module: nn.Module) -> Any:
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return torch.jit.script(module.eval())


def write(module: nn.Module, path: Path) -> None:
    # Given a name, torch reports a full disk as an assertion of its own; through a file it is an OSError.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning), path.open("wb") as file:
        torch.jit.save(module, file)


class _Canary(nn.Module):
    def forward(self, text: str | None) -> list[str]:
        return [] if text is None else text.split(" ")
