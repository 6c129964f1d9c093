"""Whether an engine's copies of the weights are still the model's.

A tensor's version misses writes through `.data` or NumPy, and reading every weight would take longer than a call. But
torch clears a storage's copy-on-write flag whenever it hands out a pointer that can write, through whichever tensor. So
each weight that the engine copied gets that flag, from a lazy clone that is dropped at once. No memory is copied or
moved, then or at the write.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

SAMPLED = 32  # values at the start of each weight, since CUDA's fused optimizers write without clearing the flag
_TURN = "_workbench_turn"  # on a storage: a new object each time that it is flagged, as two models may share it
_is_flagged: Callable[[Tensor], bool] = vars(torch._C)["_is_cow_tensor"]


class WeightSnapshot:
    """Builds an engine, and tells in tens of microseconds whether a module or weight has changed under it since."""

    def __init__(self, root: nn.Module, build: Callable[[], Any]) -> None:
        modules = list(root.modules())
        self._dropping = [m for m in modules if "drop" in f"{type(m).__name__} {' '.join(vars(m))}".lower()]
        slots: list[dict] = [slot for m in modules for slot in (m._modules, m._parameters, m._buffers)]
        self._links = [(slot, name, value) for slot in slots for name, value in slot.items()]
        self._lists = [module._modules for module in modules if isinstance(module, nn.ModuleList)]
        self._weights: list[Tensor] = [*root.parameters(), *root.buffers()]
        for weight in filter(_is_foreign, self._weights):
            with torch.inference_mode(weight.is_inference()):  # it must stay the kind of tensor that it is
                weight.data = weight.data.clone()
        self._views = [weight.data for weight in self._weights]
        with _ReadStorages() as read:
            self.engine = build()

        copied = [view for view in self._views if view.untyped_storage()._cdata in read.found]
        self._flagged = list(filter(_flag, copied))
        self._storages = [view.untyped_storage() for view in self._flagged]
        self._versioned = [weight for weight in self._weights if not weight.is_inference()]
        self._samples = [view.as_strided((min(SAMPLED, view.numel()),), (1,)).view(torch.uint8) for view in copied]
        # The flag cannot vouch for these, such as a weight that a NumPy array still points to, so they are read whole.
        self._compared = [(view, _bytes(view).clone()) for view in copied if not _is_flagged(view)]
        self._marks, self._values = self._read(), self.sample().cpu()

    def sample(self) -> Tensor:
        """The start of each copied weight, on the weights' device."""
        return torch.cat(self._samples) if self._samples else torch.empty(0, device="cpu")

    def holds(self, sample: Tensor | None = None) -> bool:
        """`sample` is one that has just been copied to the host."""
        return (
            self._read() == self._marks
            and all(map(_is_flagged, self._flagged))
            and all(map(Tensor.is_set_to, self._weights, self._views))
            and all(slot.get(name, name) is value for slot, name, value in self._links)
            and torch.equal(self.sample().cpu() if sample is None else sample, self._values)
            and all(torch.equal(_bytes(view), kept) for view, kept in self._compared)
        )

    def has_dropout_on(self) -> bool:
        return any(module.training for module in self._dropping)

    def _read(self) -> tuple[list[Any], ...]:
        return (
            [weight._version for weight in self._versioned],
            [getattr(storage, _TURN, None) for storage in self._storages],
            [_use_count(view) for view, _ in self._compared if view.is_cpu],  # once the array is gone, the flag will do
            list(map(len, self._lists)),
        )


class _ReadStorages(TorchDispatchMode):
    """Finds the storages whose values are read. An engine uses the other weights in place, so those cannot go stale."""

    def __init__(self) -> None:
        super().__init__()
        self.found: set[int] = set()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Iterable[Any] = (), kwargs: Any = None) -> Any:
        name = operator.overloadpacket.__name__
        if not (operator.is_view or name.startswith("new_") or name.endswith("_like")):
            tensors = (x for x in tree_leaves([args, kwargs]) if isinstance(x, Tensor))
            self.found.update(tensor.untyped_storage()._cdata for tensor in tensors)
        return operator(*args, **kwargs or {})


def _is_foreign(weight: Tensor) -> bool:
    """Whether its memory is open to writers outside torch, as a mapped file's is, so that it needs memory of its own.

    Memory that NumPy has seen cannot be resized. A weight stays in it while the user still holds an array of it.
    """
    storage = weight.untyped_storage()
    if not storage.resizable():
        return not (hasattr(storage, _TURN) and _use_count(weight) > 1)
    return weight.is_cpu and storage.is_shared()


def _flag(weight: Tensor) -> bool:
    """Set the copy-on-write flag, where every later write would clear it."""
    storage = weight.untyped_storage()
    if storage.resizable() and (weight.is_cpu or weight.is_cuda) and not _is_flagged(weight):
        setattr(storage, _TURN, object())
        with suppress(RuntimeError):  # torch cannot flag some allocators' memory, such as pinned memory
            torch._lazy_clone(weight)
    return _is_flagged(weight)


def _use_count(weight: Tensor) -> int:
    """How many tensors and arrays share its storage. One more count is that of the storage's own Python object."""
    return torch._C._storage_Use_Count(weight.untyped_storage()._cdata) - 1


def _bytes(weight: Tensor) -> Tensor:
    """So that a NaN equals itself."""
    return weight.contiguous().view(-1).view(torch.uint8)
