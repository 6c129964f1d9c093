"""Encoders beyond the anatomy table: traced by `torch.onnx.export`, then given ONNX Runtime's transformer fusions."""

import logging
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import onnx_ir
import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from workbench.data import samples
from workbench.data.batches import place
from workbench.data.preprocessing import from_images, position_count
from workbench.errors import BadArgument, Unsupported, explain
from workbench.measure.environment import Setting
from workbench.models.copies import shared_copy
from workbench.models.loading import Subject
from workbench.models.loading.sentences import Sentences
from workbench.models.pooling import activate
from workbench.optimizations.base import Support
from workbench.optimizations.onnx import lengths, repairs, storage
from workbench.optimizations.onnx.graph import RUNTIME_DOMAIN
from workbench.tasks import Task, class_name, takes_text_and_image
from workbench.tasks.tensors import EMBEDDING, SCORES, Batch


def support(config: PreTrainedConfig, task: Task) -> Support:
    kind = getattr(transformers, class_name(config) or "PreTrainedModel")
    if takes_text_and_image(kind) or (config.sub_configs and task.takes != "images"):
        return Support(False, f"{config.model_type} joins several models or kinds of input. Export one of its parts.")
    # A classifier such as BART's, or a detector such as DETR, makes its decoder's inputs itself and runs it once.
    is_one_pass = (task.has_head or task.takes == "images") and not hasattr(kind, "generate")
    if config.is_encoder_decoder and not (is_one_pass or "EncoderModel" in kind.__name__):
        return Support(
            False,
            f"This {config.model_type} has an encoder and a decoder, and is not among the generators that onnx covers.",
        )
    if getattr(config, "quantization_config", None):
        return Support(False, "The checkpoint is quantized. Start from its floating-point weights.")
    return Support(True, f"This {config.model_type} is unverified: it is traced, which is slow, and then probed.")


def example(subject: Subject, probe: bool = False, length: int | None = None, limit: int | None = None) -> Batch:
    """The probe has another batch size and length than the trace. With `length`, it is one row of that many positions.

    Texts have `limit` tokens at most, since cutting them later would lose the end token that some heads read.
    Pictures are of the size that the processor makes, which need not be the config's.
    """
    model = subject.model
    if subject.task.takes == "images" and subject.processor is not None:
        pictures = [picture.resize((240, 320) if probe else (360, 240)) for picture in samples.pictures()[: 2 + probe]]
        batch = from_images(subject, pictures, len(pictures), "").batches[0]
        if (mask := batch.get("pixel_mask")) is not None:  # as if the first picture were narrower than the others
            mask[0, :, 2 * mask.shape[2] // 3 :] = 0
        main = model.main_input_name  # which is the file's first input
        return place({main: batch[main]} | batch if main in batch else batch, model.device, torch.float32)
    longest = min(lengths.SHORT_TOKENS if probe else 9, position_count(model.config) - 2)
    rows = [longest, 3, 5] if probe else [longest // 2, longest - 1]
    rows = [min(row, limit or row) for row in rows]
    try:
        batch = samples.random_inputs(model, [length if subject.task.takes_text else length // 320] if length else rows)
        batch = {name: value[:, :length] for name, value in batch.items()}
    except BadArgument:
        raise Unsupported(f"onnx has no example input to trace {type(model).__name__} with.") from None
    if "input_ids" in batch and (getattr(model.config, "type_vocab_size", 0) or 0) > 1:
        batch["token_type_ids"] = batch["input_ids"] % 2
    return place(batch, model.device, torch.float32)


def _free_axes(example: Tensor, other: Tensor) -> dict[int, str]:
    """The batch, and any other axis along which two examples differ."""
    names = ("batch", "length") if example.ndim == 2 else ("batch", "channels", "height", "width")[-example.ndim :]
    return {0: "batch"} | {i: names[i] for i in range(1, example.ndim) if example.shape[i] != other.shape[i]}


class _Float32Ends(nn.Module):
    """The model with float32 inputs and outputs, whatever it computes in."""

    def __init__(self, model: PreTrainedModel, sentences: Sentences) -> None:
        super().__init__()
        self.model, self.pooling, self.activation = model, sentences.pooling, sentences.activation

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        output = self.model(**place(batch, self.model.device, self.model.dtype), return_dict=True)
        tensors = {name: value.float() for name, value in output.items() if isinstance(value, Tensor)}
        if self.pooling:
            tensors[EMBEDDING] = self.pooling(tensors[self.pooling.source], batch["attention_mask"])
        if self.activation:  # a copy, since one tensor cannot be two outputs
            tensors[SCORES] = activate(self.activation, tensors["logits"]).clone()
        return tensors


def trace(
    subject: Subject, scratch: Path, about: Mapping[str, Any], find_longest: Callable[[Path], int]
) -> tuple[onnx_ir.Model, dict[str, Any]]:
    """The graph in float, and its metadata. `find_longest` probes a file, and gives the length to limit it to."""
    from onnxscript.rewriter.ort_fusions import optimize_for_ort

    precision, sentences = about["precision"], subject.sentences
    model = shared_copy(subject.model).to("cpu", torch.float32)
    model.config.use_cache = False
    batch, other = (example(replace(subject, model=model), probe) for probe in (False, True))
    try:
        names = list(_Float32Ends(shared_copy(model), sentences)(batch))
        with _quiet_exporter():
            program: Any = torch.onnx.export(
                _Float32Ends(model.half() if precision == "fp16" else model, sentences).eval(),
                (),
                kwargs={"batch": batch},
                input_names=list(batch),
                output_names=names,
                dynamic_shapes={"batch": {name: _free_axes(batch[name], other[name]) for name in batch}},
                opset_version=storage.OPSET,
                verbose=False,
            )
            graph = optimize_for_ort(program.model)[0]
    except Exception as error:
        raise Unsupported(
            f"torch cannot trace {type(model).__name__}. {explain(error.__cause__ or error)[:300]}"
        ) from error

    fused = Counter(node.op_type for node in graph.graph if node.domain == RUNTIME_DOMAIN)
    about = {"fused": fused, "traced": True, **about}
    if subject.task.takes == "images" and subject.processor is not None:  # YOLOS, for one, has no use for its mask
        made = subject.processor(images=samples.pictures()[:1], return_tensors="pt")
        about["ignored_inputs"] = [name for name in made if name not in batch]
    repairs.keep_channels_first(graph.graph)
    if model.config.is_encoder_decoder and subject.task.name == "text-classification":
        repairs.refuse_uneven_ends(graph.graph, model.config.eos_token_id)
    if _free_axes(*(next(iter(inputs.values())) for inputs in (batch, other))).get(1) == "length":
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            graph.metadata_props.update(storage.metadata(about | {"precision": precision.replace("int8", "fp32")}))
            onnx_ir.save(graph, Path(folder, "draft.onnx"), external_data="draft.data")
            about["longest_input"] = find_longest(Path(folder, "draft.onnx"))
        repairs.refuse_longer(graph.graph, about["longest_input"])
    return graph, about


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    """The exporter talks about its own internals."""
    with warnings.catch_warnings(action="ignore"), ExitStack() as restore:
        for logger in map(logging.getLogger, ("root", "torch.onnx", "onnxscript", "onnx_ir")):
            restore.enter_context(Setting(partial(getattr, logger, "level"), logger.setLevel).at(logging.ERROR))
        yield
