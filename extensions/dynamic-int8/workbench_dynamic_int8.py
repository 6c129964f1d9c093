"""Linear layers in int8 on the CPU, with activations quantized token by token.

PyTorch's `quantize_dynamic` gives a whole batch one scale, so that one large activation coarsens every token.
This calls the same kernel on tokens that were first brought to a common range, and leaves the batch's few largest
input features in float32. So a text's result depends slightly on the others in its batch.
"""

import warnings

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

import workbench as wb

LOSSY = True
# x86 without VNNI adds two byte products in 16 bits, and 2 × 255 × 64 is the most that fits.
LARGEST_WEIGHT = 64
OUTLIERS = 4


def refusal(config: PreTrainedConfig) -> str | None:
    if getattr(config, "quantization_config", None):
        return "The checkpoint is already quantized."
    if config.model_type in ("gpt2", "openai-gpt"):
        return f"{config.model_type} keeps its projections in Conv1D modules, and only nn.Linear is quantized."
    return None


def optimize(model: PreTrainedModel) -> PreTrainedModel:
    if (model.device.type, model.dtype) != ("cpu", torch.float32):
        raise wb.WorkbenchError(f"It needs float32 on the CPU, and the model is {model.dtype} on {model.device}.")
    vocabulary_head = model.get_output_embeddings()  # it picks the tokens, so it stays exact
    names = [name for name, m in model.named_modules() if type(m) is nn.Linear and m is not vocabulary_head]
    if not names:
        raise wb.WorkbenchError(f"{type(model).__name__} has no nn.Linear layer to quantize.")
    for name in names:
        model.set_submodule(name, Int8Linear(model.get_submodule(name)))
    return model


class Int8Linear(nn.Module):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        weight = linear.weight.detach()  # (outputs, inputs)
        scales = _peaks(weight.abs()).flatten().double() / LARGEST_WEIGHT
        with warnings.catch_warnings(action="ignore"):  # quantized tensors are deprecated, but this kernel takes one
            quantized = torch.quantize_per_channel(weight, scales, torch.zeros(len(scales)).long(), 0, torch.qint8)
        self.packed = torch.ops.quantized.linear_prepack(quantized, None)
        self.weight, self.bias = linear.weight, linear.bias

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1])  # (tokens, inputs)
        sizes = rows.abs()
        outliers = sizes.amax(dim=0).topk(min(OUTLIERS, x.shape[-1])).indices
        peaks = _peaks(sizes.index_fill_(1, outliers, 0))
        rest = (rows / peaks).index_fill_(1, outliers, 0)
        rounded = torch.ops.quantized.linear_dynamic(rest, self.packed, reduce_range=False)
        exact = nn.functional.linear(rows[:, outliers], self.weight[:, outliers], self.bias)
        return exact.addcmul_(rounded, peaks).view(*x.shape[:-1], -1)


def _peaks(sizes: Tensor) -> Tensor:
    """Each row's largest, as something to divide by."""
    return sizes.amax(dim=1, keepdim=True).clamp(min=1e-12)
