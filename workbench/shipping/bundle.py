"""All that lies between a model and raw inputs, as plain data: its tokenizer, its pooling and its labels."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from workbench.data.transcripts import long_form_of
from workbench.errors import BadArgument, Unsupported
from workbench.models.generation import Decoding, decoding_of
from workbench.models.generation.followed import for_our_search
from workbench.models.loading import Subject
from workbench.runtime.backends import EMBEDDING, HIDDEN_STATES, LOGITS, Backend
from workbench.runtime.ops import Operators
from workbench.runtime.pipelines import Pipeline, pipeline_for
from workbench.shipping.images import image_reading
from workbench.shipping.tokenizing import plain_tokenizer, text_reading
from workbench.shipping.waveforms import waveform_reading

NEW_TOKENS = 256  # where a checkpoint sets no limit, as in transformers' pipelines
_LIMITS = ("max_new_tokens", "max_length")
_NO_LIMIT = 20  # the max_length that transformers once wrote into every config
# By a task's name and input.
_PIPELINES = {
    ("feature-extraction", "text"): "embed",
    ("text-classification", "pairs"): "rerank",
    ("text-classification", "text"): "classify",
    ("token-classification", "text"): "tag",
    ("question-answering", "pairs"): "answer_question",
    ("fill-mask", "text"): "fill_mask",
    ("text2text-generation", "text"): "generate",
    ("text-generation", "text"): "generate",
    ("automatic-speech-recognition", "audio"): "transcribe",
    ("audio-classification", "audio"): "classify_audio",
    ("image-classification", "images"): "classify_image",
    ("feature-extraction", "images"): "embed_image",
}
_READERS = {"images": "image processor", "audio": "feature extractor"}
_PAIR = 'a pair, as "FIRST | SECOND" or as ["FIRST", "SECOND"]'
_TAKES = {
    "never": "a text",
    "json": 'a text, or a pair as ["FIRST", "SECOND"]',
    "often": f"a text, or {_PAIR}",
    "always": _PAIR,
}


@dataclass(frozen=True)
class Bundle:
    """It holds none of the model's weights, and is the same whichever back end runs them."""

    settings: Mapping[str, Any]  # those of bundle.json that a pipeline reads
    tokenizer: bytes = b""  # a tokenizer.json
    pooling: Operators = ()  # with NumPy arrays
    notes: tuple[str, ...] = ()
    expected: list[Any] = field(default_factory=list)  # the original on the probes, as `proof.with_expected` found it

    def pipeline(self, backend: Backend, threads: int) -> Pipeline:
        return pipeline_for(self.settings)(self.settings, self.tokenizer, backend, threads)

    def with_settings(self, **changes: Any) -> "Bundle":
        return replace(self, settings={**self.settings, **changes})


def plan(
    subject: Subject,
    decoding: Decoding | None,
    max_length: int | None = None,
    chat_template: bool = True,
    file: Mapping[str, Any] | None = None,
    is_measured: bool = False,
) -> Bundle:
    """Texts are truncated to `max_length`, or else to the limit of the model, or of an ONNX `file` with this metadata.

    With `is_measured`, the settings are those of a run, whose limit on new tokens may have served only to shorten it.
    """
    task, file = subject.task, file or {}
    name = "embed" if subject.sentences.pooling else _PIPELINES.get((task.name, task.takes))
    name = "transcribe_ctc" if name == "transcribe" and not task.generates else name
    if name is None:
        raise Unsupported(
            f"Raw inputs are answered by models for text, speech recognizers, classifiers and image embedders. "
            f"{subject.name} is for {task.name} on {task.takes}, so call the model with what its processor gives."
        )
    what = "tokenizer" if task.generates else _READERS.get(task.takes, "tokenizer")
    if (subject.tokenizer if what == "tokenizer" else subject.processor) is None:
        raise BadArgument(f"{subject.name} has no {what} to ship. Pass one to wb.load(model, processor=...).")
    decoding = decoding and _with_shipped_limit(subject, decoding, is_measured)
    settings, tokenizer, notes = _of_answers(subject, name), None, list[str]()
    if task.takes == "images":
        settings |= image_reading(subject)
    elif task.takes == "audio" and not task.generates:
        settings |= waveform_reading(subject)
    elif decoding and decoding.whisper:
        tokenizer, settings = plain_tokenizer(subject.tokenizer), _of_whisper(subject, decoding)
    else:
        settings |= _of_generation(subject, decoding, file) if decoding else {}
        longest = _longest_prompt(settings) if task.continues_prompt else file.get("longest_input")
        tokenizer, reading, notes = text_reading(subject, max_length, chat_template, longest)
        settings |= reading
    if decoding and (search := for_our_search(decoding)):
        settings["search"] = search
    if tokenizer:
        settings["split_special_tokens"] = tokenizer.encode_special_tokens
    settings = described({"task": task.name, "pipeline": name, **settings, "notes": list(subject.sentences.notes)})
    pooling = subject.sentences.pooling.operators if subject.sentences.pooling else ()
    pooling = tuple(op.with_arrays(lambda weight: weight.detach().cpu().float().clone().numpy()) for op in pooling)
    return Bundle(settings, tokenizer.to_str().encode() if tokenizer else b"", pooling, (*notes, *_notes(settings)))


def described(settings: dict[str, Any]) -> dict[str, Any]:
    """With what the model `takes`, in words, and the `call_options` that its command line offers."""
    if "pairs" in settings:
        takes = "a text, or a list of messages" if settings.get("chat_template") else _TAKES[settings["pairs"]]
    else:
        audio = "an audio file" if settings["pipeline"] == "classify_audio" else "a recording of any length, as a file"
        takes = "an image file" if "image_steps" in settings else audio
    return settings | {"takes": takes, "call_options": list(pipeline_for(settings).options)}


def _notes(settings: Mapping[str, Any]) -> list[str]:
    notes = []
    if settings.get("output") == HIDDEN_STATES:
        notes.append("The model names no pooling, so run.py prints an embedding for each token.")
    if prompts := settings.get("prompts"):
        notes.append(f"The model has the prompts {', '.join(prompts)}. Choose one with run.py --prompt-name.")
    if settings["pipeline"] == "rerank" and not settings["activation"]:
        notes.append("run.py prints this regression's own value, as pipeline() does. CrossEncoder adds a sigmoid.")
    return notes


def _of_answers(subject: Subject, name: str) -> dict[str, Any]:
    """Which output the pipeline reads, and what it needs to put that in words."""
    config, sentences, scores_vocabulary = subject.model.config, subject.sentences, subject.task.head == "vocabulary"
    if name in ("generate", "transcribe", "transcribe_ctc", "embed_image"):
        return {}
    if name == "embed":  # the pooling can leave out the default prompt, but no other
        output, prompts = EMBEDDING if sentences.pooling else HIDDEN_STATES, sentences.prompts
        prompts = dict(prompts) if sentences.pools_prompt else {}
        return {"output": output, "prompts": prompts, "scores_vocabulary": scores_vocabulary}
    if name == "fill_mask":
        return {"output": LOGITS, "mask_token": subject.tokenizer.mask_token, "scores_vocabulary": True}
    if name == "answer_question":
        return {"output": LOGITS}
    found = {"output": LOGITS, "labels": [config.id2label[number] for number in range(config.num_labels)]}
    is_yes_or_no = config.problem_type == "multi_label_classification" or config.num_labels == 1
    usual = None if config.problem_type == "regression" else "sigmoid" if is_yes_or_no else "softmax"
    return found if name == "tag" else found | {"activation": sentences.activation or usual}


def _with_shipped_limit(subject: Subject, decoding: Decoding, is_measured: bool) -> Decoding:
    """The limit that was asked for, unless that only shortened a measurement; or else the checkpoint's own."""
    is_asked = any(decoding.asked.get(name) for name in _LIMITS)
    if is_asked and not is_measured:
        return decoding
    stored = subject.model.generation_config
    given = {name: value for name, value in decoding.given.items() if name not in _LIMITS}
    if not (decoding.whisper or stored.max_new_tokens or stored.max_length not in (None, _NO_LIMIT)):
        given["max_new_tokens"] = min(NEW_TOKENS, (decoding.positions or 2 * NEW_TOKENS) // 2)
    own = decoding_of(subject.model, given)
    asked_size, own_size = (each.new_tokens or each.settings["max_length"] for each in (decoding, own))
    return decoding if is_asked and asked_size > own_size else own


def _of_generation(subject: Subject, decoding: Decoding, file: Mapping[str, Any]) -> dict[str, Any]:
    search, continues = decoding.settings, subject.task.continues_prompt
    # These count the prompt's tokens or look back over them, and so would see the padding of a batch.
    sees_padding = search["repetition_penalty"] != 1 or search.get("no_repeat_ngram_size") or search["min_length"]
    sees_padding = sees_padding or "forced_bos_token_id" in search
    return {
        "generate": {name: value for name, value in decoding.passed_on.items() if name not in _LIMITS},
        "max_new_tokens": decoding.new_tokens or None,
        "max_length": None if decoding.new_tokens else search["max_length"],
        "positions": file.get("positions") or decoding.positions,
        "end_tokens": decoding.end_tokens,
        "forces_end": "forced_eos_token_id" in search,
        "continues_prompt": continues,
        "batched": not (continues and sees_padding),
    }


def _longest_prompt(settings: Mapping[str, Any]) -> int | None:
    """It leaves room for the new tokens, or where those would take every position, for one."""
    positions, new_tokens = settings["positions"], settings["max_new_tokens"] or 1
    limits = [settings["max_length"] - 1] if settings["max_length"] else []
    limits += [positions - (new_tokens if new_tokens < positions else 1)] if positions else []
    return min(limits, default=None)


def _of_whisper(subject: Subject, decoding: Decoding) -> dict[str, Any]:
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    assert decoding.whisper
    settings, codes = decoding.settings, decoding.whisper.languages or ["en"] * decoding.whisper.english_only
    return {
        "generate": {name: value for name, value in decoding.given.items() if name not in (*_LIMITS, "prompt_ids")},
        "long_form": asdict(long_form_of(subject, decoding, settings)),
        "languages": {code: long_form_of(subject, decoding, settings | {"language": code}).start for code in codes},
        "language_codes": TO_LANGUAGE_CODE,
    }
