"""From a model to a proven ONNX file, and from a file to its runner."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from workbench.errors import BadArgument, Unsupported
from workbench.files import staged
from workbench.measure.environment import exclusive
from workbench.measure.margins import token_scores
from workbench.models import tasks
from workbench.models.anatomy import ANATOMY, departure
from workbench.models.copies import moved
from workbench.models.generation import Decoding
from workbench.models.inputs import place
from workbench.models.parts import encoder_of
from workbench.models.samples import random_features
from workbench.optimizations.base import Support
from workbench.optimizations.conversion import revert
from workbench.optimizations.onnx.blocks import ACTIVATIONS, PRECISIONS
from workbench.optimizations.onnx.encoder import encoder_graph
from workbench.optimizations.onnx.generator import generator_graph
from workbench.optimizations.onnx.runners import Encoder, Generator
from workbench.optimizations.onnx.session import Session
from workbench.optimizations.onnx.storage import save
from workbench.optimizations.probe import prove

# What the probe allows a lower precision: enough for rounding, and not for a wrong graph or an overflow.
_LOSSY_ERROR = {"fp16": 0.1, "int8": 1.0}
_BRIEF: dict[str, Any] = {"num_beams": 2, "num_return_sequences": 1, "length_penalty": 1.0, "max_new_tokens": 5}


def support(config: PreTrainedConfig, task: tasks.Task) -> Support:
    anatomy = ANATOMY.get(config.model_type)
    if anatomy is None:
        return Support(False, f"{config.model_type} is unverified; onnx covers {', '.join(ANATOMY)}.")
    if reason := departure(config):
        return Support(False, reason)
    if task.name not in anatomy.heads and (anatomy.decoder or task is not tasks.FEATURES):
        return Support(False, f"onnx lacks this head. For {config.model_type} it has: {', '.join(anatomy.heads)}.")
    if (activation := getattr(config, anatomy.encoder.activation)) not in ACTIVATIONS:
        return Support(False, f"The ONNX graph lacks the activation {activation}.")
    if task.generates:
        return Support(True, "Exports one file that holds the encoder and the whole beam search.")
    return Support(True, "Exports one file for ONNX Runtime, with fused attention and norms.")


def export(
    model: PreTrainedModel, path: Path, precision: str, generate: Mapping[str, Any] | None, **masks: bool
) -> None:
    model = revert(model)
    generates = tasks.task_of(model).generates
    if generate and not generates:
        raise BadArgument(f"{type(model).__name__} does not generate, so it takes no beams or generate settings.")
    decoding = Decoding(model, generate) if generates else None
    with exclusive(model.device), staged(path) as draft:
        write(model, draft, precision, decoding, **masks)
        prove_file(model, open_file(draft, torch.device("cpu")), decoding)


def write(model: PreTrainedModel, path: Path, precision: str, decoding: Decoding | None, **options: bool) -> None:
    if precision not in PRECISIONS:
        raise BadArgument(f"Unknown precision {precision!r}. Choose {', '.join(PRECISIONS)}.")
    config = model.config
    if not (supported := support(config, tasks.task_of(model))):
        raise Unsupported(supported.reason)
    about = {"model_type": config.model_type, "precision": precision, "vocabulary": config.vocab_size}
    if decoding is None:
        about["longest_input"] = encoder_of(model).longest
        save(encoder_graph(model, precision, options.get("every_layer", False)), path, about)
        return
    graph = generator_graph(model, decoding, precision, **options)
    about |= {
        "settings": {k: v for k, v in decoding.settings.items() if isinstance(v, int | float | str | list)},
        "positions": decoding.positions,
        "end_tokens": decoding.end_tokens,
        "pad_token": decoding.pad_token,
    }
    if decoding.whisper:
        about |= {
            "whisper": asdict(decoding.whisper),
            "features": [config.num_mel_bins, 2 * config.max_source_positions],
        }
    save(graph, path, about)


def open_file(path: Path, device: torch.device) -> Encoder | Generator:
    session = Session(path, device)
    if session.about["precision"] == "int8" and device.type == "cuda":
        raise Unsupported("ONNX Runtime has its int8 products on the CPU only. Choose cpu, or fp16.")
    return Generator(session) if "sequences" in session.outputs else Encoder(session)


def prove_file(model: PreTrainedModel, runner: Encoder | Generator, decoding: Decoding | None) -> None:
    """Raise `Unsupported` unless the file computes what the model does."""
    exact = moved(model, model.device, torch.float32)
    if isinstance(runner, Encoder):
        prove(exact, lambda batch: runner(**batch), _LOSSY_ERROR.get(runner.precision))
        return
    # The file searches a few steps, and the original scores what it found. Equal tokens alone would prove little.
    assert decoding
    brief = Decoding(exact, decoding.given | _BRIEF)
    batch = brief.prompted(exact, place(random_features(model.config, 1), exact.device, torch.float32))
    found = runner.generate(**batch, **_BRIEF, return_dict_in_generate=True)
    tokens = found.sequences[0, batch["decoder_input_ids"].shape[1] :].tolist()
    score = sum(token_scores(exact, brief, batch, tokens, beams=2)) / len(tokens)
    if not abs(float(found.sequences_scores[0]) - score) <= _LOSSY_ERROR.get(runner.precision, 1e-3):
        raise Unsupported(
            f"The file differs from the original on a probe: it scores {float(found.sequences_scores[0]):.4f} for a "
            f"sequence that the original scores {score:.4f}."
        )
