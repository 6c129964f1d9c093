"""Whether an engine's copies of the weights are still the model's."""

import torch
from torch import Tensor, nn

SAMPLED = 32  # values at the start of each weight


class WeightSnapshot:
    """Tells in tens of microseconds whether any module or weight was added, replaced, moved or written to.

    Fused optimizers and writes through `.data` leave a tensor's version as it was, so some values are compared too.
    """

    def __init__(self, root: nn.Module) -> None:
        modules = list(root.modules())
        self._dropping = [m for m in modules if "drop" in f"{type(m).__name__} {' '.join(vars(m))}".lower()]
        slots: list[dict] = [slot for m in modules for slot in (m._modules, m._parameters, m._buffers)]
        self._links = [(slot, name, value) for slot in slots for name, value in slot.items()]
        self._lists = [module._modules for module in modules if isinstance(module, nn.ModuleList)]
        self._weights: list[Tensor] = list(root.parameters())
        self._versioned = [weight for weight in self._weights if not weight.is_inference()]
        # These also hold each weight's storage, so that no address comes round again.
        self._samples = [w.data.as_strided((min(SAMPLED, w.numel()),), (1,)).view(torch.uint8) for w in self._weights]
        self._marks, self._values = self._read(), self.sample().cpu()

    def sample(self) -> Tensor:
        """The start of each weight, on the weights' device."""
        return torch.cat(self._samples)

    def holds(self, sample: Tensor | None = None) -> bool:
        """`sample` is one that has just been copied to the host."""
        return (
            self._read() == self._marks
            and all(slot.get(name, name) is value for slot, name, value in self._links)
            and torch.equal(self.sample().cpu() if sample is None else sample, self._values)
        )

    def has_dropout_on(self) -> bool:
        return any(module.training for module in self._dropping)

    def _read(self) -> tuple[list[int], ...]:
        addresses = [weight.data_ptr() for weight in self._weights]
        return addresses, [weight._version for weight in self._versioned], list(map(len, self._lists))
