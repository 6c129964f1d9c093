"""The form: what to run, and on what."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import ipywidgets as widgets
import torch

from workbench.errors import BadArgument
from workbench.models.loading import ModelLike, config_of, load
from workbench.models.reading import read_inputs
from workbench.models.tasks import FEATURES, Task
from workbench.optimizations.base import Support
from workbench.study.catalog import check
from workbench.ui.clips import Clips
from workbench.ui.parts import Text, row, show, styled
from workbench.ui.search import SearchControls
from workbench.ui.worker import Worker

SUGGESTIONS = {
    "Embeddings · MiniLM-L6": "sentence-transformers/all-MiniLM-L6-v2",
    "Embeddings · E5 small": "intfloat/e5-small-v2",
    "Embeddings · MPNet base": "sentence-transformers/all-mpnet-base-v2",
    "Sentiment · DistilBERT": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "Reranking · MiniLM-L6": "cross-encoder/ms-marco-MiniLM-L6-v2",
    "Named entities · BERT": "dslim/bert-base-NER",
    "Question answering · DistilBERT": "distilbert/distilbert-base-cased-distilled-squad",
    "Masked words · BERT": "google-bert/bert-base-uncased",
    "Masked words · RoBERTa": "FacebookAI/roberta-base",
    "Masked words · XLM-R": "FacebookAI/xlm-roberta-base",
    "Masked words · ModernBERT": "answerdotai/ModernBERT-base",
    "Speech to text · Whisper tiny": "openai/whisper-tiny",
    "Speech to text · Whisper base": "openai/whisper-base",
    "Speech to text · wav2vec 2.0": "facebook/wav2vec2-base-960h",
    "Images · ViT base": "google/vit-base-patch16-224",
    "Text to text · FLAN-T5 small": "google/flan-t5-small",
    "Summaries · BART large": "facebook/bart-large-cnn",
    "Text generation · DistilGPT2": "distilbert/distilgpt2",
    "Text generation · SmolLM2": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
TITLES = {"bettertransformer": "BetterTransformer", "jagged": "Jagged kernels", "onnx": "ONNX"}
ONNX_PRECISIONS = {"same precision": "onnx", "fp32": "onnx:fp32", "fp16": "onnx:fp16", "int8 (lossy)": "onnx:int8"}
PAIR_MARK = " | "
_HINTS = {
    "text": "One text on each line.",
    "pairs": f"One pair on each line, such as:  Where is it?{PAIR_MARK}It is in Lisbon.",
    "audio": "Upload audio, or give the path of a file or a folder on each line.",
    "images": "Give the path of an image or a folder on each line.",
    "tensors": "This model takes tensors. Pass them to wb.compare() in a cell.",
}


class Card(widgets.VBox):
    """One optimization: whether to run it, and whether it supports the model."""

    def __init__(self, name: str) -> None:
        self.chosen = widgets.Checkbox(True, description=TITLES[name], indent=False)
        self.support = Text()
        super().__init__([self.chosen, self.support])
        styled(self, "wb-card", f"wb-card-{name}")

    def tell(self, support: Support | str) -> None:
        """A string stands in while the support is not known."""
        refused = isinstance(support, Support) and not support.ok
        if refused != self.chosen.disabled:
            self.chosen.disabled, self.chosen.value = refused, not refused
        if isinstance(support, str):
            self.support.say(support, "muted")
        else:
            self.support.say(f"{'– Unsupported' if refused else '✓ Supported'}. {support.reason}", "muted")


class Controls(widgets.VBox):
    """Shared by the Compare and Sweep tabs. `on_change` lists functions to call when any setting changes."""

    def __init__(self, worker: Worker, model: "ModelLike | None") -> None:
        self.on_change: list[Callable[[], None]] = []
        self._loaded: dict[str, ModelLike] = {}  # a model that came as an object, by the name that the box shows
        self._checked: str | None = None
        if model is None or isinstance(model, str | os.PathLike):
            name = os.fspath(model or next(iter(SUGGESTIONS.values())))
        else:
            subject = load(model)
            name = f"{subject.name} (loaded)"
            self._loaded[name] = subject
        gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
        self.task: Task = FEATURES
        self.model = widgets.Text(
            name, description="Model", placeholder="A Hub id or a folder", continuous_update=False
        )
        self.suggestion = widgets.Dropdown(options={"Choose…": "", **SUGGESTIONS}, description="Suggestions by task")
        self.device = widgets.Dropdown(options=[*gpus, "cpu"], description="Device")
        self.dtype = widgets.Dropdown(options=["auto", "float32", "float16", "bfloat16"], description="Precision")
        self.batch_size = widgets.BoundedIntText(32, min=1, max=4096, description="Batch size")
        self.onnx_precision = widgets.Dropdown(options=ONNX_PRECISIONS, description="ONNX file")
        self.search, self.clips = SearchControls(), Clips()
        self.source = widgets.Dropdown(options={"Built-in sample": False, "My own": True}, description="Inputs")
        self.pasted = styled(widgets.Textarea(rows=5, description="Your inputs"), "wb-field", "wb-wide")
        self.cards = {name: Card(name) for name in TITLES}

        settings = (self.source, self.batch_size, self.device, self.dtype, self.onnx_precision)
        for field in (self.suggestion, self.model, *settings):
            styled(field, "wb-field")
        first = row(self.suggestion, styled(self.model, "wb-wide"))
        super().__init__([first, row(*settings), self.pasted, self.clips, self.search, row(*self.cards.values())])
        styled(self, "wb-stack")
        self.suggestion.observe(self._take_suggestion, "value")
        self.model.observe(self._match_suggestion, "value")
        self.source.observe(lambda _: self.adapt(self.task), "value")
        self._match_suggestion()
        self.adapt(self.task)
        if self._loaded:
            self.device.value = str(subject.device)
        self.model.observe(lambda _: worker.submit(self._try_check), "value")
        worker.submit(self._try_check)

    def fetch(self, tell: Callable[[str, float], None], stop: threading.Event) -> ModelLike:
        """The model in the box, ready for `compare`. Only the worker thread calls this."""
        return self._check()

    def _try_check(self) -> None:
        with suppress(Exception):  # the cards say so, and Run gives the cause
            self._check()

    def _check(self) -> ModelLike:
        """Show which optimizations support the model in the box, and return that model."""
        name = self.model.value
        model = self._loaded.get(name, name)
        if name != self._checked:
            self._checked = None
            for card in self.cards.values():
                card.tell("Reading the model's config…")
            try:
                config, task = config_of(model)
            except Exception:
                for card in self.cards.values():
                    card.tell("Waiting for a model that can be read.")
                raise
            for optimization, support in check(model if name in self._loaded else config).items():
                self.cards[optimization].tell(support)
            self.adapt(task)
            self._checked = name
        return model

    def adapt(self, task: Task) -> None:
        """Show the fields that this task has."""
        self.task, self.pasted.placeholder = task, _HINTS[task.takes]
        self.search.adapt(task)
        self.clips.adapt(task.takes == "audio", own=self.source.value)
        show(self.pasted, self.source.value)

    def arguments(self) -> dict[str, Any]:
        """The form as arguments of `compare`."""
        chosen = [name for name, card in self.cards.items() if card.chosen.value]
        if not chosen:
            usable = any(not card.chosen.disabled for card in self.cards.values())
            raise BadArgument("Tick at least one optimization." if usable else "No optimization supports this model.")
        return {
            "optimizations": [self.onnx_precision.value if name == "onnx" else name for name in chosen],
            "inputs": self._pasted_inputs() if self.source.value else None,
            "batch_size": self.batch_size.value,
            "generate": self.search.settings(self.task),
            "device": self.device.value,
            "dtype": self.dtype.value,
        }

    def _pasted_inputs(self) -> list[Any]:
        lines = [line.strip() for line in self.pasted.value.split("\n") if line.strip()]
        uploaded = self.clips.uploaded if self.task.takes == "audio" else []
        if not (lines or uploaded):
            raise BadArgument(f"There are no inputs yet. {_HINTS[self.task.takes]}")
        if self.task.takes in ("audio", "images"):
            return [*uploaded, *(clip for line in lines for clip in read_inputs(line))]
        if self.task.takes != "pairs":
            return lines
        if lone := [line for line in lines if PAIR_MARK not in line]:
            raise BadArgument(f"This model takes pairs, and “{lone[0][:80]}” is one text. {_HINTS['pairs']}")
        return [tuple(line.split(PAIR_MARK, 1)) for line in lines]

    def _take_suggestion(self, change: Any) -> None:
        if change.new:
            self.model.value = change.new

    def _match_suggestion(self, _: Any = None) -> None:
        self.suggestion.value = self.model.value if self.model.value in SUGGESTIONS.values() else ""
