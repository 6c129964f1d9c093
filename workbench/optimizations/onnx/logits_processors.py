"""The rules that `generate()` applies to each step's scores, in its order, as ONNX nodes."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.optimizations.onnx.graph import Graph, Size, Value
from workbench.runtime.search.processors import as_list

BANNED = -math.inf


def ban_vector(tokens: Sequence[int], vocabulary: int) -> np.ndarray:
    """(vocabulary,) to add to scores. Ids past the vocabulary are ignored, as `generate()` ignores them."""
    return np.where(np.isin(np.arange(vocabulary), tokens), BANNED, 0.0)


def right_aligned(sequences: Sequence[Sequence[int]]) -> np.ndarray:
    """Banned sequences as the graph takes them: int32 (sequences, longest), filled on the left with -1."""
    longest = max([2, *map(len, sequences)])
    return np.array([[-1] * (longest - len(ids)) + list(ids) for ids in sequences], np.int32).reshape(-1, longest)


@dataclass(frozen=True)
class LogitsProcessors:
    g: Graph
    settings: Mapping[str, Any]  # those that are baked in
    vocabulary: int
    max_length: Size
    # These have shape (1,).
    prompt_length: Value
    min_length: Value
    repetition_penalty: Value
    greedy: Value
    # What the caller bans.
    mask: Value | None  # (vocabulary,), to add
    sequences: Value | None  # int64, as `right_aligned` gives them
    forced_first: Value | None  # (1,): the token after the decoder's start token, or -1 for any

    def apply(self, logits: Value, history: Value, first_mask: Value | None, padding: Value | None) -> Value:
        """Scores from logits, both (batch, beams, vocabulary). `history` is (batch, beams, length), prompt first."""
        g, settings, length = self.g, self.settings, history.size(2)
        ends = as_list(settings.get("eos_token_id"))
        seen = history
        # transformers 5.17 counts a prompt's padding as a repeat, and 5.27 does not. We follow the later one.
        if padding:  # a prompt's leading padding is no repeat, so its first real token stands in
            seen = g.GatherElements(history, g.Max(g.count_to(length), padding).expand(g.Shape(history)), axis=2)
        scores = self._penalize_repeats(logits, g.LogSoftmax(logits), seen)
        if size := settings.get("no_repeat_ngram_size"):
            scores = self._ban_repeated_ngrams(scores, history, size)
        bad_words = [ids for ids in settings.get("bad_words_ids", ()) if not (len(ids) == 1 and ids[0] in ends)]
        if longer := [ids for ids in bad_words if len(ids) > 1]:
            scores = self._ban_sequences(scores, history, g.constant(right_aligned(longer).astype(np.int64)))
        if self.sequences:
            scores = self._ban_sequences(scores, history, self.sequences)

        too_short = g.Where(length.on_device() < self.min_length, BANNED, 0.0)
        scores = self._ban(scores, g.constant(ends), too_short) if ends else scores
        if single := [ids[0] for ids in bad_words if len(ids) == 1]:
            scores += ban_vector(single, self.vocabulary)
        if first := self.forced_first:
            scores = self._force(
                scores, length.equals(1), lambda: g.Where(first < 0, scores, self._only(first.unsqueeze(1)))
            )
        if last := as_list(settings.get("forced_eos_token_id")):
            is_due = length.equals(self.max_length.for_shapes() - 1)
            scores = self._force(scores, is_due, lambda: self._only(g.constant([[token] for token in last])))

        if at_start := [token for token in settings.get("begin_suppress_tokens", ()) if token < self.vocabulary]:
            start = g.Max(self.prompt_length, g.Where(first < 0, 0, 2)) if first else self.prompt_length
            scores = self._ban(scores, g.constant(at_start), g.Where(length.on_device().equals(start), BANNED, 0.0))
        suppressed = settings.get("suppress_tokens")
        always = g.constant(ban_vector(suppressed, self.vocabulary)) if suppressed else None
        bans = [ban for ban in (always, self.mask, first_mask) if ban]
        return scores + sum(bans[1:], bans[0]) if bans else scores

    def _force(self, scores: Value, is_due: Value, forced: Callable[[], Value]) -> Value:
        return self.g.branch(is_due, lambda: [forced().expand(self.g.Shape(scores))], lambda: [scores])[0]

    def _only(self, tokens: Value) -> Value:
        """(1, vocabulary) scores that allow only some (count, 1) tokens."""
        return self.g.Where(self.g.count_to(self.g.sizes(self.vocabulary)).equals(tokens).any(0), 0.0, BANNED)

    def _penalize_repeats(self, logits: Value, scores: Value, history: Value) -> Value:
        g = self.g
        before = g.GatherElements(scores, history, axis=2)
        # Beam search penalizes log-probabilities, and greedy search the logits.
        base = g.Where(self.greedy, g.GatherElements(logits, history, axis=2), before)
        penalized = g.Where(base < 0.0, base * self.repetition_penalty, base / self.repetition_penalty)
        return g.ScatterElements(scores, history, g.Where(self.greedy, before + (penalized - base), penalized), axis=2)

    def _ban_repeated_ngrams(self, scores: Value, history: Value, size: int) -> Value:
        """Ban each token that once followed the last `size` - 1 tokens."""
        g, length = self.g, history.size(2)
        padded = history.extended(-1, before=size - 1)  # padded[i + size - 1] is history[i]
        follows = history >= 0
        for offset in range(size - 1):
            follows &= padded.part(2, offset, length + offset).equals(
                padded.part(2, length + offset, length + offset + 1)
            )
        return self._ban(scores, history, g.Where(follows, BANNED, 0.0))

    def _ban_sequences(self, scores: Value, history: Value, sequences: Value) -> Value:
        """Ban the last token of each sequence whose other tokens end the history."""
        g, starts = self.g, sequences.part(1, 0, -1)
        padded = history.extended(-1, before=starts.size(1))
        tail = padded.part(2, history.size(2)).unsqueeze(2)  # (batch, beams, 1, longest - 1)
        differs = (~tail.equals(starts) & (starts >= 0)).any(3).reshape(0, 0, -1)
        last = g.Gather(sequences, -1, axis=1)  # -1 in a row that stands for no sequence
        return self._ban(scores, g.Max(last, 0), g.Where(differs | (last < 0), 0.0, BANNED))

    def _ban(self, scores: Value, tokens: Value, amounts: Value) -> Value:
        """Add to a few tokens' scores, without a pass over the vocabulary."""
        shape = self.g.sizes(scores.size(0), scores.size(1), tokens.size(-1))
        return self.g.ScatterElements(scores, tokens.expand(shape), amounts.expand(shape), axis=2, reduction="add")
