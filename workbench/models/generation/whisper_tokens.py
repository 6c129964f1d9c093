"""Whisper's audio features, its special tokens, and the prompt that they make."""

import copy
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from transformers import GenerationConfig, PreTrainedModel

from workbench.errors import BadArgument

RATE, HOP = 16000, 160  # samples in a second, and from one frame to the next
# OpenAI's multilingual vocabularies by their size, with how many languages follow the start token in each.
_START, _LANGUAGE_COUNTS = 50258, {51865: 99, 51866: 100}
_ENGLISH_START, _ENGLISH_NO_TIMESTAMPS = 50257, 50362


def feature_extractor(mels: int) -> Any:
    from transformers import WhisperFeatureExtractor

    with warnings.catch_warnings(action="ignore"):  # about empty filters, which 128 bins have
        return WhisperFeatureExtractor(mels, RATE, HOP)


def other_feature_setting(extractor: Any, mels: int) -> str | None:
    """A setting in which a checkpoint's feature extractor is not the usual one, which is `feature_extractor`'s."""
    names = "sampling_rate", "hop_length", "n_fft", "padding_value", "padding_side", "dither"
    usual = feature_extractor(mels)
    return next((name for name in names if getattr(extractor, name, None) not in (None, getattr(usual, name))), None)


def with_token_tables(model: PreTrainedModel) -> GenerationConfig:
    """Its generation config, with the special tokens that an older one lacks: OpenAI's have fixed places."""
    from transformers.models.whisper.tokenization_whisper import LANGUAGES

    config, tables = copy.copy(model.generation_config), dict[str, Any]()
    if config.decoder_start_token_id == _START and (count := _LANGUAGE_COUNTS.get(model.config.vocab_size)):
        end = _START + count + 1  # then come the two tasks, three markers, and the token for no timestamps
        tables["lang_to_id"] = dict(zip((f"<|{code}|>" for code in LANGUAGES), range(_START + 1, end), strict=False))
        tables |= {"task_to_id": {"translate": end, "transcribe": end + 1}, "no_timestamps_token_id": end + 5}
    elif config.decoder_start_token_id == _ENGLISH_START:
        tables = {"is_multilingual": False, "no_timestamps_token_id": _ENGLISH_NO_TIMESTAMPS}
    for name, table in tables.items():
        if getattr(config, name, None) is None:
            setattr(config, name, table)
    return config


@dataclass(frozen=True)
class WhisperTokens:
    start: int
    languages: dict[str, int]  # by code, such as "en"; empty for an English-only checkpoint
    tasks: dict[str, int]
    no_timestamps: int | None  # the timestamps are the tokens after it
    latest_first_timestamp: int | None
    # The prompt of `generate()` with no language, task or timestamps. The metadata of an older file lacks it.
    default: list[int | None] | None = None
    english_only: bool = True  # why there are no `languages`, if there are none

    @classmethod
    def of(cls, model: PreTrainedModel) -> "WhisperTokens":
        own, config = model.generation_config, with_token_tables(model)
        english_only = not getattr(config, "is_multilingual", True)
        languages = {} if english_only else getattr(config, "lang_to_id", None) or {}
        tokens = cls(
            config.decoder_start_token_id,
            {token.strip("<|>"): number for token, number in languages.items()},
            (getattr(config, "task_to_id", None) or {}) if languages else {},
            getattr(config, "no_timestamps_token_id", None),
            getattr(config, "max_initial_timestamp_index", None),
            english_only=english_only,
        )
        forced = getattr(own, "forced_decoder_ids", None)
        forced = getattr(model.config, "forced_decoder_ids", None) if forced is None else forced
        return tokens.forcing(forced or (), hasattr(own, "lang_to_id"), hasattr(own, "no_timestamps_token_id"))

    def forcing(self, forced: Sequence[Any], detects: bool = True, closes: bool = True) -> "WhisperTokens":
        """With the default prompt that these `forced_decoder_ids` give, which are pairs of a position and a token.

        `generate()` detects a language, and closes the prompt with the token for no timestamps, only where the
        checkpoint itself lists those tokens.
        """
        by_position = dict(map(tuple, forced)) if forced and forced[0][0] == 1 else {}
        if list(by_position) != list(range(1, len(by_position) + 1)):
            raise BadArgument(f"forced_decoder_ids must fill the positions from 1 on, with no gap: {forced!r:.100}.")
        language, *rest = list(by_position.values()) or [None]
        prompt = [self.start, *([language] if language is not None or (detects and self.languages) else [])]
        prompt += [token for token in rest if token is not None]
        if closes and self.no_timestamps is not None and prompt[-1] != self.no_timestamps:
            prompt.append(self.no_timestamps)
        return replace(self, default=prompt)

    def prompt(self, settings: Mapping[str, Any]) -> list[int | None]:
        """The prompt of `generate()` at these settings. None stands for a language that is still to be detected."""
        if self.default and not (settings.get("language") or settings.get("task")):
            tokens = list(self.default)
        else:
            tokens = [self.start, *self._language_and_task(settings), *filter(None, [self.no_timestamps])]
        if settings.get("return_timestamps"):
            if self.no_timestamps is None:
                raise BadArgument("This checkpoint's generation config names no timestamp tokens.")
            tokens = tokens[:-1] if tokens[-1] == self.no_timestamps else tokens
        return [*settings.get("prompt_ids", ()), *tokens]

    def _language_and_task(self, settings: Mapping[str, Any]) -> list[int | None]:
        from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

        language, task = settings.get("language"), settings.get("task") or "transcribe"
        code = language and TO_LANGUAGE_CODE.get(str(language).lower(), str(language).lower().strip("<|>"))
        if not (self.languages or self.english_only):
            raise BadArgument(
                "This checkpoint's generation config lists no languages (lang_to_id). Leave out language and task, or "
                "give the model the generation config of the one that it was trained from."
            )
        if not self.languages:
            if code not in (None, "en") or task != "transcribe":
                raise BadArgument("This checkpoint is English-only: it takes no other language, and cannot translate.")
            return []
        if code and code not in self.languages:
            raise BadArgument(f"This checkpoint knows no language {language!r}. Give a code or a name, such as 'fr'.")
        if task not in self.tasks:
            raise BadArgument(f"This checkpoint has no task {task!r}. It has: {', '.join(self.tasks)}.")
        return [self.languages[code] if code else None, self.tasks[task]]
