"""Translators, summarizers and chat models."""

import itertools
import json
import re
from collections.abc import Iterator, Mapping
from numbers import Integral
from typing import Any

from ..backends import Backend
from ..chat import ChatTemplate, is_conversation
from ..errors import BadArgument
from ..tokenizing import Text
from . import Answer
from .text import TextPipeline

_JSON_MESSAGES = re.compile(r'\s*\[\s*{\s*"(role|content)"\s*:')
SAMPLING = ("temperature", "top_k", "top_p", "seed")
_MOST_ROWS = 8  # in a batch, each with its own cache


class Generate(TextPipeline):
    """It runs the search that was measured, unless a call gives one of the `SAMPLING` options."""

    options, at_once = ("max_new_tokens", *SAMPLING), 32

    def __init__(self, settings: Mapping[str, Any], tokenizer: bytes, backend: Backend, threads: int) -> None:
        super().__init__(settings, tokenizer, backend, threads)
        source = settings["chat_template"]
        self._template = ChatTemplate(source, settings["special_tokens"]) if source else None

    def texts(self, given: Any, prefix: str = "") -> Text:
        """A chat model also takes a list of messages, or the same in JSON."""
        if isinstance(given, str) and _JSON_MESSAGES.match(given):
            try:
                given = json.loads(given, strict=False)
            except ValueError as error:
                raise BadArgument(f"{given!r:.60} starts as a list of messages, and is not JSON: {error}.") from error
        if not (isinstance(given, str) or is_conversation(given)):
            raise self._unfit(given)
        if self._template:
            return self._template.prompt(given)
        if not isinstance(given, str):
            raise BadArgument("This model has no chat template, so it takes a plain text, and not a list of messages.")
        return prefix + given

    def stream(self, given: Any, **options: Any) -> Iterator[str]:
        """Bad input raises at once. Beam search gives its first piece only when it has ended."""
        self._check_options(options)
        asked, sampling = options.pop("max_new_tokens", None), self._sampling(options, streams=True)
        _, [ids] = self.encode([given], self.settings["prefix"])
        return self._pieces(self.backend.stream(ids, self._limit(len(ids), asked), **sampling))

    def _pieces(self, tokens: Iterator[int]) -> Iterator[str]:
        """A token may hold part of a character, and the next may take away a space. So those wait for what follows."""
        written, sent, text = list[int](), "", ""
        for token in itertools.takewhile(lambda token: token not in self.settings["end_tokens"], tokens):
            written.append(token)
            text = self.tokenizing.tokenizer.decode(written)
            if len(settled := text.rstrip("\ufffd ")) > len(sent) and settled.startswith(sent):
                yield settled[len(sent) :]
                sent = settled
        if rest := text[len(sent) :]:
            yield rest

    def _sampling(self, options: Mapping[str, Any], streams: bool = False) -> dict[str, Any]:
        given = {name: value for name, value in options.items() if value is not None}
        if (given or streams) and not self.backend.samples:
            raise BadArgument(
                f"This variant cannot {'stream' if streams else 'sample'}. A jagged one on a CPU can, unless it was "
                "made with a setting that only transformers' own search follows."
            )
        return given

    def _answers(self, inputs: list[Any], max_new_tokens: Any = None, **options: Any) -> list[Answer]:
        sampling = self._sampling(options)
        encodings, ids = self.encode(inputs, self.settings["prefix"])
        limits = [self._limit(len(row), max_new_tokens) for row in ids]
        answers: list[Any] = [None] * len(inputs)
        for batch in self.batches(ids, _MOST_ROWS):
            for limit, group in itertools.groupby(batch, limits.__getitem__):
                rows = list(group)
                found = self.backend.generate([ids[row] for row in rows], limit, **sampling)
                for row, sequences in zip(rows, found, strict=True):
                    best, *others = (self._in_words(tokens, limit) for tokens in sequences)
                    answers[row] = best | ({"others": others} if others else {}) | self.remarks(encodings[row])
        return answers

    def _limit(self, length: int, asked: Any) -> int:
        """The most tokens to write for an input of this length, within the model's positions."""
        is_count = isinstance(asked, Integral) and not isinstance(asked, bool)
        if not (asked is None or (is_count and asked >= 1)):
            raise BadArgument(f"max_new_tokens must be a whole number from 1 up, not {asked!r}.")
        prompt = length if self.settings["continues_prompt"] else 1
        limit = asked or self.settings["max_new_tokens"] or self.settings["max_length"] - prompt
        return int(min(limit, (self.settings["positions"] or prompt + limit) - prompt))

    def _in_words(self, tokens: list[int], limit: int) -> Answer:
        end = next((place for place, token in enumerate(tokens) if token in self.settings["end_tokens"]), len(tokens))
        reached_limit = end >= limit - self.settings["forces_end"]
        return {"text": self.tokenizing.tokenizer.decode(tokens[:end])} | ({"cut_off": True} if reached_limit else {})

    def _is_one(self, inputs: Any) -> bool:
        return isinstance(inputs, str) or is_conversation(inputs)
