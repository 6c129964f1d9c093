"""What int8 learns from calibration inputs, for every back end: how to smooth each product, and which stay in float."""

import json
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import PreTrainedModel

from workbench.errors import BadArgument
from workbench.kernels.encoder.int8 import Smoothing, quantize_tokens, quantize_weights
from workbench.models.copies import shared_copy
from workbench.models.parts import Dense, Stack, dense_of, relative_embeddings_of
from workbench.saved import stable
from workbench.tasks.tensors import Batch

ACCEPTED_ERROR = 0.002  # squared and relative, at the output; it is twice the fall in cosine
MOST_IN_FLOAT = 0.15  # of the arithmetic
STANDS_OUT = 2  # a product stays in float only if its error, for its arithmetic, is so many times the average
MOST_WEIGHED_TOKENS = 600  # that each product's error is measured on
STEP_COST = 16  # a product on one token waits on memory, and takes as long as one on so many
ALL_INT8 = "No product needed to stay in float."
LEAST_WIDTH = 16  # a few labels' worth of weights is no saving
Output: TypeAlias = Callable[[Any, Batch], Tensor]  # from a model and a row of inputs, the (1, tokens, width) to keep
_See: TypeAlias = Callable[[str, Tensor, Tensor], Tensor | None]  # a layer's name, input and output; may replace that


@stable
@dataclass(frozen=True)
class Product:
    """Dense layers that take the same input, such as a query, key and value."""

    modules: tuple[str, ...]  # by their names in the module that was calibrated
    center: Tensor
    divisor: Tensor
    zero_point: int
    error: float  # that int8 in this product alone adds to the output, squared and relative
    in_float: bool


def save(products: Sequence[Product], path: Path) -> None:
    tensors = {str(index): torch.stack([each.center, each.divisor]) for index, each in enumerate(products)}
    fields = [{name: value for name, value in vars(each).items() if not isinstance(value, Tensor)} for each in products]
    save_file(tensors, path, {"products": json.dumps(fields)})


def load(path: Path) -> list[Product]:
    with safe_open(path, "pt") as file:
        return [
            Product(tuple(each.pop("modules")), *file.get_tensor(str(index)).clone(), **each)
            for index, each in enumerate(json.loads(file.metadata()["products"]))
        ]


class Plan:
    """Products, found by their layers. It knows nothing of a layer that calibration did not reach."""

    def __init__(self, products: Iterable[Product], modules: Callable[[str], nn.Module]) -> None:
        self.products = tuple(products)
        self._by_module = {modules(name): product for product in self.products for name in product.modules}

    def in_float(self, dense: Dense) -> bool:
        return dense.module in self._by_module and self._by_module[dense.module].in_float

    def smoothing(self, dense: Dense) -> Smoothing | None:
        product = self._by_module.get(dense.module) if dense.module else None
        return Smoothing(product.center, product.divisor, product.zero_point) if product else None

    def tied_to(self, table: Tensor) -> Dense | None:
        """The layer whose weight is this table of embeddings."""
        layers = filter(None, map(dense_of, self._by_module))
        return next((layer for layer in layers if layer.weight.data_ptr() == table.data_ptr()), None)

    def kept_in_float(self, stack: Stack) -> tuple[tuple[str, ...], ...]:
        """The names of such products in each layer."""
        return tuple(tuple(n for n, dense in layer.products.items() if self.in_float(dense)) for layer in stack.layers)

    def errors(self, stack: Stack) -> tuple[dict[str, float], ...]:
        """The `error` of each product that calibration reached, by its name in each layer."""
        found = self._by_module
        return tuple(
            {name: found[dense.module].error for name, dense in layer.products.items() if dense.module in found}
            for layer in stack.layers
        )


def describe_float(kept: Sequence[Sequence[str]], precision: str = "fp32") -> str:
    layers = defaultdict(list)
    for index, names in enumerate(kept):
        for name in names:
            layers[name].append(str(index))
    parts = [f"the {name} of layer{'s' * (len(found) > 1)} {', '.join(found)}" for name, found in layers.items()]
    return f"Kept in {precision}, for quality: {'; '.join(parts)}." if parts else ALL_INT8


class _Input:
    """What one product's input was like, for each channel."""

    def __init__(self) -> None:
        self.layers: dict[str, Dense] = {}
        self.sums: Any = 0.0
        self.count, self.error = 0, 0.0
        self.extremes: list[Tensor] = []  # the least and the greatest
        self.sample: list[Tensor] = []

    def add(self, x: Tensor) -> None:
        self.sums, self.count = self.sums + x.sum(dim=0), self.count + len(x)
        self.extremes = list(torch.cat([x, *(row[None] for row in self.extremes)]).aminmax(dim=0))
        self.sample += [x[:: -(-len(x) // 4)].clone()] if len(self.sample) < 16 else []

    @property
    def arithmetic(self) -> int:
        return self.count * sum(layer.weight.numel() for layer in self.layers.values())

    def smoothing(self) -> Smoothing:
        """Each channel's range is shared evenly between the input and the weights, as in SmoothQuant."""
        center = self.sums / self.count
        reach = (torch.stack(self.extremes) - center).abs().amax(dim=0)
        weights = torch.stack([layer.weight.abs().amax(dim=0) for layer in self.layers.values()]).amax(dim=0)
        # A channel that was quiet here may not be on other inputs.
        reach = reach.clamp(min=max(1e-12, 0.25 * float(reach.median()), 0.01 * float(reach.mean())))
        weights = weights.clamp(min=max(1e-12, 1e-3 * float(weights.mean())))
        divisor = (reach / weights).sqrt()
        low, high = ((torch.cat(self.sample) - center) / divisor).aminmax(dim=1)
        below = float((-low / (high - low)).nan_to_num(0.5).mean())  # after a GELU, few levels are needed below zero
        return Smoothing(center, divisor, min(max(round(255 * below), 32), 223))


def calibrate(
    model: PreTrainedModel,
    batches: Sequence[Batch],
    output: Output,
    part: Callable[[Any], nn.Module],
    stepwise: Collection[str] = (),
) -> tuple[Product, ...]:
    """For the dense layers that `output` runs, in the module that `part` finds in the model.

    `stepwise` names those that generation will run on one token at a time.
    """
    with torch.inference_mode(False), torch.no_grad():
        model = shared_copy(model).to("cpu", torch.float32).requires_grad_(False)
        for parameter in model.parameters():  # autograd refuses weights that were made in inference mode
            parameter.data = parameter.data.clone() if parameter.is_inference() else parameter.data
        layers = {name: dense for name, module in part(model).named_modules() if (dense := dense_of(module))}
        layers = {name: dense for name, dense in layers.items() if min(dense.weight.shape) >= LEAST_WIDTH}
        rows, run = list(_rows(batches)), partial(_watched, output, model, layers, relative_embeddings_of(model))
        inputs = _observe(layers, rows, run)
        if not all(each.sums.isfinite().all() for each in inputs):
            raise BadArgument("The model gives NaN or infinity on the calibration inputs. Give others.")
        smoothings = {each: each.smoothing() for each in inputs}
        _weigh(smoothings, rows, run)
    kept = _worst({each: each.arithmetic * (STEP_COST if each.layers.keys() & stepwise else 1) for each in inputs})
    return tuple(Product(tuple(each.layers), *smoothings[each], each.error, each in kept) for each in inputs)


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
    output: Output, model: PreTrainedModel, layers: dict[str, Dense], table: Tensor | None, row: Batch, see: _See
) -> Tensor:
    """Run a row. `see` is not shown the `table` of relative embeddings, which is never rounded."""

    def hook(name: str, _: nn.Module, args: tuple[Tensor, ...], y: Tensor) -> Tensor | None:
        return None if table is not None and torch.equal(args[0][0], table) else see(name, args[0], y)

    handles = [
        dense.module.register_forward_hook(partial(hook, name)) for name, dense in layers.items() if dense.module
    ]
    try:
        return output(model, row)
    finally:
        for handle in handles:
            handle.remove()


def _observe(layers: dict[str, Dense], rows: Sequence[Batch], run: Callable[[Batch, _See], Tensor]) -> list[_Input]:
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


def _weigh(smoothings: dict[_Input, Smoothing], rows: Sequence[Batch], run: Callable[[Batch, _See], Tensor]) -> None:
    """Set each product's `error`, with one backward pass for them all.

    The square of a change in the output, seen along a random direction, is on average the square of its length. The
    gradient along that direction tells how each product's rounding changes it.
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
        for name, dense in each.layers.items():
            if calls := seen.pop(name, None):
                x, gradient = map(torch.cat, zip(*calls, strict=True))
                x, weight = smoothing.inputs(x), dense.weight * smoothing.divisor
                rounded = quantize_tokens(x, smoothing.zero_point), quantize_weights(weight)
                x_error, weight_error = (a * s[:, None] - b for (a, s), b in zip(rounded, (x, weight), strict=True))
                change = ((gradient @ weight) * x_error).sum(dim=1) + ((gradient @ weight_error) * x).sum(dim=1)
                each.error += float(change.square().sum()) / tokens


def _worst(costs: dict[_Input, int]) -> list[_Input]:
    left, total = sum(each.error for each in costs), sum(costs.values())
    kept, room = [], MOST_IN_FLOAT * total
    for each in sorted(costs, key=lambda each: -each.error / costs[each]):
        if left <= ACCEPTED_ERROR or each.error / costs[each] < STANDS_OUT * left / total:
            break
        if costs[each] <= room:
            kept.append(each)
            left, room = left - each.error, room - costs[each]
    return kept
