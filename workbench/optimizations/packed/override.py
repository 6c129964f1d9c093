"""Standing in for a module's `forward`: packed where that gives the original's result, and the original elsewhere."""

import functools
import inspect
import warnings
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection
from contextvars import ContextVar
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.utils import ModelOutput

from workbench.errors import Unsupported
from workbench.models.anatomy import ANATOMY, Site, StackPaths
from workbench.optimizations.packed.packing import Packing, on_host, pack
from workbench.optimizations.packed.snapshot import WeightSnapshot
from workbench.runtime.forking import fork_safe_lock

Call = dict[str, Any]  # arguments by name
FLAGS = ("output_hidden_states", "return_dict", "use_cache")
BUILDING = fork_safe_lock()


class Reads(Enum):
    """Which padded positions a model's pooler or head reads. A value says why that makes a call fall back."""

    NONE = ""
    FIRST = "a row starts with padding, and the pooler or head reads that position"
    ALL = "the head reads padded positions"
    UNKNOWN = "the head does not take the probe's inputs, so it is not known whether it reads padded positions"


@dataclass
class HeadContext:
    """One call of a whole model, shared between its head and the fast path inside it."""

    fallback_reason: Callable[[np.ndarray], str | None]  # from the (batch, length) mask of real positions
    reads_first_only: bool = False  # whether the head takes each row's first token, and nothing else
    packing: Packing | None = None


HEAD_CONTEXT: ContextVar[HeadContext | None] = ContextVar("head_context", default=None)


class Fallback(Exception):
    """This call needs the original `forward`, for the reason given. With none it is expected, and no warning."""


class Override:
    """Set on the instance, so that the module's class and state dict stay transformers' own."""

    def __init__(self, module: Any) -> None:
        self.module = module

    def __getstate__(self) -> dict[str, Any]:
        return {"module": self.module}

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The original `forward`. Pipelines read its signature through this name."""
        return type(self.module).forward.__get__(self.module)

    @property
    def parameters(self) -> tuple[str, ...]:
        return _parameters(type(self.module).forward)

    def by_name(self, args: tuple[Any, ...], kwargs: Call) -> Call:
        return {**dict(zip(self.parameters, args, strict=False)), **kwargs}


class FastGenerate(Override, ABC):
    """The `generate` of a whole model."""

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.fallbacks: Counter[str] = Counter()  # how many calls fell back, by reason

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return type(self.module).generate.__get__(self.module)

    @abstractmethod
    def describe(self) -> str:
        """What runs its steps."""


def usual_steps(config: PreTrainedConfig) -> str:
    """Of a converted model whose steps of generation are transformers' own."""
    later = "Only the prompt is packed; later steps run as usual."
    return "The decoder runs as usual." if config.is_encoder_decoder else later


class FastPath(Override, ABC):
    """The `forward` of the module that runs a stack. Its `conversion` makes the engine that computes the layers."""

    def __init__(self, module: nn.Module, site: Site, config: PreTrainedConfig, conversion: Any) -> None:
        super().__init__(module)
        self.site, self.config, self.conversion = site, config, conversion
        self.reads = Reads.NONE
        self.fallbacks: Counter[str] = Counter()  # how many calls fell back, by reason
        self._cache: WeightSnapshot | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Of an anatomy row it keeps only the root, by which the row is found again: the table's columns may change."""
        place = {"root": self.site.root, "layers": None if isinstance(self.site, StackPaths) else self.site.layers}
        return {**place, **{n: vars(self)[n] for n in ("module", "config", "conversion")}, "reads": self.reads.name}

    def __setstate__(self, state: dict[str, Any]) -> None:
        root, config = state["root"], state["config"]
        if state["layers"]:
            site = Site(root=root, layers=state["layers"], stepwise=True)
        elif root == "encoder" and config.model_type == "hubert":  # where version 0.1.0 had its fast path
            site = replace(ANATOMY["hubert"].stacks[0], root=root, layers="layers", padding="tokens")
        else:
            site = next(paths for paths in ANATOMY[config.model_type].stacks if paths.root == root)
        FastPath.__init__(self, state["module"], site, config, state["conversion"])
        self.reads = Reads[state["reads"]]

    def engine(self, sample: Tensor | None = None) -> Any:
        if (cache := self._cache) and cache.holds(sample):
            return cache.engine
        with BUILDING, torch.inference_mode(False), torch.no_grad():
            if self._cache in (cache, None):  # or another thread has just built it
                self._cache = cache = None  # free the old weights first
                self._cache = WeightSnapshot(self.module, self._new_engine)
            assert self._cache
            return self._cache.engine

    def use(self, conversion: Any) -> None:
        """Take the engine of another conversion."""
        self.conversion, self._cache = conversion, None
        self.engine()

    def engine_for_call(self, **inputs: Tensor | None) -> tuple[Any, Call]:
        """With copies of the inputs on the host. They come with a sample of the weights, so a call waits only once."""
        sample, *copies = on_host(self._cache.sample() if self._cache else None, *inputs.values())
        engine, inputs = self.engine(sample), dict(zip(inputs, copies, strict=True))
        if self._cache and self._cache.has_dropout_on():  # as for Monte Carlo estimates
            raise Fallback("a module with dropout is in training mode")
        positions = inputs["position_ids"]
        if inputs["attention_mask"] is None and positions is not None and (positions.diff() != 1).any():
            raise Fallback("position_ids restart and there is no mask, which may mark several texts in one row")
        return engine, inputs

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = self.by_name(args, kwargs)
        try:
            return self._packed(call)
        except (Fallback, Unsupported) as fallback:  # the second, if a module was replaced after the conversion
            reason = str(fallback).rstrip(".")
        if reason and reason not in self.fallbacks:
            warnings.warn(
                f"{self.conversion.name}: falling back to the original forward, because {reason}.", stacklevel=2
            )
        self.fallbacks.update([reason] if reason else [])
        output = self.__wrapped__(**call)
        if reason == Reads.FIRST.value and getattr(self.module, "pooler", None) is not None:  # it has read its position
            return zeroed(output, call["attention_mask"] == 0)
        return output

    def _new_engine(self) -> Any:
        self._rotary_limit = self.site.given(self.config).rotary_limit if isinstance(self.site, StackPaths) else None
        return self.conversion.engine(self.module, self.site, self.config)

    @abstractmethod
    def _packed(self, call: Call) -> Any:
        """The module's output. May raise `Fallback`."""

    def _check_call(self, call: Call, understood: Collection[str]) -> None:
        module, tensors = self.module, [value for value in call.values() if isinstance(value, Tensor)]
        if module.training:
            raise Fallback("the model is in training mode")
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (*tensors, *module.parameters())):
            raise Fallback("gradients are on (call it under torch.no_grad() for the fast path)")
        if self._setting(call, "output_attentions"):
            raise Fallback("attention weights were asked for")
        if not tensors or not tensors[0].numel():
            raise Fallback("the input is empty")
        if torch.jit.is_tracing() or torch.compiler.is_compiling() or torch.is_autocast_enabled(tensors[0].device.type):
            raise Fallback("it is being traced, compiled or autocast")
        for name, value in call.items():
            if not (name in understood or value is None or (value is False and name != "is_causal")):
                raise Fallback(f"{name} was passed")

    def _pack(self, shape: tuple[int, ...], mask: Tensor | None, positions: Tensor | None) -> Packing:
        if (limit := self._rotary_limit) and (shape[1] if positions is None else int(positions.max()) + 1) > limit:
            raise Fallback(f"the input passes {limit} positions, where longrope changes its angles")
        return pack(shape, mask, positions)

    def _check_packing(self, packing: Packing) -> None:
        head = HEAD_CONTEXT.get()
        if packing.has_padding:
            if self.site.padding == "none":  # so the probe has not shown which positions its pooler or head reads
                raise Fallback("the mask hides some positions, and this model usually runs without one")
            if self.reads is not Reads.NONE and not (self.reads is Reads.FIRST and packing.real[:, 0].all()):
                raise Fallback(self.reads.value)
            if not packing.count:
                raise Fallback("every position is padding")
            if head and (fallback_reason := head.fallback_reason(packing.real)):
                raise Fallback(fallback_reason)
        if head:
            head.packing = packing

    def _setting(self, call: Call, name: str) -> Any:
        return getattr(self.config, name) if call.get(name) is None else call[name]


def zeroed(output: Any, padding: Tensor, done: Collection[int] = ()) -> Any:
    """An output with zeros at the (batch, length) `padding` of its hidden states. `done` has the ids of some."""
    if isinstance(output, ModelOutput):
        return type(output)(**{name: zeroed(value, padding, done) for name, value in output.items()})
    if isinstance(output, tuple):
        return tuple(zeroed(value, padding, done) for value in output)
    is_state = isinstance(output, Tensor) and output.ndim == 3 and output.shape[:2] == padding.shape
    return output.masked_fill(padding[..., None], 0) if is_state and id(output) not in done else output


@functools.cache
def _parameters(forward: Callable[..., Any]) -> tuple[str, ...]:
    named = [p.name for p in inspect.signature(forward).parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD]
    return tuple(named[1:])
