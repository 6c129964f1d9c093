"""Whisper's audio features, its special tokens, and the prompt that they make."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from transformers import GenerationConfig

from workbench.errors import BadArgument

RATE, HOP = 16000, 160  # samples in a second, and from one frame to the next


def feature_extractor(mels: int) -> Any:
    from transformers import WhisperFeatureExtractor

    with warnings.catch_warnings(action="ignore"):  # about empty filters, which 128 bins have
        return WhisperFeatureExtractor(mels, RATE, HOP)


@dataclass(frozen=True)
class WhisperTokens:
    start: int
    languages: dict[str, int]  # by code, such as "en"; empty for an English-only checkpoint
    tasks: dict[str, int]
    no_timestamps: int | None  # the timestamps are the tokens after it
    latest_first_timestamp: int | None

    @classmethod
    def of(cls, config: GenerationConfig) -> "WhisperTokens":
        languages = getattr(config, "lang_to_id", None) if getattr(config, "is_multilingual", True) else None
        return cls(
            config.decoder_start_token_id,
            {token.strip("<|>"): number for token, number in (languages or {}).items()},
            (getattr(config, "task_to_id", None) or {}) if languages else {},
            getattr(config, "no_timestamps_token_id", None),
            getattr(config, "max_initial_timestamp_index", None),
        )

    def forced(self, config: GenerationConfig) -> dict[str, str]:
        """The language and task that an older checkpoint fixes through `forced_decoder_ids`."""
        forced = {token for _, token in getattr(config, "forced_decoder_ids", None) or ()}
        tables = {"language": self.languages, "task": self.tasks}
        return {setting: name for setting, table in tables.items() for name, token in table.items() if token in forced}

    def prompt(self, settings: Mapping[str, Any]) -> list[int | None]:
        """The prompt for these settings. None stands for a language that is still to be detected."""
        from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

        language, task = settings.get("language"), settings.get("task") or "transcribe"
        code = language and TO_LANGUAGE_CODE.get(str(language).lower(), str(language).lower().strip("<|>"))
        tokens: list[int | None] = [self.start]
        if not self.languages:
            if code not in (None, "en") or task != "transcribe":
                raise BadArgument("This checkpoint is English-only: it takes no other language, and cannot translate.")
        elif code and code not in self.languages:
            raise BadArgument(f"This checkpoint knows no language {language!r}. Give a code or a name, such as 'fr'.")
        elif task not in self.tasks:
            raise BadArgument(f"This checkpoint has no task {task!r}. It has: {', '.join(self.tasks)}.")
        else:
            tokens += [self.languages[code] if code else None, self.tasks[task]]
        if self.no_timestamps is not None:
            return tokens if settings.get("return_timestamps") else [*tokens, self.no_timestamps]
        if settings.get("return_timestamps"):
            raise BadArgument("This checkpoint's generation config names no timestamp tokens.")
        return tokens
