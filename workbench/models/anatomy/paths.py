"""The columns of the anatomy table."""

from collections.abc import Callable, Mapping
from dataclasses import MISSING, dataclass, field, fields
from typing import Any, Literal

from transformers import PreTrainedConfig


@dataclass(frozen=True)
class AttentionPaths:
    """Paths from a layer to one attention block. Where query, key and value are one path, it holds them in thirds."""

    query: str
    key: str
    value: str
    output: str
    norm: str
    query_norm: str | None = None  # over each head
    key_norm: str | None = None


@dataclass(frozen=True, kw_only=True)
class Site:
    """Where a model keeps a run of layers, and how it calls them."""

    # From the base model to the module that takes the mask and runs the layers. If it has none, the base model does.
    root: str = ""
    layers: str  # from the root
    # What the root's mask covers: the input tokens; frames made from audio; text and patches together, as a 4-D mask;
    # or nothing, since every input has the same length.
    padding: Literal["tokens", "frames", "joined", "none"] = "tokens"
    ignores_mask: bool = False
    pools: bool = False  # whether the root may read position 0 for a pooled output, though it has no `pooler`
    sequence_first: bool = False  # whether layers take (length, batch, width)
    shared_groups: bool = False  # whether `layers` holds groups of layers, each run several times, as ALBERT's does
    stepwise: bool = False  # whether the root changes the hidden states between layers


@dataclass(frozen=True, kw_only=True)
class StackPaths(Site):
    """An encoder or a decoder. `a|b` is whichever of two paths the model has, and `a|` is a part that it may lack."""

    # From a layer; or, after a slash, from the root, with {} for the layer's number.
    attention: AttentionPaths
    up: str
    down: str
    norm: str
    # Names in the config.
    activation: str | Callable[[PreTrainedConfig], str] = "hidden_act"
    heads: str = "num_attention_heads"
    window: str | None = None  # the farthest distance seen in the layers whose type is sliding_attention
    causal: bool = False
    # Whether each norm comes before its block, or after the residual sum; or the flag in the config that says.
    norm_first: bool = False
    norm_first_by: str | None = None
    # Whether attention scores are multiplied by head width ** -0.5.
    scores_scaled: bool = True
    # Whether the config's `scale_embedding` is followed, which multiplies embeddings by width ** 0.5.
    scale_embedding: bool = False
    # Whether the residual stream outgrows float16, and so stays in float32.
    wide_residual: bool = False
    # Positions are a learned table, a rotation of queries and keys, or a bias by distance. From the root.
    positions: str | None = None
    rotary: str | None = None
    rotary_table: str | None = None  # sines, then cosines, that turn neighbouring pairs of values
    relative_bias: str | None = None
    first_position: int = 0
    # Whether positions start after the padding id and count only other tokens, as RoBERTa's do.
    positions_skip_padding: bool = False
    # The embeddings, from the root. A row that leaves out `token_embeddings` keeps the model's own.
    token_embeddings: str | None = None
    token_types: str | None = None
    languages: str | None = None
    embedding_norm: str | None = None
    convolutions: tuple[str, ...] = ()
    final_norm: str | None = None
    # From a layer. The activation of `gate` multiplies the output of `up`. Where they are one path, it holds halves.
    gate: str | None = None
    cross_attention: AttentionPaths | None = None

    @property
    def features(self) -> list[str]:
        """The optional columns that this stack sets. A back end must list each of them, so a new one starts refused."""
        parts: list[Any] = [self, self.attention, self.cross_attention]
        return [
            column.name
            for part in filter(None, parts)
            for column in fields(part)
            if column.name not in ("root", "activation", "heads")  # these only say where something is
            and column.default not in (MISSING, getattr(part, column.name))
        ]

    def activation_in(self, config: PreTrainedConfig) -> str:
        return getattr(config, self.activation) if isinstance(self.activation, str) else self.activation(config)


@dataclass(frozen=True)
class HeadPaths:
    """The steps from hidden states to an output.

    A step is a path from the whole model, or an activation such as `tanh()`; `own()` is the encoder's activation.
    """

    steps: tuple[str, ...]
    first_token: bool = False
    scaled_by: str | None = None  # a flag in the config, under which the input is multiplied by width ** -0.5
    bias: str | None = None  # a buffer that is added at the end


@dataclass(frozen=True)
class Anatomy:
    encoder: StackPaths | None
    decoder: StackPaths | None = None
    heads: Mapping[str, HeadPaths] = field(default_factory=dict)  # by the name of the task
    second_encoder: StackPaths | None = None
    assumes: Mapping[str, Any] = field(default_factory=dict)  # settings that this row takes for granted
    random: bool = False  # whether it draws random numbers even in eval mode

    @property
    def stacks(self) -> tuple[StackPaths, ...]:
        """Those that see a whole input at once, and so can run without its padding."""
        return tuple(paths for paths in (self.encoder or self.decoder, self.second_encoder) if paths)

    @property
    def is_plain_encoder(self) -> bool:
        """Whether the row describes the whole base model, from token ids to hidden states."""
        return self.decoder is None and self.stacks[0].token_embeddings is not None

    def activation(self, config: PreTrainedConfig) -> str:
        return self.stacks[0].activation_in(config)
