"""Our reading of a model, held against the call that its user would make: `encode()`, `generate()` or `pipeline()`.

A comparison feeds the original and the variants our own reading, so it cannot see a wrong one. Here the model's own
library starts from a raw input. It must feed the model our batch, and make our answer of the outputs.
"""

import copy
import functools
import itertools
import json
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from PIL import Image
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput

from workbench.data import chat
from workbench.data.inputs import prepare
from workbench.data.preprocessing import longest_input, position_count
from workbench.errors import Unsupported, WorkbenchError, explain
from workbench.hub.checkpoints import fetched
from workbench.hub.reading import Checkpoint, quiet, without_progress_bars
from workbench.models.copies import model_in, shared_copy
from workbench.models.generation import Decoding, decoding_of
from workbench.models.generation.whisper import WHISPER_EXTRAS
from workbench.models.loading import Subject, adapters
from workbench.models.loading.sentences import CROSS_ENCODER, kind_of
from workbench.models.pooling import activate
from workbench.tasks import Batch
from workbench.tasks.base import Rows
from workbench.tasks.tensors import real_outputs

_TEXT, _SECOND = "The Café is OPEN", "Thanks!"  # with what normalizers change
_SAMPLES = 8000  # of audio
_MOST_WORDS = 40_000  # of the text that shows where inputs are cut
_SAME, _SAME_IN_HALF, _SAME_IF_LOSSY = 1e-3, 0.1, 0.5  # relative errors
_BRIEF = {"num_beams": 1, "num_return_sequences": 1, "min_new_tokens": 0, "max_new_tokens": 3}
_PIPELINE = "pipeline()"
_ALONE = "For the transformers model alone, save wb.load(model).model with save_pretrained(), and give that folder."
# By a task's name and input. transformers has none for question answering or for text to text: there, the user's own
# call is the tokenizer's and the model's, which is how the original runs.
_PIPELINES = {
    ("text-classification", "text"): "TextClassificationPipeline",
    ("text-classification", "pairs"): "TextClassificationPipeline",
    ("token-classification", "text"): "TokenClassificationPipeline",
    ("fill-mask", "text"): "FillMaskPipeline",
    ("feature-extraction", "text"): "FeatureExtractionPipeline",
    ("text-generation", "text"): "TextGenerationPipeline",
    ("image-classification", "images"): "ImageClassificationPipeline",
    ("feature-extraction", "images"): "ImageFeatureExtractionPipeline",
    ("audio-classification", "audio"): "AudioClassificationPipeline",
    ("automatic-speech-recognition", "audio"): "AutomaticSpeechRecognitionPipeline",
}


class PipelineCheck(NamedTuple):
    """All empty where nothing is read: a model that takes tensors has no other call to be held to."""

    call: str = ""
    notes: list[str] = []  # noqa: RUF012


def check(subject: Subject, decoding: Decoding | None) -> PipelineCheck:
    """Raise `Unsupported` unless our reading is shown to be the model's. It costs one call on a few tokens, or less."""
    sentences, advice = subject.sentences, _ALONE
    if sentences.unfollowed:
        raise Unsupported(
            f"{subject.name} uses what the workbench does not follow of sentence-transformers, so its answers here "
            f"would be wrong: {', '.join(sentences.unfollowed)}. wb.jagged.substitute() still speeds up the object "
            f"that sentence-transformers loads. {advice}"
        )
    if decoding and decoding.whisper:
        call, compare = "Whisper's own generate()", functools.partial(_against_whisper, subject.model, decoding)
        advice = "Give language and task in generate."
    elif _has_wrapper(subject):
        call, compare = _call_of(sentences.kind or ""), functools.partial(_against_sentence_transformers, subject)
        if not find_spec("sentence_transformers"):
            note = f"Install sentence-transformers to have the answers here checked against {call}."
            return PipelineCheck(notes=[note])
    elif subject.processor is not None and (name := _PIPELINES.get((subject.task.name, subject.task.takes))):
        call, compare = _PIPELINE, functools.partial(_against_pipeline, subject, name)
    else:
        return PipelineCheck()
    if difference := _attempt(call, compare, _ALONE):
        raise Unsupported(f"The answers here would not be those of {call}: {difference}. {advice}")
    return PipelineCheck(call)


def verify_conversion(original: nn.Module, converted: nn.Module, is_lossy: bool = False) -> None:
    """Of a sentence-transformers object. Any other conversion reads nothing, and its probe has called the model."""
    if not (kind := kind_of(original)):
        return

    def difference() -> str:
        items = [(_TEXT, _SECOND), (_SECOND, _SECOND)] if kind == CROSS_ENCODER else [_TEXT, _SECOND]
        want, got = _answers(_around(original, shared_copy(model_in(original))), items), _answers(converted, items)
        allowed = _SAME_IF_LOSSY if is_lossy else _SAME if model_in(original).dtype.itemsize > 2 else _SAME_IN_HALF
        return _difference_in_answers(want, got, allowed, least_size=float(kind == CROSS_ENCODER))

    if found := _attempt(_call_of(kind), difference, "Convert the transformers model inside it instead."):
        raise Unsupported(f"The converted model differs from the original in {_call_of(kind)}: {found}.")


def verify_answers(subject: Subject, items: list[Any], ours: list[Any], longest: int | None, **options: Any) -> None:
    """Raise `Unsupported` unless the model's own call gives these values for each of these raw inputs.

    They are an embedding, or the highest scores in falling order. The texts were cut at `longest` tokens.
    """
    sentences, name = subject.sentences, _PIPELINES.get((subject.task.name, subject.task.takes))
    if _has_wrapper(subject):
        if subject.processor_is_given or not find_spec("sentence_transformers"):
            return
        call = _call_of(sentences.kind or "")
    elif name and subject.task.pools:
        call = _PIPELINE
    else:
        return

    def difference() -> str:
        model, allowed = _Recorder(subject.model).model, _SAME if subject.dtype.itemsize > 2 else _SAME_IN_HALF
        if call == _PIPELINE:
            pipeline = _pipeline(subject, name or "", model)
            cut = {"truncation": True, "max_length": longest} if longest else {}
            given = [{"text": item[0], "text_pair": item[1]} if isinstance(item, tuple) else item for item in items]
            found = [pipeline(item, top_k=model.config.num_labels, **cut) for item in given]
            theirs = torch.tensor([[label["score"] for label in labels] for labels in found])
        else:
            wrapper, opened_dtype = _wrapper_around(subject, model)
            allowed = allowed if opened_dtype.itemsize > 2 else _SAME_IN_HALF
            wrapper.max_seq_length = min(filter(None, (wrapper.max_seq_length, longest)), default=None)
            theirs = torch.cat([_answers(wrapper, [item], **options) for item in items])
        if subject.task.pools:
            theirs = theirs.sort(descending=True).values[:, : len(ours[0])]
        return _difference_in_answers(theirs, torch.tensor(ours), allowed, least_size=float(subject.task.pools))

    if found := _attempt(call, difference, _ALONE):
        raise Unsupported(f"The answers to raw inputs would not be those of {call}: {found}.")


def _has_wrapper(subject: Subject) -> bool:
    """Whether its user's call is that of a sentence-transformers object."""
    sentences = subject.sentences
    return bool(sentences.kind and sentences.source is not None and (sentences.pooling or sentences.activation))


def _attempt(call: str, difference: Callable[[], str], advice: str) -> str:
    with quiet(), warnings.catch_warnings(action="ignore"), torch.no_grad(), torch.random.fork_rng(devices=[]):
        try:
            return difference()
        except (WorkbenchError, torch.OutOfMemoryError, MemoryError):
            raise
        except Exception as error:  # another library's call may raise anything
            cause = explain(error)[:300].rstrip(".")
            raise Unsupported(f"The check against {call} failed ({cause}). {advice}") from error


def _call_of(kind: str) -> str:
    return f"{kind}.{'predict' if kind == CROSS_ENCODER else 'encode'}()"


class _Recorder:
    """A copy of a model that keeps what its last call was fed, and what it gave, in float32."""

    class Stop(Exception):
        pass

    def __init__(self, model: PreTrainedModel) -> None:
        self.model, self._stops = shared_copy(model), False
        self.fed: Batch = {}
        self.outputs: Batch = {}
        forward = self.model.forward

        @functools.wraps(forward)
        def record(*first: Tensor, **others: Any) -> Any:
            named = dict(zip([model.main_input_name], first, strict=False)) | others
            self.fed = {name: value for name, value in named.items() if isinstance(value, Tensor)}
            if self._stops:
                raise self.Stop
            output = forward(*first, **others)
            floats = {name: value for name, value in output.items() if torch.is_tensor(value)}
            self.outputs = {name: value.to(torch.float32, copy=True) for name, value in floats.items()}
            return type(output)(**{**output, **{name: value.float() for name, value in floats.items()}})

        self.model.forward = record

    @contextmanager
    def inputs_only(self) -> Iterator[None]:
        """The call in it ends where it reaches the model."""
        self._stops = True
        with suppress(self.Stop):
            yield
        self._stops = False


def _against_whisper(original: PreTrainedModel, decoding: Decoding) -> str:
    """The prompt and the first tokens. The encoder is the same on both sides and costs the most, so noise stands in."""
    model, config = shared_copy(original), original.config
    noise = torch.randn(1, 4, config.d_model, generator=torch.Generator().manual_seed(0)).to(model.device, model.dtype)
    model.get_encoder().forward = lambda *_, **__: BaseModelOutput(last_hidden_state=noise)
    for name in WHISPER_EXTRAS:  # a note names those that are set
        vars(model.generation_config).pop(name, None)
    features = noise.new_zeros(1, config.num_mel_bins, 2 * config.max_source_positions)
    brief = decoding_of(model, decoding.given | _BRIEF | {"do_sample": False, "temperature": None})
    ours = brief.generate(model, brief.prompted(model, {"input_features": features}))[0].tolist()

    arguments = {name: value for name, value in brief.given.items() if value is not None}
    if "prompt_ids" in arguments:
        arguments["prompt_ids"] = torch.tensor(arguments["prompt_ids"], device=model.device)
    if "forced_decoder_ids" in arguments:
        model.generation_config.forced_decoder_ids = arguments.pop("forced_decoder_ids")
    if brief.whisper and not brief.whisper.languages:  # it refuses to be told the only language that it has
        arguments = {name: value for name, value in arguments.items() if name not in ("language", "task")}
    whole = {"return_dict_in_generate": True, "force_unique_generate_call": True}
    theirs = model.generate(features, **arguments | whole)["sequences"][0].tolist()
    return "" if ours == theirs else f"its tokens start {theirs}, and ours {ours}"


def _against_sentence_transformers(subject: Subject) -> str:
    sentences, recorder = subject.sentences, _Recorder(subject.model)
    wrapper, opened_dtype = _wrapper_around(subject, recorder.model)

    def item(text: str) -> Any:
        return (text, _SECOND) if sentences.kind == CROSS_ENCODER else text

    if subject.processor is not None and not subject.processor_is_given:
        words = min(longest_input(subject), sentences.longest or _MOST_WORDS, _MOST_WORDS) + 8
        items = [item(_TEXT), item(" ".join(itertools.islice(itertools.cycle(_TEXT.split()), words)))]
        for given, batch in zip(items, _our_batches(subject, items), strict=True):
            with recorder.inputs_only():
                _answers(wrapper, [given])
            fits = recorder.fed["input_ids"].shape[1] <= position_count(subject.model.config)  # or it fails there
            if fits and (found := _difference_in_inputs(recorder.fed, batch)):
                return found

    theirs, outputs = _answers(wrapper, [item(_TEXT)]), recorder.outputs
    if pooling := sentences.pooling:
        ours = pooling(outputs[pooling.source], recorder.fed["attention_mask"])
    else:
        ours = activate(sentences.activation or "linear", outputs["logits"])
    return _difference_in_answers(theirs, ours, _SAME if opened_dtype.itemsize > 2 else _SAME_IN_HALF)


def _wrapper_around(subject: Subject, model: PreTrainedModel) -> tuple[Any, torch.dtype]:
    """A copy of the subject's sentence-transformers object that holds this model, and the dtype that it was read in."""
    source, kind = subject.sentences.source, subject.sentences.kind
    opened = _opened(source, kind, subject.is_trusted) if isinstance(source, Checkpoint) else source
    assert opened is not None
    wrapper = _around(opened, model)
    for later in list(wrapper.children())[1:]:
        later.to(subject.device, torch.float32)
    return wrapper, model_in(opened).dtype


def _opened(checkpoint: Checkpoint, kind: str | None, trust: bool) -> nn.Module:
    """Its weights are mapped from the cached files, and are then replaced by the subject's.

    It is opened by folder, as is an adapter's base with .bin weights, for the reason that `fetched` gives.
    """
    adapter = adapters.SavedAdapter.of(checkpoint)
    base = adapter.base if adapter else checkpoint
    if not Path(checkpoint.name).is_dir():  # a model that came as an object may have left these out of the cache
        checkpoint.file("config.json")
        checkpoint.processor(transformers.AutoTokenizer, has_tokenizer=True, trust_remote_code=trust)
    weights, folder = fetched(base), checkpoint.folder
    with without_progress_bars(), tempfile.TemporaryDirectory() as scratch:
        if folder and base != checkpoint and weights != base.name:
            settings = checkpoint.json(adapters.CONFIG) | {"base_model_name_or_path": weights}
            folder = shutil.copytree(folder, Path(scratch, "adapter"), ignore=shutil.ignore_patterns("checkpoint-*"))
            Path(folder, adapters.CONFIG).write_text(json.dumps(settings), encoding="utf-8")
        loader = getattr(import_module("sentence_transformers"), kind or "")
        return loader(str(folder), device="cpu", local_files_only=True, trust_remote_code=trust)


def _around(wrapper: Any, model: PreTrainedModel) -> Any:
    """A copy that holds this model. Its tokenizer's tables are shared, since copying a large one takes a second."""
    return shared_copy(wrapper, {id(model_in(wrapper)): model, id(wrapper.tokenizer): copy.copy(wrapper.tokenizer)})


def _answers(wrapper: Any, items: list[Any], **options: Any) -> Tensor:
    """(items, width)"""
    call = wrapper.predict if kind_of(wrapper) == CROSS_ENCODER else wrapper.encode
    return call(items, convert_to_tensor=True, show_progress_bar=False, **options).to_dense().reshape(len(items), -1)


def _pipeline(subject: Subject, name: str, model: PreTrainedModel) -> Any:
    extractor = getattr(subject.processor, "feature_extractor", subject.processor)
    processors = {"images": {"image_processor": subject.processor}, "audio": {"feature_extractor": extractor}}
    parts = processors.get(subject.task.takes, {})
    parts["tokenizer"] = copy.copy(subject.tokenizer)  # a pipeline may set its padding side
    return getattr(transformers, name)(model=model, device=subject.device, **parts)


def _against_pipeline(subject: Subject, name: str) -> str:
    task, config, recorder = subject.task, subject.model.config, _Recorder(subject.model)
    ours, theirs = _raw_input(subject)
    pipeline = _pipeline(subject, name, recorder.model)
    [batch] = _our_batches(subject, [ours])

    if not task.pools:
        with recorder.inputs_only():
            pipeline(theirs, **({"prefix": "", "max_new_tokens": 1} if task.generates else {}))
        fed = {"input_ids": recorder.fed["input_ids"]} if task.generates else recorder.fed
        return _difference_in_inputs(fed, batch)
    best = pipeline(theirs, top_k=1)[0]
    if found := _difference_in_inputs(recorder.fed, batch):
        return found
    if activation := subject.sentences.activation:
        score = activate(activation, recorder.outputs["logits"])
        return _difference_in_answers(torch.tensor([[best["score"]]]), score, _SAME)
    # The pipeline names only the best label, where we name all that apply.
    if task.answer == "relevance" or config.problem_type == "multi_label_classification":
        return ""
    outputs = real_outputs({"logits": recorder.outputs["logits"]}, (), batch)
    labels = task.decode(outputs, batch, Rows(subject.name, config, tokenizer=None, count=1))
    return "" if labels == [best["label"]] else f"its label is {best['label']!r}, and ours {labels}"


def _raw_input(subject: Subject) -> tuple[Any, Any]:
    """As a run takes it, and as a pipeline does."""
    task = subject.task
    item: Any = _TEXT
    if task.takes == "pairs":
        return (_TEXT, _SECOND), {"text": _TEXT, "text_pair": _SECOND}
    if chat.has_template(subject):
        return _TEXT, [{"role": "user", "content": _TEXT}]
    if task.takes == "images":
        item = Image.radial_gradient("L").resize((48, 32)).convert("RGB")
    elif task.takes == "audio":
        item = np.sin(np.arange(_SAMPLES, dtype=np.float32))
    elif task.name == "fill-mask":
        item = f"{subject.tokenizer.mask_token} {_TEXT}"
    return item, item


def _our_batches(subject: Subject, items: list[Any]) -> list[Batch]:
    return prepare(subject, items, batch_size=1).batches


def _difference_in_inputs(theirs: Batch, ours: Batch) -> str:
    """Of one row. An input that only one side gives must be what the model takes it for when it is absent."""
    for name, want in theirs.items():
        absent = {"attention_mask": torch.ones_like, "token_type_ids": torch.zeros_like}.get(name)
        if name not in ours and not absent:
            return f"it also feeds the model {name}"
        got = ours[name].to(want) if name in ours else absent and absent(want)
        assert got is not None
        if got.shape != want.shape:
            return f"on a probe, its {name} have the shape {tuple(want.shape)}, and ours {tuple(got.shape)}"
        if not torch.allclose(got, want, rtol=0, atol=1e-2 * want.is_floating_point()):
            return f"on a probe, it feeds the model other {name}"
    return ""


def _difference_in_answers(theirs: Tensor, ours: Tensor, allowed: float, least_size: float = 0.0) -> str:
    theirs, ours = theirs.float().cpu(), ours.float().cpu()
    if theirs.shape != ours.shape:
        return f"it gives {theirs.shape[1]} values for an input, and we give {ours.shape[1]}"
    error = float((ours - theirs).norm() / theirs.norm().clamp(min=max(least_size, 1e-30)))
    return "" if error <= allowed else f"on a probe, our values are off by {error:.1%}"
