"""Finding a model by a part of its name: on the Hub, in the cache and among our suggestions."""

from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import constants
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status

from workbench.errors import WorkbenchError
from workbench.hub.checkpoints import is_cached
from workbench.hub.listing import PATIENCE_S
from workbench.hub.reading import why_no_answer

MOST = 8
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


@dataclass(frozen=True)
class Match:
    name: str
    about: str = ""
    cached: bool = False


def is_path(text: str) -> bool:
    """Whether a text names a place on this machine. Such a text is never sent to the Hub."""
    text = text.strip()
    return text.startswith(("/", ".", "~")) or text.count("/") > 1 or any(mark in text for mark in "\\:")


def find_nearby(query: str) -> list[Match]:
    """The suggestions, then the cached models, that hold every word of the query. It needs no network."""
    known = {name: title for title, name in SUGGESTIONS.items()}
    for folder in sorted(Path(constants.HF_HUB_CACHE).glob("models--*")):
        known.setdefault(folder.name.removeprefix("models--").replace("--", "/"), "")
    words = query.lower().split()
    fitting = [name for name, title in known.items() if all(word in f"{name} {title}".lower() for word in words)]
    matches = [Match(name, known[name], is_cached(name)) for name in fitting]
    return [match for match in matches if match.about or match.cached]


def search_hub(query: str) -> list[Match]:
    """The most downloaded models that transformers can load. `HfApi.list_models` would wait without a limit."""
    asked = {"search": query.strip(), "filter": "transformers", "sort": "downloads", "limit": str(MOST)}
    try:
        response = get_session().get(
            f"{constants.ENDPOINT}/api/models", params=asked, headers=build_hf_headers(), timeout=PATIENCE_S
        )
        hf_raise_for_status(response)
        return [Match(found["id"], _about(found), is_cached(found["id"])) for found in response.json()]
    except Exception as error:
        raise WorkbenchError(f"Hub search is unavailable: {why_no_answer(error)}.") from error


def _about(found: dict[str, object]) -> str:
    downloads = found.get("downloads")
    facts = found.get("pipeline_tag"), downloads and f"{downloads:,} downloads a month"
    return " · ".join(str(fact) for fact in facts if fact)
