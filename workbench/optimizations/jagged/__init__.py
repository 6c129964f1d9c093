"""Layers on the real tokens alone, with no work spent on padding."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from workbench.kernels import machine
from workbench.models.anatomy import ANATOMY, Site, StackPaths
from workbench.models.anatomy.lowering import stack_of
from workbench.models.anatomy.parts import stacks_in
from workbench.models.copies import model_in
from workbench.models.devices import free_bytes
from workbench.optimizations.base import Support
from workbench.optimizations.jagged import cuda, generator, native, own_layers, saving
from workbench.optimizations.jagged.generation import NativeGenerate, running_generator
from workbench.optimizations.packed.conversion import NO_PADDING, Conversion, has_padding, unsupported_row
from workbench.optimizations.packed.engine import PACKED_ENGINE, Engine
from workbench.runtime.ops import OperatorList, storage
from workbench.runtime.ops.panels import exact_precision
from workbench.saved import stable
from workbench.tasks import Task, task_of
from workbench.units import size_text

# A larger encoder spends its time in matmuls that PyTorch does as well, unless our copy of its weights is in 16 bits.
MOST_PACKED_BYTES = 1_500_000_000


@stable
class Jagged(Conversion):
    name, verb = "jagged", "substitute"

    def support(self, config: PreTrainedConfig, task: Task) -> Support:
        if not (anatomy := ANATOMY.get(config.model_type)):
            return own_layers.support(config, task)
        if reason := unsupported_row(config, PACKED_ENGINE):
            return Support(False, reason)
        part = "the encoder" if config.is_encoder_decoder else "the prompt" if task.generates else "the layers"
        text = f"Runs {part} on the real tokens alone, with no work spent on padding."
        if task.takes == "images" or not has_padding(anatomy.stacks[0], config):
            text = f"Runs {part} on our kernels. {NO_PADDING}"
        if reason := machine.unsupported_reason():
            text += f" On this CPU it uses PyTorch's operators and not our own kernels, as {reason}."
        elif task.generates and (reason := generator.unsupported_reason(config, task)):
            text += f" Our kernels do not take the steps of generation, as {reason}."
        elif task.generates:
            text += " In float32 on a CPU, our kernels take each step of generation too."
        return Support(True, text)

    def memory_on(self, device: torch.device, weights: int) -> tuple[float, float]:
        """It packs a copy of the weights only where that fits, so it never needs more than the usual peak."""
        return (2.0, self.memory[1]) if device.type == "cpu" else self.memory

    def install(self, model: PreTrainedModel) -> None:
        for site in stacks_in(model) if model.config.model_type in ANATOMY else [own_layers.site_of(model)]:
            self.pack(model, site)

    def install_generate(self, original: PreTrainedModel, converted: PreTrainedModel) -> None:
        if takes_steps(converted):
            converted.generate = NativeGenerate(converted, self)
            if found := running_generator(converted):
                generator.verify(found, original)

    def weights(self, root: nn.Module, stack: OperatorList) -> OperatorList:
        """What our kernels run for the list of the stack in `root`."""
        return native.packed(stack)

    def save(self, model: Any, folder: Path) -> None:
        if found := running_generator(model):
            found.save(folder)
        elif operators := saving.operators_of(model_in(model)):
            storage.save(operators, folder)

    def load(self, folder: Path, original: Callable[[], Any], device: torch.device) -> Any:
        saving.restore(model_in(model := original()), folder)
        return self.apply(model)

    def engine(self, root: nn.Module, site: Site, config: PreTrainedConfig) -> Any:
        if isinstance(site, StackPaths):
            return make_engine(native.packed_part(stack_of(root, site, config), config))
        return own_layers.OwnLayersEngine(root, site, config)


def takes_steps(model: PreTrainedModel) -> bool:
    """Whether it generates by transformers' own code, with a decoder that our kernels can run."""
    is_usual = type(model).forward.__module__.startswith("transformers.") and "generate" not in vars(model)
    return is_usual and (task := task_of(model)).generates and not generator.unsupported_reason(model.config, task)


def make_engine(stack: OperatorList) -> Engine:
    if stack.weight.is_cuda:
        return cuda.cuda_engine(stack)
    if not stack.weight.is_cpu or stack.weight.dtype != torch.float32:
        return Engine(stack)
    reason = native.unsupported_reason(stack, "fp32")
    is_halved = exact_precision(native.as_array(stack.weight)) != "fp32"
    if 1.5 * (size := native.layer_bytes(stack) // (1 + is_halved)) > free_bytes(torch.device("cpu")):
        reason = f"too little memory is free for a second copy of {size_text(size)} of weights"
    if size > MOST_PACKED_BYTES and not (is_halved or stack.attention.causal):
        reason = f"they would hold a second copy of over {size_text(MOST_PACKED_BYTES)} of weights"
    if reason:
        return Engine(stack, f" Our own kernels do not run, as {reason}.")
    return native.NativeEngine(stack, native.packed(stack))


JAGGED = Jagged()
