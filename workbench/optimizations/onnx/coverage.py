"""Which models export, and by which route: written from the anatomy table, or traced."""

from transformers import PreTrainedConfig

from workbench.models import tasks
from workbench.models.anatomy import ANATOMY, GENERATORS, departure
from workbench.optimizations.base import Support
from workbench.optimizations.onnx import tracing
from workbench.optimizations.onnx.blocks import ACTIVATIONS


def support(config: PreTrainedConfig, task: tasks.Task) -> Support:
    if is_traced(config, task):
        return tracing.support(config, task)
    if not task.generates:
        return Support(True, "Exports one file for ONNX Runtime, with fused attention and norms.")
    if config.model_type == "prophetnet":
        return Support(False, "prophetnet has an n-gram decoder, which the ONNX search graph lacks.")
    if config.model_type not in GENERATORS:
        return Support(False, f"{config.model_type} is unverified; onnx covers the generators {', '.join(GENERATORS)}.")
    if reason := _obstacle(config, task):
        return Support(False, reason)
    return Support(True, "Exports one file that holds the model and the whole beam search.")


def is_traced(config: PreTrainedConfig, task: tasks.Task) -> bool:
    """Whether this is an encoder beyond the anatomy table, and so goes through `torch.onnx.export`."""
    anatomy = ANATOMY.get(config.model_type)
    is_written = anatomy and anatomy.is_plain_encoder and not anatomy.stacks[0].languages
    return not (task.generates or (is_written and not _obstacle(config, task)))


def _obstacle(config: PreTrainedConfig, task: tasks.Task) -> str | None:
    anatomy = ANATOMY[config.model_type]
    if task.name not in anatomy.heads and task is not tasks.FEATURES:
        return f"onnx lacks this head. For {config.model_type} it has: {', '.join(anatomy.heads)}."
    if (activation := anatomy.activation(config)) not in ACTIVATIONS:
        return f"The ONNX graph lacks the activation {activation}."
    return departure(config)
