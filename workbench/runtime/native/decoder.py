"""A decoder's steps on our kernels: from the tokens that each row is fed to their last hidden states."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, chain, pairwise

import numpy as np

from .. import ops
from ..errors import BadArgument, Unsupported
from ..kernels import attention, cached_attention
from ..kernels.cached_attention import CACHE_FIELDS, MOST_QUERIES, SLOT, Place
from ..kernels.program import Program
from ..kernels.steps import POSITION, TOKEN, Step
from ..kernels.target import Target
from ..kernels.threads import Threads
from ..ops import Attention, Linear, Operator, OperatorList, Quantize, of_kind
from ..ops.backend import Backend
from ..ops.panels import padded
from .cache import Cache
from .translation import (
    BUCKET_BIASES,
    CONTEXT,
    HIDDEN,
    KERNELS,
    KEYS,
    MEMORY,
    QKV,
    SLOT_LISTS,
    Translator,
    word_embeddings,
)

DECODER = Backend(
    KERNELS.name,
    {*KERNELS.kinds, ops.PredictingStream, ops.Scale, ops.Screen, ops.Output},
    f"{KERNELS.options} across buckets softcap offset",
    KERNELS.activations,
)


def unsupported_reason(stack: OperatorList) -> str | None:
    """Why our kernels cannot run the steps of a decoder's list or outline, if they cannot."""
    sizes = stack.attention
    if missing := DECODER.lacks(stack):
        return f"they lack {missing}"
    if not (sizes.causal and of_kind(Linear, stack.head)):
        return "they take only a causal decoder with its output layer"
    if sizes.head_width > attention.WIDEST_HEAD or sizes.heads > MOST_QUERIES * max(sizes.key_heads, 1):
        return f"they take heads up to {attention.WIDEST_HEAD} wide, {MOST_QUERIES} to a key head"
    return None


class NativeDecoder:
    """It runs a list that `layout.packed_decoder` has made. Threads may share it, each with caches of its own.

    Where the list has int8 layers, the cache is in float16. A step waits on the weights, so it has the time to round
    each token twice. A prompt rounds as the list says.
    """

    def __init__(self, stack: OperatorList, target: Target, threads: Threads) -> None:
        if reason := unsupported_reason(stack):
            raise Unsupported(f"Our kernels cannot run this decoder, as {reason}.")
        self.stack, self.vocabulary, self.longest = stack, stack.outputs, stack.longest
        self.words, self.stream = of_kind(ops.Embedding, stack)[0], stack.find(ops.PredictingStream)
        self._skipped_id = positions.skipped_id if (positions := stack.find(ops.Positions)) else None
        self._translator = translator = Translator(stack, target)
        self.precision, self._is_half = translator.precision, translator.precision == "int8"
        self.cache_dtype = np.dtype(np.float16 if self._is_half else np.float32)

        memory = list(translator.steps(stack.memory, self._remember))
        first = list(translator.steps(op for op in stack.embeddings if op is not self.stream))
        last = list(translator.steps(stack.final))
        # A prompt attends within its own tokens, as an encoder does. All else attends through the cache.
        prompt = [step for layer in stack.layers for step in translator.steps(layer, self._attend_within)]
        body = [step for layer in stack.layers for step in translator.steps(map(_twice, layer), self._attend)]
        sections = [memory, [*first, *prompt, *last], [*first, *body, *last]]
        self._memory, self._prompt, self._body = (
            range(*ends) for ends in pairwise(accumulate(map(len, sections), initial=0))
        )
        widths = translator.widths | dict.fromkeys((KEYS, MEMORY, SLOT_LISTS), 0)
        self._program = Program(target, threads, list(chain(*sections)), widths, translator.scratch)

    def __str__(self) -> str:
        return str(self._translator)

    def start(self, inputs: int | Sequence[np.ndarray]) -> Cache:
        """An empty cache for a number of rows, or with a row for each (tokens, width) output of the encoder."""
        sizes, rows = self.stack.attention, inputs if isinstance(inputs, int) else len(inputs)
        heads, width = 2 * len(self.stack.layers) * sizes.key_heads, self._translator.heads.padded_width
        cache = Cache(rows, heads, width, self.cache_dtype)
        if isinstance(inputs, int) == bool(self._memory):
            raise BadArgument(f"This decoder takes {'an' if self._memory else 'no'} encoder's output.")
        if isinstance(inputs, int):
            return cache
        counts = [len(each) for each in inputs]
        if not all(counts):
            raise BadArgument("An input gives the encoder no token.")
        cache.spans = list(zip(accumulate(counts, initial=0), counts, strict=False))
        cache.memory = cache.allocate(sum(counts) + cached_attention.SPARE_SLOTS)
        table = np.zeros((CACHE_FIELDS.stop, sum(counts)), np.int32)
        table[SLOT] = np.arange(sum(counts))
        with self._program.workspace(sum(counts)) as space:
            space.fill(HIDDEN, np.concatenate(inputs))
            space.point(MEMORY, cache.memory)
            self._program.run(space, self._memory, attention.segments(counts, None), table)
        return cache

    def step(
        self, cache: Cache, tokens: Sequence[Sequence[int]], every: bool = False, embedded: np.ndarray | None = None
    ) -> np.ndarray:
        """Feed each row of the cache its next tokens: one, or a prompt of any length, with no padding.

        Gives the output layer's input for each row's last token, or with `every`, for each token that was fed.
        `embedded` stands in for the tokens' word embeddings.
        """
        lengths = [len(row) for row in tokens]
        if len(lengths) != len(cache) or not all(lengths):
            raise BadArgument(f"Each of the cache's {len(cache)} rows must be fed at least one token.")
        if self.stream and max(lengths) > 1:
            raise Unsupported("A decoder with a predicting stream takes one token at a time.")
        is_prompt = not (cache.used or self.stream)
        table = self._enter(cache, [[row[0]] * 2 for row in tokens] if self.stream else tokens)
        words = word_embeddings(self.words, table[TOKEN]) if embedded is None else embedded
        if self.stream:  # it stands where the next token will, and no later token sees it
            words[1::2], lengths, every = self.stream.embedding, [2] * len(lengths), False
            cache.drop_last(1)
        segments = attention.segments(lengths if is_prompt else _sharing(cache, lengths), None)
        with self._program.workspace(len(words)) as space:
            space.fill(HIDDEN, words)
            for buffer, array in ((KEYS, cache.keys), (MEMORY, cache.memory), (SLOT_LISTS, cache.slots)):
                space.point(buffer, array)
            self._translator.write_angles(space, table[POSITION])
            self._program.run(space, self._prompt if is_prompt else self._body, segments, table)
            hidden = space.rows[HIDDEN][: len(words), : words.shape[1]]
            return hidden.copy() if every or len(words) == len(lengths) else hidden[np.cumsum(lengths) - 1]

    def keys_and_values(self, cache: Cache, row: int, layer: int, across: bool = False) -> list[np.ndarray]:
        """As the model's own code has them: each is (key heads, tokens, head width), in float32."""
        heads, (first, count) = self._translator.heads, cache.spans[row]
        slots = np.arange(first, first + count) if across else cache.slots[row, : cache.lengths[row]]
        keys, values = self._in_layer(cache.memory if across else cache.keys, layer)[:, :, slots].astype(np.float32)
        return [keys[..., heads.order.argsort()], values[..., : heads.width]]

    def remember(self, cache: Cache, rows: Sequence[np.ndarray]) -> None:
        """Add what the model's own code has cached: for each row, (layers, 2, key heads, tokens, head width)."""
        heads, slots = self._translator.heads, self._enter(cache, [[0] * row.shape[3] for row in rows])[SLOT]
        for layer, (keys, values) in enumerate(np.concatenate(rows, axis=3)):
            both = np.stack([keys[..., heads.order], values])
            self._in_layer(cache.keys, layer)[:, :, slots] = padded(both, attention.HEAD_STEP)

    def _in_layer(self, keys: np.ndarray, layer: int) -> np.ndarray:
        return keys.reshape(len(self.stack.layers), 2, -1, *keys.shape[1:])[layer]

    def _enter(self, cache: Cache, tokens: Sequence[Sequence[int]]) -> np.ndarray:
        """Give each new token a slot at the end of its row. Gives the tokens' table.

        It is made in plain Python, since a step has few tokens, and NumPy's code is no longer in the cache after one.
        """
        stops, words = [before + len(row) for before, row in zip(cache.lengths, tokens, strict=True)], self.words.tokens
        if (longest := max(stops)) > (self.longest or longest):
            raise BadArgument(f"A sequence of {longest} tokens passes the model's limit of {self.longest} positions.")
        if min(map(min, tokens)) < 0 or max(map(max, tokens)) >= len(words):
            raise BadArgument(f"A token id is outside this model's range of 0 to {len(words) - 1}.")
        cache.make_room(sum(map(len, tokens)), longest)
        entries, slots, skipped = list[tuple[int, ...]](), cache.slots, self._skipped_id
        for row, (ids, before, span) in enumerate(zip(tokens, cache.lengths, cache.spans, strict=True)):
            counted = before  # transformers counts the skipped id too, once that is in the cache
            for column, token in enumerate(ids, before):
                counted += token != skipped
                position = column if skipped is None else skipped + counted * (token != skipped)
                slots[row, column] = slot = cache.used + len(entries)
                entries.append((column, position, token, 0, slot, row * slots.shape[1], *span))
        cache.lengths, cache.used = stops, cache.used + len(entries)
        return np.array(list(zip(*entries, strict=True)), np.int32)

    def _remember(self, op: Linear) -> Iterator[Step]:
        """After the linear layer that gives one layer's keys or values for the encoder's tokens."""
        layer, are_values = divmod(of_kind(Linear, self.stack.memory).index(op), 2)
        yield cached_attention.append(QKV, 0, self.stack.attention, Place(MEMORY, layer, self._is_half), are_values > 0)

    def _attend(self, op: Attention) -> Iterator[Step]:
        heads, layer = self._translator.heads, [op in layer for layer in self.stack.layers].index(True)
        place = Place(MEMORY if op.across else KEYS, layer, self._is_half)
        for part in () if op.across else (1, 2):
            yield cached_attention.append(QKV, heads.padded_width * sum(heads.counts[:part]), op, place, part == 2)
        yield cached_attention.attend(self._translator.arena, (QKV, CONTEXT, SLOT_LISTS, BUCKET_BIASES), op, place)

    def _attend_within(self, op: Attention) -> Iterator[Step]:
        *appending, through_cache = self._attend(op)
        yield from (*appending, through_cache if op.across or self.stream else self._translator.attention(op))


def _twice(op: Operator) -> Operator:
    return replace(op, twice=True) if isinstance(op, Quantize) and op.precision == "int8" else op


def _sharing(cache: Cache, lengths: list[int]) -> list[int]:
    """The numbers of tokens in runs of rows that attend to the same input, and so read its keys once."""
    if not cache.memory.size:
        return lengths
    runs = [lengths[0]]
    for (before, own), length in zip(pairwise(cache.spans), lengths[1:], strict=True):
        runs += [runs.pop() + length if own == before else length]
    return runs
