"""Converting a model to run without its padding, proving the result, and going back."""

import warnings
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from workbench.errors import Unsupported
from workbench.measure.environment import exclusive
from workbench.models.anatomy import ANATOMY, Site, StackPaths, unsupported_reason
from workbench.models.anatomy.lowering import outline
from workbench.models.anatomy.parts import classifies_by_first_token, root_of
from workbench.models.copies import own_copy, shared_copy, with_model
from workbench.models.generation import Decoding
from workbench.models.loading import Subject
from workbench.optimizations.base import Calibration, Optimization, Variant, describe_fallbacks, torch_variant
from workbench.optimizations.packed.forwards import LayeredForward, TaskForward, WholeForward
from workbench.optimizations.packed.front_forward import FrontForward
from workbench.optimizations.packed.override import FastGenerate, FastPath, Override, Reads, usual_steps
from workbench.optimizations.probe import head_probe, require, stack_probe
from workbench.runtime.ops.backend import Backend
from workbench.saved import stable
from workbench.tasks import task_of

Model = TypeVar("Model", bound=nn.Module)
SWITCH = "_attention_switch"
NO_PADDING = "There is no padding to drop, so any gain is from the kernels."


@stable
@dataclass(frozen=True)
class Switch:
    """Kept on a model whose conversion only chose another of transformers' attention functions."""

    before: str
    text: str


class Conversion(Optimization):
    memory, loads_from_original = (1.3, 1.3), True
    verb: str  # the name of its public function

    @abstractmethod
    def install(self, model: PreTrainedModel) -> None:
        """Give a supported model its fast paths, in place."""

    @abstractmethod
    def engine(self, root: nn.Module, site: Site, config: PreTrainedConfig) -> Any:
        """What computes the layers of one stack. A fast path asks again whenever the weights change."""

    def code(self, subject: Subject, decoding: Decoding | None) -> tuple[tuple[str, ...], str]:
        return (), f"wb.{self.name}.{self.verb}(subject.model)"

    def build(self, subject: Subject, decoding: Decoding | None, calibration: Calibration) -> Variant:
        return variant_of(self.apply(subject.model), decoding)

    def save(self, model: Any, folder: Path) -> None:
        """The original's weights are all that it takes."""

    def load(self, folder: Path, original: Callable[[], Any], device: torch.device) -> Any:
        return self.apply(original())

    def apply(self, model: Model) -> Model:
        return with_model(model, self._converted)

    def _converted(self, model: PreTrainedModel) -> PreTrainedModel:
        original = revert(model)
        if not (support := self.support(original.config, task_of(original))):
            raise Unsupported(support.reason)
        with exclusive(original.device):
            converted = own_copy(original)
            self.install(converted)
            _verify(original, converted)
            self.install_generate(original, converted)
        return converted

    def install_generate(self, original: PreTrainedModel, converted: PreTrainedModel) -> None:
        """Give a model whose fast paths have been proved a faster `generate`, if this conversion has one."""

    def pack(self, model: PreTrainedModel, site: Site) -> None:
        """Give one stack its fast path."""
        root, config = root_of(model, site)
        if not type(root).forward.__module__.startswith("transformers."):
            raise Unsupported(f"{type(root).__name__} has a forward of its own, which may differ.")
        anatomy = ANATOMY.get(model.config.model_type)
        kind: type[FastPath] = WholeForward if anatomy and anatomy.is_plain_encoder else LayeredForward
        if isinstance(site, StackPaths) and site.given(config).has_front:
            kind = FrontForward
        root.forward = forward = kind(root, site, config, self)
        forward.engine()
        has_head = model is not model.base_model and not model.config.is_encoder_decoder
        if has_head and (site.padding == "tokens" or classifies_by_first_token(model)):
            model.forward = TaskForward(model)


def unsupported_row(config: PreTrainedConfig, backend: Backend) -> str | None:
    """Why a back end cannot compute a model whose type is in the anatomy table."""
    kind, anatomy = config.model_type, ANATOMY[config.model_type]
    for paths in anatomy.stacks:
        if paths.takes_images:
            return f"{kind} has images among its tokens, which {backend.name} lacks."
        stack = outline(config, paths)
        if reason := backend.refusal(kind, stack if anatomy.is_plain_encoder else chain(*stack.layers)):
            return reason
    return unsupported_reason(config)


def has_padding(site: Site, config: PreTrainedConfig) -> bool:
    """Whether a stack's inputs come with a mask. Speech models with a group norm are trained, and run, without one."""
    return site.padding != "none" and getattr(config, "feat_extract_norm", None) != "group"


def _verify(original: PreTrainedModel, converted: PreTrainedModel) -> None:
    """First the stacks; then find out how much padding the head reads, by which assumption makes it agree."""
    if not (paths := fast_paths(converted)):  # transformers' own attention was chosen, and nothing else
        return

    def assume(reads: Reads) -> None:
        for path in paths:
            path.reads = reads

    pooled = getattr(original.base_model, "pooler", None) is not None or any(path.site.pools for path in paths)
    least = Reads.FIRST if pooled else Reads.NONE
    with warnings.catch_warnings(action="ignore"):
        assume(least)
        require(stack_probe(original).finding(converted))
        if unexpected := [reason for path in paths for reason in path.fallbacks if reason != Reads.FIRST.value]:
            raise Unsupported(f"The probe could not take the fast path, because {unexpected[0]}.")
        try:
            whole = head_probe(original)
        except Exception:  # the original's head does not take the probe's inputs
            whole = None
            assume(Reads.UNKNOWN)
        if whole:
            for reads in dict.fromkeys((least, Reads.FIRST, Reads.ALL)):
                assume(reads)
                if (finding := whole.finding(converted)).status != "mismatch":
                    break
            require(finding)
    for path in paths:
        path.fallbacks.clear()


def revert(model: Model) -> Model:
    """A plain transformers model with the same weights. `model` itself is left as it is."""
    return with_model(model, lambda inner: strip(shared_copy(inner)))


def original_of(subject: Subject) -> Subject:
    """With a plain copy of its model, whose outputs have names to be matched by."""
    model = revert(subject.model)
    model.config.return_dict = True
    return replace(subject, model=model)


def strip(model: PreTrainedModel) -> PreTrainedModel:
    """Undo a conversion in place."""
    for module in model.modules():
        for name in ("forward", "generate"):
            if isinstance(vars(module).get(name), Override):
                delattr(module, name)
    if switch := vars(model).pop(SWITCH, None):
        model.set_attn_implementation(switch.before)
    vars(model).pop("use_bettertransformer", None)
    return model


def fast_paths(model: nn.Module) -> list[FastPath]:
    return [forward for module in model.modules() if isinstance(forward := vars(module).get("forward"), FastPath)]


def variant_of(model: Any, decoding: Decoding | None, summary: str = "") -> Variant:
    """Of a model that may be converted, or hold one that is."""
    variant = torch_variant(model, decoding, lambda: f"{summary} {_what_runs(model)}".strip())
    return replace(variant, fallbacks=partial(_fallbacks, model))


def describe(model: object) -> str:
    """What a converted model runs, and why any call has fallen back. Empty for any other model."""
    return f"{_what_runs(model)} {describe_fallbacks(_fallbacks(model))}".strip()


def _fallbacks(model: object) -> Counter[str]:
    if not isinstance(model, nn.Module):
        return Counter()
    return sum((each.fallbacks for each in (*fast_paths(model), *_fast_generates(model))), Counter())


def _fast_generates(model: nn.Module) -> list[Any]:
    return [found for module in model.modules() if isinstance(found := vars(module).get("generate"), FastGenerate)]


def _described(path: FastPath) -> str:
    try:
        return path.engine().describe() + f" {NO_PADDING}" * (not has_padding(path.site, path.config))
    except Unsupported as error:  # as after it was moved to a device that its precision lacks
        return f"The original forward runs. {error}"


def _what_runs(model: object) -> str:
    if not isinstance(model, nn.Module):
        return ""
    paths = fast_paths(model)
    texts = [f"{path.site.root}: {_described(path)}" if paths[1:] else _described(path) for path in paths]
    for module in model.modules():
        if switch := vars(module).get(SWITCH):
            texts.append(switch.text)
    if paths and (whole := next(m for m in model.modules() if isinstance(m, PreTrainedModel))).can_generate():
        texts += [generate.describe() for generate in _fast_generates(model)] or [usual_steps(whole.config)]
    return " ".join(texts)
