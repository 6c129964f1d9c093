"""Fine-tunes that peft keeps as adapters. They are merged into the weights of a copy, which is then a plain model."""

import copy
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from importlib.util import find_spec
from typing import Any

import torch
import transformers
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.models.auto import modeling_auto as auto

from workbench.errors import BadArgument, Unsupported, explain
from workbench.hub.reading import Checkpoint
from workbench.models.copies import model_in, shared_copy

CONFIG = "adapter_config.json"
NOTE = "The adapter is merged into a copy of the model's weights, and that copy stands for the original."
_MERGED = ("LORA", "ADALORA", "IA3", "LOHA", "LOKR")
# LoRA's settings with which it is more than a change to fixed weights.
_UNMERGEABLE = ("alora_invocation_tokens", "arrow_config", "layer_replication")
_CLASSES = {
    "CAUSAL_LM": auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "SEQ_2_SEQ_LM": auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "SEQ_CLS": auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    "TOKEN_CLS": auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
    "QUESTION_ANS": auto.MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES,
    "FEATURE_EXTRACTION": auto.MODEL_MAPPING_NAMES,
}
_NO_BIAS = "This adapter sets lora_bias on layers that have no bias to merge it into."
_PREFIX = "base_model.model."  # of the names in an adapter's file
_HEADS = ("classifier.weight", "classifier.out_proj.weight", "score.weight", "classification_head.out_proj.weight")
_MERGE_ERROR = {True: 0.1, False: 1e-3}  # relative, by whether the weights are in half precision


class SavedAdapter:
    """A checkpoint that peft wrote. Raises `Unsupported` for one that cannot be merged here."""

    def __init__(self, checkpoint: Checkpoint, settings: Mapping[str, Any]) -> None:
        _check_mergeable(settings)
        if not find_spec("peft"):
            raise Unsupported(f"{checkpoint.name} is an adapter, and merging it needs peft. Run `pip install peft`.")
        if str(start := settings.get("init_lora_weights")).startswith("pissa_niter"):
            raise Unsupported(
                f"With init_lora_weights={start!r}, peft changes the base model at random on each load, so it would "
                "not be the model that was trained. Save it with path_initial_model_for_weight_conversion, or merged."
            )
        self.checkpoint, self._settings = checkpoint, settings
        self.is_embedded = checkpoint.holds("model*.safetensors", "pytorch_model*.bin")  # in a whole model's folder
        if not (self.is_embedded or settings.get("base_model_name_or_path")):
            raise BadArgument(f"{checkpoint.name} names no base model. Set base_model_name_or_path in its {CONFIG}.")
        base = Checkpoint(settings.get("base_model_name_or_path", ""), settings.get("revision"))
        self.base = checkpoint if self.is_embedded else base

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "SavedAdapter | None":
        return cls(checkpoint, settings) if (settings := checkpoint.json(CONFIG)) else None

    @contextmanager
    def reading_base(self) -> Iterator[None]:
        """A base that was a folder on the training machine is often not here."""
        try:
            yield
        except BadArgument as error:
            raise BadArgument(
                f"{self.checkpoint.name} is an adapter for {self.base.name}. {error} If that model has moved, set "
                f"base_model_name_or_path in {CONFIG}."
            ) from error

    def adapt(self, config: PreTrainedConfig) -> str | None:
        """Give the base model's config the class that the adapter was trained with. Returns its name, if known."""
        named = (self._settings.get("auto_mapping") or {}).get("base_model_class")
        if name := _CLASSES.get(self._settings.get("task_type") or "", {}).get(config.model_type, named):
            config.architectures = [name]
        if self._settings.get("task_type") in ("SEQ_CLS", "TOKEN_CLS"):
            shapes = self._shapes
            labels = next((shapes[name][0] for name in _HEADS if name in shapes), config.num_labels)
            if labels != config.num_labels:  # setting it discards the labels' names
                config.num_labels = labels
        if name and self._settings.get("lora_bias"):
            with torch.device("meta"):
                weights = getattr(transformers, name)(config).state_dict()
            biases = (key.replace(".lora_B.", ".") for key in self._shapes if key.endswith(".lora_B.bias"))
            if any(bias not in weights for bias in biases):
                raise Unsupported(_NO_BIAS)
        return name

    def merged_into(self, base: PreTrainedModel, missing: set[str]) -> PreTrainedModel:
        """The fine-tune. The weights that the adapter brings are taken out of `missing`."""
        from peft import PeftModel

        shapes, name = self._shapes, self.checkpoint.name
        missing.difference_update(shapes)
        embeddings = next((key for key, module in base.named_modules() if module is base.get_input_embeddings()), "")
        saved = shapes.get(f"{embeddings}.weight") or shapes.get(f"{embeddings}.base_layer.weight")
        if saved and saved[0] != len(base.get_input_embeddings().weight):  # tokens were added for the fine-tune
            base.resize_token_embeddings(saved[0], mean_resizing=False)
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always", UserWarning)
            tuned = PeftModel.from_pretrained(base, name, revision=self.checkpoint.revision, torch_device="cpu")
        said = [" ".join(str(warning.message).split()) for warning in seen if warning.category is UserWarning]
        if any("missing adapter keys" in text for text in said):
            raise BadArgument(f"The weights in {name} do not fit {type(base).__name__}, from {self.base.name}.")
        ignored = " ".join(text for text in said if "Unexpected keyword" in text)
        if unknown := [setting for setting, value in self._settings.items() if value and repr(setting) in ignored]:
            raise Unsupported(f"{name} sets {unknown[0]}, which this peft does not know. Run `pip install -U peft`.")
        return merged(tuned)

    @cached_property
    def _shapes(self) -> dict[str, torch.Size]:
        weights = self.checkpoint.weights("adapter_model", "adapter_model")
        return {name.removeprefix(_PREFIX): weight.shape for name, weight in weights.items()}


def is_adapted(wrapper: Any) -> bool:
    return isinstance(wrapper, nn.Module) and any(map(_is_pefts, wrapper.modules()))


def check(wrapper: nn.Module) -> None:
    """Raise `Unsupported` if a model has an adapter that cannot be merged."""
    for module in wrapper.modules():
        configs = vars(module).get("peft_config") or vars(module).get("_peft_config") or {}
        for config in configs.values():
            _check_mergeable(vars(config))
        if any(vars(module).get("lora_bias", {}).values()) and getattr(module.base_layer, "bias", None) is None:
            raise Unsupported(_NO_BIAS)


def merged(wrapper: Any) -> Any:
    """A copy with its active adapters in its weights, which for a `PeftModel` is the transformers model inside it.

    Anything with no adapter is returned as it is.
    """
    if not is_adapted(wrapper):
        return wrapper
    check(wrapper)
    inner = model_in(wrapper)
    outermost = next(module for module in wrapper.modules() if _is_pefts(module) or module is inner)
    tuned, plain = shared_copy(inner), shared_copy(inner)
    try:
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            _merge_layers(plain)
    except (NotImplementedError, ValueError, RuntimeError) as error:
        raise Unsupported(f"peft cannot merge this adapter. {explain(error)}") from error
    vars(plain).pop("peft_config", None)
    plain._hf_peft_config_loaded = False
    _untie_in_config(plain)
    _verify(tuned, plain)
    return plain if outermost is wrapper else shared_copy(wrapper, {id(outermost): plain})


def _check_mergeable(settings: Mapping[str, Any]) -> None:
    kind = getattr(settings.get("peft_type"), "value", settings.get("peft_type"))
    if kind not in _MERGED:
        raise Unsupported(
            f"This adapter is of the type {kind}, and only {', '.join(_MERGED)} are merged here. If peft can merge "
            "it, pass the model that its merge_and_unload() returns."
        )
    for name in filter(settings.get, _UNMERGEABLE):
        raise Unsupported(f"This adapter sets {name}, with which it cannot be merged into the base model's weights.")


def _is_pefts(module: nn.Module) -> bool:
    return type(module).__module__.startswith("peft.")


def _adapted_children(parent: nn.Module) -> Iterator[tuple[nn.Module, str, Any]]:
    for name, child in list(parent.named_children()):
        yield from [(parent, name, child)] if _is_pefts(child) else _adapted_children(child)


def _merge_layers(model: PreTrainedModel) -> None:
    """peft writes to weights in place, so each layer first gets its own: others may share them, or be tied to them."""
    for parent, name, shared in list(_adapted_children(model)):
        layer = copy.deepcopy(shared)
        if hasattr(layer, "unload_and_optionally_merge_module"):  # a module that was trained whole, such as a head
            plain = layer.unload_and_optionally_merge_module(not layer.disable_adapters, True, None)
        else:
            layer.unmerge() if layer.disable_adapters else layer.merge(safe_merge=True)
            plain = layer.get_base_layer()
        setattr(parent, name, plain)


def _untie_in_config(model: PreTrainedModel) -> None:
    """Or saving and loading the model would tie weights that the adapter made differ."""
    if (head := model.get_output_embeddings()) is not None and head.weight is not model.get_input_embeddings().weight:
        model.config.tie_word_embeddings = False


def _verify(tuned: PreTrainedModel, plain: PreTrainedModel) -> None:
    """On transformers' own example, which only text models have."""
    if tuned.main_input_name != "input_ids" or hasattr(tuned.config, "vision_config"):
        return
    batch = {"input_ids": tuned.dummy_inputs["input_ids"][:1].to(tuned.device)}
    if tuned.config.is_encoder_decoder:
        batch = {name: value[:1].to(tuned.device) for name, value in tuned.dummy_inputs.items()}
        batch["decoder_input_ids"] = batch["input_ids"]
    with torch.no_grad():
        want, got = (model(**batch)[0].float() for model in (tuned, shared_copy(plain)))
    if (error := float((got - want).norm() / want.norm())) > _MERGE_ERROR[tuned.dtype.itemsize < 4]:
        raise Unsupported(f"Merging the adapter moves the model's outputs by {error:.1%}, so it cannot be merged.")
