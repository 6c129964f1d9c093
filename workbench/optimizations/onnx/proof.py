"""Proving an exported file against its model."""

from typing import Any

import torch

from workbench.errors import Unsupported
from workbench.measure.margins import token_scores
from workbench.models import samples
from workbench.models.copies import moved
from workbench.models.generation import Decoding, prompt_length
from workbench.models.inputs import Batch, place
from workbench.models.loading import Subject
from workbench.models.reading import read_audio
from workbench.models.whisper import HOP, RATE, feature_extractor
from workbench.optimizations.onnx.generating import Generator
from workbench.optimizations.onnx.runners import Encoder
from workbench.optimizations.probe import probe_batch, prove

# What the probe allows a lower precision: enough for rounding, and not for a wrong graph or an overflow. For an
# encoder it is a relative error, and for a generator a mean log-probability.
_LOSSY_ERROR = {"fp16": 0.1, "int8": 2.0}
_SCORE_ERROR = 1e-3
BRIEF: dict[str, Any] = {
    "num_beams": 2,
    "num_return_sequences": 1,
    "length_penalty": 1.0,
    "min_new_tokens": 0,
    "max_new_tokens": 8,
}


def prove_encoder(subject: Subject, runner: Encoder, batch: Batch | None = None) -> None:
    exact = moved(subject.model, subject.device, torch.float32)
    prove(exact, lambda batch: runner(**batch), batch or probe_batch(exact), _LOSSY_ERROR.get(runner.precision))


def prove_generator(subject: Subject, runner: Generator, decoding: Decoding) -> Batch:
    """The file searches a few steps, and the original scores what it found: equal tokens alone would prove little.

    Returns the inputs that the file was given.
    """
    exact = moved(subject.model, subject.device, torch.float32)
    brief, config = Decoding(exact, decoding.given | BRIEF), exact.config
    if decoding.whisper:
        frames = 2 * config.max_source_positions
        wave = read_audio(samples.FOLDER / "fixed.flac", RATE)[None, : frames * HOP]
        features = feature_extractor(config.num_mel_bins)(wave, sampling_rate=RATE, max_length=frames * HOP)
        batch = {"input_features": torch.as_tensor(features["input_features"][0])[None]}
    else:
        batch = samples.random_tokens(config, [4, 7], left=not config.is_encoder_decoder)
    batch = brief.prompted(exact, place(batch, exact.device, torch.float32))
    inputs = batch
    if "waveform" in runner.inputs:
        inputs = {"waveform": torch.as_tensor(wave), "decoder_input_ids": batch["decoder_input_ids"]}

    found = runner.generate(**inputs, **BRIEF, return_dict_in_generate=True)
    tokens = decoding.until_end(found.sequences[0, prompt_length(exact, batch) :].tolist())
    row = {name: value[:1] for name, value in batch.items()}
    score, claimed = sum(token_scores(exact, brief, row, tokens, 2)) / len(tokens), float(found.sequences_scores[0])
    if not abs(claimed - score) <= _LOSSY_ERROR.get(runner.precision, _SCORE_ERROR):
        raise Unsupported(
            f"The file differs from the original on a probe: it scores {claimed:.4f} for a sequence that the original "
            f"scores {score:.4f}."
        )
    return inputs
