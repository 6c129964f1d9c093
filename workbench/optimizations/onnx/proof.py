"""Proving an exported file against its model."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from workbench.errors import Unsupported
from workbench.measure.margins import token_scores
from workbench.models import samples
from workbench.models.batches import place
from workbench.models.copies import moved
from workbench.models.generation import Decoding, prompt_length
from workbench.models.loading import Subject
from workbench.models.media_files import read_audio
from workbench.models.whisper import HOP, RATE, feature_extractor
from workbench.models.workload import Batch
from workbench.optimizations import probe
from workbench.optimizations.onnx import tracing
from workbench.optimizations.onnx.coverage import is_traced

# What the probe allows a lower precision: enough for rounding, and not for a wrong graph or an overflow. For an
# encoder it is a relative error, and for a generator a mean log-probability.
_LOSSY_ERROR = {"fp16": 0.1, "int8": 1.0}
_SCORE_ERROR = 1e-3
_BRIEF: dict[str, Any] = {
    "num_beams": 2,
    "num_return_sequences": 1,
    "length_penalty": 1.0,
    "min_new_tokens": 0,
    "max_new_tokens": 8,
}


def prove_encoder(subject: Subject, runner: Any) -> None:
    exact = replace(subject, model=moved(subject.model, subject.device, torch.float32))
    traced = is_traced(exact.model.config, exact.task)
    batch = tracing.example(exact, probe=True) if traced else probe.probe_batch(exact.model)
    probe.prove(exact, lambda batch: runner(**batch), batch, _LOSSY_ERROR.get(runner.precision))


def prove_generator(subject: Subject, open_runner: Callable[[], Any], decoding: Decoding) -> tuple[Batch, Batch]:
    """The file searches a few steps, and the original scores what it found: equal tokens alone would prove little.

    Returns the file's inputs and outputs. A runner that no one else holds is freed before the original runs.
    """
    exact = moved(subject.model, subject.device, torch.float32)
    brief, config = Decoding(exact, decoding.given | _BRIEF), exact.config
    if decoding.whisper:
        window = 2 * config.max_source_positions * HOP
        wave = read_audio(samples.FOLDER / "fixed.flac", RATE)[None, :window]
        features = feature_extractor(config.num_mel_bins)(wave, sampling_rate=RATE, max_length=window)
        batch = {"input_features": torch.as_tensor(features["input_features"][0])[None]}
    else:
        batch = samples.random_tokens(config, [4, 7], left=not config.is_encoder_decoder)
    batch = brief.prompted(exact, place(batch, exact.device, torch.float32))

    runner = open_runner()
    given = (
        {"waveform": wave, "decoder_input_ids": batch["decoder_input_ids"]} if "waveform" in runner.inputs else batch
    )
    (inputs, outputs), allowed = runner.exchange(**given, **_BRIEF), _LOSSY_ERROR.get(runner.precision, _SCORE_ERROR)
    del runner

    tokens = decoding.until_end(outputs["sequences"][0, 0, prompt_length(exact, batch) :].tolist())
    row, claimed = {name: value[:1] for name, value in batch.items()}, float(outputs["sequence_scores"][0, 0])
    score = sum(token_scores(exact, brief, row, tokens, beams=2)) / len(tokens)
    if not abs(claimed - score) <= allowed:
        raise Unsupported(
            f"The file differs from the original on a probe: it scores {claimed:.4f} for a sequence that the original "
            f"scores {score:.4f}."
        )
    return inputs, outputs
