"""From what a user names to a model that is ready to measure."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import torch
import transformers
from torch import nn
from transformers import (
    AutoFeatureExtractor,
    AutoImageProcessor,
    AutoModel,
    AutoProcessor,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
)

from workbench.errors import BadArgument, Overflow
from workbench.files import as_path
from workbench.hub.reading import read_config, reading
from workbench.models import sentences
from workbench.models.copies import model_in, moved
from workbench.models.devices import choose_device, choose_dtype, dtype_name
from workbench.models.sentences import Sentences
from workbench.tasks import Task, class_name, encoder_name, task_of

T = TypeVar("T")
OVERFLOW_NOTE = "This model overflows in float16, so it runs in float32."
_SPARE = re.compile(
    r"pooler|seq_relationship|position_ids|masked_spec_embed|masked_bias|attn\.bias"
)  # from pretraining


@dataclass(frozen=True, repr=False)
class Subject:
    """A model on its device, with the processor that turns inputs into its tensors."""

    name: str
    model: PreTrainedModel
    processor: Any = None
    notes: tuple[str, ...] = ()  # what a reader of the results should know about how it was loaded
    sentences: Sentences = field(default_factory=Sentences)
    origin: str | None = None  # the Hub id or folder that gives this very model again, if it came from one
    missing_weights: frozenset[str] = frozenset()  # those that the checkpoint lacks, and so are random

    @property
    def task(self) -> Task:
        return task_of(self.model)

    @property
    def device(self) -> torch.device:
        return self.model.device

    @property
    def dtype(self) -> torch.dtype:
        return self.model.dtype

    @property
    def tokenizer(self) -> Any:
        return getattr(self.processor, "tokenizer", self.processor)

    @property
    def in_code(self) -> str:
        """What generated Python passes for it."""
        return repr(self.origin) if self.origin else "your_model"

    def __repr__(self) -> str:
        return f"Subject({self.name}, {self.task.name}, {self.device}, {dtype_name(self.dtype)})"


ModelLike: TypeAlias = "str | os.PathLike[str] | nn.Module | Subject"


def load(
    model: ModelLike,
    processor: Any = None,
    device: str | torch.device = "auto",
    dtype: str | torch.dtype = "auto",
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> Subject:
    """Load a Hub id or a folder, or wrap a transformers model, a `SentenceTransformer` or a `CrossEncoder`.

    `device="auto"` is CUDA if present, and `dtype="auto"` is float16 there and float32 on a CPU. A loaded model keeps
    its own device and dtype, and an explicit value copies it.
    """
    attempt = partial(load_once, model, device, processor=processor, revision=revision, trust=trust_remote_code)
    return with_float32_fallback(attempt, model, dtype)


def with_float32_fallback(attempt: Callable[[Any, tuple[str, ...]], T], model: ModelLike, dtype: Any) -> T:
    """Call `attempt(dtype, notes)`; and again in float32 if half precision was our own choice, and overflows."""
    try:
        return attempt(dtype, ())
    except Overflow:
        if dtype != "auto" or isinstance(model, Subject | nn.Module):
            raise
    return attempt("float32", (OVERFLOW_NOTE,))


def load_once(
    model: ModelLike,
    device: Any,
    dtype: Any,
    notes: tuple[str, ...],
    processor: Any = None,
    revision: str | None = None,
    trust: bool = False,
) -> Subject:
    """`load` in one precision. Where that is half by our own choice, a first call may raise `Overflow`."""
    if isinstance(processor, str | os.PathLike):
        raise BadArgument(f"processor must be loaded already, as by AutoTokenizer.from_pretrained({str(processor)!r}).")
    if isinstance(model, nn.Module):
        model = wrap(model, revision)
        if processor is None and model.processor is None and (name := model.model.name_or_path):
            processor = read_processor(name, model.task, revision=revision, trust_remote_code=trust)
    if isinstance(model, Subject):
        if len(devices := {str(parameter.device) for parameter in model.model.parameters()}) > 1:
            raise BadArgument(f"{model.name} is spread over {', '.join(sorted(devices))}. Load it on one device.")
        place = choose_device(model.device if device == "auto" else device)
        precision = choose_dtype(model.dtype if dtype == "auto" else dtype, place)
        processor = model.processor if processor is None else processor
        return replace(model, model=moved(model.model, place, precision), processor=processor)

    place = choose_device(device)
    options = {"revision": revision, "trust_remote_code": trust}
    subject = _read_model(_name(model), choose_dtype(dtype, place), **options)
    subject.model.to(place)
    if dtype == "auto" and subject.dtype == torch.float16 and _overflows(subject.model):
        raise Overflow(f"{subject.name} overflows in float16.")
    origin = None
    if processor is None and not revision and not trust:
        origin = str(Path(subject.name).absolute()) if Path(subject.name).is_dir() else subject.name
    if processor is None:
        processor = read_processor(subject.name, subject.task, **options)
    subject = replace(subject, processor=processor, origin=origin, notes=(*subject.notes, *notes))
    return _with_sentences(subject, subject.name, revision)


def wrap(holder: nn.Module, revision: str | None = None) -> Subject:
    """A loaded model as it is. No tokenizer is read."""
    model = model_in(holder)
    subject = Subject(model.name_or_path or type(model).__name__, model)
    if model is holder:
        return _with_sentences(subject, subject.model.name_or_path, revision)
    if not hasattr(holder, "tokenizer"):
        raise BadArgument(f"A {type(holder).__name__} cannot be measured. Pass the transformers model inside it.")
    found = sentences.of_object(holder)
    return replace(subject, processor=holder.tokenizer, sentences=found, notes=found.notes)


def config_of(model: "ModelLike | PreTrainedConfig") -> tuple[PreTrainedConfig, Task]:
    """A model's config and task, with no download of weights."""
    if isinstance(model, Subject):
        model = model.model
    if isinstance(model, nn.Module):
        return model_in(model).config, task_of(model_in(model))
    config = model if isinstance(model, PreTrainedConfig) else _read_config(_name(model))
    return config, task_of(config)


def _read_config(name: str, **options: Any) -> PreTrainedConfig:
    config = read_config(name, **options)
    if sentences.pools(name, options.get("revision")):  # its config may still name the head that it was trained with
        config.architectures = [encoder_name(config) or "AutoModel"]
    return config


def _with_sentences(subject: Subject, name: str, revision: str | None) -> Subject:
    if not name or not subject.task.in_sentence_transformers:
        return subject
    found = sentences.of_checkpoint(name, revision)
    return replace(subject, sentences=found, notes=(*subject.notes, *found.notes))


def _name(model: object) -> str:
    if not isinstance(model, str | os.PathLike):
        raise BadArgument(f"Expected a Hub id, a folder or a transformers model, and got {type(model).__name__}.")
    name = os.path.expanduser(model)  # noqa: PTH111  (Path would rewrite the slash of a Hub id on Windows)
    as_path(name)  # refuses a name that no folder could have
    return name if os.path.isdir(name) else name.strip()  # noqa: PTH112


def _read_model(name: str, dtype: torch.dtype, **options: Any) -> Subject:
    config = _read_config(name, **options)
    remote = options["trust_remote_code"] and "AutoModel" in (getattr(config, "auto_map", None) or ())
    kind = AutoModel if remote else getattr(transformers, class_name(config) or "AutoModel")
    notes = []
    with reading(name):
        model, info = kind.from_pretrained(name, dtype=dtype, output_loading_info=True, **options)
        in_head = [key for key in info["missing_keys"] if not key.startswith(f"{model.base_model_prefix}.")]
        if in_head and model is not model.base_model and not model.can_generate():  # as in some embedding models
            notes.append(f"The checkpoint lacks the head of {type(model).__name__}, so its encoder alone is used.")
            model, info = AutoModel.from_pretrained(name, dtype=dtype, output_loading_info=True, **options)
    if missing := [key for key in info["missing_keys"] if "masked_spec_embed" not in key]:  # only training reads it
        notes.append(f"The checkpoint lacks {_some(missing)}, so random values stand in.")
    unused = [key for key in info["unexpected_keys"] if not _SPARE.search(key)]
    if unused and not (notes or sentences.pools(name, options["revision"])):
        notes.append(f"The checkpoint is loaded as {type(model).__name__}, which has no use for {_some(unused)}.")
    return Subject(name, model.eval(), notes=tuple(notes), missing_weights=frozenset(info["missing_keys"]))


def _some(keys: list[str]) -> str:
    return min(keys) + (f" and {len(keys) - 1} more" if keys[1:] else "")


def _overflows(model: PreTrainedModel) -> bool:
    if not task_of(model).takes_text:
        return False
    with torch.no_grad():
        output = model(**{name: value.to(model.device) for name, value in model.dummy_inputs.items()})
    return not output[0].isfinite().all()


def read_processor(name: str, task: Task, **options: Any) -> Any:
    """None where there is none: such a model takes tensors."""
    is_text = task.takes_text
    files = ("token*", "vocab*") if is_text else ("preprocessor_config.json", "processor_config.json")
    if task.takes == "tensors" or (Path(name).is_dir() and not any(any(Path(name).glob(file)) for file in files)):
        return None
    has_tokenizer = task.generates or (
        task.writes_text and (not Path(name).is_dir() or Path(name, "vocab.json").exists())
    )
    others = AutoImageProcessor if task.takes == "images" else AutoProcessor if has_tokenizer else AutoFeatureExtractor
    with reading(name):
        found = (AutoTokenizer if is_text else others).from_pretrained(name, **options)
    # Without its vocabulary file, transformers makes a tokenizer of special tokens alone.
    return None if is_text and len(found) - len(found.added_tokens_decoder) < 2 else found
