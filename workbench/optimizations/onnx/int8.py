"""int8 in a file: calibrating for it, its dense layer as nodes, and putting that into a traced graph."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor
from transformers import PreTrainedModel

from workbench.data.batches import place
from workbench.data.calibration import NEW_TOKENS
from workbench.kernels.encoder.int8 import Smoothing, quantize_weights
from workbench.measure.forcing import GREEDY
from workbench.models.copies import moved
from workbench.models.generation import Decoding, prompt_length
from workbench.models.parts import Dense, decoder_of, dense_of, head_of
from workbench.optimizations.onnx.graph import FLOAT, Graph, Value
from workbench.optimizations.quantization import LEAST_WIDTH, Plan, calibrate
from workbench.tasks import Batch

# Signed weights are what x86's integer products are built for. They follow `narrow`'s rules, so that the same file
# is right without VNNI too.
WEIGHTS = "signed, and limited so that no CPU saturates"
# The settings of generate() that calibration follows, since a model may not run without them. The others, such as
# timestamps, can change from call to call, and so must not change the file's weights.
_NEEDED_SETTINGS = ("decoder_start_token_id", "forced_bos_token_id", "stop_strings")


def plan_for(model: PreTrainedModel, decoding: Decoding | None, batches: Sequence[Batch]) -> Plan:
    if not decoding:
        return Plan(calibrate(model, batches, _first_output, lambda model: model), model.get_submodule)
    layers, head = decoder_of(model).layers, head_of(model)
    assert head
    once = {
        part.module for x in layers if x.cross_attention for part in (x.cross_attention.key, x.cross_attention.value)
    }
    steps = {dense.module for layer in layers for dense in layer.products.values()} - once
    steps |= {step.module for step in head.steps if isinstance(step, Dense)}
    names = {name for name, module in model.named_modules() if module in steps}
    rows = [_continued(moved(model, model.device, torch.float32), decoding, batch) for batch in batches[:1]]
    return Plan(calibrate(model, rows, _logits, lambda model: model, names), model.get_submodule)


def _first_output(model: PreTrainedModel, row: Batch) -> Tensor:
    """The hidden states, since a head's few logits would tell little."""
    takes_rows = model.main_input_name == model.base_model.main_input_name and "MultipleChoice" not in str(type(model))
    output = (model.base_model if takes_rows else model)(**row)
    return next(value for value in output.values() if isinstance(value, Tensor) and value.is_floating_point())


def _logits(model: PreTrainedModel, row: Batch) -> Tensor:
    logits = model(**row, use_cache=False).logits
    return logits - logits.mean(dim=-1, keepdim=True)


def _continued(model: PreTrainedModel, decoding: Decoding, batch: Batch) -> Batch:
    """With what the model writes for it, so that one pass shows the decoder all its steps."""
    needed = {name: decoding.given[name] for name in _NEEDED_SETTINGS if name in decoding.given}
    decoding = Decoding(model, needed | {"max_new_tokens": 1})
    batch = decoding.prompted(model, place(batch, model.device, torch.float32))
    most = max(1, min(NEW_TOKENS, (decoding.positions or 2**31) - prompt_length(model, batch)))
    tokens = decoding.generate(model, batch, (), **GREEDY, max_new_tokens=most, min_new_tokens=0)
    if model.config.is_encoder_decoder:
        return batch | {"decoder_input_ids": tokens}
    mask = torch.ones_like(tokens)
    mask[:, : batch["input_ids"].shape[1]] = batch.get("attention_mask", 1)
    return {"input_ids": tokens, "attention_mask": mask}


class Int8:
    """Writes the dense layers that are in int8."""

    def __init__(self, graph: Graph, plan: Plan | None) -> None:
        self.g, self._plan = graph, plan
        self._rounded: dict[tuple[str, Any], tuple[Value, Value]] = {}  # an input that several layers share

    def takes(self, layer: Dense) -> bool:
        return min(layer.weight.shape) >= LEAST_WIDTH and not (self._plan and self._plan.in_float(layer))

    def linear(self, x: Value, layer: Dense, order: Tensor | None = None) -> Value:
        """Each token has its own scale, so that no result depends on the batch. `order` is that of x's channels."""
        g, smoothing = self.g, self._smoothing(layer)
        if smoothing and order is not None:
            smoothing = Smoothing(smoothing.center[order], smoothing.divisor[order], smoothing.zero_point)
        zero, key = (
            smoothing.zero_point if smoothing else 128,
            (x.name, smoothing and smoothing.divisor.numpy().tobytes()),
        )
        if key not in self._rounded:
            if smoothing:
                x = (x - smoothing.center.numpy()) * (1 / smoothing.divisor).numpy()
            scales = g.Max(g.ReduceMax(x, [1]) * (1 / (255 - zero)), g.ReduceMin(x, [1]) * (-1 / zero), 1e-20)
            self._rounded[key] = g.QuantizeLinear(x / scales, 1.0, np.uint8(zero)), scales
        (rounded, scales), (levels, steps) = self._rounded[key], self._quantized(layer.weight, smoothing)
        y = g.fuse("MatMulIntegerToFloat", rounded, g.packable(levels), scales, steps, np.uint8(zero))
        if smoothing:
            bias = None if layer.bias is None else layer.bias.detach().cpu().float()
            return y + g.weight(layer.weight, "bias", lambda weight: smoothing.layer(weight.float(), bias)[1])
        return y if layer.bias is None else y + g.weight(layer.bias, torch.float32)

    def lookup(self, table: Tensor, ids: Value) -> Value:
        """The table is stored in the form of the output layer that is tied to it, if one is."""
        g, layer = self.g, (self._plan and self._plan.tied_to(table)) or Dense(table, None)
        if not self.takes(layer):
            return g.Gather(g.weight(table, torch.float32), ids)
        levels, steps = self._quantized(table, smoothing := self._smoothing(layer))
        rows = g.Transpose(g.Gather(levels, ids, axis=1).to(FLOAT) * g.Gather(steps, ids))
        return rows / smoothing.divisor.numpy() if smoothing else rows

    def _smoothing(self, layer: Dense) -> Smoothing | None:
        return self._plan.smoothing(layer) if self._plan else None

    def _quantized(self, weight: Tensor, smoothing: Smoothing | None) -> tuple[Value, Value]:
        """(inputs, outputs) levels, and each output's scale."""
        steps: list[Tensor] = []  # the file gets them right after the levels

        def levels(weight: Tensor) -> Tensor:
            found, scales = quantize_weights(weight.float() * (smoothing.divisor if smoothing else 1), narrow=True)
            steps.append(scales)
            return found.to(torch.int8).T

        form = "smoothed" if smoothing else "plain"
        return self.g.weight(weight, f"levels, {form}", levels), self.g.weight(weight, form, lambda _: steps.pop())


def quantized_trace(traced: onnx.GraphProto, model: PreTrainedModel, plan: Plan | None) -> Graph:
    """The same graph, with every product by a constant matrix in int8, unless it is to stay in float."""
    g, constants = Graph(first_number=10**6), {tensor.name: tensor for tensor in traced.initializer}
    int8, layers = Int8(g, plan), (dense_of(module) for module in model.modules())
    # Tracing renames, transposes and joins weights, so a layer is known by those of its first output.
    modules = {layer.weight[0].detach().float().cpu().numpy().tobytes(): layer.module for layer in layers if layer}

    @cache
    def matrix(name: str) -> Dense | None:
        if name not in constants or len(constants[name].dims) != 2 or constants[name].data_type != FLOAT:
            return None
        weight = torch.tensor(numpy_helper.to_array(constants[name])).T
        return Dense(weight, None, modules.get(weight[0].contiguous().numpy().tobytes()))

    @cache
    def flattened(name: str) -> Value:
        return g.Flatten(Value(g, name), axis=-1)

    for node in traced.node:
        layer = matrix(node.input[1]) if node.op_type in ("MatMul", "Attention") else None
        if not (layer and int8.takes(layer)) or (node.op_type == "Attention" and not _is_plain_attention(node)):
            g.nodes.append(node)
            continue
        shape = g.sizes(g.Shape(Value(g, node.input[0]), end=-1), len(layer.weight))
        y = g.Reshape(int8.linear(flattened(node.input[0]), layer), shape)
        g.nodes.append(
            helper.make_node("Identity", [(y if node.op_type == "MatMul" else _attend(y, node)).name], node.output)
        )

    used = _names_used(g.nodes) | {output.name for output in traced.output}
    for name in used & constants.keys():
        g.weights[name] = lambda name=name: torch.tensor(numpy_helper.to_array(constants[name]))  # type: ignore[misc]
    g.inputs, g.outputs = list(traced.input), list(traced.output)
    return g


def _is_plain_attention(node: onnx.NodeProto) -> bool:
    settings = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    is_even = len(set(settings.pop("qkv_hidden_sizes", ()))) <= 1
    return is_even and settings.keys() <= {"num_heads", "scale"} and len(node.output) == 1 and not any(node.input[4:5])


def _attend(qkv: Value, node: onnx.NodeProto) -> Value:
    """What ONNX Runtime's Attention does after its own projection."""
    g, names = qkv.graph, [*node.input, "", "", "", ""]
    bias, mask, scores = (Value(g, names[index]) if names[index] else None for index in (2, 3, 5))
    settings = {a.name: helper.get_attribute_value(a) for a in node.attribute if a.name != "qkv_hidden_sizes"}
    return g.fuse("MultiHeadAttention", *g.Split(qkv, axis=2, num_outputs=3, outputs=3), bias, mask, scores, **settings)


def _names_used(nodes: Sequence[onnx.NodeProto]) -> set[str]:
    inner = (_names_used(attribute.g.node) for node in nodes for attribute in node.attribute)
    return {name for node in nodes for name in node.input}.union(*inner)
