"""int8 in a file: calibrating for it, its linear layer as nodes, and putting that into a traced graph."""

import copy
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain
from typing import Any

import numpy as np
import onnx
import torch
import transformers
from onnx import helper, numpy_helper
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from workbench.data.batches import place
from workbench.data.calibration import NEW_TOKENS
from workbench.errors import explain
from workbench.kernels.encoder.int8 import LEAST_SCALE
from workbench.measure.parity.teacher_forcing import GREEDY
from workbench.models.anatomy.lowering import decoder_of
from workbench.models.anatomy.parts import linear_of
from workbench.models.copies import moved
from workbench.models.generation import Decoding, decoding_of
from workbench.models.generation.settings import prompt_length
from workbench.optimizations.onnx.graph import FLOAT, RUNTIME_DOMAIN, Graph, Value
from workbench.optimizations.onnx.sensitive import EncoderPlan, FileQuantizer, InBlocks
from workbench.optimizations.quantization import Plan, calibrate
from workbench.optimizations.simulation import simulated
from workbench.runtime.ops import (
    KEY,
    QUERY,
    VALUE,
    Embedding,
    Linear,
    Operator,
    OperatorList,
    Operators,
    Quantize,
    of_kind,
)
from workbench.tasks import Batch, encoder_name

# Signed weights are what x86's integer matmuls are built for. They follow `narrow`'s rules, so that the same file
# is right without VNNI too.
WEIGHTS = "signed, and limited so that no CPU saturates"
# The int8 graph with its rounding left out. It must give the original's outputs as exactly as any float32 graph.
UNROUNDED = "unrounded int8"
# The operators whose second input is a matrix or a filter of weights, in float.
_FLOAT_MATMULS = {"MatMul", "FusedMatMul", "Gemm", "FusedGemm", "Attention", "Conv", "FusedConv", "ConvTranspose"}
# The settings of generate() that calibration follows, since a model may not run without them. The others, such as
# timestamps, can change from call to call, and so must not change the file's weights.
_NEEDED_SETTINGS = ("decoder_start_token_id", "forced_bos_token_id", "stop_strings")
_INT8_TOKENS = 4  # the accuracy level at which MatMulNBits rounds its input to int8
JOINED = "query, key and value"  # a buffer


def unsupported_reason(config: PreTrainedConfig) -> str | None:
    """Why int8 would leave a traced model much as it is. The model is built without weights."""
    if not (name := encoder_name(config)):
        return None
    try:
        with torch.device("meta"):
            modules = list(getattr(transformers, name)(copy.deepcopy(config)).modules())
    except ImportError as error:  # DETR's backbone, for one, comes from timm
        return explain(error)
    linear = sum(layer.weight.numel() for layer in map(linear_of, modules) if layer)
    convolutions = sum(module.weight.numel() for module in modules if isinstance(module, nn.modules.conv._ConvNd))
    if convolutions <= linear:
        return None
    return f"int8 takes linear layers, and most of {config.model_type}'s weights are in convolutions. Choose fp32."


def plan_for(model: PreTrainedModel, decoding: Decoding | None, batches: Sequence[Batch]) -> Plan:
    if not decoding:
        return EncoderPlan(calibrate(model, batches, _first_output, lambda model: model), model)
    stack = decoder_of(model)
    stepwise = {op.name for op in of_kind(Linear, chain(*stack.layers, stack.head))}
    rows = [_continued(moved(model, model.device, torch.float32), decoding, batch) for batch in batches[:1]]
    return Plan(calibrate(model, rows, _logits, lambda model: model, stepwise), model)


def _first_output(model: PreTrainedModel, row: Batch) -> Tensor:
    """The hidden states, since a head's few logits would tell little."""
    if model.config.is_encoder_decoder and model is not model.base_model:  # the head makes the decoder's inputs
        return model(**row, output_hidden_states=True).decoder_hidden_states[-1]
    takes_rows = model.main_input_name == model.base_model.main_input_name and "MultipleChoice" not in str(type(model))
    output = (model.base_model if takes_rows else model)(**row)
    return next(value for value in output.values() if isinstance(value, Tensor) and value.is_floating_point())


def _logits(model: PreTrainedModel, row: Batch) -> Tensor:
    logits = model(**row, use_cache=False).logits
    return logits - logits.mean(dim=-1, keepdim=True)


def _continued(model: PreTrainedModel, decoding: Decoding, batch: Batch) -> Batch:
    """With what the model writes for it, so that one pass shows the decoder all its steps."""
    needed = {name: decoding.given[name] for name in _NEEDED_SETTINGS if name in decoding.given}
    decoding = decoding_of(model, needed | {"max_new_tokens": 1})
    batch = decoding.prompted(model, place(batch, model.device, torch.float32))
    most = max(1, min(NEW_TOKENS, (decoding.positions or 2**31) - prompt_length(model, batch)))
    tokens = decoding.generate(model, batch, (), **GREEDY, max_new_tokens=most, min_new_tokens=0)
    return _forced(model, batch, tokens)


def logit_error(model: PreTrainedModel, rounded: PreTrainedModel, row: Batch, tokens: Tensor, steps: int) -> float:
    """The root mean square of what rounding does to the logits, in the last `steps` of (1, length) decoder tokens."""
    with torch.no_grad():
        exact, found = (_logits(each, _forced(model, row, tokens))[:, -steps:] for each in (model, rounded))
    return float((found - exact).square().mean().sqrt())


def _forced(model: PreTrainedModel, batch: Batch, tokens: Tensor) -> Batch:
    """The inputs that show the decoder all these tokens, prompt first, in one pass."""
    if model.config.is_encoder_decoder:
        return batch | {"decoder_input_ids": tokens}
    mask = torch.ones_like(tokens)
    mask[:, : batch["input_ids"].shape[1]] = batch.get("attention_mask", 1)
    return {"input_ids": tokens, "attention_mask": mask}


class Int8:
    """Writes the operators that its `quantizer` has rounded. Without `rounds`, the same nodes compute in float32."""

    def __init__(self, graph: Graph, plan: Plan | None, rounds: bool = True) -> None:
        self.g, self.quantizer = graph, FileQuantizer(plan or Plan((), nn.Module()), narrow=True, rounds=rounds)
        self._matrices: set[Tensor] = set()  # of the linear layers; tensors are keys by identity

    def rounded(self, stack: OperatorList) -> OperatorList:
        stack = stack.map(self.quantizer)
        self._matrices.update(op.weight for op in of_kind(Linear, stack))
        return stack

    def quantize(self, op: Quantize, x: Value) -> tuple[Value, Value | None, int]:
        """The levels, the value that each token's top level stands for, and the zero point.

        Each token has a scale of its own, so no result depends on the batch. On a short text every node costs about as
        much as its arithmetic, so there are as few as can be: mirroring the negative values lets one maximum serve
        both ends of the range.
        """
        g, zero, top = self.g, op.zero_point, 255 - op.zero_point
        if op.center is not None:
            x = (x - op.center.numpy()) * (1 / op.divisor).numpy()
        if isinstance(op, InBlocks):
            return x, None, 0
        peaks = g.ReduceMax(g.LeakyRelu(x, alpha=-top / zero), [1])
        if not self.quantizer.rounds:
            return x / g.Max(peaks, LEAST_SCALE) * float(top), peaks, zero
        # A token of zeros divides 0 by 0. Whatever levels that gives are later multiplied by its peak of 0.
        return g.QuantizeLinear(x / peaks, 1 / top, np.uint8(zero)), peaks, zero

    def linear(self, op: Linear, x: Value, peaks: Value | None, zero: int) -> Value:
        if peaks is None:
            return self._in_blocks(op, x)
        g, levels = self.g, self._transposed(op.weight)
        steps = g.weight(op.scales, f"for the zero point {zero}", lambda scales: scales / (255 - zero))
        if self.quantizer.rounds:
            y = g.fuse("MatMulIntegerToFloat", x, g.packable(levels), peaks, steps, np.uint8(zero))
        else:
            y = g.MatMul(x, levels) * peaks * steps
        return y if op.bias is None else y + g.weight(op.bias, torch.float32)

    def _in_blocks(self, op: Linear, x: Value) -> Value:
        g, (outputs, inputs) = self.g, op.weight.shape
        bias = None if op.bias is None else g.weight(op.bias, torch.float32)
        if not self.quantizer.rounds:
            return g.Gemm(x, g.weight(op.weight, torch.float32), bias, transB=1)
        blocks = op.scales.shape[1]
        levels = g.weight(op.weight, "unsigned", lambda levels: (levels.int() + 128).byte().view(outputs, blocks, -1))
        scales = g.weight(op.scales, torch.float32)
        settings = {"K": inputs, "N": outputs, "bits": 8, "block_size": inputs // blocks}
        return g.fuse("MatMulNBits", x, levels, scales, None, None, bias, accuracy_level=_INT8_TOKENS, **settings)

    def lookup(self, op: Embedding, ids: Value) -> Value:
        """A table that is tied to an output layer is stored once, in that layer's order, which is slower to read."""
        g = self.g
        if op.divisor is not None or op.tokens in self._matrices:
            levels = g.Transpose(g.Gather(self._transposed(op.tokens), ids, axis=1))
        else:
            levels = g.Gather(g.weight(op.tokens, op.tokens.dtype), ids)
        rows = levels.to(FLOAT) * g.Gather(g.weight(op.row_scales, "column", lambda scales: scales[:, None]), ids)
        return rows if op.divisor is None else rows / op.divisor.numpy()

    def _transposed(self, levels: Tensor) -> Value:
        """A matmul takes the levels as (inputs, outputs)."""
        return self.g.weight(levels, "transposed", torch.t)


@dataclass(frozen=True, eq=False)
class Split(Operator):
    """Cuts the output of joined linear layers into a list of theirs."""

    widths: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Part(Operator):
    """One of the values in such a list."""

    index: int


def join_projections(layer: Operators) -> Iterator[Operator]:
    """One int8 matmul for the query, the key and the value, which saves two rounds of nodes on a short text."""
    parts = [op for op in of_kind(Linear, layer) if op.output in (QUERY, KEY, VALUE) and op.scales is not None]
    for op in layer:
        if op not in parts:
            yield op
        elif op is parts[0]:
            weight, scales = torch.cat([part.weight for part in parts]), torch.cat([part.scales for part in parts])
            bias = torch.cat([torch.zeros(len(part.weight)) if part.bias is None else part.bias for part in parts])
            yield replace(op, weight=weight, scales=scales, bias=bias, output=JOINED)
            yield Split(tuple(len(part.weight) for part in parts)).on(JOINED)
            yield from (Part(index).on(JOINED, to=part.output) for index, part in enumerate(parts))


def quantized_trace(traced: onnx.GraphProto, model: PreTrainedModel, plan: Plan | None, rounds: bool) -> Graph:
    """The same graph, with every matmul by a constant matrix in int8, unless it is to stay in float."""
    g, constants = Graph(first_number=10**6), {tensor.name: tensor for tensor in traced.initializer}
    int8, owners = Int8(g, plan, rounds), _Owners(model)

    producers = {name: node for node in traced.node for name in node.output}

    def constant(name: str) -> np.ndarray | None:
        """The exporter joins and transposes only small weights itself, and leaves nodes to do so for large ones."""
        if name in constants:
            return numpy_helper.to_array(constants[name])
        if not (node := producers.get(name)) or node.op_type not in ("Concat", "Transpose"):
            return None
        parts, settings = [part for part in map(constant, node.input) if part is not None], _attributes(node)
        if len(parts) < len(node.input):
            return None
        return (
            np.concatenate(parts, settings["axis"]) if "axis" in settings else parts[0].transpose(settings.get("perm"))
        )

    @cache
    def matrix(name: str, is_transposed: bool) -> Linear | None:
        if (array := constant(name)) is None or array.ndim != 2 or array.dtype != np.float32:
            return None
        weight = torch.tensor(array if is_transposed else array.T)
        return Linear(weight, None, name=next(iter(owners.of(weight)), ""))

    @cache
    def rounded(name: str, rounding: Quantize) -> tuple[Value, Value | None, int]:
        return int8.quantize(rounding, g.Flatten(Value(g, name), axis=-1))

    for node in traced.node:
        layer = matrix(node.input[1], bool(_attributes(node).get("transB"))) if _is_linear(node) else None
        if not (layer and (rounding := int8.quantizer.rounding(layer))):
            g.nodes.append(node)
            continue
        shape = g.sizes(g.Shape(Value(g, node.input[0]), end=-1), len(layer.weight))
        y = g.Reshape(int8.linear(int8.quantizer.rounded(layer, rounding), *rounded(node.input[0], rounding)), shape)
        if node.op_type == "Attention":
            y = _attend(y, node)
        elif any(node.input[2:]):
            y += Value(g, node.input[2])
        g.nodes.append(helper.make_node("Identity", [y.name], node.output))

    used, needed = {output.name for output in traced.output}, []
    for node in reversed(g.nodes):  # what only led to a weight that is now in int8 is dropped
        if not used.isdisjoint(node.output):
            needed.append(node)
            used.update(name for inner in _every_node([node]) for name in inner.input)
    g.nodes = needed[::-1]
    g.fused = Counter(node.op_type for node in g.nodes if node.domain == RUNTIME_DOMAIN)
    for name in used & constants.keys():
        g.weights[name] = lambda name=name: torch.tensor(numpy_helper.to_array(constants[name]))  # type: ignore[misc]
    g.inputs, g.outputs = list(traced.input), list(traced.output)
    return g


def _attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def _is_linear(node: onnx.NodeProto) -> bool:
    """Whether a node is, or starts with, its first input times its second, plus a bias."""
    settings = _attributes(node)
    if node.op_type in ("MatMul", "FusedMatMul", "Gemm"):
        return all(value == (name in ("alpha", "beta")) for name, value in settings.items() if name != "transB")
    if node.op_type != "Attention":
        return False
    is_even = len(set(settings.pop("qkv_hidden_sizes", ()))) <= 1
    return is_even and settings.keys() <= {"num_heads", "scale"} and len(node.output) == 1 and not any(node.input[4:5])


def _attend(qkv: Value, node: onnx.NodeProto) -> Value:
    """What ONNX Runtime's Attention does after its own projection."""
    g, names = qkv.graph, [*node.input, "", "", "", ""]
    bias, mask, scores = (Value(g, names[index]) if names[index] else None for index in (2, 3, 5))
    settings = {name: value for name, value in _attributes(node).items() if name != "qkv_hidden_sizes"}
    return g.fuse("MultiHeadAttention", *g.Split(qkv, axis=2, num_outputs=3, outputs=3), bias, mask, scores, **settings)


def _every_node(nodes: Sequence[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """With those in branches and loops."""
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from _every_node(attribute.g.node)


class _Owners:
    """Finds the layers that a graph's weight came from, although it was renamed, reordered, split or joined."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._layers = {}
        for name, module in model.named_modules():
            if layer := linear_of(module) or (isinstance(module, nn.modules.conv._ConvNd) and module):
                self._layers[name] = self._ranges(layer.weight)

    def of(self, weight: Tensor) -> list[str]:
        """The names of the layers that this (outputs, ...) weight holds whole, or is a part of."""
        ranges = self._ranges(weight)
        return [name for name, own in self._layers.items() if own <= ranges or ranges <= own]

    @staticmethod
    def _ranges(weight: Tensor) -> set[tuple[float, float]]:
        """The least and the greatest weight of each output."""
        rows = weight.detach().flatten(1)
        return set(zip(rows.amin(dim=1).tolist(), rows.amax(dim=1).tolist(), strict=True))


def kept_in_float(graph: Graph, model: PreTrainedModel) -> list[str]:
    """The layers whose weights the finished graph multiplies by in float. One that no layer owns has its name there."""
    behind = {name: [name] for name in graph.weights}  # the weights of each value that is made from weights alone
    owners, multiplied, names = _Owners(model), list[str](), list[str]()
    for node in _every_node(graph.nodes):
        inputs = node.input[:1] if node.op_type == "Reshape" else node.input
        if all(name in behind for name in inputs):
            behind |= {made: [weight for name in inputs for weight in behind[name]] for made in node.output}
        elif node.op_type in _FLOAT_MATMULS:
            multiplied += behind.get(node.input[1], [])
    for name in dict.fromkeys(multiplied):
        if (weight := graph.weights[name]()).ndim > 1:
            names += owners.of(weight) or owners.of(weight.transpose(0, 1)) or [name]
    return list(dict.fromkeys(names))


def simulation(
    model: PreTrainedModel, plan: Plan, in_float: Collection[str], embeddings: Sequence[Embedding]
) -> PreTrainedModel:
    """The model with a file's rounding: of every linear layer but those `in_float`, and of these embeddings."""
    quantizer = FileQuantizer(plan, narrow=True)
    rounded = simulated(model, quantizer, dict(model.named_modules()).keys() - in_float)
    for exact in {op.tokens.data_ptr(): op for op in embeddings}.values():
        if (op := quantizer.embedding(exact)).row_scales is None:
            continue
        table = (op.tokens * op.row_scales[:, None]).div_(1 if op.divisor is None else op.divisor)
        for name, module in model.named_modules():
            if isinstance(module, nn.Embedding) and module.weight.data_ptr() == exact.tokens.data_ptr():
                rounded.get_submodule(name).weight = nn.Parameter(table.to(module.weight.device), requires_grad=False)
    return rounded
