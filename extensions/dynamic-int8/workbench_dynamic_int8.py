"""Linear layers in int8 on the CPU, by PyTorch's own dynamic quantization.

It is here to show what a plug-in is made of. For speed and quality, use jagged:int8.
"""

import warnings

import torch
from transformers import PreTrainedConfig, PreTrainedModel

import workbench as wb

LOSSY = True


def refusal(config: PreTrainedConfig) -> str | None:
    if config.model_type in ("gpt2", "openai-gpt"):
        return f"{config.model_type} keeps its projections in Conv1D modules, and only nn.Linear is quantized."
    return "The checkpoint is already quantized." if getattr(config, "quantization_config", None) else None


def optimize(model: PreTrainedModel) -> PreTrainedModel:
    if (model.device.type, model.dtype) != ("cpu", torch.float32):
        raise wb.WorkbenchError(f"It needs float32 on the CPU, and the model is {model.dtype} on {model.device}.")
    head = model.get_output_embeddings()  # it picks the tokens, so it stays exact
    names = [name for name, module in model.named_modules() if type(module) is torch.nn.Linear and module is not head]
    with warnings.catch_warnings(action="ignore"):  # PyTorch has deprecated it
        settings = dict.fromkeys(names, torch.ao.quantization.per_channel_dynamic_qconfig)
        return torch.ao.quantization.quantize_dynamic(model, settings, inplace=True)
