"""From a model to a proven ONNX file, and from a file to its runner."""

from collections.abc import Mapping
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch

from workbench.errors import BadArgument, Unsupported
from workbench.files import staged
from workbench.measure.environment import exclusive
from workbench.models import tasks
from workbench.models.generation import Decoding, decoding_for
from workbench.models.loading import Subject
from workbench.models.parts import encoder_of, head_of
from workbench.optimizations.conversion import original_of
from workbench.optimizations.onnx import companions, proof, tracing
from workbench.optimizations.onnx.blocks import PRECISIONS
from workbench.optimizations.onnx.coverage import is_traced, support
from workbench.optimizations.onnx.encoder import encoder_graph
from workbench.optimizations.onnx.generating import Generator
from workbench.optimizations.onnx.generator import Interface, generator_graph
from workbench.optimizations.onnx.runners import Encoder
from workbench.optimizations.onnx.session import Session
from workbench.optimizations.onnx.storage import save


def export(
    subject: Subject, path: Path, precision: str, generate: Mapping[str, Any] | None, interface: Interface
) -> None:
    subject = original_of(subject)
    decoding = decoding_for(subject, generate)
    with exclusive(subject.device), staged(path, (".onnx.data", *companions.SUFFIXES)) as draft:
        write(subject, draft, precision, decoding, interface)
        open_runner = partial(open_file, draft, torch.device("cpu"), brief=True)
        if decoding is None:
            proof.prove_encoder(subject, open_runner())
            return
        companions.write_example(draft, *proof.prove_generator(subject, open_runner, decoding))
        if subject.tokenizer is not None:
            companions.write_tokens(draft, subject.tokenizer, subject.model.get_output_embeddings().out_features)


def write(
    subject: Subject,
    path: Path,
    precision: str,
    decoding: Decoding | None,
    interface: Interface | None = None,
    every_layer: bool = False,
) -> None:
    model, config, interface = subject.model, subject.model.config, interface or Interface()
    if precision not in PRECISIONS:
        raise BadArgument(f"Unknown precision {precision!r}. Choose {', '.join(PRECISIONS)}.")
    if interface.waveform and subject.task is not tasks.TRANSCRIBE:
        raise BadArgument(f"Only Whisper can be exported to take a waveform, and this is {config.model_type}.")
    if not (supported := support(config, subject.task)):
        raise Unsupported(supported.reason)
    about: dict[str, Any] = {"model_type": config.model_type, "precision": precision}
    if model.main_input_name == "input_ids":
        about["vocabulary"] = tasks.vocabulary_size(config)
    if pooling := subject.sentences.pooling:
        about |= {"pooling": str(pooling), "max_seq_length": subject.sentences.longest}
    if decoding:
        save(generator_graph(model, decoding, precision, interface), path, about | _about_search(subject, decoding))
    elif is_traced(config, subject.task):
        tracing.write(subject, path, about)
    else:
        graph = encoder_graph(model, precision, pooling, every_layer)
        save(graph, path, about | {"longest_input": encoder_of(model).longest})


def open_file(path: Path, device: torch.device, brief: bool = False, trace: Path | None = None) -> Encoder | Generator:
    session = Session(path, device, brief, trace)
    if session.precision == "int8" and device.type == "cuda":
        raise Unsupported("ONNX Runtime has its int8 products on the CPU only. Choose cpu, or fp16.")
    return Generator(session) if "settings" in session.about else Encoder(session)


def _about_search(subject: Subject, decoding: Decoding) -> dict[str, Any]:
    """What the runner needs to know."""
    model, config, head = subject.model, subject.model.config, head_of(subject.model)
    assert head
    about = {
        "settings": {k: v for k, v in decoding.settings.items() if isinstance(v, int | float | str | list)},
        "positions": decoding.positions,
        "end_tokens": decoding.end_tokens,
        "pad_token": decoding.pad_token,
    }
    if decoding.whisper:
        features = [config.num_mel_bins, 2 * config.max_source_positions]
        about |= {"whisper": asdict(decoding.whisper), "features": features, "vocabulary": head.width}
    elif config.is_encoder_decoder:
        about |= {"start": decoding.start_token, "longest_input": encoder_of(model).longest}
    if backend := getattr(subject.tokenizer, "backend_tokenizer", None):
        about |= {"tokenizer": backend.to_str(), "unknown": subject.tokenizer.unk_token}
    return about
