"""Our kernels' steps inside one of transformers' own loops, which takes them for a model with a cache."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache, EncoderDecoderCache
from transformers.utils import ModelOutput

from workbench.runtime.native.generator import NativeGenerator, NativeSteps


class StepCache(Cache):
    """It takes the place of the loop's own cache, under that one's `name`.

    `real` is the prompts' (inputs, length) mask, with the tokens that the loop's cache holds already. The loop has
    `copies` of each input in a row, and their prompt is computed once. `every` is for a loop that checks drafts.
    """

    def __init__(
        self, generator: NativeGenerator, steps: NativeSteps, name: str, real: np.ndarray, copies: int, every: bool
    ) -> None:
        super().__init__(layers=[])
        self._decoder, self._steps, self._name = generator.decoder, steps, name
        self._real, self._copies, self._every = real, copies, every
        self._length = self._first_new = 0  # in columns, padding included

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._length

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self._steps.select(beam_idx.tolist())

    def crop(self, tokens: int) -> None:
        """A number under 1 counts those to remove, and in older versions of transformers any other those to keep."""
        removed = -int(tokens) if tokens <= 0 else max(0, self._length - int(tokens))
        self._steps.cache.drop_last(removed)
        self._length -= removed

    def forward(self, call: dict[str, Any]) -> ModelOutput:
        """What the model's `forward` would give for these arguments."""
        embeds = None if self._decoder.stack.memory else call.get("inputs_embeds")
        ids: Any = call.get("decoder_input_ids", call.get("input_ids"))
        ids = torch.zeros(embeds.shape[:2], dtype=torch.long) if embeds is not None else ids
        rows, count = slice(None, None, self._copies), ids.shape[1]
        wanted = (call.get("logits_to_keep") or count) if self._every else 1
        for columns in (slice(count - wanted), slice(count - wanted, count)) if 1 < wanted < count else [slice(count)]:
            part = ids[rows, columns].numpy(force=True)
            real = self._columns(len(part), self._length, self._length + part.shape[1])
            words = None if embeds is None else embeds[rows, columns].numpy(force=True)[real]
            every = wanted > 1 and columns.stop == count
            self._steps.feed([row[kept] for row, kept in zip(part, real, strict=True)], every, words)
            self._length += part.shape[1]
        logits = torch.from_numpy(self._steps.logits().values).unflatten(0, (-1, wanted))
        if self._copies > 1:
            self._steps.select(np.arange(len(logits)).repeat(self._copies).tolist())
            logits, self._real = logits.repeat_interleave(self._copies, 0), self._real.repeat(self._copies, 0)
            self._copies = 1
        return ModelOutput(logits=logits, **{self._name: self})

    def take(self, cache: Any) -> None:
        """Start from what the loop's own cache holds. A sliding layer has dropped the tokens that it no longer sees."""
        own = getattr(cache, "self_attention_cache", cache)
        if not (length := int(own.get_seq_length())):
            return
        layers = [torch.stack([layer.keys, layer.values])[:, :: self._copies, :, :length] for layer in own.layers]
        whole = torch.stack([F.pad(layer, (0, 0, length - layer.shape[3], 0)) for layer in layers]).numpy(force=True)
        real = self._columns(whole.shape[2], 0, length)
        self._decoder.remember(self._steps.cache, [whole[:, :, row][..., kept, :] for row, kept in enumerate(real)])
        self._length = self._first_new = length

    def give(self, cache: Any) -> None:
        """Add the new tokens to the loop's own cache, as if the model had run on it."""
        rows, own = range(len(self._steps.cache)), getattr(cache, "self_attention_cache", cache)
        real = self._columns(len(rows), 0, self._length)
        for layer in range(len(self._decoder.stack.layers)):
            found = [self._decoder.keys_and_values(self._steps.cache, row, layer) for row in rows]
            own.update(*(part[:, :, self._first_new :] for part in _spread(found, real)), layer)

    def give_memory(self, cache: EncoderDecoderCache, real: np.ndarray) -> None:
        """The same for the keys and values of cross-attention. `real` is the encoder's mask, for each row."""
        for layer in (layer for layer in range(len(self._decoder.stack.layers)) if not cache.is_updated.get(layer)):
            found = [self._decoder.keys_and_values(self._steps.cache, row, layer, True) for row in range(len(real))]
            cache.cross_attention_cache.update(*_spread(found, real), layer)
            cache.is_updated[layer] = True

    def _columns(self, rows: int, start: int, stop: int) -> np.ndarray:
        """Which of them hold a token. All do, after the prompt."""
        real, prompt = np.ones((rows, stop - start), bool), self._real[:, start:stop]
        real[:, : prompt.shape[1]] = prompt
        return real


def _spread(rows: list[list[np.ndarray]], real: np.ndarray) -> tuple[Tensor, ...]:
    """From each row's keys and values to both as (rows, key heads, columns, head width), with zeros as padding."""
    heads, _, width = rows[0][0].shape
    spread = np.zeros((len(rows), 2, heads, real.shape[1], width), np.float32)
    for place, both, kept in zip(spread, rows, real, strict=True):
        place[:, :, kept] = both
    return torch.from_numpy(spread).unbind(1)
