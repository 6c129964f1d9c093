"""A whole generator on our kernels: its encoder if it has one, its decoder, and the steps that a search takes."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from .. import ops
from ..kernels import compiling
from ..kernels.target import Target
from ..kernels.threads import Threads
from ..ops import OperatorList, storage
from ..search import Logits
from . import NativeModel, own_threads
from .cache import Cache
from .decoder import NativeDecoder
from .output_layer import OutputLayer

ENCODER = "encoder"  # the folder of its list, inside that of the decoder's


class NativeGenerator:
    """Threads may share it, and a forked worker may go on using it."""

    def __init__(self, decoder: OperatorList, encoder: OperatorList | None, target: Target, threads: Threads) -> None:
        """Both lists are packed. An encoder with no table of words has the decoder's."""
        self.lists, self.threads = (decoder, encoder), threads
        self.decoder = NativeDecoder(decoder, target, threads)
        self.output_layer = OutputLayer(decoder.head, target, threads)
        if encoder and (words := encoder.find(ops.Embedding)) and words.tokens is None:
            shared = replace(words, tokens=self.decoder.words.tokens)
            encoder = replace(encoder, embeddings=(shared, *encoder.embeddings[1:]))
        self._encoder = encoder and NativeModel(encoder, target, threads)

    @classmethod
    def load(cls, folder: Path, threads: int | None = None, cache: Path | None = None) -> "NativeGenerator":
        """The weights are mapped from `folder`. Compiled kernels are kept in `cache`, where that can be written to."""
        with compiling.keeping_in(cache):
            return cls(*load_lists(folder), *own_threads(threads))

    def save(self, folder: Path) -> None:
        decoder, encoder = self.lists
        storage.save(decoder, folder)
        if encoder:
            (folder / ENCODER).mkdir()
            storage.save(encoder, folder / ENCODER)

    def encode(self, inputs: Sequence[Any]) -> list[np.ndarray]:
        """The encoder's (tokens, width) output for each row of token ids, or for each window's features."""
        assert self._encoder
        return self._encoder.on_arrays(inputs) if np.ndim(inputs[0]) > 1 else self._encoder(inputs)

    def start(self, inputs: int | Sequence[np.ndarray]) -> "NativeSteps":
        """For a number of rows, or with a row for each of the encoder's outputs."""
        return NativeSteps(self, self.decoder.start(inputs))


class NativeSteps:
    """The `Steps` of one search."""

    hidden: np.ndarray  # what the output layer takes

    def __init__(self, generator: NativeGenerator, cache: Cache) -> None:
        self._generator, self.cache = generator, cache

    def anew(self) -> "NativeSteps":
        """For another search on the same outputs of the encoder."""
        return NativeSteps(self._generator, self.cache.emptied())

    def feed(self, tokens: Sequence[Sequence[int]], every: bool = False, embedded: np.ndarray | None = None) -> None:
        self.hidden = self._generator.decoder.step(self.cache, tokens, every, embedded)

    def logits(self) -> Logits:
        """In a lossy decoder, those of the unlikely tokens are estimates."""
        layer = self._generator.output_layer
        return layer.exact(self.hidden) if self._generator.decoder.precision == "fp32" else self.likeliest(None)

    def likeliest(self, exact_from: int | None) -> Logits:
        return self._generator.output_layer.screened(self.hidden, exact_from)

    def select(self, rows: Sequence[int]) -> None:
        self.cache.select(rows)


def load_lists(folder: Path) -> tuple[OperatorList, OperatorList | None]:
    """The decoder's, and the encoder's."""
    decoder = storage.load(folder)
    return decoder, storage.load(folder / ENCODER) if decoder.memory else None
