"""Jagged substitution with the layers' matmuls in bfloat16 or int8, on a model that stays in float32."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial, reduce
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from workbench.errors import Unsupported
from workbench.kernels import machine
from workbench.kernels.encoder.int8 import quantize_weights
from workbench.measure.environment import exclusive
from workbench.models.anatomy import ANATOMY, Site, StackPaths
from workbench.models.anatomy.lowering import outline, stack_of
from workbench.models.anatomy.parts import classifies_by_first_token, linears_in, root_of, stacks_in
from workbench.models.copies import model_in, with_model
from workbench.models.generation import Decoding
from workbench.models.loading import Subject
from workbench.optimizations import quantization
from workbench.optimizations.base import Calibration, Support, Variant
from workbench.optimizations.jagged import JAGGED, Jagged, generator, native, saving, takes_steps
from workbench.optimizations.jagged.generation import NativeGenerate
from workbench.optimizations.packed.conversion import Conversion, Model, fast_paths, revert, variant_of
from workbench.optimizations.packed.engine import Engine
from workbench.optimizations.probe import stack_probe
from workbench.optimizations.quantization import LinearGroup, Plan, Quantizer, describe_float
from workbench.optimizations.simulation import simulated
from workbench.runtime.kernels.attention import HEAD_STEP
from workbench.runtime.ops import Embedding, Linear, OperatorList, Quantize, of_kind
from workbench.saved import stable
from workbench.tasks import Batch, Task
from workbench.variants import precisions_of

PRECISIONS = precisions_of("jagged")


@stable
class LossyJagged(Jagged):
    rounds_words = False  # whether the table of word embeddings is in int8 too
    rounds_twice = False  # as a generator does, in place of keeping layers in float
    saved: saving.RoundedWeights | None = None  # of a model that was loaded from a folder

    def __init__(self, precision: str, groups: Sequence[LinearGroup] = ()) -> None:
        """`groups` are what calibration found in one stack, for int8. Pickles hold them as `products`."""
        self.name, self.precision, self.products = f"jagged:{precision}", precision, tuple(groups)

    def support(self, config: PreTrainedConfig, task: Task) -> Support:
        if not (lossless := super().support(config, task)):
            return lossless
        if not (anatomy := ANATOMY.get(config.model_type)):
            return Support(False, f"{config.model_type} is unverified, and {self.precision} needs our own kernels.")
        for paths in anatomy.stacks:
            if reason := native.unsupported_reason(native.packed_part(outline(config, paths), config), self.precision):
                return Support(False, native.refusal(self.precision, reason))
        kind = f"Its linear layers are in {self.precision}, which is lossy, for {machine.host()}."
        return Support(True, f"{lossless.reason} {kind} It is for float32 on the CPU, and not for CUDA.")

    def memory_on(self, device: torch.device, weights: int) -> tuple[float, float]:
        return 1.6, 2.2

    def code(self, subject: Subject, decoding: Decoding | None) -> tuple[tuple[str, ...], str]:
        return (), f"wb.jagged.substitute(subject, precision={self.precision!r})"

    def build(self, subject: Subject, decoding: Decoding | None, calibration: Calibration) -> Variant:
        model = self.calibrated(subject.model, calibration)
        path, variant = fast_paths(model)[0], replace(variant_of(model, decoding), lossy=True)
        if not (plan := path.conversion.quantizer(path.module).plan):
            return variant
        stack = self.stack(path.module, path.site, path.config)
        kept = ((),) * len(stack.layers) if path.conversion.rounds_twice else plan.kept_in_float(stack)
        return replace(variant, kept_in_float=kept, int8_errors=plan.errors(stack))

    def save(self, model: Any, folder: Path) -> None:
        super().save(model, folder)
        for path in fast_paths(model) if self.precision == "int8" else ():
            if isinstance(path.conversion, LossyJagged):
                quantization.save(path.conversion.products, _calibration_file(folder, model_in(model), path.site))

    def load(self, folder: Path, original: Callable[[], Any], device: torch.device) -> Any:
        lists = saving.restore(model_in(model := original()), folder)

        def restored(model: PreTrainedModel, site: Site) -> Conversion:
            file, is_int8 = _calibration_file(folder, model, site), self.precision == "int8"
            if is_int8 and site in stacks_in(model)[1:] and not file.is_file():
                return JAGGED  # this tower was measured in float32
            conversion, (root, config) = LossyJagged(self.precision), root_of(model, site)
            groups = quantization.load(file) if is_int8 and site in stacks_in(model) else ()
            conversion.products = tuple(_from_root(site, group) for group in groups)
            if saved := lists.get(site.root):
                conversion.rounds_twice = takes_steps(model)
                weights = native.without_float_words(native.packed_part(saved, config))
                conversion.saved = saving.RoundedWeights(weights, root)
                conversion.rounds_words = any(op.row_scales is not None for op in of_kind(Embedding, weights))
            return conversion

        # A list's weights were proved against the original, which a folder does not hold. A generator that was saved
        # with no list was measured with its steps in float32.
        return with_model(model, partial(self._rounded, restored, proves=not lists, with_steps=bool(lists)))

    def calibrated(self, model: Model, calibration: Calibration) -> Model:
        batches = cache(calibration)

        def learned(original: PreTrainedModel, site: Site) -> Conversion:
            if self.precision != "int8":
                return self
            output, root = partial(_hidden_states, site), partial(_root, site)
            is_decoder = takes_steps(original) and not original.config.is_encoder_decoder
            stepwise = {op.name for op in linears_in(root(original))} if is_decoder else ()
            groups: Sequence[LinearGroup] = ()  # for the decoder after an encoder, which has little error without them
            if site in stacks_in(original):
                groups = quantization.calibrate(original, batches(), output, root, stepwise)
            conversion = LossyJagged(self.precision, groups)
            conversion.rounds_twice = takes_steps(original)
            conversion.rounds_words = _has_words_to_round(original)
            return conversion

        return with_model(model, partial(self._rounded, learned, proves=True, with_steps=True))

    def _rounded(
        self,
        conversion_for: Callable[[PreTrainedModel, Site], Conversion],
        model: PreTrainedModel,
        proves: bool,
        with_steps: bool,
    ) -> PreTrainedModel:
        """The packed path is proved in float32, and then the lower precision against its simulated rounding."""
        original = revert(model)
        paths = fast_paths(converted := _Proof(self).apply(original))
        with exclusive(original.device):
            for path in paths:
                path.use(conversion_for(original, path.site))
            stacks, steps = [(path.site, path.conversion) for path in paths], None
            if with_steps and takes_steps(converted):
                if original.config.is_encoder_decoder and (site := ANATOMY[original.config.model_type].decoder):
                    stacks.append((site, conversion_for(original, site)))
                converted.generate = steps = NativeGenerate(converted, stacks[-1][1])
            if proves:
                simulation = reduce(lambda model, stack: _simulated(model, *stack), stacks, original)
                stack_probe(original).verify_rounding(converted, simulation)
                if steps:
                    generator.verify(steps.generator(), original, simulation)
        for path in paths:
            path.fallbacks.clear()
        return converted

    def quantizer(self, root: nn.Module) -> Quantizer:
        """For this CPU. A layer that int8 would harm is in bfloat16 where the CPU has that."""
        target = machine.host()
        assert target
        try:
            plan = Plan(self.products, root) if self.precision == "int8" else None
        except AttributeError as error:
            raise Unsupported(f"A layer that int8 was calibrated on is gone: {error}.") from error
        return Quantizer(plan, target.needs_narrow, target.is_native("bf16"), HEAD_STEP, twice=self.rounds_twice)

    def weights(self, root: nn.Module, stack: OperatorList) -> OperatorList:
        if self.saved and self.saved.stand_for(root):
            return self.saved.weights
        quantizer = self.quantizer(root)
        rounded = replace(stack.map_layers(quantizer), memory=tuple(quantizer(stack.memory)))
        if self.rounds_words:
            rounded = replace(rounded, embeddings=(_rounded_words(stack), *stack.embeddings[1:]))
        return native.packed(rounded)

    def engine(self, root: nn.Module, site: Site, config: PreTrainedConfig) -> Any:
        stack, quantizer, note = self.stack(root, site, config), self.quantizer(root), ""
        weights = self.weights(root, stack)
        if quantizer.plan and self.rounds_twice:
            note = " No layer stays in float: a token that int8 would harm gets a second byte instead."
        elif quantizer.plan:
            in_float = "bf16" if any(op.precision == "bf16" for op in of_kind(Quantize, weights)) else "fp32"
            note = " " + describe_float(quantizer.plan.kept_in_float(stack), in_float)
        return native.NativeEngine(stack, weights, note)

    def stack(self, root: nn.Module, site: Site, config: PreTrainedConfig) -> OperatorList:
        assert isinstance(site, StackPaths)
        stack = native.packed_part(stack_of(root, site, config), config)
        reason = native.unsupported_reason(stack, self.precision)
        if not (weight := stack.weight).is_cpu or weight.dtype != torch.float32:
            reason = f"they take float32 weights on a CPU, and these are {weight.dtype} on {weight.device}"
        if reason:
            raise Unsupported(native.refusal(self.precision, reason))
        return stack


class _Proof(Jagged):
    """It refuses what the lossy conversion would, and packs no weights."""

    def __init__(self, lossy: LossyJagged) -> None:
        self._lossy = lossy

    def support(self, config: PreTrainedConfig, task: Task) -> Support:
        return self._lossy.support(config, task)

    def engine(self, root: nn.Module, site: Site, config: PreTrainedConfig) -> Engine:
        return Engine(self._lossy.stack(root, site, config))

    def install_generate(self, original: PreTrainedModel, converted: PreTrainedModel) -> None:
        """The lossy conversion does that, once it has its weights."""


def _simulated(model: PreTrainedModel, site: Site, conversion: Conversion) -> PreTrainedModel:
    """A copy of the original that rounds one more stack, as this conversion is meant to."""
    if not isinstance(conversion, LossyJagged):
        return model
    assert isinstance(site, StackPaths)
    root, config = root_of(model, site)
    stack, quantizer = stack_of(root, site, config), conversion.quantizer(root)
    names = {op.name for op in of_kind(Linear, chain(stack.memory, *stack.layers))}
    copy = simulated(model, quantizer, names, partial(_root, site), narrow_tokens=quantizer.narrow)
    if conversion.rounds_words:
        words = _rounded_words(stack)
        copy.get_input_embeddings().weight.data = words.tokens * words.row_scales[:, None]
    return copy


def _calibration_file(folder: Path, model: PreTrainedModel, site: Site) -> Path:
    is_first = site.root == stacks_in(model)[0].root
    return folder / ("calibration.safetensors" if is_first else f"calibration_{site.root}.safetensors")


def _from_root(site: Site, group: LinearGroup) -> LinearGroup:
    """Version 0.1.0 named the layers of a model for waveforms from its encoder."""
    is_former = site.padding == "frames" and group.modules[0].startswith("layers.")
    return replace(group, modules=tuple(f"encoder.{name}" for name in group.modules)) if is_former else group


def _has_words_to_round(model: PreTrainedModel) -> bool:
    """They can be half of a small model. An output layer that shares their table needs it in float anyway."""
    if not ANATOMY[model.config.model_type].is_plain_encoder:
        return False
    words, output = model.get_input_embeddings().weight, getattr(model.get_output_embeddings(), "weight", None)
    return output is not words


def _rounded_words(stack: OperatorList) -> Embedding:
    words = of_kind(Embedding, stack.embeddings)[0]
    levels, scales = quantize_weights(words.tokens.detach())
    return replace(words, tokens=levels, row_scales=scales, languages=None)


def _root(site: Site, model: PreTrainedModel) -> nn.Module:
    return root_of(model, site)[0]


def _hidden_states(site: Site, model: PreTrainedModel, row: Batch) -> Tensor:
    """The hidden states that int8 must keep. Of two towers, each gets only its own inputs.

    An image classifier may read only its class token, which is then all that counts. The estimate of each layer's error
    then leaves out what all the patches share, and so is low.
    """
    if ANATOMY[model.config.model_type].second_encoder:
        tower = _root(site, model)
        is_for_images = tower.main_input_name == "pixel_values"
        return tower(**{name: value for name, value in row.items() if name.startswith("pixel_") == is_for_images})[0]
    encoder = model.get_encoder() if model.config.is_encoder_decoder else model.base_model
    hidden = encoder(**{name: value for name, value in row.items() if not name.startswith("decoder_")})[0]
    return hidden[:, :1] if classifies_by_first_token(model) else hidden
