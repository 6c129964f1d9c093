"""Jagged substitution with the layers' products in bfloat16 or int8, on a model that stays in float32."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from workbench.errors import Unsupported
from workbench.kernels.encoder import x86
from workbench.kernels.encoder.x86.functions import ACTIVATIONS
from workbench.measure.environment import exclusive
from workbench.models.anatomy import ANATOMY, Site, StackPaths
from workbench.models.copies import with_model
from workbench.models.generation import Decoding
from workbench.models.loading import Subject
from workbench.models.parts import Dense, root_of, stack_of
from workbench.optimizations import quantization
from workbench.optimizations.base import Calibration, Support, Variant
from workbench.optimizations.jagged import Jagged, native
from workbench.optimizations.packed.conversion import Model, fast_paths, revert, variant_of
from workbench.optimizations.packed.engine import Engine
from workbench.optimizations.probe import stack_probe
from workbench.optimizations.quantization import Plan, Product
from workbench.optimizations.simulation import Forward, bf16_linear, int8_linear, simulated
from workbench.saved import stable
from workbench.tasks import Batch, Task
from workbench.variants import precisions_of

PRECISIONS = precisions_of("jagged")
_CALIBRATION = "calibration.safetensors"


@stable
class LossyJagged(Jagged):
    def __init__(self, precision: str, products: Sequence[Product] = ()) -> None:
        """`products` are what calibration found, for int8."""
        self.name, self.precision, self.products = f"jagged:{precision}", precision, tuple(products)

    def support(self, config: PreTrainedConfig, task: Task) -> Support:
        if not (lossless := super().support(config, task)):
            return lossless
        if not (anatomy := ANATOMY.get(config.model_type)):
            return Support(False, f"{config.model_type} is not on the tuned path, which {self.precision} needs.")
        reason = x86.unsupported_reason(self.precision)
        if (activation := anatomy.activation(config)) not in ACTIVATIONS:
            reason = f"they lack the activation {activation}"
        if reason:
            return Support(False, self._refusal(reason))
        kind = f"Its products are in {self.precision}, which is lossy, for {x86.host()}."
        return Support(True, f"{lossless.reason} {kind} It is for float32 on the CPU, and not for CUDA.")

    def memory_on(self, device: torch.device, weights: int) -> tuple[float, float]:
        return 1.6, 2.2

    def code(self, subject: Subject, decoding: Decoding | None) -> tuple[tuple[str, ...], str]:
        return (), f"wb.jagged.substitute(subject, precision={self.precision!r})"

    def build(self, subject: Subject, decoding: Decoding | None, calibration: Calibration) -> Variant:
        model = self.calibrated(subject.model, calibration)
        engine, variant = fast_paths(model)[0].engine(), variant_of(model, decoding)
        return replace(variant, lossy=True, kept_in_float=engine.kept_in_float, int8_errors=engine.int8_errors)

    def save(self, model: Any, folder: Path) -> None:
        if self.precision == "int8":
            quantization.save(fast_paths(model)[0].conversion.products, folder / _CALIBRATION)

    def load(self, folder: Path, original: Callable[[], Any], device: torch.device) -> Any:
        products = quantization.load(folder / _CALIBRATION) if self.precision == "int8" else ()
        return LossyJagged(self.precision, products).calibrated(original(), None)

    def calibrated(self, model: Model, calibration: Calibration | None) -> Model:
        """With no `calibration`, int8 goes by `self.products`."""
        return with_model(model, partial(self._calibrated, calibration))

    def _calibrated(self, calibration: Calibration | None, model: PreTrainedModel) -> PreTrainedModel:
        """The packed path is proved in float32, and then the lower precision against its simulated rounding."""
        original = revert(model)
        converted, conversion = _Proof(self).apply(original), self
        with exclusive(original.device):
            if self.precision == "int8" and calibration:
                products = quantization.calibrate(original, calibration(), _hidden_states, _root)
                conversion = LossyJagged(self.precision, products)
            for path in fast_paths(converted):
                path.use(conversion)
            stack_probe(original).verify_rounding(converted, conversion._simulated(original))
        for path in fast_paths(converted):
            path.fallbacks.clear()
        return converted

    def _simulated(self, model: PreTrainedModel) -> PreTrainedModel:
        site, isa = ANATOMY[model.config.model_type].stacks[0], x86.host()
        assert isa
        root, config = root_of(model, site)
        plan, layers = Plan(self.products, root.get_submodule), stack_of(root, site, config).layers
        parts = ((x.attention.key, x.attention.value, x.up, *x.products.values()) for x in layers)
        modules = {dense.module for each in parts for dense in each}

        def forward_for(_: str, dense: Dense) -> Forward | None:
            if dense.module not in modules:
                return None
            if (smoothing := plan.smoothing(dense)) and not plan.in_float(dense):
                return int8_linear(dense, smoothing, narrow_weights=not isa.vnni, narrow_tokens=not isa.vnni)
            return bf16_linear(dense) if isa.bf16 else None

        return simulated(model, forward_for)

    def engine(self, root: nn.Module, site: Site, config: PreTrainedConfig) -> Any:
        plan = None
        if self.precision == "int8":
            try:
                plan = Plan(self.products, root.get_submodule)
            except AttributeError as error:
                raise Unsupported(f"A layer that int8 was calibrated on is gone: {error}.") from error
        return native.NativeEngine(self.stack(root, site, config), self.precision, plan)

    def stack(self, root: nn.Module, site: Site, config: PreTrainedConfig) -> Any:
        assert isinstance(site, StackPaths)
        if reason := native.unsupported_reason(stack := stack_of(root, site, config), self.precision):
            raise Unsupported(self._refusal(reason))
        return stack

    def _refusal(self, reason: str) -> str:
        return f"Our {self.precision} kernels are of no use here: {reason}."


class _Proof(Jagged):
    """It refuses what the lossy conversion would, and packs no weights."""

    def __init__(self, lossy: LossyJagged) -> None:
        self._lossy = lossy

    def support(self, config: PreTrainedConfig, task: Task) -> Support:
        return self._lossy.support(config, task)

    def engine(self, root: nn.Module, site: Site, config: PreTrainedConfig) -> Engine:
        return Engine(self._lossy.stack(root, site, config))


def _root(model: PreTrainedModel) -> nn.Module:
    return root_of(model, ANATOMY[model.config.model_type].stacks[0])[0]


def _hidden_states(model: PreTrainedModel, row: Batch) -> Tensor:
    base = model.base_model
    encoder = model.get_encoder() if model.config.is_encoder_decoder else getattr(base, "text_model", base)
    ignored = ("decoder_", *["pixel_"] * (encoder is not base))
    return encoder(**{name: value for name, value in row.items() if not name.startswith(ignored)})[0]
