"""A whole generator as one graph: its inputs, its encoder, the search, and its outputs."""

import numpy as np
from transformers import PreTrainedModel

from workbench.models.generation import Decoding
from workbench.optimizations.onnx import whisper
from workbench.optimizations.onnx.blocks import Blocks
from workbench.optimizations.onnx.decoder import Decoder
from workbench.optimizations.onnx.graph import FLOAT, INT32, INT64, Graph, Value
from workbench.optimizations.onnx.rules import BANNED, Rules, check_followed, right_aligned
from workbench.optimizations.onnx.search import Search


def generator_graph(
    model: PreTrainedModel, decoding: Decoding, precision: str, vocab_mask: bool = True, prefix_vocab_mask: bool = True
) -> Graph:
    settings, g = decoding.settings, Graph()
    check_followed(settings)
    blocks = Blocks(g, precision)
    decoder = Decoder(blocks, model)
    vocabulary = decoder.vocabulary

    def whole(name: str, default: int | Value) -> Value:
        return g.optional_input(name, INT32, [1], lambda: g.sizes(default), lambda given: given.to(INT64))

    def real(name: str) -> Value:
        return g.optional_input(name, FLOAT, [1], lambda: [float(settings[name])])

    def mask(name: str, shape: list[int | str], *sizes: int) -> Value:
        nothing = np.zeros((1,) * len(sizes))
        return g.optional_input(
            name,
            INT32,
            shape,
            lambda: nothing,
            lambda given: g.Where(given.reshape(*sizes).equals(np.int32(0)), BANNED, 0.0),
        )

    config = model.config
    features = g.input("input_features", FLOAT, ["batch", config.num_mel_bins, 2 * config.max_source_positions])
    memory = decoder.memory(whisper.encode_audio(blocks, model, features))
    timestamps = whole("logits_processor", int(decoding.timestamps)).equals(1)
    prompt = g.optional_input(
        "decoder_input_ids",
        INT32,
        ["batch", "prompt_length"],
        lambda: whisper.default_prompt(decoder, decoding, memory, features.size(0), timestamps),
        lambda given: given.to(INT64),
    )
    prompt_length = prompt.size(1)

    def length(name: str) -> Value:
        new_tokens = settings.get(name.replace("length", "new_tokens"))
        return whole(name, settings[name] if new_tokens is None else prompt_length + new_tokens)

    max_length, min_length = length("max_length"), length("min_length")
    beams, returned = (whole(name, settings[name]) for name in ("num_beams", "num_return_sequences"))
    length_penalty, repetition_penalty = real("length_penalty"), real("repetition_penalty")
    every_step = sequences = first_step = None
    if vocab_mask:
        every_step = mask("vocab_mask", [vocabulary], vocabulary)
        none = right_aligned([[]])
        sequences = g.optional_input("bad_words_ids", INT32, ["sequences", "longest"], lambda: none).to(INT64)
    if prefix_vocab_mask:
        first_step = mask("prefix_vocab_mask", ["batch", vocabulary], -1, 1, vocabulary)

    rules = Rules(
        g,
        settings,
        vocabulary,
        prompt_length,
        min_length,
        max_length,
        repetition_penalty,
        greedy=beams.equals(1),
        mask=every_step,
        sequences=sequences,
    )
    choose = None
    if decoding.whisper and decoding.whisper.no_timestamps is not None:
        end = decoding.end_tokens[0]
        choose = whisper.timestamp_rules(decoding.whisper, end, vocabulary, prompt_length, timestamps)
    search = Search(decoder, rules, beams, length_penalty, decoding.pad_token, choose)
    tokens, scores = search.run(prompt, decoder.start(prompt), memory, first_step)

    best = g.count_to(returned)  # a Gather, so that asking for more than the beams is an error
    g.output("sequences", g.Gather(tokens, best, axis=1).to(INT32), INT32, ["batch", "returned", "max_length"])
    g.output("sequence_scores", g.Gather(scores, best, axis=1), FLOAT, ["batch", "returned"])
    return g
