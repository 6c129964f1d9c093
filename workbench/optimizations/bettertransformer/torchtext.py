"""torchtext's encoder layers and whole encoders as PyTorch's own. That library is archived, so only keys are read."""

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from workbench.errors import BadArgument
from workbench.runtime.ops import positions_after
from workbench.saved import stable

_KEYS = {
    "attention.input_projection.weight": "self_attn.in_proj_weight",
    "attention.input_projection.bias": "self_attn.in_proj_bias",
    **{
        f"{theirs}.{kind}": f"{ours}.{kind}"
        for theirs, ours in {
            "attention.output_projection": "self_attn.out_proj",
            "residual_mlp.mlp.0": "linear1",
            "residual_mlp.mlp.3": "linear2",
            "attention_layer_norm": "norm1",
            "final_layer_norm": "norm2",
        }.items()
        for kind in ("weight", "bias")
    },
}
_WORDS, _POSITIONS, _NORM = "token_embedding.weight", "positional_embedding.embedding.weight", "embedding_layer_norm."


def _shows_tanh_gelu(weight: Tensor) -> bool:
    """On CUDA, PyTorch's fast path has the tanh form of GELU, whose error only half precision hides."""
    return weight.is_cuda and weight.dtype.itemsize >= 4


@stable
class TorchtextLayer(nn.TransformerEncoderLayer):
    """PyTorch's layer, which takes its fast path only on a device and in a dtype where that gives the same answers."""

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        super()._apply(*args, **kwargs)
        self.activation_relu_or_gelu = 0 if _shows_tanh_gelu(self.linear1.weight) else 2  # PyTorch's code for GELU
        return self


@stable
class TorchtextEncoder(nn.Module):
    """(batch, length) token ids become (batch, length, width) hidden states, which are zero at padding."""

    def __init__(self, words: nn.Embedding, positions: nn.Embedding, norm: nn.LayerNorm, layers: list[Any]) -> None:
        super().__init__()
        self.words, self.positions, self.norm, self.norm_first = words, positions, norm, layers[0].norm_first
        nests = not self.norm_first and layers[0].self_attn.num_heads % 2 == 0  # PyTorch's own conditions
        self.encoder = nn.TransformerEncoder(layers[0], 1, enable_nested_tensor=nests)
        self.encoder.layers, self.encoder.num_layers = nn.ModuleList(layers), len(layers)

    def forward(self, tokens: Tensor) -> Tensor:
        padding_id = self.words.padding_idx
        assert padding_id is not None
        real = tokens != padding_id
        x = self.words(tokens) + self.positions(positions_after(padding_id, real))
        ignored = ~real & real.any(dim=1, keepdim=True)  # a row with no key at all would be NaN
        x = self.encoder(x if self.norm_first else self.norm(x), src_key_padding_mask=ignored)
        return (self.norm(x) if self.norm_first else x).masked_fill(~real[..., None], 0)


def from_torchtext(
    layer_or_state_dict: nn.Module | Mapping[str, Tensor],
    num_heads: int | None = None,
    normalize_before: bool = False,
    scaling: float | None = None,
) -> nn.TransformerEncoderLayer:
    """An eval-mode, batch-first copy of a torchtext encoder layer, which is sequence-first.

    A layer knows its own settings. A state dict does not: give `num_heads`, and the others if they are not the usual.
    """
    state, layer = _state_of(layer_or_state_dict), layer_or_state_dict
    if "better_transformer.linear1.weight" in state:  # from torchtext 0.13 on, the layer wraps PyTorch's
        state = {theirs: state[f"better_transformer.{ours}"] for theirs, ours in _KEYS.items()}
    if odd := sorted(state.keys() ^ _KEYS.keys()):
        raise BadArgument(
            f"This is not a torchtext encoder layer: it {'has' if odd[0] in state else 'lacks'} {odd[0]}."
        )
    attention = getattr(layer, "attention", None) or getattr(
        getattr(layer, "better_transformer", None), "self_attn", None
    )
    num_heads = num_heads or getattr(attention, "num_heads", None)
    scaling = getattr(attention, "scaling", None) if scaling is None else scaling
    wrapped = getattr(layer, "better_transformer", None)
    normalize_before = normalize_before or getattr(layer, "normalize_before", getattr(wrapped, "norm_first", False))

    weights = {ours: state[theirs].detach().clone() for theirs, ours in _KEYS.items()}
    inner, width = weights["linear1.weight"].shape
    if not isinstance(num_heads, int) or num_heads < 1 or width % num_heads:
        raise BadArgument(f"Give num_heads, which a state dict does not record. It must divide the width, {width}.")
    if scaling is not None:  # PyTorch always scales by head width ** -0.5
        for name in ("self_attn.in_proj_weight", "self_attn.in_proj_bias"):
            weights[name][:width] *= scaling * (width // num_heads) ** 0.5

    result = TorchtextLayer(
        width, num_heads, inner, activation="gelu", batch_first=True, norm_first=normalize_before, device="meta"
    )
    for ours, theirs in (("norm1", "attention_layer_norm"), ("norm2", "final_layer_norm")):
        getattr(result, ours).eps = getattr(getattr(layer, theirs, None), "eps", 1e-5)
    try:
        result.load_state_dict(weights, assign=True)
    except RuntimeError as error:
        raise BadArgument(f"The layer's weights do not fit together: {str(error).splitlines()[1].strip()}") from error
    return result.to(result.linear1.weight.device).eval()  # which chooses its path


def from_torchtext_encoder(
    encoder_or_state_dict: nn.Module | Mapping[str, Tensor],
    num_heads: int | None = None,
    normalize_before: bool = False,
    scaling: float | None = None,
    padding_idx: int = 1,
) -> TorchtextEncoder:
    """A copy of a whole torchtext encoder with its embeddings, as in that library's RoBERTa and XLM-R checkpoints.

    Keys may have any prefix, such as `transformer.`. A task head is left out.
    """
    state, source = _state_of(encoder_or_state_dict), encoder_or_state_dict
    prefixes = [key.removesuffix(_WORDS) for key in state if key.endswith(_WORDS)]
    if len(prefixes) != 1:
        raise BadArgument(f"This is not one torchtext encoder: it has {len(prefixes)} keys that end in {_WORDS}.")
    state = _under(state, prefixes[0])
    if missing := [key for key in (_POSITIONS, f"{_NORM}weight", f"{_NORM}bias") if key not in state]:
        raise BadArgument(f"This is not a whole torchtext encoder: it lacks {missing[0]}.")
    found = {match[0]: int(match[1]) for key in state if (match := re.match(r"(?:layers\.)+(\d+)\.", key))}
    if not found or sorted(found.values()) != list(range(len(found))):
        raise BadArgument(f"The encoder's layers must count up from layers.0, and are {sorted(found.values())}.")
    root = source.get_submodule(prefixes[0].rstrip(".")) if isinstance(source, nn.Module) else None

    layers = []
    for path in sorted(found, key=found.__getitem__):
        layer: Any = root.get_submodule(path.rstrip(".")) if root else _under(state, path)
        if "linear1.weight" in _state_of(layer):  # from torchtext 0.13 on, these are PyTorch's own layers
            layer = (
                nn.ModuleDict({"better_transformer": layer})
                if root
                else {f"better_transformer.{k}": v for k, v in layer.items()}
            )
        layers.append(from_torchtext(layer, num_heads, normalize_before, scaling))
    padding_idx = getattr(root, "padding_idx", padding_idx)
    words, positions = (
        nn.Embedding.from_pretrained(state[key].clone(), False, padding_idx) for key in (_WORDS, _POSITIONS)
    )
    norm = nn.LayerNorm(words.embedding_dim, layers[0].norm1.eps, device=words.weight.device, dtype=words.weight.dtype)
    norm.load_state_dict(_under(state, _NORM))
    return TorchtextEncoder(words, positions, norm, layers).eval()


def _state_of(source: object) -> dict[str, Tensor]:
    if not isinstance(source, nn.Module | Mapping):
        raise BadArgument(f"Expected a torchtext module or its state dict, and got {type(source).__name__}.")
    return dict(source.state_dict() if isinstance(source, nn.Module) else source)


def _under(state: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
