"""What sentence-transformers adds to a model, read from a checkpoint or an object without importing that package."""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers.activations import ACT2FN
from transformers.utils import cached_file

from workbench.errors import Unsupported
from workbench.hub.reading import reading
from workbench.models.parts import Dense, Norm
from workbench.tasks.tensors import EMBEDDING

NORMALIZE = "normalize"
# Each pooling, by the flag that older checkpoints set for it, in the order that their results are joined.
_MODES = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
_ACTIVATIONS = {"Identity": (), "Tanh": ("tanh",), "ReLU": ("relu",), "GELU": ("gelu",), "SiLU": ("silu",)}


@dataclass(frozen=True)
class Pooling:
    """From hidden states to the final embedding, in float32."""

    modes: tuple[str, ...]
    steps: tuple[Dense | Norm | str, ...]  # a string is NORMALIZE, or names an activation

    def __call__(self, hidden: Tensor, mask: Tensor) -> Tensor:
        real = (mask != 0).to(hidden.device)[..., None]
        hidden = hidden.float().masked_fill(~real, 0)
        x = torch.cat([_pool(mode, hidden, real) for mode in self.modes], dim=1)
        for step in self.steps:
            if isinstance(step, str):
                x = F.normalize(x) if step == NORMALIZE else ACT2FN[step](x)
                continue
            weight, bias = step.weight.to(x), None if step.bias is None else step.bias.to(x)
            x = F.linear(x, weight, bias) if isinstance(step, Dense) else F.layer_norm(x, x.shape[1:], weight, bias)
        return x

    def __str__(self) -> str:
        kinds = [{Dense: "a dense layer", Norm: "a layer norm"}.get(type(step), step) for step in self.steps]
        return ", then ".join([f"{' and '.join(self.modes)} pooling", *map(str, kinds)])


@dataclass(frozen=True)
class Sentences:
    pooling: Pooling | None = None
    longest: int | None = None  # in tokens
    lower_case: bool = False
    notes: tuple[str, ...] = ()


class _Module(NamedTuple):
    kind: str
    config: Mapping[str, Any]
    weights: Callable[[], Mapping[str, Tensor]]


def pools(name: str, revision: str | None = None) -> bool:
    """Whether a checkpoint is an embedder, whatever head its config names."""
    with reading(name):
        return any(entry["type"].endswith(".Pooling") for entry in _json(name, revision, "modules.json") or ())


def of_checkpoint(name: str, revision: str | None = None) -> Sentences:
    read = partial(_json, name, revision)

    def weights(folder: str) -> Mapping[str, Tensor]:
        if safe := _file(name, revision, f"{folder}/model.safetensors"):
            return load_file(safe)
        return torch.load(cached_file(name, f"{folder}/pytorch_model.bin", revision=revision), "cpu", weights_only=True)

    with reading(name):
        if not (entries := read("modules.json")):
            return Sentences()
        modules = [
            _Module(
                entry["type"].rpartition(".")[2], read(f"{entry['path']}/config.json"), partial(weights, entry["path"])
            )
            for entry in entries[1:]
        ]
        return _follow(modules, read("sentence_bert_config.json") | read("config_sentence_transformers.json"))


def of_object(wrapper: Any) -> Sentences:
    """From a `SentenceTransformer` or a `CrossEncoder`."""
    first, *later = list(wrapper) if isinstance(wrapper, nn.Sequential) else [wrapper]
    settings = {
        "max_seq_length": getattr(wrapper, "max_seq_length", None) or getattr(wrapper, "max_length", None),
        "do_lower_case": getattr(first, "do_lower_case", False),
        "default_prompt_name": getattr(wrapper, "default_prompt_name", None),
    }
    modules = [_Module(type(m).__name__, getattr(m, "get_config_dict", dict)(), m.state_dict) for m in later]
    return _follow(modules, settings)


def _follow(modules: list[_Module], settings: Mapping[str, Any]) -> Sentences:
    pooling, notes = None, []
    try:
        if modules and modules[0].kind != "Pooling":
            raise Unsupported(modules[0].kind)
        if modules:
            pooling = Pooling(_modes(modules[0].config), tuple(step for m in modules[1:] for step in _steps(m)))
    except Unsupported as error:
        notes.append(f"The sentence-transformers module {error} is not followed, so outputs end at the model's own.")
    if prompt := settings.get("default_prompt_name"):
        notes.append(f"Texts are taken as given: put the checkpoint's {prompt} prompt before them yourself.")
    return Sentences(pooling, settings.get("max_seq_length"), bool(settings.get("do_lower_case")), tuple(notes))


def _modes(config: Mapping[str, Any]) -> tuple[str, ...]:
    named = config.get("pooling_mode") or [mode for flag, mode in _MODES.items() if config.get(f"pooling_mode_{flag}")]
    modes = (named,) if isinstance(named, str) else tuple(named) or ("mean",)
    if unknown := set(modes) - set(_MODES.values()):
        raise Unsupported(f"Pooling by {unknown.pop()}")
    return modes


def _steps(module: _Module) -> Iterable[Dense | Norm | str]:
    kind, config = module.kind, module.config
    ends = {config.get(f"module_{end}_name") or EMBEDDING for end in ("input", "output")}
    if ends != {EMBEDDING} or config.get("use_residual"):
        raise Unsupported(f"{kind}, as it is wired here,")
    if kind in ("Normalize", "Dropout"):
        return [NORMALIZE] if kind == "Normalize" else []
    if kind == "LayerNorm":
        weights = module.weights()
        return [Norm(weights["norm.weight"], weights["norm.bias"], 1e-5)]
    activation = config.get("activation_function", "Tanh").rpartition(".")[2]
    if kind != "Dense" or activation not in _ACTIVATIONS:
        raise Unsupported(f"Dense with {activation}" if kind == "Dense" else kind)
    weights = module.weights()
    return [Dense(weights["linear.weight"], weights.get("linear.bias")), *_ACTIVATIONS[activation]]


def _pool(mode: str, hidden: Tensor, real: Tensor) -> Tensor:
    """`hidden` is zero at padding, and `real` is (batch, length, 1)."""
    if mode == "max":
        return hidden.masked_fill(~real, -1e9).amax(dim=1)
    rank, count = real.cumsum(dim=1), real.sum(dim=1).clamp(min=1)
    if mode in ("cls", "lasttoken"):
        return (hidden * (rank == (1 if mode == "cls" else count[:, None]))).sum(dim=1)
    if mode == "weightedmean":
        return (hidden * rank).sum(dim=1) / (count * (count + 1) / 2)
    return hidden.sum(dim=1) / (count if mode == "mean" else count.float().sqrt())


def _file(name: str, revision: str | None, path: str) -> str | None:
    quietly = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
    return cached_file(name, path, revision=revision, **quietly)


def _json(name: str, revision: str | None, path: str) -> Any:
    """Empty where the checkpoint has no such file."""
    found = _file(name, revision, path)
    return json.loads(Path(found).read_bytes()) if found else {}
