"""From a model and its anatomy row to its operator list. `_Lowering.layer` is every model's forward pass."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import pairwise
from operator import attrgetter, itemgetter, methodcaller
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from workbench.models.anatomy import ANATOMY, AttentionPaths, StackPaths, fronts, positions, text_config
from workbench.models.anatomy.parts import BLANK, Reader, layer_modules, pooler_of, root_of, stacks_in, tensor_of
from workbench.runtime import ops
from workbench.runtime.ops import CHANGE, CONTEXT, HIDDEN, INNER, KEY, NORMED, QUERY, UP, VALUE, Operator, OperatorList
from workbench.tasks import Task, task_of

_Block = Callable[[str], Iterator[Operator]]  # from the buffer that it reads, to operators that end by writing CHANGE


def encoder_of(model: PreTrainedModel) -> OperatorList:
    """Or a decoder that is used as one."""
    return _with_head(model, stacks_in(model)[0])


def decoder_of(model: PreTrainedModel) -> OperatorList:
    return _with_head(model, ANATOMY[model.config.model_type].decoder)


def stack_of(root: nn.Module, paths: StackPaths, config: PreTrainedConfig) -> OperatorList:
    """With no head, and with its linear layers named from `root`. Its weights are views, so it takes no memory."""
    return _Lowering(Reader(root, _names(root)), paths, config).stack()


def outline(config: PreTrainedConfig, paths: StackPaths, task: Task | None = None) -> OperatorList:
    """From the config alone: what a back end would be given, with no weights, and one layer of each type."""
    stack = _Lowering(blank := Reader(None, {}), paths, text_config(config)).stack()
    return replace(stack, head=tuple(_head(blank, paths, config, task, stack))) if task else stack


def relative_embeddings_of(model: PreTrainedModel) -> Tensor | None:
    """The table that DeBERTa's layers pass through their linear layers, beside the tokens."""
    anatomy = ANATOMY.get(model.config.model_type)
    path = anatomy.stacks[0].given(model.config).relative_embeddings if anatomy else None
    return Reader(model.base_model, {}).find(path, methodcaller("get_rel_embedding"))


class _Lowering:
    def __init__(self, read: Reader, paths: StackPaths, config: PreTrainedConfig) -> None:
        self._read, self._paths, self._config = read, (paths := paths.given(config)), config
        self._heads, self._wide, self._memory = getattr(config, paths.heads), paths.wide_residual, list[Operator]()
        # What all layers share.
        self._bias = read.find(paths.relative_bias, positions.distance_bias)
        self._buckets = read.find(paths.distance_projection and ".", positions.projection_buckets)
        self._relative_table = read.find(paths.relative_embeddings, methodcaller("get_rel_embedding"))
        self._relative_buckets = read.find(paths.relative_embeddings, positions.embedding_buckets)
        self._rotary_table = read.table(paths.rotary_table)
        self._layer_types = getattr(config, "layer_types", None)

    def stack(self) -> OperatorList:
        read, paths = self._read, self._paths
        layers: list[ops.Operators] = []
        if read.root is None:
            by_type = {layer_type: number for number, layer_type in enumerate(self._layer_types or [None])}
            layers += [tuple(self.layer(read.in_layer(None, number))) for number in by_type.values()]
        else:
            for number, module in enumerate(modules := layer_modules(read.root, paths, self._config)):
                first = modules.index(module)  # a shared layer is read once
                layers.append(layers[first] if first < number else tuple(self.layer(read.in_layer(module, number))))
        embeddings, final = tuple(filter(None, self._embeddings())), self._norm(read, paths.final_norm)
        side = tuple(self._side_convolution()) if paths.side_convolution else ()
        return OperatorList(tuple(self._memory), embeddings, tuple(layers), side, (final,) if final else ())

    def layer(self, read: Reader) -> Iterator[Operator]:
        """Each block reads the hidden states and adds to them, with its norm before it or after the sum."""
        paths, own, across = self._paths, self._paths.attention, self._paths.cross_attention
        blocks: list[tuple[_Block, str, str | None, str | None]] = []
        blocks.append((partial(self._attention, read), own.norm, own.output_norm, own.output_scale))
        if across:
            blocks.append((partial(self._cross_attention, read, across), across.norm, across.output_norm, None))
        blocks.append((partial(self._feed_forward, read), paths.norm, paths.down_norm, paths.down_scale))

        for block, norm_path, output_norm_path, scale_path in blocks:
            norm, output_norm = self._norm(read, norm_path), self._norm(read, output_norm_path)
            if norm and paths.norm_first:
                yield norm.on(HIDDEN, to=NORMED)
            yield from block(NORMED if norm and paths.norm_first else HIDDEN)
            if output_norm:
                yield replace(output_norm, wide=self._wide).on(CHANGE)
            if scale_path:
                yield ops.LayerScale(read.parameter(scale_path)).on(CHANGE)
            yield ops.Add(wide=self._wide).on(HIDDEN, CHANGE)
            if norm and not paths.norm_first:
                yield norm

    def _attention(self, read: Reader, source: str) -> Iterator[Operator]:
        paths, own = self._paths, self._paths.attention
        query, key, value, output = map(read.linear, (own.query, own.key, own.value, own.output))
        if own.query == own.key:
            width, total = output.weight.shape[1], len(query.weight)
            query, key, value = _split(query, width, (width + total) // 2)
        yield from (query.on(source, to=QUERY), key.on(source, to=KEY), value.on(source, to=VALUE))
        if by_bucket := read.linear(paths.distance_projection):
            yield by_bucket.on(source, to=ops.BUCKET_BIASES)

        layer_type = self._layer_types[read.number] if self._layer_types else "sliding_attention"
        attention, rotary = self._sized(query, key), self._rotary(read, layer_type)
        turned = [(QUERY, own.query_norm), (KEY, own.key_norm), (VALUE, None)]
        for buffer, norm_path in turned[: 3 if getattr(self._config, "rotary_value", False) else 2]:
            if norm := self._norm(read, norm_path):
                yield ops.HeadNorm(norm.weight, norm.bias, norm.eps).on(buffer)
            if rotary:
                heads = attention.heads if buffer == QUERY else attention.key_heads
                yield replace(rotary, heads=heads, head_width=attention.head_width).on(buffer)

        yield replace(
            attention,
            causal=paths.causal,
            fills_cache=paths.fills_cache,
            window=paths.window if layer_type == "sliding_attention" else None,
            bias=self._bias,
            relative=self._relative(read, query, key),
            buckets=self._buckets,
        ).on(QUERY, KEY, VALUE, *[ops.BUCKET_BIASES] * bool(by_bucket), to=CONTEXT)
        yield output.on(CONTEXT, to=CHANGE)

    def _cross_attention(self, read: Reader, paths: AttentionPaths, source: str) -> Iterator[Operator]:
        query, key, value, output = map(read.linear, (paths.query, paths.key, paths.value, paths.output))
        keys, values = f"{ops.MEMORY}_key_{read.number}", f"{ops.MEMORY}_value_{read.number}"
        self._memory += [key.on(ops.ENCODED, to=keys), value.on(ops.ENCODED, to=values)]
        yield query.on(source, to=QUERY)
        yield replace(self._sized(query, key), across=True).on(QUERY, keys, values, to=CONTEXT)
        yield output.on(CONTEXT, to=CHANGE)

    def _feed_forward(self, read: Reader, source: str) -> Iterator[Operator]:
        paths = self._paths
        gate, up, down = map(read.linear, (paths.gate, paths.up, paths.down))
        if gate and gate.name == up.name:
            gate, up = _split(up, len(up.weight) // 2)
        yield _activated(gate or up, paths.activation_in(self._config)).on(source, to=INNER)
        if gate:
            yield up.on(source, to=UP)
            yield ops.Multiply(wide=self._wide).on(INNER, UP)
        yield replace(down, wide=self._wide).on(INNER, to=CHANGE)

    def _embeddings(self) -> Iterator[Operator | None]:
        read, paths = self._read, self._paths
        for path in paths.convolutions:
            yield fronts.convolution(read, path, "gelu")
        if paths.patches:
            yield fronts.patches(read, paths.patches, self._config)
        if paths.waveform:
            yield from fronts.from_waveform(read, paths.waveform, self._config)
        if (tokens := read.table(paths.token_embeddings)) is not None:
            factor = read.find(paths.token_embeddings, _embedding_factor, 1.0) if paths.scale_embedding else None
            others = map(read.table, (paths.token_types, paths.languages))
            yield ops.Embedding(tokens, factor, *others).on(ops.TOKENS, ops.TYPES, to=HIDDEN)
        table = read.find(paths.positions, attrgetter("weights")) if paths.sinusoidal else read.table(paths.positions)
        if table is not None:
            skipped_id = self._config.pad_token_id if paths.positions_skip_padding else None
            rows = ops.Positions(table, paths.first_position, skipped_id, paths.clamps_positions)
            yield from (rows.on(ops.POSITIONS, to=CHANGE), ops.Add().on(HIDDEN, CHANGE))
        yield read.linear(paths.embedding_projection)
        yield self._norm(read, paths.embedding_norm)
        if (streams := read.table(paths.stream_embeddings)) is not None:
            yield ops.PredictingStream(streams[-1])  # the model has more streams, but only training reads those

    def _side_convolution(self) -> Iterator[Operator]:
        """A convolution three tokens wide is a linear layer on their rows side by side."""

        def as_linear(module: Any) -> ops.Linear:
            weight = tensor_of(module.conv, "weight").transpose(1, 2).flatten(1)
            return _activated(ops.Linear(weight, module.conv.bias), module.conv_act)

        path = self._paths.side_convolution
        yield ops.Neighbours().on(ops.EMBEDDED, to=INNER)
        yield self._read.find(path, as_linear, ops.Linear(BLANK, None)).on(INNER, to=CHANGE)
        yield ops.Add().on(HIDDEN, CHANGE)
        yield self._read.norm(f"{path}.LayerNorm")

    def _norm(self, read: Reader, path: str | None) -> ops.Norm | None:
        return read.norm(path, self._paths.norm_adds_one)

    def _sized(self, query: ops.Linear, key: ops.Linear) -> ops.Attention:
        heads, width = self._heads, len(query.weight)
        key_heads = heads * len(key.weight) // width
        return ops.Attention(self._paths.score_scale, heads=heads, key_heads=key_heads, head_width=width // heads)

    def _rotary(self, read: Reader, layer_type: str) -> ops.Rotary | None:
        paths = self._paths
        if paths.rotary_if and read.layer and not attrgetter(paths.rotary_if)(read.layer):
            return None
        if self._rotary_table is not None:
            return ops.Rotary(table=self._rotary_table)
        rotary = self._read.find(paths.rotary, partial(positions.rotary_of, layer_type=layer_type), ops.Rotary(BLANK))
        return rotary and replace(rotary, limit=paths.rotary_limit)

    def _relative(self, read: Reader, query: ops.Linear, key: ops.Linear) -> ops.RelativeEmbeddings | None:
        """Each distance's key and query come from the tokens' own projections, or from a pair beside those."""
        block, table = self._paths.attention.query.rpartition(".")[0], self._relative_table
        if table is None or table is BLANK:
            return None if table is None else ops.RelativeEmbeddings(BLANK, BLANK, BLANK)

        def project(term: str, shared: ops.Linear, own: str) -> Tensor:
            linear = read.linear(f"{block}.{own}|") or shared
            rows = F.linear(table, linear.weight, linear.bias).detach() * (term in self._config.pos_att_type)
            return rows.unflatten(1, (self._heads, -1)).transpose(0, 1).contiguous()

        keys, queries = project("c2p", key, "pos_key_proj"), project("p2c", query, "pos_query_proj")
        return ops.RelativeEmbeddings(keys, queries, self._relative_buckets)


def _with_head(model: PreTrainedModel, paths: StackPaths | None) -> OperatorList:
    """With the task head, or a base model's pooler, if it follows this stack and the table lists it."""
    assert paths
    (root, config), names, task = root_of(model, paths), _names(model), task_of(model)
    stack = _Lowering(Reader(root, names), paths, config).stack()
    if not task.has_head and not pooler_of(root, paths):
        return stack
    return replace(stack, head=tuple(_head(Reader(model, names), paths, model.config, task, stack)))


def _head(
    read: Reader, stack: StackPaths, config: PreTrainedConfig, task: Task, body: OperatorList
) -> Iterator[Operator]:
    anatomy = ANATOMY[config.model_type]
    is_last = stack is (anatomy.decoder or anatomy.second_encoder or anatomy.encoder)
    if not is_last or not (paths := anatomy.head(task.name, config)):
        return
    if paths.pooling == "attention":
        yield from fronts.attention_pooling(read, paths.steps[0], stack.activation_in(config))
        return
    if paths.pooling and paths.pooling != "late":
        leading = len(patches.leading) if (patches := body.find(ops.Patches)) else 0
        yield ops.Pool(tuple(paths.pooling.split()), padding_id=getattr(config, "pad_token_id", None), leading=leading)
    if paths.scaled:
        yield ops.Scale(body.width**-0.5)
    steps: list[Any] = []
    for step in paths.steps:
        if step.endswith("()"):
            steps[-1] = _activated(steps[-1], stack.activation_in(config) if step == "own()" else step[:-2])
        else:
            steps.append(read.norm_or_linear(step))
    yield from steps
    yield ops.Output(paths.softcap, read.find(paths.bias and ".", methodcaller("get_buffer", paths.bias)))
    if paths.pooling == "late":
        yield ops.Pool(("mean",), wide=True)


def _names(root: nn.Module) -> dict[nn.Module, str]:
    return {module: name for name, module in root.named_modules()}


def _activated(linear: ops.Linear, activation: str) -> ops.Linear:
    return replace(linear, activation=ops.SAME_ACTIVATIONS.get(activation, activation))


def _split(linear: ops.Linear, *cuts: int) -> list[ops.Linear]:
    """The layers that one module holds in turn."""
    return [linear.with_arrays(itemgetter(slice(*ends))) for ends in pairwise((0, *cuts, None))]


def _embedding_factor(module: Any) -> float:
    return float(getattr(module, "embed_scale", module.embedding_dim**0.5))
