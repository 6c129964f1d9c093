"""From a kernel's Python to machine code in this process. The code is kept on disk, so a later start compiles nothing.

A kernel names no function and no address outside itself. So its code can be loaded anywhere, on any system.
"""

import ctypes
import functools
import hashlib
import os
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite
from llvmlite import binding

from ..forking import at_fork, never_free
from .language import written
from .target import Target

_LOCK = threading.RLock()
# A fork waits for a compilation to end, since the child could not go on from LLVM's state in the middle of one.
at_fork(before=_LOCK.acquire, after_in_parent=_LOCK.release, after_in_child=_LOCK.release)
_OWN_FOLDER: ContextVar[Path | None] = ContextVar("own_folder", default=None)
_ADDRESSES: dict[tuple["Kernel", Target], int] = {}
_DIGEST_BYTES = hashlib.sha256().digest_size


class Kernel(NamedTuple):
    """It is called with `arity` integers, and `write(*those, *choices)` says what it does with them."""

    write: Callable[..., None]
    arity: int
    choices: tuple[Hashable, ...] = ()

    def address(self, target: Target) -> int:
        """Of its machine code, which is compiled or read on first use."""
        with _LOCK:
            if (self, target) not in _ADDRESSES:
                _ADDRESSES[self, target] = _load(self, target)
            return _ADDRESSES[self, target]

    def function(self, target: Target) -> Callable[..., None]:
        """For Python to call. Nothing checks the addresses that it is given, so a wrong one ends the process."""
        return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * self.arity)(self.address(target))

    def assembly(self, target: Target, triple: str | None = None) -> str:
        """Its instructions, for people to read."""
        module, machine = lower(self, target, triple or binding.get_process_triple())
        return machine.emit_assembly(module)


@contextmanager
def keeping_in(folder: Path | None) -> Iterator[None]:
    """Within it, kernels are kept in this folder where it can be written to, and are looked for there first."""
    token = _OWN_FOLDER.set(folder)
    try:
        yield
    finally:
        _OWN_FOLDER.reset(token)


def user_folder() -> Path | None:
    """Where kernels are kept otherwise. None for a user with no home, as in some containers."""
    root = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or os.path.expanduser("~/.cache")  # noqa: PTH111  (it does not raise for a user with no home)
    return folder if (folder := Path(root, "optimization-workbench", "kernels")).is_absolute() else None


def fingerprint(*things: object) -> str:
    """A name for these, which changes with the kernels' source, the compiler and the system."""
    sources = [source_digest(Path(__file__).parents[1] / folder) for folder in ("kernels", "ops")]
    known = *sources, llvmlite.__version__, binding.get_process_triple()
    return hashlib.sha256(repr((*known, *things)).encode()).hexdigest()[:24]


def lower(kernel: Kernel, target: Target, triple: str, name: str = "kernel") -> tuple[Any, Any]:
    """The optimized module, and the machine that it is for. `triple` is LLVM's name for a system."""
    machine = _machine(triple, *target.cpu)
    module = binding.parse_assembly(written(name, target, kernel.arity, kernel.write, kernel.choices))
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    options = binding.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = options.loop_vectorization = options.loop_interleaving = False
    passes = binding.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return module, machine


def machine_code(kernel: Kernel, target: Target, triple: str, name: str) -> bytes:
    """As an object file."""
    module, machine = lower(kernel, target, triple, name)
    return machine.emit_object(module)


def link(code: bytes, name: str) -> int:
    """Load an object file into this process. Gives the address of the function that has this name."""
    (engine := _engine()).add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine.get_function_address(name)


def _load(kernel: Kernel, target: Target) -> int:
    write, folders = kernel.write, [folder for folder in (_OWN_FOLDER.get(), user_folder()) if folder]
    source = Path(write.__code__.co_filename)
    is_ours = write.__module__.partition(".")[0] == __name__.partition(".")[0]
    if is_ours and "<" not in write.__qualname__ and source.is_file():
        about = source_digest(source.parent), source.name, write.__qualname__, kernel.choices
        name = f"kernel_{fingerprint(target, *about)}"
    else:  # a closure, or a user's own kernel, may read values that no file shows, so it is not kept
        name, folders = f"kernel_{len(_ADDRESSES)}", []
    files, triple = [folder / name for folder in folders], binding.get_process_triple()
    code = next(filter(None, map(_read, files)), None) or machine_code(kernel, target, triple, name)
    for file in files:
        if _read(file) or _write(file, code):
            break
    return link(code, name)


def _read(file: Path) -> bytes | None:
    """None for a file that is missing or damaged, or that holds another kernel's code."""
    with suppress(OSError):
        content = file.read_bytes()
        if _digest(file, code := content[_DIGEST_BYTES:]) == content[:_DIGEST_BYTES]:
            return code
    return None


def _write(file: Path, code: bytes) -> bool:
    """Whether it could be written. Workers that start together write the same bytes, and readers check the digest."""
    with suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        return bool(file.write_bytes(_digest(file, code) + code))
    return False


def _digest(file: Path, code: bytes) -> bytes:
    return hashlib.sha256(file.name.encode() + code).digest()


@functools.cache
def source_digest(folder: Path) -> str:
    return hashlib.sha256(b"".join(file.read_bytes() for file in sorted(folder.glob("*.py")))).hexdigest()


def _machine(triple: str, cpu: str = "", features: str = "") -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding.Target.from_triple(triple).create_target_machine(cpu, features, jit=True)


@functools.cache
def _engine() -> Any:
    """It owns the machine code, which our threads may still be waiting in when Python ends."""
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), _machine(binding.get_process_triple()))
    never_free(engine)
    return engine
