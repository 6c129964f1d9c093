"""The operator list: what a model computes, as plain records with their weights. It needs no torch.

`models/anatomy/lowering.py` writes a list from a model, and each back end translates it. An operator reads the buffers
that its `inputs` name, and writes the one that `output` names. A buffer has a row for each token.

A positional field with a default is an option. A back end refuses an option until it lists it, as `backend.py` shows.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Self, TypeAlias, TypeVar, no_type_check

Array: TypeAlias = Any  # a view of one of the model's tensors, or an array that was read from a file
Kind = TypeVar("Kind", bound="Operator")

# The buffers that the caller fills: three with ids, and for a decoder, the encoder's output.
TOKENS, TYPES, POSITIONS, ENCODED = "tokens", "types", "positions", "encoded"
# The residual stream, its norm, what a block adds to it, and its value before the first layer.
HIDDEN, NORMED, CHANGE, EMBEDDED = "hidden", "normed", "change", "embedded"
# Inside attention, inside a feed-forward block, and a linear layer's input in a lower precision.
QUERY, KEY, VALUE, CONTEXT, BUCKET_BIASES = "query", "key", "value", "context", "bucket_biases"
INNER, UP, ROUNDED = "inner", "up", "rounded"
MEMORY = "memory"  # the names of the keys and values of cross-attention start so
QKV = "query, key and value"  # side by side, where a back end has joined their linear layers

# The limits of `Quantize.narrow`, which the workbench's kernels/encoder/int8.py explains.
NARROW_BLOCK, NARROW_TOKEN_NORM = 32, 198.0
LEAST_SCALE = 1e-30  # of an int8 token or weight

# transformers has several names for some activations. A list holds only the names on the right, and any others.
SAME_ACTIVATIONS = {"gelu_python": "gelu", "gelu_fast": "gelu_new", "gelu_pytorch_tanh": "gelu_new", "swish": "silu"}


@dataclass(frozen=True, eq=False, kw_only=True)
class Operator:
    inputs: tuple[str, ...] = (HIDDEN,)
    output: str = HIDDEN
    wide: bool = False  # whether its values outgrow float16, so that it gives float32 even in half precision

    def on(self, *inputs: str, to: str | None = None) -> Self:
        """The same operator on other buffers. It writes over its first input, unless `to` names another."""
        return replace(self, inputs=inputs, output=to or inputs[0])

    def with_arrays(self, change: Callable[[Array], Array]) -> Self:
        return _with_arrays(self, change)


def _with_arrays(record: Any, change: Callable[[Array], Array]) -> Any:
    arrays = {name: change(value) for name, value in vars(record).items() if hasattr(value, "shape")}
    inner = {name: value for name, value in vars(record).items() if isinstance(value, RelativeEmbeddings)}
    return replace(record, **arrays, **{name: _with_arrays(value, change) for name, value in inner.items()})


@dataclass(frozen=True, eq=False)
class Embedding(Operator):
    """Each token's row of `tokens`, times `factor`, plus the rows of its type and of its language."""

    tokens: Array
    factor: float | None = None
    types: Array = None
    languages: Array = None
    row_scales: Array = None  # where `tokens` is in int8: a row is its levels, times its scale, over `divisor`
    divisor: Array = None


@dataclass(frozen=True, eq=False)
class Positions(Operator):
    """Each token's row of a learned table of positions."""

    weight: Array
    first: int = 0  # the row of position 0
    skipped_id: int | None = None  # where positions are counted by `positions_after`, the padding id
    clamps: bool = False  # whether positions past the end of the table take its last row


@no_type_check
def positions_after(padding_id: int, counted):  # noqa: ANN001, ANN201
    """RoBERTa's positions, which start after the padding id and count only the other tokens.

    `counted` is (batch, length), and 1 at those tokens. It may be an array, a tensor or a value in an ONNX graph. It
    has no annotation, so that TorchScript takes it for a tensor.
    """
    return counted.cumsum(1) * counted + padding_id


@dataclass(frozen=True, eq=False)
class Convolution(Operator):
    """Along the frames of audio."""

    weight: Array  # (outputs, inputs, frames)
    bias: Array
    stride: int
    padding: int
    activation: str | None
    groups: int = 1
    same_length: bool = False  # whether its output is cut to the frames of its input


@dataclass(frozen=True, eq=False)
class Patches(Operator):
    """From an image to a row for each patch, which is its projection plus its position. `leading` comes before them."""

    weight: Array  # (outputs, channels, height, width)
    bias: Array
    positions: Array  # (rows, columns, outputs)
    leading: Array  # (tokens, outputs): such as the class token, with its position added
    image_size: tuple[int, int]
    resizing: str | None = None  # of the positions, for another size of image: "bicubic" or "antialiased bicubic"


@dataclass(frozen=True, eq=False)
class Activation(Operator):
    activation: str


class Neighbours(Operator):
    """Three rows side by side: that of the token before, its own, and that of the token after. Padding gives zeros."""


@dataclass(frozen=True, eq=False)
class PredictingStream(Operator):
    """ProphetNet's second query for each token, whose output gives the logits. It stands where the next token will."""

    embedding: Array  # (width,): it takes the place of a token's, and goes through the operators after `Embedding`


@dataclass(frozen=True, eq=False)
class Norm(Operator):
    """Of its input, or of the sum of its two inputs."""

    weight: Array
    bias: Array | None  # None for a root-mean-square norm
    eps: float


class HeadNorm(Norm):
    """Of each head of a query or a key."""


class InstanceNorm(Norm):
    """Of each channel, over all the frames of one input."""


@dataclass(frozen=True, eq=False)
class LayerScale(Operator):
    """Multiplies each channel by a weight of its own."""

    weight: Array


@dataclass(frozen=True, eq=False)
class Linear(Operator):
    weight: Array  # (outputs, inputs); or `Panels`, where the list is laid out for our kernels
    bias: Array | None
    _: KW_ONLY
    activation: str | None = None
    name: str = ""  # of the module that it was read from
    scales: Array = None  # (outputs,), where `weight` holds int8 levels


@dataclass(frozen=True, eq=False, kw_only=True)
class Quantize(Operator):
    """Rounds the input of the linear layers after it. In int8, each token has a scale of its own."""

    precision: str = "int8"  # or bf16, to which those layers then round their weights too
    # It rounds (x - center) / divisor. The weights and biases of the layers make up for that.
    center: Array = None
    divisor: Array = None
    zero_point: int = 128
    narrow: bool = False  # whether those weights keep to the limits of a CPU without VNNI
    twice: bool = False  # whether what the rounding left over is rounded too, so that only the weights' error remains


@dataclass(frozen=True, eq=False)
class Screen(Operator):
    """A copy in int8 of the output layer after it, which finds the few tokens whose logits are worth computing."""

    weight: Array  # it keeps to the limits of `Quantize.narrow`
    scales: Array
    errors: Array  # (outputs,): the most that each logit can be off by, for an input of length 1


@dataclass(frozen=True, eq=False)
class Rotary(Operator):
    """Turns pairs of values in each head, by angles that follow from the token's position."""

    frequencies: Array = None  # (pairs,): value `i` turns with value `i + pairs`, and any later ones stay
    table: Array = None  # or (positions, 2 × pairs): the sines and cosines by which neighbouring values turn
    limit: int | None = None  # the length past which longrope changes every position's angles
    _: KW_ONLY
    scale: float = 1.0  # of the sines and cosines
    heads: int = 0
    head_width: int = 0

    @property
    def pairs(self) -> int:
        return len(self.frequencies) if self.frequencies is not None else self.table.shape[1] // 2

    @property
    def angles_id(self) -> int:
        """It is equal for the operators that turn by the same angles, which a back end works out once."""
        return id(self.table if self.frequencies is None else self.frequencies)


@dataclass(frozen=True, eq=False)
class RelativeEmbeddings:
    """DeBERTa's disentangled attention: `query · keys[bucket] + key · queries[bucket]` joins a score, before its scale.

    Distance 0 has the middle bucket, and neighbouring distances have the same bucket or neighbouring ones.
    """

    keys: Array  # (heads, buckets, head)
    queries: Array
    buckets: Array  # (2 × reach + 1,), by distance; past `reach` the ends hold


@dataclass(frozen=True, eq=False)
class Attention(Operator):
    """Within each row. A distance is the key's column in the padded row minus the query's, so holes in a mask count."""

    scale: float | None = None  # of the scores; None is head width ** -0.5
    causal: bool = False  # if so, it adds its keys and values to the caller's cache, and sees those that are there
    window: int | None = None  # the farthest distance seen, on either side
    bias: Array = None  # (heads, 2 × reach + 1), added by distance; past `reach` the ends hold
    relative: RelativeEmbeddings | None = None
    fills_cache: bool = False  # though it is not causal
    across: bool = False  # whether its keys and values are the encoder's, from the list's `memory`
    buckets: Array = None  # by how far a key is behind, which of the query's own BUCKET_BIASES it gets
    _: KW_ONLY
    heads: int = 0
    key_heads: int = 0
    head_width: int = 0

    @property
    def by_distance(self) -> bool:
        return self.window is not None or self.bias is not None or self.relative is not None

    @property
    def score_scale(self) -> float:
        return self.scale or self.head_width**-0.5


class Add(Operator):
    """The sum of its two inputs."""


class Multiply(Operator):
    """Its two inputs, value by value."""


@dataclass(frozen=True, eq=False)
class Scale(Operator):
    factor: float


@dataclass(frozen=True, eq=False)
class Pool(Operator):
    """From a text's tokens to one vector, which holds the result of each mode in turn.

    A task head's mode is `first`; `mean`; `last`, which finds the last token that is not `padding_id`; or `patches`,
    the mean of those after the `leading` ones. The other modes and fields are sentence-transformers', as
    `models/pooling.py` computes them.
    """

    modes: tuple[str, ...]
    _: KW_ONLY
    padding_id: int | None = None
    prompt_length: int = 0
    splade_logs: int = 0
    leading: int = 0


class AttentionPool(Operator):
    """From one input's (tokens, heads) scores and its values: each head's sum, weighted by a softmax of its scores."""


@dataclass(frozen=True, eq=False)
class Output(Operator):
    """Ends a task head, in float32."""

    softcap: float | None = None  # the outputs are then softcap × tanh(output / softcap)
    offset: Array = None  # which is added last


class Normalize(Operator):
    """Scales each row to a length of 1."""


@dataclass(frozen=True, eq=False)
class Truncate(Operator):
    """Keeps the first columns, as a Matryoshka embedder's `truncate_dim` does."""

    width: int


@dataclass(frozen=True, eq=False)
class TopK(Operator):
    """Keeps the largest values and zeroes the rest, as a sparse encoder's `max_active_dims` does."""

    k: int


Operators: TypeAlias = tuple[Operator, ...]
Pass: TypeAlias = Callable[[Operators], Iterable[Any]]


@dataclass(frozen=True)
class OperatorList:
    """An encoder or a decoder. It is cut into sections where a caller may start, stop or look at HIDDEN."""

    memory: Operators  # the keys and values of cross-attention, which are computed once for all steps
    embeddings: Operators  # empty where the anatomy table leaves them to the model's own code
    layers: tuple[Operators, ...]  # a shared layer appears as often as it runs
    after_first_layer: Operators  # it reads EMBEDDED too
    final: Operators
    head: Operators = ()

    def __iter__(self) -> Iterator[Operator]:
        """In the order that they run."""
        layers = *self.layers[:1], self.after_first_layer, *self.layers[1:]
        return (op for section in (self.memory, self.embeddings, *layers, self.final, self.head) for op in section)

    def find(self, kind: type[Kind]) -> Kind | None:
        return next((op for op in self if isinstance(op, kind)), None)

    def map_layers(self, change: Pass) -> Self:
        """A shared layer is changed once, and stays shared."""
        changed = {layer: tuple(change(layer)) for layer in dict.fromkeys(self.layers)}
        return replace(self, layers=tuple(changed[layer] for layer in self.layers))

    def map(self, change: Pass) -> Self:
        others: dict[str, Any] = {name: tuple(change(part)) for name, part in vars(self).items() if name != "layers"}
        return replace(self.map_layers(change), **others)

    @property
    def has_front(self) -> bool:
        """Whether its embeddings are a front end, which takes an image or audio and no tokens."""
        return bool(self.embeddings) and isinstance(self.embeddings[0], Convolution | Patches)

    @property
    def attention(self) -> Attention:
        """The first layer's. All layers have heads of the same sizes."""
        return of_kind(Attention, self.layers[0])[0]

    @property
    def weight(self) -> Array:
        """The first of the layers' matrices, which shows their device and dtype."""
        return of_kind(Linear, self.layers[0])[0].weight

    @property
    def width(self) -> int:
        return self.weight.shape[1]

    @property
    def outputs(self) -> int:
        """The width of what the head gives."""
        return len(of_kind(Linear, self.head)[-1].weight)

    @property
    def longest(self) -> int | None:
        """The most tokens that a row may hold, where its positions limit them."""
        if (positions := self.find(Positions)) and not positions.clamps:
            first = positions.first if positions.skipped_id is None else positions.skipped_id + 1
            return len(positions.weight) - first
        return rotary.limit if (rotary := self.find(Rotary)) else None


def of_kind(kind: type[Kind], operators: Iterable[Operator]) -> list[Kind]:
    return [op for op in operators if isinstance(op, kind)]
