"""int8 for every back end: calibration finds how to smooth each linear layer, and `Quantizer` rounds a list by that."""

import json
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any, TypeAlias

import torch
import torch.nn.functional as F
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import PreTrainedModel

from workbench.errors import BadArgument
from workbench.kernels.encoder.int8 import quantize_tokens, quantize_weights, smoothed
from workbench.models.anatomy.lowering import relative_embeddings_of
from workbench.models.anatomy.parts import linear_of, linears_in
from workbench.models.copies import shared_copy
from workbench.runtime import ops
from workbench.runtime.ops import Linear, OperatorList, Quantize, of_kind
from workbench.saved import stable
from workbench.tasks.tensors import Batch

ACCEPTED_ERROR = 0.002  # squared and relative, at the output; it is twice the fall in cosine
MOST_IN_FLOAT = 0.15  # of the arithmetic
STANDS_OUT = 2  # a layer stays in float only if its error, for its arithmetic, is so many times the average
MOST_WEIGHED_TOKENS = 600  # that each layer's error is measured on
STEP_COST = 16  # a matmul on one token waits on memory, and takes as long as one on so many
LEAST_WIDTH = 16  # a few labels' worth of weights is no saving
# What people call a linear layer, by the buffer that it reads, or else by the one that it writes.
_BY_INPUT = {ops.CONTEXT: "attention output", ops.INNER: "down projection"}
_BY_OUTPUT = {ops.QUERY: "query, key and value", ops.INNER: "up projection"}
Output: TypeAlias = Callable[[Any, Batch], Tensor]  # from a model and a row of inputs, the (1, tokens, width) to keep
_See: TypeAlias = Callable[[str, Tensor, Tensor], Tensor | None]  # a layer's name, input and output; may replace that


@stable
@dataclass(frozen=True)
class LinearGroup:
    """Linear layers that take the same input, such as a query, key and value."""

    modules: tuple[str, ...]  # by their names in the module that was calibrated
    center: Tensor
    divisor: Tensor
    zero_point: int
    error: float  # that int8 in these layers alone adds to the output, squared and relative
    in_float: bool


def save(groups: Sequence[LinearGroup], path: Path) -> None:
    tensors = {str(index): torch.stack([each.center, each.divisor]) for index, each in enumerate(groups)}
    fields = [{name: value for name, value in vars(each).items() if not isinstance(value, Tensor)} for each in groups]
    save_file(tensors, path, {"products": json.dumps(fields)})


def load(path: Path) -> list[LinearGroup]:
    with safe_open(path, "pt") as file:
        return [
            LinearGroup(tuple(each.pop("modules")), *file.get_tensor(str(index)).clone(), **each)
            for index, each in enumerate(json.loads(file.metadata()["products"]))
        ]


class Plan:
    """What calibration found, by the name of each linear layer in `root` that it reached."""

    def __init__(self, groups: Iterable[LinearGroup], root: nn.Module) -> None:
        self.by_name = {name: group for group in groups for name in group.modules}
        self._modules = {name: root.get_submodule(name) for name in self.by_name}

    def tied_to(self, table: Tensor) -> Linear | None:
        """The layer whose weight is this table of embeddings."""
        layers = filter(None, (linear_of(module, name) for name, module in self._modules.items()))
        return next((layer for layer in layers if layer.weight.data_ptr() == table.data_ptr()), None)

    def kept_in_float(self, stack: OperatorList) -> tuple[tuple[str, ...], ...]:
        """In each layer, what people call the linear layers that stay in float."""
        return tuple(tuple(role for role, group in found.items() if group.in_float) for found in self._roles(stack))

    def errors(self, stack: OperatorList) -> tuple[dict[str, float], ...]:
        return tuple({role: group.error for role, group in found.items()} for found in self._roles(stack))

    def _roles(self, stack: OperatorList) -> Iterator[dict[str, LinearGroup]]:
        for layer in stack.layers:
            names = {_BY_INPUT.get(op.inputs[0]) or _BY_OUTPUT.get(op.output): op.name for op in of_kind(Linear, layer)}
            yield {role: self.by_name[name] for role, name in names.items() if role and name in self.by_name}


@dataclass
class Quantizer:
    """The pass that rounds a section of a list: `stack.map(quantizer)`, or `stack.map_layers(quantizer)`.

    It puts `Quantize` before the linear layers that it takes, and gives them, and the embeddings, their int8 weights.
    """

    plan: Plan | None  # with none, nothing is in int8
    narrow: bool = False  # whether the weights keep to the limits of a CPU without VNNI
    bf16: bool = False  # whether a layer that is not in int8 is in bfloat16
    head_step: int = 1  # a kernel pads each head of attention's output to a multiple, and the limits must hold there
    rounds: bool = True  # if not, the weights are only smoothed, and the list must give the original's outputs
    # Whether inputs are rounded twice in place of staying in float. So are those that were not calibrated, and those of
    # down projections, whose outliers in a few tokens make most of the error in a generator's logits.
    twice: bool = False
    _known: dict[object, Any] = field(default_factory=dict)  # so that what was shared or tied stays so

    def __call__(self, operators: ops.Operators) -> Iterator[ops.Operator]:
        rounding, head_width = None, 0
        for op in operators:
            if not isinstance(op, Linear):
                rounding, head_width = None, op.head_width if isinstance(op, ops.Attention) else 0
                yield self.embedding(op) if isinstance(op, ops.Embedding) else op
                continue
            if op.output not in (ops.KEY, ops.VALUE):  # these go as their query does, so that the three can be joined
                before, rounding = rounding, self.rounding(op)
                yield from [rounding] if rounding and rounding is not before else []
            yield self.rounded(op, rounding, head_width) if rounding else op
            rounding = None if op.output in op.inputs else rounding

    def rounding(self, op: Linear) -> Quantize | None:
        """Of its input. The layers of one group get the same operator."""
        group = self.plan.by_name.get(op.name) if self.plan else None
        if self.plan and min(op.weight.shape) >= LEAST_WIDTH and (self.twice or not (group and group.in_float)):
            is_sensitive = not group or group.in_float or op.inputs == (ops.INNER,)
            rounding = Quantize(narrow=self.narrow, twice=self.twice and is_sensitive)
            if group:
                rounding = replace(rounding, center=group.center, divisor=group.divisor, zero_point=group.zero_point)
        elif self.bf16:
            rounding = Quantize(precision="bf16")
        else:
            return None
        key = id(group), rounding.precision, op.inputs
        return self._known.setdefault(key, rounding.on(*op.inputs, to=ops.ROUNDED))

    def rounded(self, op: Linear, rounding: Quantize, head_width: int = 0) -> Linear:
        """It reads what `rounding` gives. `head_width` is that of the heads in its input, if it has any."""
        op = op.on(ops.ROUNDED, to=op.output)
        if rounding.precision == "bf16":
            return op
        source, exact = op.weight, op.with_arrays(lambda values: values.detach().cpu().float())
        key = source.untyped_storage()._cdata, source.storage_offset(), source.shape, id(rounding.divisor)
        if key not in self._known:
            weight = exact.weight if rounding.divisor is None else exact.weight * rounding.divisor
            self._known[key] = *self._levels(weight, head_width), source
        bias = exact.bias
        if rounding.center is not None:  # as a plain sum, whose last digits do not depend on the threads
            shift = torch.cat([(rows * rounding.center).sum(dim=1) for rows in exact.weight.split(4096)])
            bias = shift if bias is None else bias + shift
        return replace(op, weight=self._known[key][0], scales=self._known[key][1], bias=bias)

    def embedding(self, op: ops.Embedding) -> ops.Embedding:
        """Its table is rounded as the output layer that is tied to it is, so that a file holds it once."""
        layer = (self.plan and self.plan.tied_to(op.tokens)) or Linear(op.tokens, None)
        if not (rounding := self.rounding(layer)) or rounding.precision != "int8":
            return op
        layer = self.rounded(layer, rounding)
        return replace(op, tokens=layer.weight, row_scales=layer.scales, divisor=rounding.divisor)

    def _levels(self, weight: Tensor, head_width: int) -> tuple[Tensor, Tensor]:
        if not self.rounds:
            return weight, weight.new_ones(len(weight))
        if not (filler := -head_width % self.head_step):
            return quantize_weights(weight, self.narrow)
        padded = F.pad(weight.unflatten(1, (-1, head_width)), (0, filler))
        levels, scales = quantize_weights(padded.flatten(1), self.narrow)
        return levels.view_as(padded)[..., :head_width].flatten(1), scales


def describe_float(kept: Sequence[Sequence[str]], precision: str = "fp32") -> str:
    layers = defaultdict(list)
    for index, names in enumerate(kept):
        for name in names:
            layers[name].append(str(index))
    parts = [f"the {name} of layer{'s' * (len(found) > 1)} {', '.join(found)}" for name, found in layers.items()]
    return f"Kept in {precision}, for quality: {'; '.join(parts)}." if parts else "No layer needed to stay in float."


class _Input:
    """What one group's input was like, for each channel."""

    def __init__(self) -> None:
        self.layers: dict[str, Linear] = {}
        self.origin: Any = None  # near the mean, so that the sums lose no digits
        self.sums: Any = 0.0  # of the first four powers of the distance from it
        self.count, self.error = 0, 0.0
        self.sample: list[Tensor] = []

    def add(self, x: Tensor) -> None:
        self.origin = x.mean(dim=0) if self.origin is None else self.origin
        powers = accumulate([x - self.origin] * 4, torch.mul)
        self.sums = self.sums + torch.stack([power.sum(dim=0) for power in powers]).double()
        self.count += len(x)
        self.sample += [x[:: -(-len(x) // 4)].clone()] if len(self.sample) < 16 else []

    @property
    def arithmetic(self) -> int:
        return self.count * sum(layer.weight.numel() for layer in self.layers.values())

    def smoothing(self, is_stepwise: bool) -> Quantize:
        """Each channel's size is shared evenly between the input and the weights, as in SmoothQuant.

        A channel has its mean taken off, and is divided by the square root of its size over its weights' size. The
        weights and the bias make up for both.

        A channel's size is the fourth root of its fourth moment. Each token has a scale of its own, so a channel's one
        largest value matters less than how often it is large. The weights' size is their norm. In a decoder it is their
        largest value, which sets an output's scale, and which halves the error in a chat model's logits.
        """
        mean, second, third, fourth = self.sums / self.count
        center = self.origin + mean.float()
        reach = (fourth - 4 * mean * third + 6 * mean**2 * second - 3 * mean**4).clamp(min=0).pow(0.25).float()
        size = partial(torch.linalg.vector_norm, ord=torch.inf if is_stepwise else 2, dim=0)
        weights = size(torch.stack([size(layer.weight) for layer in self.layers.values()]))
        # A channel that was quiet here may not be on other inputs.
        reach = reach.clamp(min=max(1e-12, 0.25 * float(reach.median()), 0.01 * float(reach.mean())))
        weights = weights.clamp(min=max(1e-12, 1e-3 * float(weights.mean())))
        divisor = (reach / weights).sqrt()
        low, high = ((torch.cat(self.sample) - center) / divisor).aminmax(dim=1)
        below = float((-low / (high - low)).nan_to_num(0.5).mean())  # after a GELU, few levels are needed below zero
        return Quantize(center=center, divisor=divisor, zero_point=min(max(round(255 * below), 32), 223))


def calibrate(
    model: PreTrainedModel,
    batches: Sequence[Batch],
    output: Output,
    part: Callable[[Any], nn.Module],
    stepwise: Collection[str] = (),
) -> tuple[LinearGroup, ...]:
    """For the linear layers that `output` runs, in the module that `part` finds in the model.

    `stepwise` names those that generation will run on one token at a time.
    """
    with torch.inference_mode(False), torch.no_grad():
        model = shared_copy(model).to("cpu", torch.float32).requires_grad_(False)
        for parameter in model.parameters():  # autograd refuses weights that were made in inference mode
            parameter.data = parameter.data.clone() if parameter.is_inference() else parameter.data
        layers = {op.name: op for op in linears_in(part(model)) if min(op.weight.shape) >= LEAST_WIDTH}
        modules = {name: part(model).get_submodule(name) for name in layers}
        rows, run = list(_rows(batches)), partial(_watched, output, model, modules, relative_embeddings_of(model))
        inputs = _observe(layers, rows, run)
        if not all(each.sums.isfinite().all() for each in inputs):
            raise BadArgument("The model gives NaN or infinity on the calibration inputs. Give others.")
        smoothings = {each: each.smoothing(bool(each.layers.keys() & stepwise)) for each in inputs}
        _weigh(smoothings, rows, run)
    kept = _worst({each: each.arithmetic * (STEP_COST if each.layers.keys() & stepwise else 1) for each in inputs})
    return tuple(
        LinearGroup(tuple(each.layers), op.center, op.divisor, op.zero_point, each.error, each in kept)
        for each, op in smoothings.items()
    )


def _rows(batches: Sequence[Batch]) -> Iterator[Batch]:
    """One at a time and without padding, so that every token that a layer sees is real."""
    for batch in batches:
        for index in range(len(next(iter(batch.values())))):
            row = {name: value[index : index + 1].cpu() for name, value in batch.items()}
            mask = row.get("attention_mask", torch.empty(0))
            masked = [name for name, value in row.items() if value.shape[:2] == mask.shape and "decoder" not in name]
            row = {name: value[mask != 0][None] if name in masked else value.clone() for name, value in row.items()}
            if all(value.numel() for value in row.values()):
                yield {name: value.float() if value.is_floating_point() else value for name, value in row.items()}


def _watched(
    output: Output, model: PreTrainedModel, layers: dict[str, nn.Module], table: Tensor | None, row: Batch, see: _See
) -> Tensor:
    """Run a row. `see` is not shown the `table` of relative embeddings, which is never rounded."""

    def hook(name: str, _: nn.Module, args: tuple[Tensor, ...], y: Tensor) -> Tensor | None:
        return None if table is not None and torch.equal(args[0][0], table) else see(name, args[0], y)

    handles = [module.register_forward_hook(partial(hook, name)) for name, module in layers.items()]
    try:
        return output(model, row)
    finally:
        for handle in handles:
            handle.remove()


def _observe(layers: dict[str, Linear], rows: Sequence[Batch], run: Callable[[Batch, _See], Tensor]) -> list[_Input]:
    found: dict[str, _Input] = {}
    seen: dict[Tensor, _Input] = {}  # in this row; tensors are keys by identity

    def see(name: str, x: Tensor, _: Tensor) -> None:
        if x not in seen:
            seen[x] = found.get(name) or _Input()
            seen[x].add(x.flatten(0, -2))
        found.setdefault(name, seen[x]).layers[name] = layers[name]

    for row in rows:
        run(row, see)
        seen.clear()
    return list(dict.fromkeys(found.values()))


def _weigh(smoothings: dict[_Input, Quantize], rows: Sequence[Batch], run: Callable[[Batch, _See], Tensor]) -> None:
    """Set each input's `error`, with one backward pass for them all.

    The square of a change in the output, seen along a random direction, is on average the square of its length. The
    gradient along that direction tells how each layer's rounding changes it.
    """
    seen: dict[str, list[tuple[Tensor, Tensor]]] = defaultdict(list)  # inputs, and the gradients of their outputs
    random, tokens = torch.Generator().manual_seed(0), 0

    def see(name: str, x: Tensor, y: Tensor) -> Tensor:
        given = x.detach().flatten(0, -2)
        y.requires_grad_().register_hook(lambda gradient: seen[name].append((given, gradient.flatten(0, -2))))
        return y.clone()  # an activation may work in place

    for row in rows if smoothings else ():
        with torch.enable_grad():
            vectors = run(row, see).flatten(0, -2)
            # Half of the direction is the same for all tokens, since such errors survive pooling.
            own, shared = (torch.randn(count, vectors.shape[1], generator=random) for count in (len(vectors), 1))
            vectors.backward((own + shared) / 2**0.5 / vectors.detach().norm(dim=1, keepdim=True).clamp(min=1e-12))
        tokens += len(vectors)
        if max(sum(len(x) for x, _ in calls) for calls in seen.values()) >= MOST_WEIGHED_TOKENS:
            break
    for each, smoothing in smoothings.items():
        for name, layer in each.layers.items():
            if calls := seen.pop(name, None):
                x, gradient = map(torch.cat, zip(*calls, strict=True))
                x, weight = smoothed(x, smoothing), layer.weight * smoothing.divisor
                rounded = quantize_tokens(x, smoothing.zero_point), quantize_weights(weight)
                x_error, weight_error = (a * s[:, None] - b for (a, s), b in zip(rounded, (x, weight), strict=True))
                change = ((gradient @ weight) * x_error).sum(dim=1) + ((gradient @ weight_error) * x).sum(dim=1)
                each.error += float(change.square().sum()) / tokens


def _worst(costs: dict[_Input, int]) -> list[_Input]:
    """The groups to keep in float: those that add the most error for their cost, up to `MOST_IN_FLOAT` of the work.

    It stops once the error that is left is acceptable, or no other group stands out.
    """
    left, total = sum(each.error for each in costs), sum(costs.values())
    kept, room = [], MOST_IN_FLOAT * total
    for each in sorted(costs, key=lambda each: -each.error / costs[each]):
        if left <= ACCEPTED_ERROR or each.error / costs[each] < STANDS_OUT * left / total:
            break
        if costs[each] <= room:
            kept.append(each)
            left, room = left - each.error, room - costs[each]
    return kept
