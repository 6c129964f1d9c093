"""Which models export and by which route, from a model to a file that has passed its probe, and opening one."""

import math
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir
import torch
from transformers import PreTrainedConfig, PreTrainedModel

from workbench import tasks
from workbench.data import samples
from workbench.data.batches import place
from workbench.data.preprocessing import longest_input
from workbench.errors import BadArgument, Unsupported
from workbench.files import staged
from workbench.measure import reference_pipeline
from workbench.measure.environment import exclusive
from workbench.measure.parity.ties import token_scores
from workbench.models.anatomy import ANATOMY, GENERATORS, unsupported_reason
from workbench.models.anatomy.lowering import decoder_of, encoder_of, outline
from workbench.models.copies import moved, shared_copy
from workbench.models.generation import Decoding, decoding_for, decoding_of
from workbench.models.generation.settings import prompt_length
from workbench.models.generation.whisper_tokens import HOP, RATE, feature_extractor, other_feature_setting
from workbench.models.loading import Subject
from workbench.optimizations import probe
from workbench.optimizations.base import Calibration, Support
from workbench.optimizations.onnx import int8, lengths, storage, tracing
from workbench.optimizations.onnx.attention import FUSED_HEAD_STEP
from workbench.optimizations.onnx.blocks import PRECISIONS
from workbench.optimizations.onnx.decoder import DECODER
from workbench.optimizations.onnx.encoder import ENCODER, GENERATORS_ENCODER, encoder_graph
from workbench.optimizations.onnx.generation_graph import Interface, generator_graph
from workbench.optimizations.onnx.generation_runner import Generator
from workbench.optimizations.onnx.graph import Graph
from workbench.optimizations.onnx.pipelines import config_entry
from workbench.optimizations.onnx.pooling import add_after_logits
from workbench.optimizations.onnx.runners import Encoder, Session
from workbench.optimizations.onnx.sensitive import layers_in_blocks
from workbench.optimizations.onnx.storage import save
from workbench.optimizations.onnx.transcription import Transcriber
from workbench.optimizations.onnx.whisper import SPEECH_ENCODER
from workbench.optimizations.packed.conversion import original_of
from workbench.optimizations.quantization import Plan
from workbench.runtime.audio import read_audio
from workbench.runtime.ops import Embedding, of_kind
from workbench.tasks import Batch, Task

# What the probe allows fp16, whose graph is first proved in float32: enough for rounding, and not for an overflow.
_HALF_ERROR = 0.02  # each output's median relative error
# These are of a generator's mean log-probability.
_SCORE_ERROR, _HALF_SCORE_ERROR, _RUINED_SCORE_ERROR = 1e-3, 0.1, 2.0
_ROUNDING_FACTOR = 2  # that an int8 file's score may be off by, over what simulated rounding does to a logit
_MORE_ROWS = 24  # that an int8 encoder is probed on, since a classifier gives few values for each
_INT8_ON_CUDA = "ONNX Runtime has its int8 matmuls on the CPU only. Choose cpu, or fp16."
_BRIEF: dict[str, Any] = {
    "num_beams": 2,
    "num_return_sequences": 1,
    "length_penalty": 1.0,
    "min_new_tokens": 0,
    "max_new_tokens": 8,
}


def support(config: PreTrainedConfig, task: Task, precision: str | None = None) -> Support:
    if is_traced(config, task):
        found = tracing.support(config, task)
        reason = int8.unsupported_reason(config) if found and precision == "int8" else None
        return Support(False, reason) if reason else found
    if not task.generates:
        return Support(True, "Exports one file for ONNX Runtime, with common steps fused.")
    if config.model_type not in GENERATORS:
        return Support(False, f"{config.model_type} is unverified; onnx covers the generators {', '.join(GENERATORS)}.")
    if reason := _unsupported_reason(config, task):
        return Support(False, reason)
    return Support(True, "Exports one file that holds the model and the whole beam search.")


def is_traced(config: PreTrainedConfig, task: Task) -> bool:
    """Whether this is an encoder beyond the anatomy table, and so goes through `torch.onnx.export`."""
    anatomy = ANATOMY.get(config.model_type)
    is_described = anatomy and (anatomy.is_plain_encoder or anatomy.embeds)
    return not (task.generates or (is_described and not _unsupported_reason(config, task)))


def _unsupported_reason(config: PreTrainedConfig, task: Task) -> str | None:
    anatomy = ANATOMY[config.model_type]
    if task.has_head and not anatomy.head(task.name, config):
        return f"onnx lacks this head. For {config.model_type} it has: {', '.join(anatomy.heads)}."
    encoder = SPEECH_ENCODER if task.takes == "audio" else GENERATORS_ENCODER if task.generates else ENCODER
    for paths, backend in ((anatomy.encoder, encoder), (anatomy.decoder, DECODER if task.generates else encoder)):
        if paths and (reason := backend.refusal(config.model_type, outline(config, paths, task))):
            return reason
    return unsupported_reason(config)


def target_of(device: str | torch.device, precision: str, has_gpu: bool) -> str:
    """The kind of device to write a graph for, which this machine need not have."""
    kind = str(device).partition(":")[0]
    if kind not in ("auto", "cpu", "cuda"):
        raise BadArgument(f"Unknown device {device!r}. Choose auto, cpu or cuda.")
    if kind == "cuda" and precision == "int8":
        raise Unsupported(_INT8_ON_CUDA)
    if kind == "auto":
        return "cuda" if precision == "fp16" or (has_gpu and precision == "fp32") else "cpu"
    return kind


def export(
    subject: Subject,
    path: Path,
    precision: str,
    generate: Mapping[str, Any] | None,
    interface: Interface,
    max_length: int | None = None,
    calibration: Calibration | None = None,
    device: str = "cpu",
) -> list[str]:
    """Returns what the user should know of the file's limits."""
    subject = original_of(subject)
    decoding, notes = decoding_for(subject, generate), list[str]()
    if max_length and (decoding or subject.task.takes == "images"):
        raise BadArgument(f"max_length limits a text or audio encoder's file, and that of {subject.name} is none.")

    with exclusive(subject.device), staged(path, (".onnx.data", *storage.SUFFIXES)) as draft:
        notes += [*(decoding.notes if decoding else ()), *reference_pipeline.check(subject, decoding).notes]
        plan = plan_for(subject, precision, decoding, calibration)
        about = write(subject, draft, precision, decoding, interface, plan=plan, device=device, max_length=max_length)
        # A brief session would run the layers in blocks with float32 inputs, and not as the user's will.
        open_runner = partial(open_file, draft, torch.device("cpu"), brief=not layers_in_blocks(plan))
        if decoding:
            storage.write_example(draft, *verify_generator(subject, open_runner, decoding, plan))
            if subject.tokenizer is not None:
                storage.write_tokens(draft, subject.tokenizer, subject.model.get_output_embeddings().out_features)
        else:
            verify_encoder(subject, open_runner(), plan=plan)
    longest, takes_text = about.get("traced") and about.get("longest_input"), subject.task.takes_text
    if longest and not max_length and longest < (longest_input(subject) if takes_text else math.inf):
        notes.append(
            f"The file takes {longest:,} {'tokens' if takes_text else 'samples'} at most, the longest at which it "
            "passed a probe. To probe it at another length, give max_length."
        )
    notes += _limits_of_row(subject.model.config)
    if device == "cuda" and not is_traced(subject.model.config, subject.task):
        head_width = (decoder_of if decoding else encoder_of)(subject.model).attention.head_width
        if head_width % FUSED_HEAD_STEP:
            notes.append(
                f"The model's heads are {head_width} wide, and CUDA's fused attention takes multiples of "
                f"{FUSED_HEAD_STEP}. So on a GPU the file's attention is unfused, and in fp16 it may overflow."
            )
    if precision != "fp32":
        notes.append(
            f"{precision} is lossy. On a probe, the file differs from the original by rounding alone. To see what that "
            f"costs on your inputs, run compare on onnx:{precision}."
        )
    return notes


def _limits_of_row(config: PreTrainedConfig) -> Iterator[str]:
    if not (anatomy := ANATOMY.get(config.model_type)):
        return
    paths = anatomy.stacks[0].given(config)
    if paths.rotary_limit:
        yield f"The file takes {paths.rotary_limit:,} tokens at most, since past that longrope changes every angle."
    if paths.takes_images:
        yield "The file holds the language model alone, and takes no images."


def plan_for(
    subject: Subject, precision: str, decoding: Decoding | None, calibration: Calibration | None
) -> Plan | None:
    """None unless the precision is int8."""
    if precision != "int8" or not calibration or not support(subject.model.config, subject.task, precision):
        return None
    return int8.plan_for(subject.model, decoding, calibration())


def write(
    subject: Subject,
    path: Path,
    precision: str,
    decoding: Decoding | None,
    interface: Interface | None = None,
    every_layer: bool = False,
    plan: Plan | None = None,
    device: str = "cpu",
    max_length: int | None = None,
) -> dict[str, Any]:
    """Returns the file's metadata. A lossy graph is first proved without its rounding, which would hide a fault."""
    model, config, interface = subject.model, subject.model.config, interface or Interface()
    if precision not in PRECISIONS:
        raise BadArgument(f"Unknown precision {precision!r}. Choose {', '.join(PRECISIONS)}.")
    if interface.waveform and not (decoding and decoding.whisper):
        raise BadArgument(f"Only Whisper can be exported to take a waveform, and this is {config.model_type}.")
    extractor = getattr(subject.processor, "feature_extractor", subject.processor)
    if interface.waveform and (setting := other_feature_setting(extractor, config.num_mel_bins)):
        raise Unsupported(f"The graph's features do not follow this checkpoint's {setting}. Export without waveform.")
    if not (supported := support(config, subject.task, precision)):
        raise Unsupported(supported.reason)
    about: dict[str, Any] = {"model_type": config.model_type, "precision": precision, "device": device}
    if model.main_input_name == "input_ids":
        about["vocabulary"] = tasks.vocabulary_size(config)
        about["token_types"] = getattr(config, "type_vocab_size", None)
    about |= subject.sentences.metadata() | ({} if decoding else config_entry(model))
    open_draft = partial(open_file, device=torch.device("cpu"), brief=True)

    def find_longest(draft: Path) -> int:
        return lengths.longest_probed(subject, max_length, partial(verify_encoder, subject, open_draft(draft)))

    traced = None
    if decoding:
        about |= _about_search(subject, decoding)
    elif not is_traced(config, subject.task):
        about["longest_input"] = _least(max_length, encoder_of(model).longest)
    else:
        trace, about = tracing.trace(subject, path.parent, about, find_longest)
        if precision != "int8":
            storage.save_traced(trace, path, about)
            return about
        traced = onnx_ir.to_proto(trace).graph

    def graph_in(precision: str) -> Graph:
        if decoding:
            return generator_graph(model, decoding, precision, plan, interface, device)
        if traced:
            return int8.quantized_trace(traced, model, plan, rounds=precision == "int8")
        graph = encoder_graph(model, precision, plan, subject.sentences.pooling, every_layer, device)
        add_after_logits(graph, subject.sentences)
        return graph

    if precision != "fp32" and not every_layer:
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, "draft.onnx")
            save(graph_in(int8.UNROUNDED if precision == "int8" else "fp32"), draft, about | {"precision": "fp32"})
            if decoding:
                verify_generator(subject, partial(open_draft, draft), decoding)
            else:
                verify_encoder(subject, open_draft(draft))
    graph = graph_in(precision)
    if precision == "int8":
        if not graph.fused["MatMulIntegerToFloat"]:
            raise Unsupported(f"This {config.model_type} has no linear layer that int8 can take. Choose fp32.")
        about |= {"weights": int8.WEIGHTS, "kept_in_float": int8.kept_in_float(graph, model)}
        about["in_blocks"] = [name for name in layers_in_blocks(plan) if name not in about["kept_in_float"]]
    save(graph, path, about | {"fused": graph.fused})
    return about


def _least(*limits: int | None) -> int | None:
    return min(filter(None, limits), default=None)


def open_file(path: Path, device: torch.device, brief: bool = False, trace: Path | None = None) -> Encoder | Generator:
    session = Session(path, device, brief, trace)
    if session.precision == "int8" and device.type == "cuda":
        raise Unsupported(_INT8_ON_CUDA)
    if not session.is_search:
        return Encoder(session)
    return Generator(session) if "input_ids" in session.inputs else Transcriber(session)


def _about_search(subject: Subject, decoding: Decoding) -> dict[str, Any]:
    """What the runner needs to know."""
    model, config, decoder = subject.model, subject.model.config, decoder_of(subject.model)
    about = {
        "settings": {k: v for k, v in decoding.settings.items() if isinstance(v, int | float | str | list)},
        "positions": _least(decoding.positions, decoder.longest),
        "end_tokens": decoding.end_tokens,
        "pad_token": decoding.pad_token,
        "samples": decoding.samples,
    }
    if decoding.whisper:
        features = [config.num_mel_bins, 2 * config.max_source_positions]
        about |= {"whisper": asdict(decoding.whisper), "features": features, "vocabulary": decoder.outputs}
    elif config.is_encoder_decoder:
        about |= {"start": decoding.start_token, "longest_input": encoder_of(model).longest}
    if backend := getattr(subject.tokenizer, "backend_tokenizer", None):
        about |= {"tokenizer": backend.to_str(), "unknown": subject.tokenizer.unk_token}
    return about


def verify_encoder(subject: Subject, runner: Any, length: int | None = None, plan: Plan | None = None) -> None:
    """On a fresh copy of the original: BigBird gives up its sparse attention for good after one short input."""
    exact = replace(subject, model=shared_copy(subject.model).to(torch.float32))
    traced = is_traced(exact.model.config, exact.task)
    longest = runner.session.about.get("longest_input")
    batch = tracing.example(exact, True, length, longest) if traced else probe.probe_batch(exact.model)
    if longest:
        batch = {name: value[:, :longest] for name, value in batch.items()}
    if not plan:
        probe.verify(exact, lambda batch: runner(**batch), batch, _HALF_ERROR if runner.precision == "fp16" else None)
        return
    batches, simulation = [batch], _simulation(subject, runner, plan)
    if "input_ids" in batch:
        more = samples.random_tokens(exact.model.config, [min(8, batch["input_ids"].shape[1])] * _MORE_ROWS, seed=1)
        batches.append(place(more, exact.device, torch.float32))
    probe.verify_rounding(exact, lambda batch: runner(**batch), lambda batch: simulation(**batch), batches)


def _simulation(subject: Subject, runner: Any, plan: Plan) -> PreTrainedModel:
    """The original with the rounding that an int8 file says it has."""
    model, about = subject.model, runner.session.about
    stacks = [decoder_of(model)] if subject.task.generates else []
    if not about.get("traced") and (model.config.is_encoder_decoder or not stacks):
        stacks.append(encoder_of(model))
    return int8.simulation(model, plan, about["kept_in_float"], of_kind(Embedding, chain(*stacks)))


def verify_generator(
    subject: Subject, open_runner: Callable[[], Any], decoding: Decoding, plan: Plan | None = None
) -> tuple[Batch, Batch]:
    """The file searches a few steps, and the original scores what it found: equal tokens alone would prove little.

    An int8 file, which has a `plan`, is held to the original with its rounding simulated.
    Returns the file's inputs and outputs. A runner that no one else holds is freed before the original runs.
    """
    exact = moved(subject.model, subject.device, torch.float32)
    brief, config = decoding_of(exact, decoding.given | _BRIEF), exact.config
    if decoding.whisper:
        window = 2 * config.max_source_positions * HOP
        if subject.processor is None:  # as for a model built from a config, which so needs no audio reader
            wave = np.random.default_rng(0).uniform(-0.1, 0.1, (1, min(window, RATE))).astype(np.float32)
        else:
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
    inputs, outputs = runner.exchange(**given, **_BRIEF)
    allowed = _HALF_SCORE_ERROR if runner.precision == "fp16" else _SCORE_ERROR
    scorer = _simulation(subject, runner, plan) if plan else exact
    del runner

    tokens = decoding.until_end(outputs["sequences"][0, 0, prompt_length(exact, batch) :].tolist())
    row, claimed = {name: value[:1] for name, value in batch.items()}, float(outputs["sequence_scores"][0, 0])
    score = sum(token_scores(scorer, brief, row, tokens, beams=2)) / len(tokens)
    if plan:
        sequence = outputs["sequences"][:1, 0, : prompt_length(exact, batch) + len(tokens) - 1].to(exact.device).long()
        rounding = int8.logit_error(exact, scorer, row, sequence, len(tokens))
        if not rounding <= _RUINED_SCORE_ERROR:
            raise Unsupported(probe.RUINED.format(f"changes a logit by {rounding:.1f}"))
        allowed += _ROUNDING_FACTOR * rounding / len(tokens) ** 0.5  # the score is a mean over the tokens
    if not abs(claimed - score) <= allowed:
        raise Unsupported(
            f"The file differs from the original on a probe: it scores {claimed:.4f} for a sequence that the original "
            f"scores {score:.4f}."
        )
    return inputs, outputs
