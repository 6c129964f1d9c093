"""A converted model's `generate()`: transformers' own, with each step of the decoder on our kernels.

transformers reads the arguments, and then looks up a loop on the model's class. So it is called on a view of the model,
which shares all that the model holds, and whose class has our loops. The model's own class stays as it is.
"""

import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import DynamicCache, GenerationConfig, PreTrainedModel, StaticCache
from transformers.modeling_outputs import BaseModelOutput, CausalLMOutputWithPast

from workbench.errors import BadArgument, Unsupported
from workbench.models.anatomy.parts import root_of, stacks_in
from workbench.models.copies import model_in
from workbench.optimizations.jagged import generator, searching
from workbench.optimizations.jagged.native import NativeEngine
from workbench.optimizations.jagged.searching import NeedsOwnLoop
from workbench.optimizations.jagged.step_cache import StepCache
from workbench.optimizations.packed.engine import cache_in
from workbench.optimizations.packed.forwards import Hooks
from workbench.optimizations.packed.override import BUILDING, Call, Fallback, FastGenerate, FastPath, usual_steps
from workbench.optimizations.packed.snapshot import WeightSnapshot
from workbench.runtime.generation_backend import GeneratorKernels
from workbench.runtime.native.generator import NativeGenerator
from workbench.runtime.ops import Attention, Embedding, Positions, of_kind
from workbench.saved import stable
from workbench.units import size_text

_SAMPLE, _BEAM_SEARCH, _ASSISTED = _LOOPS = "_sample", "_beam_search", "_assisted_decoding"
# What a loop is given for itself, and what it passes on to the model and we follow.
_FOR_THE_LOOP = {"logits_processor", "stopping_criteria", "generation_config", "synced_gpus", "streamer", "tokenizer"}
_FOR_THE_LOOP |= {"assistant_model", "assistant_tokenizer", "inputs_tensor"}
_FOR_THE_MODEL = {"attention_mask", "decoder_attention_mask", "position_ids", "inputs_embeds", "encoder_outputs"}
_FOR_THE_MODEL |= {"use_cache", "logits_to_keep", "cache_position", "output_attentions", "output_hidden_states"}
_CACHE = "cache" if "cache" in CausalLMOutputWithPast.__dataclass_fields__ else "past_key_values"  # in older versions


class _Built(NamedTuple):
    generator: NativeGenerator
    first: NativeEngine  # whose layers it shares
    hooks: Hooks


@stable
class NativeGenerate(FastGenerate):
    """Our own search takes the calls that it can, and transformers' loop the others, over the same steps.

    `conversion` packs the decoder that follows an encoder.
    """

    def __init__(self, module: PreTrainedModel, conversion: Any) -> None:
        super().__init__(module)
        self.conversion, self.loops = conversion, set[str]()  # what transformers' own loop has been needed for
        self._snapshot: WeightSnapshot | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {"module": self.module, "conversion": self.conversion}

    def __setstate__(self, state: dict[str, Any]) -> None:
        NativeGenerate.__init__(self, **state)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (cache := cache_in(kwargs)) is not None:
            cache._is_user_defined = True  # as recent versions of transformers mark it
        return type(self.module).generate(self.__self__, *args, **kwargs)

    @functools.cached_property
    def __self__(self) -> PreTrainedModel:
        """The view."""
        kind = type(self.module)
        methods = {name: self._loop(name, getattr(kind, name)) for name in _LOOPS} | {"__call__": self._forward}
        if self.module.config.is_encoder_decoder and self.module.main_input_name == "input_ids":
            methods["get_encoder"] = lambda *_, **__: _view(self.module.get_encoder(), self._encoder_kind)
        return _view(self.module, _subclass(kind, methods))

    def generator(self) -> NativeGenerator:
        """For the weights as they are now. Raises `Unsupported` where our kernels do not run them."""
        return self._built().generator

    def describe(self) -> str:
        try:
            found = self.generator()
        except Unsupported as error:
            return f"{usual_steps(self.module.config)} {error}"
        size, others = size_text(generator.step_bytes(found)), ", ".join(sorted(self.loops))
        loops = f" For {others}, transformers' own loop chose the tokens." if others else ""
        return f"Each step of generate() runs on {found.decoder}, on {size} of weights, with our own search.{loops}"

    def _built(self) -> _Built:
        model = self.module
        if model.device.type != "cpu" or model.dtype != torch.float32:
            raise Unsupported("Our kernels take its steps only in float32 on a CPU.")
        path = vars(root_of(model, stacks_in(model)[0])[0]).get("forward")
        if not (isinstance(path, FastPath) and isinstance(first := path.engine(), NativeEngine)):
            raise Unsupported("Our kernels take its steps only where they run those layers too.")
        if (known := self._snapshot) and known.engine.first is first and known.holds():
            return known.engine

        def build() -> _Built:
            return _Built(generator.generator_of(model, first, self.conversion), first, Hooks(model.modules()))

        with BUILDING, torch.inference_mode(False), torch.no_grad():
            if self._snapshot in (known, None):  # or another thread has just built it
                self._snapshot = known = None  # free the old weights first
                self._snapshot = WeightSnapshot(model, build)
            assert self._snapshot
            return self._snapshot.engine

    def _for_call(self) -> NativeGenerator:
        """Raises `Fallback`. It gives no reason where `describe` says why our kernels never run this model."""
        try:
            built = self._built()
        except Unsupported:
            raise Fallback from None
        if self.module.training or (self._snapshot and self._snapshot.has_dropout_on()):
            raise Fallback("the model is in training mode")
        if torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu"):
            raise Fallback("it is being traced, compiled or autocast")
        built.hooks.require_none()
        return built.generator

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        cache = cache_in(kwargs)
        return cache.forward(kwargs) if isinstance(cache, StepCache) else self.module(*args, **kwargs)

    @functools.cached_property
    def _encoder_kind(self) -> type:
        return _subclass(type(self.module.get_encoder()), {"__call__": self._encode})

    def _encode(self, **call: Any) -> Any:
        """Rows that are padded on the right go through the encoder as they do in a saved folder, embeddings and all."""
        ids, mask = call.get("input_ids"), call.get("attention_mask")
        others = (value for name, value in call.items() if name not in ("input_ids", "attention_mask", "return_dict"))
        if isinstance(ids, Tensor) and ids.ndim == 2 and all(value is None or value is False for value in others):
            try:
                found, real = self._for_call(), _real(mask, ids.shape)
                if real.size and real[:, 0].all() and not (real[:, 1:] > real[:, :-1]).any():
                    rows = found.encode([row[kept] for row, kept in zip(ids.numpy(force=True), real, strict=True)])
                    hidden = np.zeros((*real.shape, rows[0].shape[1]), np.float32)
                    hidden[real] = np.concatenate(rows)
                    return BaseModelOutput(torch.from_numpy(hidden))
            except (Fallback, BadArgument):  # the encoder's own fast path then says why
                pass
        return self.module.get_encoder()(**call)

    def _loop(self, name: str, own: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(own)
        def loop(view: PreTrainedModel, input_ids: Tensor, **call: Any) -> Any:
            try:
                start = _Start(self._for_call(), name, input_ids, call)
            except Fallback as fallback:
                if (reason := str(fallback)) and reason not in self.fallbacks:
                    name_ = self.conversion.name
                    warnings.warn(f"{name_}: falling back to the original decoder, because {reason}.", stacklevel=2)
                self.fallbacks.update([reason] if reason else [])
                return own(self.module, input_ids, **call)
            try:
                return start.our_search()
            except NeedsOwnLoop as needed:
                self.loops.add(str(needed))
            return start.own_loop(functools.partial(own, view, input_ids))

        return loop


class _Start:
    """What a loop of transformers is called with. It raises `Fallback` where our kernels would compute otherwise."""

    def __init__(self, found: NativeGenerator, loop: str, ids: Tensor, call: Call) -> None:
        self._generator, self._loop, self._ids, self._call = found, loop, ids, call
        self._config: GenerationConfig = (config := call["generation_config"])
        self._cache: Any = cache_in(call)
        self._is_users = getattr(self._cache, "_is_user_defined", False)
        self._copies = max(config.num_beams or 1, config.num_return_sequences or 1)
        self._has_encoder = bool(found.decoder.stack.memory)
        self._embeds = None if self._has_encoder else call.get("inputs_embeds")
        self._check_arguments()
        self._real = self._prompt_mask()
        if self._has_encoder:
            self._encoded = call["encoder_outputs"][0]
            takes_text = found.lists[1] and found.lists[1].find(Embedding)  # Whisper's decoder ignores the mask
            self._source = _real(call.get("attention_mask") if takes_text else None, self._encoded.shape)
            if not self._source.any(axis=1).all():
                raise Fallback("every position of an input is padding")

    def our_search(self) -> Tensor:
        config, call = self._config, self._call
        needs = {
            "assisted decoding": self._loop == _ASSISTED,
            "a streamer": call.get("streamer") is not None,
            "return_dict_in_generate": config.return_dict_in_generate,
            "a cache that was given": self._is_users,
            "inputs_embeds": self._embeds is not None,
        }
        for name in filter(needs.get, needs):
            raise NeedsOwnLoop(name)
        rules, sizes = (call["logits_processor"], call["stopping_criteria"]), (self._ids.shape[1], self._vocabulary)
        search = searching.search_for(config, *rules, *sizes)
        seen = self._ids[:: self._copies].numpy(force=True)
        prompts = [row[kept].tolist() for row, kept in zip(seen, self._real, strict=True)]
        return searching.as_sequences(search.run(self._steps(), prompts, seen), seen, config)

    def own_loop(self, loop: Callable[..., Any]) -> Any:
        """The cache that the caller gave, or gets back, is transformers' own, and ends as the model would leave it."""
        name, is_assisted = _CACHE, self._loop == _ASSISTED
        ours = StepCache(self._generator, self._steps(), name, self._real, self._copies, is_assisted)
        if self._is_users:
            ours.take(self._cache)
        result = loop(**self._call | {name: ours, "use_cache": True})
        if self._cache is not None and (self._is_users or not isinstance(result, Tensor)):
            ours.give(self._cache)
            if self._has_encoder:
                ours.give_memory(self._cache, self._source)
        if isinstance(result, Tensor):
            return result
        return type(result)(**{key: self._cache if value is ours else value for key, value in result.items()})

    @property
    def _vocabulary(self) -> int:
        return self._generator.decoder.vocabulary

    def _steps(self) -> Any:
        if not self._has_encoder:
            return self._generator.start(len(self._real))
        rows = zip(self._encoded[:: self._copies].numpy(force=True), self._source[:: self._copies], strict=True)
        return self._generator.start([row if kept.all() else row[kept] for row, kept in rows])

    def _check_arguments(self) -> None:
        config, decoder = self._config, self._generator.decoder
        if config.return_dict_in_generate and (config.output_attentions or config.output_hidden_states):
            raise Fallback("attention weights or hidden states were asked for")
        for name, value in self._call.items():
            is_known = name in _FOR_THE_LOOP | _FOR_THE_MODEL | {_CACHE}
            if not (is_known or value is None or value is False):
                raise Fallback(f"{name} was passed")
        own = getattr(self._cache, "self_attention_cache", self._cache)
        if own is not None and type(own) not in (DynamicCache, *[StaticCache] * (not self._is_users)):
            raise Fallback(f"the cache is a {type(own).__name__}")
        is_learned = (table := decoder.stack.find(Positions)) and table.skipped_id is None
        if decoder.longest and not is_learned and config.max_length > decoder.longest + 1:
            raise Fallback(f"it may pass {decoder.longest} positions, past which the model computes them otherwise")
        is_stepwise = self._ids.shape[1] == 1 and self._loop != _ASSISTED and config.use_cache is not False
        if decoder.stream and not is_stepwise:
            raise Fallback("its predicting stream differs for several tokens at once")

    def _prompt_mask(self) -> np.ndarray:
        """(inputs, length). Its tokens must have the positions that they would have with no padding."""
        mask = self._call.get("decoder_attention_mask" if self._has_encoder else "attention_mask")
        tokens = self._ids if self._embeds is None else self._embeds
        past = int(self._cache.get_seq_length()) if self._is_users else 0
        real, positions = _real(mask, tokens.shape), self._call.get("position_ids")
        if not (real.size and real[:, -1].all()) or (self._has_encoder and not real.all()):
            raise Fallback("a prompt is padded other than on the left of a decoder's")
        sees_holes = any(op.by_distance for op in of_kind(Attention, self._generator.decoder.stack))
        if (real[:, 1:] < real[:, :-1]).any() and sees_holes:
            raise Fallback("the mask has holes, which a sliding window counts")
        if not real.all() and (self._config.prefill_chunk_size or (not real[:, :past].any(axis=1).all() and past)):
            raise Fallback("a part of a prompt may be all padding")
        if positions is not None:
            given = positions.numpy(force=True)
            if given.shape[1:] != real.shape[1:] or ((given != real.cumsum(axis=1) - 1) & real).any():
                raise Fallback("position_ids were passed")
        return real[:: self._copies]


def generate_of(model: Any) -> NativeGenerate | None:
    """Of a converted model, or of a module that holds one."""
    found = vars(model_in(model)).get("generate")
    return found if isinstance(found, NativeGenerate) else None


def running_generator(model: Any) -> NativeGenerator | None:
    """None unless this is a converted model whose steps run on our kernels."""
    try:
        return found.generator() if isinstance(model, nn.Module) and (found := generate_of(model)) else None
    except (Unsupported, BadArgument):
        return None


def backend_of(model: Any, search: Mapping[str, Any] | None) -> GeneratorKernels | None:
    """What a saved folder runs, on a converted model's weights. `search` is from `for_our_search`."""
    found = generate_of(model) if search and running_generator(model) else None
    return GeneratorKernels(found.generator, search) if found and search else None


def _real(mask: Any, shape: tuple[int, ...]) -> np.ndarray:
    if mask is None:
        return np.ones(tuple(shape)[:2], bool)
    if not isinstance(mask, Tensor) or mask.shape != shape[:2]:
        raise Fallback("the mask is not (batch, length)")
    return (mask != 0).numpy()


def _subclass(kind: type, methods: dict[str, Any]) -> type:
    """Under the same name, since transformers tells some models apart by that."""
    return type(kind.__name__, (kind,), {"__module__": kind.__module__, **methods})


def _view(module: nn.Module, kind: type) -> Any:
    view: Any = object.__new__(kind)
    object.__setattr__(view, "__dict__", vars(module))
    return view
