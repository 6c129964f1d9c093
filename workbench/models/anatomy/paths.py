"""The columns of the anatomy table."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from transformers import PreTrainedConfig


def text_config(config: PreTrainedConfig) -> PreTrainedConfig:
    """In a model that also takes images, that of its text stack."""
    return getattr(config, "text_config", config)


@dataclass(frozen=True)
class Configurable:
    """Part of a row, some of whose columns differ between the checkpoints of one architecture."""

    by_config: Callable[[Any], Mapping[str, Any]] | None = field(default=None, kw_only=True)  # gives those columns

    def given(self, config: PreTrainedConfig) -> Self:
        """As it is for one checkpoint."""
        return replace(self, by_config=None, **self.by_config(text_config(config))) if self.by_config else self


@dataclass(frozen=True)
class AttentionPaths:
    """Paths from a layer to one attention block. Where query, key and value are one path, it holds them in turn."""

    query: str
    key: str
    value: str
    output: str
    norm: str
    query_norm: str | None = None  # over each head
    key_norm: str | None = None
    output_norm: str | None = None  # of the block's output, before the residual sum
    output_scale: str | None = None  # a parameter that multiplies each channel of that output


def attention_in(block: str, parts: str, norm: str) -> AttentionPaths:
    """`parts` names the query, key, value and output, each from `block`."""
    query, key, value, output = (f"{block}.{part}".lstrip(".") for part in parts.split())
    return AttentionPaths(query, key, value, output, norm)


@dataclass(frozen=True)
class PatchPaths:
    """Paths from the root to what turns an image into tokens. All but the first lead to parameters."""

    projection: str
    positions: str  # those of the leading tokens, and then of the patches
    leading: tuple[str, ...] = ()  # such as the class token
    registers: str | None = None  # tokens after those, which have no position
    resizing: str | None = None  # how every call fits the positions to its image, as `ops.Patches` names it


@dataclass(frozen=True)
class WavePaths:
    """Paths from the root to what turns a waveform into frames."""

    layers: str  # with {} for a convolution's number, and {} for its part
    norm: str
    projection: str
    positions: str  # a wide convolution, whose output is added to its input
    returns_features: bool = False  # whether the root returns the output of `norm` too


@dataclass(frozen=True, kw_only=True)
class Site:
    """Where a model keeps a run of layers, and how it calls them."""

    # From the base model to the module that takes the mask and runs the layers. If it has none, the base model does.
    root: str = ""
    layers: str  # from the root
    # What the root's mask covers: the input tokens; the samples that frames are made from; text and patches together,
    # as a 4-D mask; or nothing, since every input has the same length.
    padding: Literal["tokens", "frames", "joined", "none"] = "tokens"
    ignores_mask: bool = False
    pools: bool = False  # whether the root reads some position for a pooled output, though it has no `pooler`
    sequence_first: bool = False  # whether layers take (length, batch, width)
    shared_groups: bool = False  # whether `layers` holds groups of layers, each run several times, as ALBERT's does
    stepwise: bool = False  # whether the root changes the hidden states between layers


@dataclass(frozen=True, kw_only=True)
class StackPaths(Site, Configurable):
    """An encoder or a decoder. `a|b` is whichever of two paths the model has, and `a|` is a part that it may lack."""

    # From a layer; or, after a slash, from the root, with {} for the layer's number.
    attention: AttentionPaths
    up: str
    down: str
    norm: str
    # Names in the config.
    activation: str | Callable[[PreTrainedConfig], str] = "hidden_act"
    heads: str = "num_attention_heads"
    # How the layers compute.
    causal: bool = False
    fills_cache: bool = False  # though it is not causal, as a decoder that was made bidirectional does
    takes_images: bool = False  # whether the whole model may put images, with masks of their own, among its tokens
    # The farthest distance seen. Where the config has `layer_types`, it holds for those that are sliding_attention.
    window: int | None = None
    # Whether each norm comes before its block, or after the residual sum.
    norm_first: bool = False
    # Whether a norm multiplies by one plus its weight, and in float32.
    norm_adds_one: bool = False
    score_scale: float | None = None  # of attention, in place of head width ** -0.5
    # Whether the token embeddings are multiplied by width ** 0.5.
    scale_embedding: bool = False
    # Whether the residual stream outgrows float16, and so stays in float32.
    wide_residual: bool = False
    # Positions are a learned table, a rotation of queries and keys, or a bias by distance. From the root.
    positions: str | None = None
    rotary: str | None = None
    rotary_if: str | None = None  # from a layer, to a flag that says whether it rotates
    rotary_limit: int | None = None  # the length past which longrope changes every position's angles
    rotary_table: str | None = None  # sines, then cosines, that turn neighbouring pairs of values
    relative_bias: str | None = None
    # The module with DeBERTa's embeddings of distances, each of which meets both the query and the key.
    relative_embeddings: str | None = None
    first_position: int = 0
    clamps_positions: bool = False  # whether positions past the end of the table take its last row
    sinusoidal: bool = False  # whether that table is a buffer, with rows to spare for the padding id
    # Whether positions start after the padding id and count only other tokens, as RoBERTa's do.
    positions_skip_padding: bool = False
    # The embeddings, from the root. A row that leaves out `token_embeddings` keeps the model's own.
    token_embeddings: str | None = None
    token_types: str | None = None
    languages: str | None = None
    embedding_projection: str | None = None  # to the layers' width
    embedding_norm: str | None = None
    # A front end in place of the token embeddings: convolutions of a spectrogram, patches, or a waveform's layers.
    convolutions: tuple[str, ...] = ()
    patches: PatchPaths | None = None
    waveform: WavePaths | None = None
    # With a front end, the steps to the root's pooled output: "first" takes the first token, and any other is a module.
    pooler: tuple[str, ...] = ()
    # A convolution of the embeddings, three tokens wide, which is added to the first layer's output.
    side_convolution: str | None = None
    # The table of ProphetNet's predicting stream: a second query for each token, whose output gives the logits.
    stream_embeddings: str | None = None
    final_norm: str | None = None
    # From a layer. The activation of `gate` multiplies the output of `up`. Where they are one path, it holds halves.
    gate: str | None = None
    down_norm: str | None = None  # of the output of `down`, before the residual sum
    down_scale: str | None = None  # a parameter that multiplies each channel of that output
    distance_projection: str | None = None  # gives a query its own bias for each head and bucket of distances
    cross_attention: AttentionPaths | None = None

    @property
    def has_front(self) -> bool:
        """Whether the row describes how an image or audio becomes the layers' input."""
        return bool(self.convolutions or self.patches or self.waveform)

    def activation_in(self, config: PreTrainedConfig) -> str:
        return getattr(config, self.activation) if isinstance(self.activation, str) else self.activation(config)


@dataclass(frozen=True)
class HeadPaths(Configurable):
    """The steps from hidden states to an output.

    A step is a path from the whole model, or the activation of the layer before, such as `tanh()`; `own()` is the
    encoder's. With neither steps nor a pooling, the head is not described.
    """

    steps: tuple[str, ...]
    # What it takes from a row: the first token, the mean of the tokens, or the last token that is not pad_token_id.
    # With "late" it takes every token, and gives the mean of its outputs.
    # Of an image it may take the mean of the patches, alone or after the first token. With "attention", its one step
    # is a module that pools by attention.
    pooling: Literal["first", "mean", "last", "late", "patches", "first patches", "attention"] | None = None
    scaled: bool = False  # whether the input is multiplied by width ** -0.5
    bias: str | None = None  # a buffer that is added at the end
    softcap: float | None = None  # the outputs are then softcap × tanh(output / softcap)


@dataclass(frozen=True)
class Anatomy:
    encoder: StackPaths | None
    decoder: StackPaths | None = None
    heads: Mapping[str, HeadPaths] = field(default_factory=dict)  # by the name of the task
    second_encoder: StackPaths | None = None
    assumes: Mapping[str, Any] = field(default_factory=dict)  # settings taken for granted; a tuple has choices
    random: bool = False  # whether it draws random numbers even in eval mode
    embeds: bool = False  # whether the decoder's row also describes it as an embedder or a classifier

    @property
    def stacks(self) -> tuple[StackPaths, ...]:
        """Those that see a whole input at once, and so can run without its padding."""
        return tuple(paths for paths in (self.encoder or self.decoder, self.second_encoder) if paths)

    @property
    def is_plain_encoder(self) -> bool:
        """Whether the row describes the whole base model, from token ids to hidden states."""
        return self.decoder is None and self.stacks[0].token_embeddings is not None and not self.stacks[0].pools

    def head(self, task: str, config: PreTrainedConfig) -> HeadPaths | None:
        paths = self.heads[task].given(config) if task in self.heads else None
        return paths if paths and (paths.steps or paths.pooling) else None

    def reserved_positions(self, config: PreTrainedConfig) -> int:
        """How many of the config's `max_position_embeddings` no token can have."""
        paths = self.stacks[0]
        return config.pad_token_id + 1 if paths.positions_skip_padding and not paths.sinusoidal else 0
