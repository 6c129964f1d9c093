"""The bundle for a folder that version 0.1.0 saved, where that holds enough to give the model's own answers."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from workbench.errors import Unsupported
from workbench.models import loading
from workbench.models.generation import decoding_for
from workbench.models.loading import Subject, sentences
from workbench.optimizations.packed.conversion import original_of
from workbench.records import Comparison
from workbench.runtime.backends import EMBEDDING, HIDDEN_STATES, LOGITS
from workbench.shipping import proof
from workbench.shipping.bundle import Bundle, described, plan
from workbench.shipping.tokenizing import chat_settings

_AGAIN = "Run optimize again, and save its result."
# By a key that only its manifest has, or else by its task.
_PIPELINES = {"long_form": "transcribe", "end_tokens": "generate", "mask_token": "fill_mask", "prompts": "embed"}
_PIPELINES |= {"token-classification": "tag", "question-answering": "answer_question"}


def of_onnx(old: Mapping[str, Any], tokenizer: bytes, file: Mapping[str, Any], processor: Any) -> Bundle:
    """From its bundle.json and tokenizer.json, and the metadata of its ONNX file."""
    name = next((name for key, name in _PIPELINES.items() if key in old or key == old["task"]), None)
    name = name or ("rerank" if len(old["labels"]) == 1 else "classify")
    output = LOGITS if name != "embed" else EMBEDDING if "pooling" in file else HIDDEN_STATES
    settings = {**old, "pipeline": name, "output": output, "pad_id": 0, "batched": False}
    settings["activation"] = file.get("activation") or old.get("activation")
    if name == "generate":
        settings |= {key: file["settings"].get(key) for key in ("max_new_tokens", "max_length")}
        settings |= {"positions": file["positions"], "generate": {}, "chat_template": None, "token_types": False}
        settings |= {} if old["add_special_tokens"] else chat_settings(processor)
    if name == "transcribe":
        settings["long_form"] = {"languages": file["whisper"]["languages"]} | old["long_form"]
    return Bundle(described(settings), tokenizer)


def of_original(model: Any, processor: Any, report: Comparison) -> Bundle:
    """For a folder with the original's weights. Only a sentence-transformers object was saved with its later stages."""
    if not (isinstance(model, nn.Module) and processor is not None):
        raise Unsupported(f"This folder is of format 1, and lacks the model's config or its processor. {_AGAIN}")
    notes = " ".join(report.notes)
    if sentences.kind_of(model):
        subject = loading.wrap(model)
    else:
        subject = Subject(report.model, model, processor)
        if subject.task.takes_text and subject.task.pools:
            subject = replace(subject, sentences=sentences.of_classifier(model.config, None))
        if "the final embedding" in notes or "The model puts the prompt" in notes:
            raise Unsupported(f"This folder is of format 1, which left out the model's pooling and prompts. {_AGAIN}")
        if subject.task.answer == "relevance" and not subject.sentences.activation:
            raise Unsupported(f"This folder is of format 1, which left out how a reranker makes its scores. {_AGAIN}")
    subject, max_length = original_of(subject), json.loads((report.fingerprint or {}).get("max_length", "null"))
    is_chat = "has a chat template, which was not applied" not in notes
    bundle = plan(subject, decoding_for(subject, report.generate), max_length, is_chat, is_measured=True)
    return proof.with_expected(bundle, subject)
