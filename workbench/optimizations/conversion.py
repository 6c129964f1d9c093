"""Converting a model to run without its padding, proving the result, and going back."""

import warnings
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from workbench.errors import Unsupported
from workbench.measure.environment import exclusive
from workbench.models.anatomy import ANATOMY, Site, StackPaths
from workbench.models.copies import twin, with_model
from workbench.models.generation import Decoding
from workbench.models.loading import Subject
from workbench.models.parts import Stack, root_of, stack_of
from workbench.models.tasks import task_of
from workbench.optimizations.base import Optimization, Variant, torch_variant
from workbench.optimizations.engine import Engine
from workbench.optimizations.heads import TaskForward
from workbench.optimizations.layered import LayeredForward
from workbench.optimizations.override import FastPath, Override, Reads
from workbench.optimizations.probe import head_probe, require, stack_probe
from workbench.optimizations.whole import WholeForward

Model = TypeVar("Model", bound=nn.Module)
SWITCH = "_attention_switch"


@dataclass(frozen=True)
class Switch:
    """Kept on a model whose conversion only chose another of transformers' attention functions."""

    before: str
    text: str


class Conversion(Optimization):
    memory = (0.3, 0.3)
    verb: str  # the name of its public function

    @abstractmethod
    def install(self, model: PreTrainedModel) -> None:
        """Give a supported model its fast paths, in place."""

    def code(self, subject: Subject, decoding: Decoding | None) -> tuple[tuple[str, ...], str]:
        return (), f"wb.{self.name}.{self.verb}(subject.model)"

    def build(self, subject: Subject, decoding: Decoding | None) -> Variant:
        return variant_of(self.apply(subject.model), decoding)

    def apply(self, model: Model) -> Model:
        return with_model(model, self._converted)

    def _converted(self, model: PreTrainedModel) -> PreTrainedModel:
        original = revert(model)
        if not (support := self.support(original.config, task_of(original))):
            raise Unsupported(support.reason)
        with exclusive(original.device):
            converted = twin(original)
            self.install(converted)
            _prove(original, converted)
        return converted

    def pack_stacks(self, model: PreTrainedModel, stacks: list[StackPaths], make: Callable[[Stack], Engine]) -> None:
        whole = ANATOMY[model.config.model_type].is_plain_encoder
        for paths in stacks:
            self.pack(model, paths, partial(_engine, make), WholeForward if whole else LayeredForward)

    def pack(
        self, model: PreTrainedModel, site: Site, build: Callable[..., Any], kind: type[FastPath] = LayeredForward
    ) -> None:
        root, config = root_of(model, site)
        if not type(root).forward.__module__.startswith("transformers."):
            raise Unsupported(f"{type(root).__name__} has a forward of its own, which may differ.")
        root.forward = forward = kind(root, site, config, self.name, build)
        forward.engine()
        if model is not model.base_model and site.padding == "tokens" and not model.config.is_encoder_decoder:
            model.forward = TaskForward(model)


def _engine(make: Callable[[Stack], Engine], root: nn.Module, paths: StackPaths, config: PreTrainedConfig) -> Engine:
    return make(stack_of(root, paths, config))


def _prove(original: PreTrainedModel, converted: PreTrainedModel) -> None:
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
        if unexpected := [reason for path in paths for reason in path.detours if reason != Reads.FIRST.value]:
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
        path.detours.clear()


def revert(model: Model) -> Model:
    """A plain transformers model with the same weights. `model` itself is left as it is."""
    return with_model(model, lambda inner: strip(twin(inner)))


def original_of(subject: Subject) -> Subject:
    """With a plain twin of its model, whose outputs have names to be matched by."""
    model = revert(subject.model)
    model.config.return_dict = True
    return replace(subject, model=model)


def strip(model: PreTrainedModel) -> PreTrainedModel:
    """Undo a conversion in place."""
    for module in model.modules():
        if isinstance(vars(module).get("forward"), Override):
            del module.forward
    if switch := vars(model).pop(SWITCH, None):
        model.set_attn_implementation(switch.before)
    vars(model).pop("use_bettertransformer", None)
    return model


def fast_paths(model: nn.Module) -> list[FastPath]:
    return [forward for module in model.modules() if isinstance(forward := vars(module).get("forward"), FastPath)]


def variant_of(model: Any, decoding: Decoding | None, summary: str = "") -> Variant:
    """Of a model that may be converted, or hold one that is."""
    variant = torch_variant(model, decoding, lambda: f"{summary} {describe(model)}".strip())
    paths = fast_paths(model) if isinstance(model, nn.Module) else []
    return replace(variant, detoured=lambda: any(path.detours for path in paths))


def describe(model: object) -> str:
    """What a converted model runs, and why any call has taken the ordinary path. Empty for any other model."""
    if not isinstance(model, nn.Module):
        return ""
    paths = fast_paths(model)
    texts = [f"{path.site.root}: {path.describe()}" if paths[1:] else path.describe() for path in paths]
    for module in model.modules():
        if switch := vars(module).get(SWITCH):
            texts.append(switch.text)
    if paths and (whole := next(m for m in model.modules() if isinstance(m, PreTrainedModel))).can_generate():
        cached = "Only the prompt is packed; later steps run as usual."
        texts.append("The decoder runs as usual." if whole.config.is_encoder_decoder else cached)
    return " ".join(texts)
