"""From what a user names to a model that is ready to measure."""

import fnmatch
import inspect
import os
import re
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import torch
import transformers
from torch import nn
from transformers import AutoModel, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

import workbench.kernels.threads  # noqa: F401  (loading starts OpenMP's threads, and this lets a process fork after that)
from workbench.errors import BadArgument, Overflow, Unsupported
from workbench.files import as_path
from workbench.hub.checkpoints import fetched
from workbench.hub.reading import Checkpoint, Unanswered, check_name, hub_id, read_config, reading
from workbench.hub.unread import notes_on_files, refuse_later_stages
from workbench.models.copies import model_in, moved
from workbench.models.devices import choose_device, choose_dtype, dtype_name
from workbench.models.loading import adapters, sentences
from workbench.models.loading.adapters import SavedAdapter
from workbench.models.loading.sentences import Sentences
from workbench.tasks import Task, class_name, encoder_name, task_of
from workbench.tasks.definitions import SPARSE_EMBEDDING

T = TypeVar("T")
OVERFLOW_NOTE = "This model overflows in float16, so it runs in float32."
GIVE_A_TOKENIZER = (
    "Copy its base model's tokenizer files into its folder, or give one with "
    "wb.load(model, processor=AutoProcessor.from_pretrained(its_base_model))."
)
_TOKENIZER_FILES = ("token*", "vocab*", "*.model", "*.spm")
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
# Weights that are left from pretraining.
_SPARE = re.compile(r"pooler|seq_relationship|position_ids|masked_spec_embed|masked_bias|attn\.bias")
# Weights that only training reads, and buffers that a model computes for itself.
_NEEDLESS = re.compile(r"masked_spec_embed|mask_token|num_batches_tracked|position_ids|inv_freq")


@dataclass(frozen=True, repr=False)
class Subject:
    """A model on its device, with the processor that turns inputs into its tensors."""

    name: str
    model: PreTrainedModel
    processor: Any = None
    notes: tuple[str, ...] = ()  # what a reader of the results should know about how it was loaded
    sentences: Sentences = field(default_factory=Sentences)
    origin: str | None = None  # the Hub id or folder that gives this very model again, if it came from one
    processor_is_given: bool = False  # by the user, in place of the model's own
    is_trusted: bool = False  # whether the user let its checkpoint's own code run

    @property
    def task(self) -> Task:
        is_sparse = self.sentences.pooling and self.sentences.pooling.splade_logs
        return SPARSE_EMBEDDING if is_sparse else task_of(self.model)

    @property
    def device(self) -> torch.device:
        return self.model.device

    @property
    def dtype(self) -> torch.dtype:
        return self.model.dtype

    @property
    def tokenizer(self) -> Any:
        """None where the processor has none, as a feature extractor alone."""
        is_one = isinstance(self.processor, PreTrainedTokenizerBase) or self.task.takes_text
        return getattr(self.processor, "tokenizer", self.processor if is_one else None)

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
    """Load a Hub id or a folder, or wrap a model of transformers, sentence-transformers or peft.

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
    is_given = processor is not None
    if is_given and (processor := _with_vocabulary(processor)) is None:
        raise BadArgument(f"The tokenizer that was given has no vocabulary: its files are missing. {GIVE_A_TOKENIZER}")
    if isinstance(model, nn.Module):
        model = replace(wrap(model, revision), is_trusted=trust)
        if processor is None and model.processor is None and (name := model.model.name_or_path):
            processor = _limited(read_processor(name, model.task, revision, trust), model)
    if isinstance(model, Subject):
        if len(devices := {str(parameter.device) for parameter in model.model.parameters()}) > 1:
            raise BadArgument(f"{model.name} is spread over {', '.join(sorted(devices))}. Load it on one device.")
        place = choose_device(model.device if device == "auto" else device)
        precision = choose_dtype(model.dtype if dtype == "auto" else dtype, place)
        processor, is_given = model.processor if processor is None else processor, is_given or model.processor_is_given
        placed = moved(model.model, place, precision)
        return replace(model, model=placed, processor=processor, processor_is_given=is_given)

    place = choose_device(device)
    checkpoint = Checkpoint(_name(model), revision)
    refuse_later_stages(checkpoint)
    adapter = SavedAdapter.of(checkpoint)
    subject = _read_model(checkpoint, choose_dtype(dtype, place), adapter=adapter, trust=trust)
    subject.model.to(place)
    if dtype == "auto" and subject.dtype == torch.float16 and _overflows(subject.model):
        raise Overflow(f"{subject.name} overflows in float16.")
    origin = None
    if processor is None and not revision and not trust:
        origin = str(Path(subject.name).absolute()) if Path(subject.name).is_dir() else subject.name
    sources = [checkpoint, adapter.base] if adapter else [checkpoint]  # what a fine-tune did not save is its base's
    subject = _with_sentences(subject, _with_modules(sources) if subject.task.takes_text else None)
    if processor is None:
        processor = _limited(_first_processor(sources, subject.task, trust), subject)
    subject = replace(subject, processor=processor, origin=origin, processor_is_given=is_given, is_trusted=trust)
    if subject.task.writes_text and subject.tokenizer is None:
        lacking = f"{subject.name} has no tokenizer files, so its tokens cannot be put in words. {GIVE_A_TOKENIZER}"
        notes = (lacking, *notes)
    return replace(subject, notes=(*subject.notes, *notes_on_files(checkpoint), *notes))


def load_partial(folder: Path, variant: str, device: torch.device) -> PreTrainedModel:
    """In float32, from a checkpoint that lacks some weights on purpose. The caller fills those in."""
    kind = getattr(transformers, class_name(read_config(str(folder))) or "AutoModel")
    model, info = kind.from_pretrained(folder, variant=variant, dtype=torch.float32, output_loading_info=True)
    _drop_random_poolers(model, set(info["missing_keys"]))
    return model.to(device)


def wrap(wrapper: nn.Module, revision: str | None = None) -> Subject:
    """A loaded model as it is, or with an adapter, a merged copy. No tokenizer is read."""
    notes = (adapters.NOTE,) if adapters.is_adapted(wrapper) else ()
    model = model_in(wrapper := adapters.merged(wrapper))
    subject = Subject(model.name_or_path or type(model).__name__, model, notes=notes)
    if model is wrapper:
        name = model.name_or_path
        is_worth_asking = name and (subject.task.answer in ("embedding", "relevance") or Path(name).is_dir())
        try:  # the model that was given is whole without its checkpoint's later stages
            with_stages = _with_sentences(subject, Checkpoint(name, revision) if is_worth_asking else None)
        except Unanswered:
            unasked = f"The Hub cannot be asked whether {name} has a pooling, so outputs end at the model's own."
            return replace(subject, notes=(*notes, unasked))
        return subject if with_stages.sentences.unfollowed else with_stages
    if not hasattr(wrapper, "tokenizer"):
        raise BadArgument(f"A {type(wrapper).__name__} cannot be measured. Pass the transformers model inside it.")
    found = sentences.of_object(wrapper)
    return replace(subject, processor=wrapper.tokenizer, sentences=found, notes=(*notes, *found.notes))


def config_of(model: "ModelLike | PreTrainedConfig") -> tuple[PreTrainedConfig, Task]:
    """A model's config and task, with no download of its weights, other than an adapter's.

    Raises `Unsupported` for an adapter that cannot be merged.
    """
    if isinstance(model, Subject):
        model = model.model
    if isinstance(model, nn.Module):
        adapters.check(model)
        return model_in(model).config, task_of(model_in(model))
    if not isinstance(model, PreTrainedConfig):
        checkpoint = Checkpoint(_name(model))
        model = _read_config(checkpoint, SavedAdapter.of(checkpoint))
    return model, task_of(model)


def _read_config(checkpoint: Checkpoint, adapter: SavedAdapter | None, trust: bool = False) -> PreTrainedConfig:
    source = adapter.base if adapter and not checkpoint.holds("config.json") else checkpoint
    with adapter.reading_base() if adapter else nullcontext():
        try:
            config = read_config(source.name, revision=source.revision, trust_remote_code=trust)
        except BadArgument:
            sentences.pooled_by(source)  # it may keep its model in a module's folder, which has a refusal of its own
            raise
        sources = [checkpoint, adapter.base] if adapter else [checkpoint]
        pooled_by = sentences.pooled_by(_with_modules(sources)) if _may_take_text(config) else None
    named = adapter.adapt(config) if adapter and not adapter.is_embedded else None
    if named and named != encoder_name(config):  # the adapter put a head on an embedder's weights
        return config
    if pooled_by == "Pooling":  # its config may still name the head that it was trained with
        config.architectures = [encoder_name(config) or "AutoModel"]
    elif pooled_by:
        config.architectures = [MODEL_FOR_MASKED_LM_MAPPING_NAMES.get(config.model_type, "AutoModel")]
    return config


def _may_take_text(config: PreTrainedConfig) -> bool:
    return task_of(config).takes not in ("images", "audio")


def _with_modules(sources: list[Checkpoint]) -> Checkpoint:
    """The first that lists sentence-transformers' modules, or else the last."""
    return next((source for source in sources[:-1] if source.json("modules.json")), sources[-1])


def _with_sentences(subject: Subject, checkpoint: Checkpoint | None) -> Subject:
    task, config = subject.task, subject.model.config
    if not task.takes_text:
        return subject
    if checkpoint:
        found = sentences.of_checkpoint(checkpoint, config, classifies=task.pools)
    else:
        found = sentences.of_classifier(config, None) if task.pools else Sentences()
    is_unknown = task.name == "forward-pass" and subject.model is subject.model.base_model  # as with code of its own
    is_bare = task.name == "feature-extraction" or is_unknown
    if found.pooling and not (task.name == "fill-mask" if found.pooling.splade_logs else is_bare):
        return subject  # its user put another head on an embedder's weights
    return replace(subject, sentences=found, notes=(*subject.notes, *found.notes))


def _name(model: object) -> str:
    if not isinstance(model, str | os.PathLike):
        part = next((part for part in ("model_body", "model") if hasattr(model, part)), None)  # SetFit's; a pipeline's
        raise BadArgument(
            f"Expected a Hub id, a folder or a transformers model, and got {type(model).__name__}."
            + (f" Pass its .{part}." if part else "")
        )
    name = os.path.expanduser(model)  # noqa: PTH111  (Path would rewrite the slash of a Hub id on Windows)
    as_path(name)  # refuses a name that no folder could have
    check_name(name := name if os.path.isdir(name) else hub_id(name.strip()))  # noqa: PTH112
    return name


def _read_model(checkpoint: Checkpoint, dtype: torch.dtype, adapter: SavedAdapter | None, trust: bool) -> Subject:
    config, source = _read_config(checkpoint, adapter, trust), adapter.base if adapter else checkpoint
    own_code = [entry for entry in getattr(config, "auto_map", None) or () if entry.startswith("AutoModel")]
    kind = AutoModel if trust and "AutoModel" in own_code else getattr(transformers, class_name(config) or "AutoModel")
    read = partial(_from_pretrained, source, dtype=dtype, trust_remote_code=trust)
    notes, remarks = [], [adapters.NOTE] if adapter else []
    with reading(source.name):
        if task_of(config).generates:
            source.json("generation_config.json")  # transformers would pass over one that it cannot fetch or read
        if adapter and not adapter.is_embedded:
            model, info = read(kind, config=config, ignore_mismatched_sizes=True)
            missing = {*info["missing_keys"], *(key for key, *_ in info["mismatched_keys"])}
            model = adapter.merged_into(model, missing)
        else:
            model, info = read(kind)
            in_head = [key for key in info["missing_keys"] if not key.startswith(f"{model.base_model_prefix}.")]
            if in_head and model is not model.base_model and not model.can_generate():  # as in some embedding models
                notes.append(f"The checkpoint lacks the head of {type(model).__name__}, so its encoder alone is used.")
                model, info = read(AutoModel)
            model, missing = adapters.merged(model), set(info["missing_keys"])
    or_trust = " If you trust its own code, use wb.load(..., trust_remote_code=True)." * bool(own_code and not trust)
    missing -= _drop_random_poolers(model, missing)
    if lacking := [key for key in missing if not _NEEDLESS.search(key)]:
        raise BadArgument(
            f"{checkpoint.name} lacks {_some(lacking)}, so {type(model).__name__} would compute with random values. "
            f"Save the whole model again, or give the model as an object.{or_trust}"
        )
    unused = [key for key in info["unexpected_keys"] if not _SPARE.search(key)]
    if unused and not (notes or adapter or (_may_take_text(config) and sentences.pooled_by(checkpoint))):
        named = (config.architectures or ["AutoModel"])[0]
        if not hasattr(transformers, named) and not (trust and own_code):
            raise Unsupported(
                f"{checkpoint.name} is a {named}, which transformers lacks, and {type(model).__name__} would leave out "
                f"{_some(unused)}. For that part alone, give AutoModel.from_pretrained({checkpoint.name!r}).{or_trust}"
            )
        notes.append(f"The checkpoint is loaded as {type(model).__name__}, which has no use for {_some(unused)}.")
    if own_code and type(model).__module__.startswith("transformers."):
        notes.append(f"The checkpoint's own code (auto_map) is not run: it is transformers' {type(model).__name__}.")
    if model.can_generate() and (prefix := getattr(config, "prefix", None)):
        notes.append(f"The config's prefix {prefix!r:.80} is not put before texts, as generate() does not put it.")
    return Subject(checkpoint.name, model.eval(), notes=(*notes, *remarks))


def _from_pretrained(source: Checkpoint, kind: Any, **options: Any) -> tuple[PreTrainedModel, dict[str, Any]]:
    """The model, and which weights were missing or unused."""
    if options["trust_remote_code"]:  # its code must be in the cache, beside its weights
        for file in fnmatch.filter(source.files(), "*.py"):
            source.file(file)
    model, info = kind.from_pretrained(fetched(source), revision=source.revision, output_loading_info=True, **options)
    model.name_or_path = model.config.name_or_path = source.name
    return model, info


def _drop_random_poolers(model: PreTrainedModel, missing: set[str]) -> set[str]:
    """Remove each optional pooler that the checkpoint lacks, unless a head may read it. Returns its weights' names."""
    task = task_of(model)
    if task.pools or (task.name == "forward-pass" and model is not model.base_model and not model.can_generate()):
        return set()
    keys = {key for key in missing if "pooler" in key.split(".")}
    owners = {key: model.get_submodule(key.partition("pooler")[0].rstrip(".")) for key in keys}
    dropped = {key for key in keys if "add_pooling_layer" in inspect.signature(type(owners[key])).parameters}
    for key in dropped:
        owners[key].pooler = None
    return dropped


def _some(keys: list[str]) -> str:
    return min(keys) + (f" and {len(keys) - 1} more" if keys[1:] else "")


def _overflows(model: PreTrainedModel) -> bool:
    if not task_of(model).takes_text:
        return False
    with torch.no_grad():
        output = model(**{name: value.to(model.device) for name, value in model.dummy_inputs.items()})
    return not output[0].isfinite().all()


def _first_processor(sources: list[Checkpoint], task: Task, trust: bool) -> Any:
    """That of an adapter, if it was saved with all that the task needs, or else the last source's."""
    needed = ["tokenizer_config.json"] if task.takes_text or task.writes_text else []
    needed += [] if task.takes_text else ["*processor_config.json"]
    whole = (source for source in sources[:-1] if all(fnmatch.filter(source.files(), file) for file in needed))
    source = next(whole, sources[-1])
    return read_processor(source.name, task, source.revision, trust)


def _limited(tokenizer: Any, subject: Subject) -> Any:
    """sentence-transformers' length limit holds even where the tokenizer's own is lower."""
    if tokenizer is not None and (longest := subject.sentences.longest):
        tokenizer.model_max_length = max(tokenizer.model_max_length, longest)
    return tokenizer


def read_processor(name: str, task: Task, revision: str | None = None, trust: bool = False) -> Any:
    """None where there is none: such a model takes tensors."""
    checkpoint, is_folder = Checkpoint(name, revision), Path(name).is_dir()
    files = _TOKENIZER_FILES if task.takes_text else _PROCESSOR_FILES
    if task.takes == "tensors" or (is_folder and not checkpoint.holds(*files)):
        return None
    writes_words = task.writes_text and (not is_folder or checkpoint.holds("vocab.json", "tokenizer.json"))
    if task.takes == "audio":
        loader = transformers.AutoProcessor if writes_words else transformers.AutoFeatureExtractor
    else:
        loader = transformers.AutoTokenizer if task.takes_text else transformers.AutoImageProcessor
    return _with_vocabulary(checkpoint.processor(loader, task.takes_text or writes_words, trust_remote_code=trust))


def _with_vocabulary(processor: Any) -> Any:
    """Without its files, transformers makes a tokenizer of special tokens alone. What is left without that one."""
    tokenizer = getattr(processor, "tokenizer", processor)
    if isinstance(tokenizer, PreTrainedTokenizerBase) and len(tokenizer) - len(tokenizer.added_tokens_decoder) < 2:
        return getattr(processor, "feature_extractor", None)
    return processor
