"""Reading checkpoints from the Hub or a folder, with errors that say what to do."""

import json
import logging
import os
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import torch
import transformers
from huggingface_hub import constants, errors, hf_hub_download, try_to_load_from_cache
from huggingface_hub.utils import get_session, hf_raise_for_status
from safetensors.torch import load_file
from transformers import AutoConfig, PreTrainedConfig

from workbench.errors import FORM_TITLES, BadArgument, WorkbenchError, as_bad_argument, explain
from workbench.hub.listing import files_in, listed_files, snapshot

_AT_A_REVISION = ("tree", "blob", "resolve", "raw", "commit")  # in an address, what a revision follows
# The optional files of a tokenizer, besides its vocabulary.
_TOKENIZER_FILES = ["tokenizer_config.json", "tokenizer.json", "special_tokens_map.json", "added_tokens.json"]
_TOKENIZER_FILES += ["chat_template.jinja"]


class Unanswered(BadArgument):
    """A file is not in the cache, and the Hub has neither sent it nor said that there is none."""


@dataclass(frozen=True)
class Checkpoint:
    """A Hub id or a folder, whose files are fetched one at a time.

    transformers takes an optional file that it cannot fetch for one that does not exist. So each is fetched here first.
    """

    name: str
    revision: str | None = None

    @property
    def folder(self) -> Path | None:
        """Where its files are on this machine. None for a Hub id whose config was never fetched."""
        return Path(self.name) if Path(self.name).is_dir() else snapshot(self.name, self.revision)

    def file(self, path: str) -> str | None:
        """None where there is no such file. For a Hub id, the Hub must say so, or have said so before."""
        if Path(self.name).is_dir():
            return str(file) if (file := Path(self.name, path)).is_file() else None
        with reading(self.name):
            if self._listed is not None and path not in self._listed:
                return None
            try:
                return hf_hub_download(self.name, path, revision=self.revision)
            except errors.RemoteEntryNotFoundError:
                return None
            except errors.LocalEntryNotFoundError as error:
                answer = error.__cause__
                status = answer.response.status_code if isinstance(answer, errors.HfHubHTTPError) else None
                is_recorded_as_absent = try_to_load_from_cache(self.name, path, revision=self.revision) is not None
                if self._listed is None and (status == 404 or is_recorded_as_absent):  # a mirror's 404 names no cause
                    return None
                if not self.folder and (status is None or status < 500):
                    raise
                raise Unanswered(self._why_unanswered(path, status)) from error

    def _why_unanswered(self, path: str, status: int | None) -> str:
        if status:
            return f"The Hub answered {status} for {path} of {self.name}, which is not in the cache. Try again later."
        if self._listed:
            return f"The cache lacks {path} of {self.name}, and the Hub cannot be reached. Connect, and load it once."
        return (
            f"The cache does not say whether {self.name} has a {path}, which would change its answers, and the Hub "
            f"cannot be reached. Connect, and load it once. If the cached files are the whole model, give their "
            f"folder: {self.folder}"
        )

    @cached_property
    def _listed(self) -> list[str] | None:
        with reading(self.name):
            return listed_files(self.name, self.revision)

    def json(self, path: str) -> Any:
        """Empty where there is no such file."""
        with reading(self.name):
            found = self.file(path)
            return json.loads(Path(found).read_bytes()) if found else {}

    def weights(self, safe_stem: str, pickled_stem: str) -> dict[str, torch.Tensor]:
        """From safetensors, or else from torch's format, of which only tensors are read."""
        if safe := self.file(f"{safe_stem}.safetensors"):
            return load_file(safe)
        if pickled := self.file(f"{pickled_stem}.bin"):
            return torch.load(pickled, "cpu", weights_only=True)
        raise BadArgument(f"{self.name} lacks {safe_stem}.safetensors. Copy or save it again.")

    def processor(self, loader: Any, has_tokenizer: bool, **options: Any) -> Any:
        """`loader` is a class such as `AutoTokenizer`. None of the files that it reads is passed over."""
        others = () if loader is transformers.AutoTokenizer else ("preprocessor_config.json", "processor_config.json")
        for path in (*others, *_TOKENIZER_FILES * has_tokenizer):
            self.file(path)
        with reading(self.name):
            found = loader.from_pretrained(self.name, revision=self.revision, **options)
            vocabulary = getattr(getattr(found, "tokenizer", found), "vocab_files_names", {}).values()
            if [path for path in vocabulary if not (self.folder and (self.folder / path).exists()) and self.file(path)]:
                return loader.from_pretrained(self.name, revision=self.revision, **options)
            return found

    def has_chat_template(self) -> bool:
        with reading(self.name):
            return bool(self.json("tokenizer_config.json").get("chat_template") or self.file("chat_template.jinja"))

    def holds(self, *patterns: str) -> bool:
        """Whether this is a folder with such a file."""
        return any(any(Path(self.name).glob(pattern)) for pattern in patterns)

    def files(self) -> list[str]:
        """Their paths. Where nothing lists a Hub id's files, they are those in the cache."""
        if not Path(self.name).is_dir() and self._listed:
            return self._listed
        return files_in(self.folder) if self.folder else []


def hub_id(text: str) -> str:
    """The id in the address of a model's page, or of one of its files. Any other text comes back as it is."""
    site = rf"(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co|{re.escape(constants.ENDPOINT)}"
    if not (address := re.fullmatch(rf"(?:{site})/([^?#]*).*", text.strip(), re.IGNORECASE)) or os.path.isdir(text):  # noqa: PTH112
        return text
    parts = [unquote(part) for part in address[1].split("/") if part]
    if not parts or parts[0] in ("datasets", "spaces", "collections", "models", "papers", "docs", "blog"):
        raise BadArgument(f"{text.strip()[:200]} is not the page of a model. Give an id, such as openai/whisper-tiny.")
    size = 1 if parts[1:2] and parts[1] in _AT_A_REVISION else 2  # the oldest ids have no owner
    name, (kind, revision, *_) = "/".join(parts[:size]), (*parts[size:], "", "")
    if kind in _AT_A_REVISION and revision not in ("", "main"):
        raise BadArgument(
            f"That address is of the revision {revision[:40]}. Give {name} for the latest, or load that one in Python "
            "with wb.load(..., revision=...)."
        )
    return name


def check_name(name: str) -> None:
    if not name.strip():
        raise BadArgument("No model was named. Give a Hub id, such as google-bert/bert-base-uncased, or a folder.")
    if Path(name).is_file():
        raise BadArgument(f"{name} is a file. Give the folder that holds config.json and the weights.")
    if Path(name, "optimized.json").is_file():
        raise BadArgument(f"{name} was saved by optimize. Open it with wb.Optimized.load().")


def read_config(name: str, **options: Any) -> PreTrainedConfig:
    """Fetch config.json, and no weights."""
    if Path(name).is_dir() and not Path(name, "config.json").is_file():
        raise BadArgument(f"The folder {name} has no config.json. Give a folder written by save_pretrained().")
    with reading(name):
        return AutoConfig.from_pretrained(name, **{"trust_remote_code": False, **options})


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Turn a failure to read the checkpoint `name` into one sentence, and hold back transformers' own output."""
    with quiet(), without_progress_bars(), _telling_of_rate_limits(), as_bad_argument(partial(_diagnose, name)):
        yield


@contextmanager
def _telling_of_rate_limits() -> Iterator[None]:
    """The Hub client sleeps through a rate limit, for minutes. A script is told so, and waits.

    At a form that would hold up every run, so there a file that the cache knows is taken from it, and any other fails.
    """
    thread, hooks, told = threading.get_ident(), get_session().event_hooks["response"], set[str]()

    def notice(response: Any) -> None:
        if response.status_code != 429 or threading.get_ident() != thread:
            return
        said = rate_limit_text(response.headers.get("Retry-After") or response.headers.get("RateLimit", ""))
        if FORM_TITLES.get() is None:
            if not told:
                print(f"workbench: {said} Only files that are not cached wait for it.", file=sys.stderr, flush=True)
            told.add(said)
            return
        file = re.search(r"([^/]+(?:/[^/]+)?)/resolve/([^/]+)/(.+)", response.url.path)
        if file and try_to_load_from_cache(file[1], file[3], revision=file[2]) is None:
            raise WorkbenchError(f"{said} Then try again, or choose a cached model.")
        response.read()
        hf_raise_for_status(response)  # at this, transformers turns to the cache

    hooks.append(notice)
    try:
        yield
    finally:
        hooks.remove(notice)


def rate_limit_text(header: str) -> str:
    """`header` is the response's Retry-After or RateLimit."""
    seconds = re.search(r"(?:^|\bt=)(\d+)(?:;|$)", header)
    wait = f"{seconds[1]} s" if seconds else "a few minutes"
    return f"The Hub is limiting requests from here, for {wait}. Wait, or run `hf auth login` for a higher limit."


@contextmanager
def without_progress_bars() -> Iterator[None]:
    with ExitStack() as restore:
        if transformers.logging.is_progress_bar_enabled():
            transformers.logging.disable_progress_bar()
            restore.callback(transformers.logging.enable_progress_bar)
        yield


@contextmanager
def quiet() -> Iterator[None]:
    """Drop the advice that transformers and the Hub client log from this thread: it is about our calls."""
    thread = threading.get_ident()

    def keep(record: logging.LogRecord) -> bool:
        return record.thread != thread or record.levelno >= logging.ERROR

    with ExitStack() as restore:
        for library in ("transformers", "huggingface_hub"):
            for handler in logging.getLogger(library).handlers:
                handler.addFilter(keep)
                restore.callback(handler.removeFilter, keep)
        yield


def why_no_answer(error: Exception) -> str:
    """A clause that quotes nothing of the request, which may hold a token."""
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "offline mode is on"
    if isinstance(error, errors.HfHubHTTPError):
        status = error.response.status_code
        return "the Hub is limiting requests from here" if status == 429 else f"the Hub answered {status}"
    if isinstance(error, ValueError | KeyError | TypeError):  # as behind the login page of a public network
        return "the Hub's answer could not be read"
    return "the Hub did not answer"


def _diagnose(name: str, error: Exception) -> str:
    causes: list[BaseException] = [error]
    while cause := causes[-1].__cause__ or causes[-1].__context__:
        causes.append(cause)

    def raised(*kinds: type[BaseException]) -> bool:
        return any(isinstance(cause, kinds) for cause in causes)

    if raised(errors.GatedRepoError):
        return f"{name} is gated. Accept its terms on its Hub page, then run `hf auth login`."
    if raised(errors.HFValidationError):
        return f"{name} is neither a folder here nor a Hub id, which looks like google-bert/bert-base-uncased."
    if raised(errors.RevisionNotFoundError):
        return f"{name} has no such revision. Check the branch, tag or commit."
    if raised(errors.RepositoryNotFoundError, errors.HfHubHTTPError):
        status = next(cause.response.status_code for cause in causes if isinstance(cause, errors.HfHubHTTPError))
        if status == 403:
            return f"The Hub refuses {name} (403). Check the spelling, and that your token or your mirror allows it."
        if status not in (401, 404):
            return f"The Hub answered {status} for {name}. Try again later."
        return f"{name} was not found on the Hub. Check the spelling; for a private model, run `hf auth login`."
    if raised(errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled):
        return f"{name} is not in the local cache, and the Hub cannot be reached. Connect, or choose a cached model."
    if "trust_remote_code" in str(error):
        return f"{name} needs to run its own code. If you trust it, use wb.load(..., trust_remote_code=True)."
    return f"Cannot load {name}. {explain(error)}"
