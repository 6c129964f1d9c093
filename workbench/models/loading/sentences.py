"""What sentence-transformers adds to a model, read from a checkpoint or an object without importing that package.

Each setting of its loaders is followed here, is listed as one that changes no answer, or is named in `unfollowed`,
for which runs and exports refuse the model.
"""

import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from tokenizers import normalizers
from torch import Tensor, nn
from transformers import AutoTokenizer, PreTrainedConfig

from workbench.errors import BadArgument, Unsupported
from workbench.hub.reading import Checkpoint, reading
from workbench.models.pooling import Pooling
from workbench.runtime.ops import Linear, Norm, Normalize, Operator, TopK, Truncate
from workbench.tasks.tensors import EMBEDDING

EMBEDDER, SPARSE_ENCODER, CROSS_ENCODER = KINDS = ("SentenceTransformer", "SparseEncoder", "CrossEncoder")
# Each pooling, by the flag that older checkpoints set for it, in the order that their results are joined.
_MODES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_SPLADE_LOGS = {"relu": 1, "log1p_relu": 2}
_ACTIVATIONS = {"Identity": None, "Tanh": "tanh", "ReLU": "relu", "GELU": "gelu", "SiLU": "silu"}
_SCORE_ACTIVATIONS = {"Identity": "linear", "Sigmoid": "sigmoid", "Softmax": "softmax", "Tanh": "tanh"}
_FIRST_MODULES = ("Transformer", "MLMTransformer")
_OLD_NAMES = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")  # of sentence_*_config

# The settings that are followed or change no answer: the model's, and each module's.
_WIDTHS, _WIRING = {"embedding_dimension", "word_embedding_dimension"}, {"module_input_name", "module_output_name"}
_KNOWN = {
    "model": {
        *("model_type", "prompts", "default_prompt_name", "truncate_dim", "max_active_dims", "activation_fn"),
        *("__version__", "requirements", "similarity_fn_name", "keep_in_fp32_modules"),
    },
    "Transformer": {
        *("max_seq_length", "do_lower_case", "processing_kwargs", "modality_config"),
        *("transformer_task", "module_output_name", "unpad_inputs", "backend"),
        *("query_length", "document_length"),  # encode() and predict() read neither
    },
    "Pooling": {"pooling_mode", "include_prompt", *_MODES, *_WIDTHS},
    "SpladePooling": {"pooling_strategy", "activation_function", "chunk_size", *_WIDTHS},
    "Dense": {"in_features", "out_features", "bias", "activation_function", "use_residual", *_WIRING},
    "LayerNorm": {"dimension"},
    "Normalize": _WIRING,
    "Dropout": {"dropout"},
}
_USUAL_OPTIONS = {"padding": (True, "longest"), "truncation": (True, "longest_first"), "return_tensors": ("pt",)}
_CONFIGURED = ("Pooling", "SpladePooling", "Dense")  # the modules that cannot be read without their config.json


@dataclass(frozen=True)
class Sentences:
    pooling: Pooling | None = None
    longest: int | None = None  # in tokens
    lower_case: bool = False
    notes: tuple[str, ...] = ()
    prompt: str = ""  # what `encode()` or `predict()` puts before each text unasked
    prompts: Mapping[str, str] = field(default_factory=dict)  # all of them, by name
    activation: str | None = None  # from a cross-encoder's logits to its scores
    kind: str | None = None  # the class that loads it, of KINDS
    source: Checkpoint | nn.Module | None = field(default=None, repr=False)  # what it was read from
    unfollowed: tuple[str, ...] = ()  # the settings and modules that would change the answers
    pools_prompt: bool = True  # its `include_prompt`

    def tokenizer(self, tokenizer: Any) -> Any:
        """A copy, since padding and truncation stick to a tokenizer. It lower-cases where the model does."""
        tokenizer = copy.deepcopy(tokenizer)
        if self.lower_case and (backend := getattr(tokenizer, "backend_tokenizer", None)):
            backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [backend.normalizer])])
        elif self.lower_case:
            tokenizer.do_lower_case = True
        return tokenizer

    def prompted(self, item: Any) -> Any:
        """A text, or the first of a pair, with the prompt before it."""
        if not self.prompt:
            return item
        return self.prompt + item if isinstance(item, str) else (self.prompt + item[0], *item[1:])

    def metadata(self) -> dict[str, Any]:
        """For an exported file: what its caller must do before it, and what it does after the model."""
        before: dict[str, Any] = {"max_seq_length": self.longest, "do_lower_case": self.lower_case}
        before |= {"prompt": self.prompt, "prompts": dict(self.prompts)}
        after = {"pooling": self.pooling and str(self.pooling), "activation": self.activation}
        return {name: value for name, value in (before | after).items() if value}


class _Module(NamedTuple):
    kind: str  # its class, with the whole path of one that is not sentence-transformers' own
    config: Mapping[str, Any]
    weights: Callable[[], Mapping[str, Tensor]]


def pooled_by(checkpoint: Checkpoint) -> str | None:
    """The module that pools an embedder's tokens, whatever head its config names."""
    if not (entries := checkpoint.json("modules.json")):
        return None
    with reading(checkpoint.name):
        kinds, folder = [_kind(entry["type"]) for entry in entries], entries[0]["path"]
    if folder:
        advice = "Pass the object that sentence-transformers loads from it."
        raise BadArgument(
            f"{checkpoint.name} starts with the module {kinds[0]}, in the folder {folder}. "
            + (advice if kinds[0] in _FIRST_MODULES else "Only a model that starts with a Transformer is covered.")
        )
    return next((kind for kind in kinds if kind in ("Pooling", "SpladePooling")), None)


def of_checkpoint(checkpoint: Checkpoint, config: PreTrainedConfig, classifies: bool) -> Sentences:
    """`classifies` says that the model has a head for whole texts, as that of a `CrossEncoder` has."""
    entries = checkpoint.json("modules.json")
    settings = checkpoint.json("config_sentence_transformers.json") if entries else {}
    kind = settings.get("model_type", EMBEDDER) if entries else None
    if classifies and kind != CROSS_ENCODER:  # a classifier that was trained from an embedder has no use for the rest
        return of_classifier(config, checkpoint)
    if not entries:
        return Sentences()
    with reading(checkpoint.name):
        first: Any = next(filter(None, (checkpoint.json(f"sentence_{name}_config.json") for name in _OLD_NAMES)), {})
        modules = [_Module(_kind(entries[0]["type"]), first, dict)]
        for entry in entries[1:]:
            weights = partial(checkpoint.weights, f"{entry['path']}/model", f"{entry['path']}/pytorch_model")
            modules.append(_Module(_kind(entry["type"]), checkpoint.json(f"{entry['path']}/config.json"), weights))
            if modules[-1].kind in _CONFIGURED and not modules[-1].config:
                raise BadArgument(f"{checkpoint.name} lacks {entry['path']}/config.json. Copy or save it again.")
        if classifies and not settings.get("activation_fn"):
            settings["activation_fn"] = _stored_activation(config) or _default_activation(config)
        tokenizer = partial(checkpoint.processor, AutoTokenizer, has_tokenizer=True, trust_remote_code=False)
        return replace(_follow(modules, settings, tokenizer), kind=kind, source=checkpoint)


def of_classifier(config: PreTrainedConfig, checkpoint: Checkpoint | None) -> Sentences:
    """An older `CrossEncoder` left only its activation, in the config. With one label, `pipeline()` has one too."""
    if stored := _stored_activation(config):
        return replace(_follow([], {"activation_fn": stored}, None), kind=CROSS_ENCODER, source=checkpoint)
    has_sigmoid = checkpoint and config.num_labels == 1 and config.problem_type != "regression"
    return Sentences(activation="sigmoid" if has_sigmoid else None)


def of_object(wrapper: Any) -> Sentences:
    """From a `SentenceTransformer`, a `SparseEncoder` or a `CrossEncoder`."""
    parts = list(wrapper.children()) if isinstance(wrapper, nn.Sequential) else []
    activation = getattr(wrapper, "activation_fn", None)
    modules = [
        _Module(_kind(_path(part)), getattr(part, "get_config_dict", dict)(), part.state_dict)
        for part in parts
        if part is not activation
    ] or [_Module("Transformer", {}, dict)]
    first = {
        "max_seq_length": getattr(wrapper, "max_seq_length", None) or getattr(wrapper, "max_length", None),
        "do_lower_case": bool(parts) and getattr(parts[0], "do_lower_case", False),
    }
    modules[0] = modules[0]._replace(config={**modules[0].config, **first})
    names = ("prompts", "default_prompt_name", "truncate_dim", "max_active_dims")
    settings = {name: getattr(wrapper, name, None) for name in names}
    settings["activation_fn"] = None if activation is None else _path(activation)
    return replace(_follow(modules, settings, lambda: wrapper.tokenizer), kind=kind_of(wrapper), source=wrapper)


def kind_of(wrapper: object) -> str | None:
    """Which of KINDS an object is, if any."""
    return next((kind.__name__ for kind in type(wrapper).__mro__ if kind.__name__ in KINDS), None)


def _follow(modules: list[_Module], settings: Mapping[str, Any], tokenizer: Callable[[], Any] | None) -> Sentences:
    first = modules[0].config if modules else {}
    prompts = {name: text for name, text in (settings.get("prompts") or {}).items() if text}
    text_options = (first.get("processing_kwargs") or {}).get("text") or {}
    found = Sentences(
        longest=text_options.get("max_length") or first.get("max_seq_length"),
        lower_case=bool(first.get("do_lower_case")),
        prompt=prompts.get(settings.get("default_prompt_name"), ""),
        prompts=prompts,
    )
    notes, unfollowed = [], list(_unfollowed_settings(modules, settings))
    if found.prompt:
        notes.append(
            f"The model puts the prompt {found.prompt!r} before each text, and so do runs and bundles. Where "
            "you tokenize for an exported model, add it yourself."
        )
    try:
        found = replace(found, pooling=_pooling(modules, settings), activation=_score_activation(settings))
    except Unsupported as error:
        unfollowed.append(f"the module {error}")
    if (pooling := found.pooling) and tokenizer and not modules[1].config.get("include_prompt", True):
        kept = {name: text for name, text in prompts.items() if text == found.prompt}  # the pooling fits no other
        found = replace(found, pools_prompt=False, prompts=kept)
        if found.prompt:
            length = _prompt_length(found.prompt, found.tokenizer(tokenizer()))
            found = replace(found, pooling=replace(pooling, prompt_length=length))
        if others := [name for name in prompts if name not in kept]:
            notes.append(
                f"The pooling leaves out the prompt (include_prompt is off), so each prompt needs a file of its own. "
                f"For another, pass SentenceTransformer(..., default_prompt_name={others[0]!r})."
            )
    return replace(found, notes=tuple(notes), unfollowed=tuple(unfollowed))


def _unfollowed_settings(modules: list[_Module], settings: Mapping[str, Any]) -> Iterator[str]:
    configs = [("Transformer" if module.kind in _FIRST_MODULES else module.kind, module.config) for module in modules]
    for kind, config in [("model", settings), *configs]:
        yield from (name for name, value in config.items() if value and name not in _KNOWN.get(kind, config))
    if settings.get("model_type", EMBEDDER) not in KINDS:
        yield f"model_type {settings['model_type']}"
    first = modules[0].config if modules else {}
    for part, options in (first.get("processing_kwargs") or {}).items():
        if part in ("text", "common", "chat_template"):
            changed = (key for key, value in options.items() if value not in _USUAL_OPTIONS.get(key, ()))
            yield from (f"processing_kwargs.{part}.{key}" for key in changed if (part, key) != ("text", "max_length"))
    modalities = first.get("modality_config") or {}
    if "message" in modalities:
        yield "the chat template that modality_config puts texts through"
    if (text := modalities.get("text")) and text["method_output_name"] not in ("last_hidden_state", "logits"):
        yield f"modality_config's output {text['method_output_name']}"


def _pooling(modules: list[_Module], settings: Mapping[str, Any]) -> Pooling | None:
    if modules and modules[0].kind not in _FIRST_MODULES:
        raise Unsupported(modules[0].kind)
    if not modules[1:]:
        return None
    kind, config = modules[1].kind, modules[1].config
    if kind not in ("Pooling", "SpladePooling"):
        raise Unsupported(kind)
    steps = [step for module in modules[2:] for step in _steps(module)]
    steps += [Truncate(width)] if (width := settings.get("truncate_dim")) else []
    steps += [TopK(k)] if (k := settings.get("max_active_dims")) else []
    if kind == "Pooling":
        return Pooling(_modes(config), tuple(steps))
    mode, activation = config.get("pooling_strategy", "max"), config.get("activation_function", "relu")
    if mode not in ("max", "sum") or activation not in _SPLADE_LOGS:
        raise Unsupported(f"SpladePooling by {mode} of {activation}")
    return Pooling((mode,), tuple(steps), splade_logs=_SPLADE_LOGS[activation])


def _modes(config: Mapping[str, Any]) -> tuple[str, ...]:
    named = config.get("pooling_mode") or [mode for flag, mode in _MODES.items() if config.get(flag)]
    modes = (named,) if isinstance(named, str) else tuple(named) or ("mean",)
    if unknown := set(modes) - set(_MODES.values()):
        raise Unsupported(f"Pooling by {unknown.pop()}")
    return modes


def _steps(module: _Module) -> list[Operator]:
    kind, config = module.kind, module.config
    if {config.get(name) or EMBEDDING for name in _WIRING} != {EMBEDDING} or config.get("use_residual"):
        raise Unsupported(f"{kind} with use_residual or on another input")
    if kind in ("Normalize", "Dropout"):
        return [Normalize()] if kind == "Normalize" else []
    if kind == "LayerNorm":
        weights = module.weights()
        return [Norm(weights["norm.weight"], weights["norm.bias"], 1e-5)]
    activation = _kind(config.get("activation_function", "Tanh"), "torch")
    if kind != "Dense" or activation not in _ACTIVATIONS:
        raise Unsupported(f"Dense with {activation}" if kind == "Dense" else kind)
    weights = module.weights()
    return [Linear(weights["linear.weight"], weights.get("linear.bias"), activation=_ACTIVATIONS[activation])]


def _score_activation(settings: Mapping[str, Any]) -> str | None:
    if not (path := settings.get("activation_fn")):
        return None
    if (name := _kind(path, "torch")) not in _SCORE_ACTIVATIONS:
        raise Unsupported(f"{name} as activation_fn")
    return _SCORE_ACTIVATIONS[name]


def _stored_activation(config: PreTrainedConfig) -> str | None:
    older = getattr(config, "sbert_ce_default_activation_function", None)
    return (getattr(config, "sentence_transformers", None) or {}).get("activation_fn") or older


def _default_activation(config: PreTrainedConfig) -> str:
    return "Sigmoid" if config.num_labels == 1 else "Identity"


def _prompt_length(prompt: str, tokenizer: Any) -> int:
    """With the special tokens that open a text, and without the one that closes it."""
    ids = tokenizer(prompt)["input_ids"]
    return len(ids) - (ids[-1] in tokenizer.all_special_ids)


def _path(value: Any) -> str:
    """Of a function, or of an object's class."""
    named = value if hasattr(value, "__name__") else type(value)
    return f"{named.__module__}.{named.__name__}"


def _kind(path: str, package: str = "sentence_transformers") -> str:
    """A class of the package by its name alone. Any other keeps its path, since it may compute anything."""
    return path.rpartition(".")[2] if path.startswith(f"{package}.") else path
