"""Encoders beyond the anatomy table: traced by `torch.onnx.export`, then given ONNX Runtime's transformer fusions."""

import logging
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from workbench.errors import Unsupported, explain
from workbench.models import samples
from workbench.models.batches import place
from workbench.models.copies import twin
from workbench.models.sentences import EMBEDDING, Pooling
from workbench.models.tasks import Task, class_name, takes_text_and_image
from workbench.models.workload import Batch
from workbench.optimizations.base import Support
from workbench.optimizations.onnx import storage
from workbench.optimizations.onnx.graph import FLOAT, RUNTIME_DOMAIN


def support(config: PreTrainedConfig, task: Task) -> Support:
    kind = getattr(transformers, class_name(config) or "PreTrainedModel")
    if takes_text_and_image(kind) or (config.sub_configs and task.takes != "images"):
        return Support(False, f"{config.model_type} joins several models or kinds of input. Export one of its parts.")
    if config.is_encoder_decoder and not any("EncoderModel" in name for name in config.architectures or ()):
        return Support(False, f"onnx exports {config.model_type} with its generating head only.")
    if getattr(config, "quantization_config", None):
        return Support(False, "The checkpoint is quantized. Start from its floating-point weights.")
    return Support(True, f"This {config.model_type} is unverified: it is traced, which is slow, and then probed.")


def example(model: PreTrainedModel, probe: bool = False) -> Batch:
    """The probe has another batch size and length than the trace, and is long enough to pass a sliding window."""
    longest = min(200 if probe else 9, getattr(model.config, "max_position_embeddings", 202) - 2)
    batch = samples.random_inputs(model, [longest, 3, 5] if probe else [longest // 2, longest - 1])
    if "input_ids" in batch and (getattr(model.config, "type_vocab_size", 0) or 0) > 1:
        batch["token_type_ids"] = batch["input_ids"] % 2
    return place(batch, model.device, torch.float32)


class _Float32Ends(nn.Module):
    """The model with float32 inputs and outputs, whatever it computes in."""

    def __init__(self, model: PreTrainedModel, pooling: Pooling | None) -> None:
        super().__init__()
        self.model, self.pooling = model, pooling

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        output = self.model(**place(batch, self.model.device, self.model.dtype), return_dict=True)
        tensors = {name: value.float() for name, value in output.items() if isinstance(value, Tensor)}
        if self.pooling:
            tensors[EMBEDDING] = self.pooling(tensors["last_hidden_state"], batch["attention_mask"])
        return tensors


def write(model: PreTrainedModel, pooling: Pooling | None, path: Path, about: Mapping[str, Any]) -> None:
    import onnx_ir
    from onnxscript.rewriter.ort_fusions import optimize_for_ort

    precision, model = about["precision"], twin(model).to("cpu", torch.float32)
    model.config.use_cache, batch = False, example(model)
    axes = {0: "batch", 1: "length"} if next(iter(batch.values())).ndim == 2 else {0: "batch"}
    try:
        names = list(_Float32Ends(model, pooling)(batch))
        with _hushed():
            program: Any = torch.onnx.export(
                _Float32Ends(model.half() if precision == "fp16" else model, pooling).eval(),
                (),
                kwargs={"batch": batch},
                input_names=list(batch),
                output_names=names,
                dynamic_shapes={"batch": dict.fromkeys(batch, axes)},
                opset_version=storage.OPSET,
                verbose=False,
            )
            graph = optimize_for_ort(program.model)[0]
    except Exception as error:
        raise Unsupported(
            f"torch cannot trace {type(model).__name__}. {explain(error.__cause__ or error)[:300]}"
        ) from error

    fused = Counter(node.op_type for node in graph.graph if node.domain == RUNTIME_DOMAIN)
    graph.metadata_props.update(storage.metadata({"fused": fused, **about}))
    size = sum(weight.const_value.nbytes for weight in graph.graph.initializers.values() if weight.const_value)
    is_large = size > storage.ONE_FILE_BYTES
    if precision != "int8":
        onnx_ir.save(graph, path, external_data=f"{path.name}.data" if is_large else None)
        return
    from onnxruntime.quantization import QuantType, quantize_dynamic

    for weight in graph.graph.initializers.values():  # older quantizers transpose one, then trip over its stated shape
        weight.shape = weight.type = None
    with tempfile.TemporaryDirectory(dir=path.parent) as folder, _hushed():
        onnx_ir.save(graph, Path(folder, "float.onnx"), external_data="float.data")
        quantize_dynamic(
            Path(folder, "float.onnx"),
            path,
            op_types_to_quantize=["MatMul", "Attention"],
            per_channel=True,
            weight_type=QuantType.QUInt8,
            use_external_data_format=is_large,
            extra_options={"DefaultTensorType": FLOAT},  # shape inference stops at the fused operators
        )


@contextmanager
def _hushed() -> Iterator[None]:
    """The exporter talks about its own internals."""
    with warnings.catch_warnings(action="ignore"), ExitStack() as restore:
        for logger in map(logging.getLogger, ("root", "torch.onnx", "onnxscript", "onnx_ir")):
            restore.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield
