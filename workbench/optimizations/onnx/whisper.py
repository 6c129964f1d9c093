"""What is Whisper's own in a graph: its audio encoder, its prompt, and its rules for timestamps."""

import math
from collections.abc import Callable

import numpy as np
from transformers import PreTrainedModel

from workbench.models.anatomy.lowering import encoder_of
from workbench.models.generation import Decoding
from workbench.models.generation.whisper_tokens import HOP, WhisperTokens, feature_extractor
from workbench.optimizations.onnx.blocks import Blocks, Translations, graph_backend
from workbench.optimizations.onnx.decoder import Decoder, State
from workbench.optimizations.onnx.graph import INT64, Size, Value
from workbench.optimizations.onnx.logits_processors import BANNED
from workbench.optimizations.onnx.search import Choose
from workbench.runtime import ops

SPEECH_ENCODER = graph_backend({ops.Convolution, ops.Attention}, "scale")


def log_mel(waveform: Value, mels: int, frames: int) -> Value:
    """Whisper's features (batch, mels, frames), from (batch, samples). More than a window of samples is an error."""
    g, extractor = waveform.graph, feature_extractor(mels)
    size, bins = extractor.n_fft, extractor.n_fft // 2 + 1
    silence = g.ConstantOfShape(g.sizes(waveform.size(0), frames * HOP - waveform.size(1)))  # a Pad would crop
    signal = g.Pad(g.Concat(waveform, silence, axis=1), [0, size // 2, 0, size // 2], mode="reflect")
    # The Fourier transform as a convolution, which every execution provider has.
    angles = 2 * np.pi / size * np.outer(np.arange(bins), np.arange(size))
    waves = np.concatenate([np.cos(angles), np.sin(angles)]) * np.hanning(size + 1)[:-1]
    parts = g.Conv(signal.unsqueeze(1), waves[:, None], strides=[HOP]).part(2, 0, frames)
    squares = parts * parts
    energies = g.MatMul(extractor.mel_filters.T, squares.part(1, 0, bins) + squares.part(1, bins))
    logs = g.Log(g.Max(energies, 1e-10)) / math.log(10)
    return (g.Max(logs, g.ReduceMax(logs, [1, 2]) - 8.0) + 4.0) / 4.0


def encode_audio(blocks: Blocks, model: PreTrainedModel, features: Value) -> Value:
    """Float32 (batch, mels, frames) becomes (batch × frames / 2, width)."""
    g, stack = blocks.g, blocks.prepared(encoder_of(model))
    rows = (-1, model.config.max_source_positions, stack.width)

    def convolve(op: ops.Convolution, x: Value) -> Value:
        weights = blocks.weight(op.weight), blocks.weight(op.bias)
        return blocks.activate(g.Conv(x, *weights, pads=[op.padding] * 2, strides=[op.stride]), op.activation)

    def attend(op: ops.Attention, *parts: Value) -> Value:
        return g.Flatten(blocks.attention(op, *(x.reshape(*rows) for x in parts))[0], axis=2)

    on_frames: Translations = {
        ops.Convolution: convolve,
        ops.Positions: lambda op, _: blocks.weight(op.weight),  # every row has them all, in order
        ops.Add: lambda _, x, positions: g.Flatten(g.Transpose(x, perm=[0, 2, 1]) + positions, axis=2),
    }
    x = blocks.run(stack.embeddings, {ops.HIDDEN: features.to(blocks.kind), ops.POSITIONS: None}, on_frames)
    *_, x = blocks.layers(stack, x, {ops.Attention: attend})
    return x


def default_prompt(decoder: Decoder, decoding: Decoding, memory: State, batch: Value, timestamps: Size) -> Value:
    """(batch, length). Unless the export fixed a language, one step of the decoder detects each row's."""
    g, tokens = decoder.g, decoding.whisper
    assert tokens
    start = g.constant(tokens.start).expand(batch, 1)
    columns = []
    for token in tokens.prompt({**decoding.settings, "return_timestamps": False}):
        if token is None:
            languages = sorted(tokens.languages.values())
            logits, _ = decoder.run(decoder.start(start), memory, g.sizes(1))
            columns.append(g.Gather(languages, g.ArgMax(g.Gather(logits, languages, axis=2), axis=2, keepdims=0)))
        else:
            columns.append(g.constant(token).expand(batch, 1))
    prompt = g.Concat(*columns, axis=1)
    if tokens.no_timestamps is None:
        return prompt
    timed = len(tokens.prompt({**decoding.settings, "return_timestamps": True}))
    return prompt.part(1, 0, len(columns) - timestamps.for_shapes().equals(1).to(INT64) * (len(columns) - timed))


def timestamp_rules(tokens: WhisperTokens, end: int, vocabulary: int, prompt: Value, on: Size) -> Choose:
    g, no_timestamps = prompt.graph, tokens.no_timestamps
    assert no_timestamps is not None
    first = no_timestamps + 1

    def constrain(scores: Value, history: Value) -> Value:
        generated = history.part(2, prompt.size(1))
        # Fillers make the rules hold on the first two steps: the start is no timestamp, and what precedes it is one.
        at_start = generated.size(2).on_device().equals(0)
        last = generated.extended(0, before=1).part(2, -1) >= first
        before_last = generated.extended(first, before=2).part(2, -2, -1) >= first
        closes_segment = last & ~before_last
        latest = g.ReduceMax(generated.extended(0, before=1), [2])  # timestamps never fall, and are the top ids
        earliest = g.Where(closes_segment, latest, latest + 1)

        ids = g.Range(first, vocabulary, 1)
        banned = (last & before_last) | (ids < earliest)
        if tokens.latest_first_timestamp is not None:
            banned |= at_start & (ids > first + tokens.latest_first_timestamp)
        times = g.Where(banned, BANNED, scores.part(2, first))

        # Words, and the special tokens after them, are each banned as a whole: that takes few passes over the scores.
        words_end = min(end, no_timestamps)
        spans = (0, words_end, at_start | closes_segment), (words_end, no_timestamps, at_start)
        parts = [(scores.part(2, a, b), g.Where(when, BANNED, 0.0)) for a, b, when in spans if a < b]
        likeliest = g.Max(*(g.ReduceMax(part, [2]) + ban for part, ban in parts))
        # A timestamp comes next if all of them together are likelier than any one other token.
        peak = g.Max(likeliest, g.ReduceMax(times, [2]))
        due = g.Where(g.ReduceSum(g.Exp(times - peak), [2]) > g.Exp(likeliest - peak), BANNED, 0.0)
        text = [part + (ban + due) for part, ban in parts]
        return g.Concat(*text, due + BANNED, times, axis=2)  # between them stands the token for no timestamps

    def choose(scores: Value, history: Value, best: Callable[[Value], list[Value]]) -> list[Value]:
        return g.branch(on.for_shapes().equals(1), lambda: best(constrain(scores, history)), lambda: best(scores))

    return choose
