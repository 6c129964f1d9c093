"""A whole generator as one graph: its inputs, its encoder, the search, and its outputs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from transformers import PreTrainedModel

from workbench.models.anatomy.lowering import encoder_of
from workbench.models.generation import Decoding
from workbench.optimizations.onnx import whisper
from workbench.optimizations.onnx.blocks import Blocks
from workbench.optimizations.onnx.decoder import Decoder, State
from workbench.optimizations.onnx.encoder import ROWS, encode_text
from workbench.optimizations.onnx.graph import FLOAT, INT32, INT64, Graph, Shape, Size, Value
from workbench.optimizations.onnx.logits_processors import BANNED, LogitsProcessors, right_aligned
from workbench.optimizations.onnx.rows import PackedRows
from workbench.optimizations.onnx.search import BeamSearch, Choose
from workbench.optimizations.onnx.settings import check_supported
from workbench.optimizations.quantization import Plan
from workbench.runtime.ops import Rotary


@dataclass(frozen=True)
class Interface:
    """Which inputs a generator's file has."""

    vocab_mask: bool = True
    prefix_vocab_mask: bool = True
    waveform: bool = False


@dataclass(frozen=True)
class _Source:
    """What a family makes of its inputs."""

    prompt: Value
    memory: State
    prompt_mask: Value | None = None
    choose: Choose | None = None


def generator_graph(
    model: PreTrainedModel,
    decoding: Decoding,
    precision: str,
    plan: Plan | None,
    interface: Interface,
    device: str = "cpu",
) -> Graph:
    settings, g = decoding.settings, Graph(device)
    check_supported(settings)
    decoder = Decoder(Blocks(g, precision, plan), model)
    vocabulary = decoder.vocabulary
    source = _speech(decoder, model, decoding, interface) if decoding.whisper else _text(decoder, model, decoding)

    def length(name: str) -> Callable[[], Value]:
        new_tokens = settings.get(name.replace("length", "new_tokens"))
        return lambda: g.sizes(settings[name]) if new_tokens is None else source.prompt.size(1) + new_tokens

    def real(name: str) -> Value:
        return g.optional_input(name, FLOAT, [1], lambda: [float(settings[name])])

    max_length, min_length = _size(g, "max_length", length("max_length")), _whole(g, "min_length", length("min_length"))
    beams, returned = (_size(g, n, partial(g.sizes, settings[n])) for n in ("num_beams", "num_return_sequences"))
    length_penalty, repetition_penalty = real("length_penalty"), real("repetition_penalty")
    every_step = sequences = first_step = None
    if interface.vocab_mask:
        every_step = _mask(g, "vocab_mask", [vocabulary], vocabulary)
        none = right_aligned([[]])
        sequences = g.optional_input("bad_words_ids", INT32, ["sequences", "longest"], lambda: none).to(INT64)
    if interface.prefix_vocab_mask:
        first_step = _mask(g, "prefix_vocab_mask", ["batch", vocabulary], -1, 1, vocabulary)

    first = settings.get("forced_bos_token_id")
    forced_first: Value | None
    if model.config.is_encoder_decoder and not decoding.whisper:  # it names the language to translate into
        forced_first = _whole(g, "forced_bos_token_id", partial(g.sizes, -1 if first is None else first))
    else:
        forced_first = None if first is None else g.sizes(first)

    prompt = source.prompt
    if (rotary := decoder.stack.find(Rotary)) and (limit := rotary.limit):
        prompt = prompt.unless(max_length.for_shapes() - limit, f"this file takes a max_length of {limit} at most")
    if decoder.stream:  # transformers computes that stream differently for a longer one
        prompt = prompt.unless(prompt.size(1) - 1, "this file takes decoder_input_ids of one token only")

    limits = max_length, source.prompt.size(1).on_device(), min_length, repetition_penalty, beams.value.equals(1)
    processors = LogitsProcessors(g, settings, vocabulary, *limits, every_step, sequences, forced_first)
    search = BeamSearch(decoder, processors, beams, length_penalty, decoding.pad_token, source.choose)
    tokens, scores = search.run(decoder.start(prompt, source.prompt_mask), source.memory, first_step)

    best = g.count_to(returned.for_shapes())  # a Gather, so that asking for more than the beams is an error
    g.output("sequences", g.Gather(tokens, best, axis=1).to(INT32), INT32, ["batch", "returned", "max_length"])
    g.output("sequence_scores", g.Gather(scores, best, axis=1), FLOAT, ["batch", "returned"])
    return g


def _speech(decoder: Decoder, model: PreTrainedModel, decoding: Decoding, interface: Interface) -> _Source:
    g, tokens = decoder.g, decoding.whisper
    mels, length = model.config.num_mel_bins, model.config.max_source_positions
    assert tokens
    if interface.waveform:
        features = whisper.log_mel(g.input("waveform", FLOAT, ["batch", "samples"]), mels, 2 * length)
    else:
        features = g.input("input_features", FLOAT, ["batch", mels, 2 * length])
    encoded = whisper.encode_audio(decoder.blocks, model, features)
    memory = decoder.memory(encoded, lambda x: x.reshape(-1, length, decoder.stack.width))
    timestamps = _size(g, "logits_processor", partial(g.sizes, int(decoding.timestamps)))
    prompt = _prompt(g, lambda: whisper.default_prompt(decoder, decoding, memory, features.size(0), timestamps))
    if tokens.no_timestamps is None:
        return _Source(prompt, memory)
    choose = whisper.timestamp_rules(tokens, decoding.end_tokens[0], decoder.vocabulary, prompt, timestamps)
    return _Source(prompt, memory, choose=choose)


def _text(decoder: Decoder, model: PreTrainedModel, decoding: Decoding) -> _Source:
    g = decoder.g
    ids, mask = (g.input(name, INT32, ROWS).to(INT64) for name in ("input_ids", "attention_mask"))
    if not model.config.is_encoder_decoder:
        real = ~mask.equals(0)
        padding = g.ArgMax(real.to(FLOAT), axis=1).unsqueeze(2)  # (batch, 1, 1): how many tokens of it lead each row
        return _Source(ids, {"padding": padding}, prompt_mask=real)
    rows = PackedRows(ids, mask)
    encoded = encode_text(decoder.blocks, decoder.blocks.prepared(encoder_of(model)), rows)[-1]
    memory = decoder.memory(encoded, rows.spread, rows.real)
    prompt = _prompt(g, lambda: g.constant(decoding.start_token).expand(ids.size(0), 1))
    return _Source(prompt, memory)


def _prompt(g: Graph, default: Callable[[], Value]) -> Value:
    return g.optional_input("decoder_input_ids", INT32, ["batch", "prompt_length"], default, lambda ids: ids.to(INT64))


def _whole(g: Graph, name: str, default: Callable[[], Value]) -> Value:
    return g.optional_input(name, INT32, [1], default, lambda given: given.to(INT64))


def _size(g: Graph, name: str, default: Callable[[], Value]) -> Size:
    def count_to(size: Value) -> Value:
        return g.Range(np.int32(0), g.Squeeze(size), np.int32(1))

    return Size(g.optional_input(name, INT32, [1], lambda: count_to(default().to(INT32)), count_to))


def _mask(g: Graph, name: str, shape: Shape, *sizes: int) -> Value:
    """An input of ones and zeros, as amounts to add to scores."""

    def amounts(given: Value) -> Value:
        return g.Where(given.reshape(*sizes).equals(np.int32(0)), BANNED, 0.0)

    return g.optional_input(name, INT32, shape, lambda: np.zeros((1,) * len(sizes)), amounts)
