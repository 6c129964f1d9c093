"""A checkpoint's generation config under a user's settings."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, PreTrainedModel

from workbench.errors import BadArgument, Unsupported
from workbench.models.generation import settings
from workbench.models.generation.bans import BAN_SETTINGS, bans_for, notes_on_bans
from workbench.models.generation.settings import DESCRIPTIONS, length_limit, prompt_length, with_start
from workbench.models.generation.whisper_tokens import WhisperTokens
from workbench.models.loading import GIVE_A_TOKENIZER
from workbench.runtime.search.processors import as_list
from workbench.tasks import Batch

_MULTILINGUAL = ("m2m_100", "mbart")  # translators whose first token names the language. NLLB is an m2m_100.
_DEFAULTS = {
    "min_length": 0,
    "num_beams": 1,
    "num_return_sequences": 1,
    "length_penalty": 1.0,
    "repetition_penalty": 1.0,
    "early_stopping": False,
}


class Decoding:
    """The checkpoint's generation config under a user's `generate` settings, with sampling off. Use `decoding_of`."""

    whisper: WhisperTokens | None = None
    _prompt_settings: tuple[str, ...] = ()  # that a subclass turns into a prompt, and keeps from `generate()`
    _other_settings: tuple[str, ...] = ()  # that it knows, and does not follow

    def __init__(
        self, model: PreTrainedModel, generate: Mapping[str, Any] | None = None, tokenizer: Any = None
    ) -> None:
        self.asked = settings.plain_settings(generate or {})
        self._checkpoint, translates = self._generation_config(model), model.config.model_type in _MULTILINGUAL
        known = {*vars(GenerationConfig()), *self._prompt_settings}
        ours = {*BAN_SETTINGS, *self._other_settings, *["language"] * translates}
        if unknown := sorted(self.asked.keys() - known - ours):
            raise BadArgument(f"generate has no setting {unknown[0]!r} for {model.config.model_type}.")

        in_config = self._checkpoint.to_dict()
        stored = {name: value for name, value in in_config.items() if name in known}
        self.given = given = {name: value for name, value in self.asked.items() if name in known}  # words become ids
        if translates and self.asked.get("language"):
            given["forced_bos_token_id"] = _language_token(self.asked["language"], tokenizer)
        vocabulary = model.config.get_text_config().vocab_size
        for name, banned in vars(bans_for(stored | self.asked, tokenizer, vocabulary)).items():
            if banned:
                given[name] = [*((stored | given).get(name) or ()), *banned]
        for total, new in (("max_length", "max_new_tokens"), ("min_length", "min_new_tokens")):
            if given.get(total) is not None and stored.get(new) is not None:
                given.setdefault(new, None)  # the checkpoint's limit would overrule the one that was asked for
        self.settings: dict[str, Any] = _DEFAULTS | {k: v for k, v in (stored | given).items() if v is not None}
        self.notes = notes_on_bans(self.asked)
        if model.config.model_type == "m2m_100" and "forced_bos_token_id" not in self.settings:
            self.notes.append(
                "No language to translate into is set, so the model picks one. Set language, or --language."
            )
        self.samples = bool(self.settings.pop("do_sample", False))  # whether the original would, if left to itself
        if self.samples or self._asks_for_sampling():
            asker = "generate" if self._asks_for_sampling() else "The checkpoint"
            self.notes.append(f"{asker} asks for sampling, which is out of scope. Every search here runs without it.")
        in_use = {name for name, value in in_config.items() if value is not None and value is not False}
        if unfollowed := sorted(in_use - known - DESCRIPTIONS - self.asked.keys()):
            self.notes.append(f"These settings of the generation config are not followed: {', '.join(unfollowed)}.")
        self.positions: int | None = getattr(
            model.config, "max_target_positions", getattr(model.config, "max_position_embeddings", None)
        )
        limit = {} if self.settings.keys() & {"max_length", "max_new_tokens"} else self._default_limit()
        self.settings |= limit
        settings.check_search(self.settings)
        if self.settings.get("stop_strings"):
            raise Unsupported(
                "The searches here cannot follow stop_strings. Turn it off with generate={'stop_strings': None}."
            )
        self.passed_on = {name: value for name, value in given.items() if name not in self._prompt_settings}
        self.passed_on |= limit | {"do_sample": False, "return_dict_in_generate": False}

    @property
    def end_tokens(self) -> list[int]:
        return as_list(self.settings.get("eos_token_id"))

    @property
    def new_tokens(self) -> int:
        """0 where the limit counts the prompt too."""
        return self.settings.get("max_new_tokens", 0)

    @property
    def pad_token(self) -> int:
        return [*as_list(self.settings.get("pad_token_id")), *self.end_tokens, 0][0]

    @property
    def start_token(self) -> int:
        start = self.settings.get("decoder_start_token_id", self.settings.get("bos_token_id"))
        if start is None:
            raise BadArgument("The checkpoint names no start token. Give generate={'decoder_start_token_id': ...}.")
        return start

    @property
    def kept_at_each_step(self) -> int:
        """How many of one hypothesis's best next tokens can be in a result."""
        return 1 if self.settings["num_beams"] == 1 else self.settings["num_beams"] + len(self.end_tokens)

    @property
    def timestamps(self) -> bool:
        return bool(self.settings.get("return_timestamps"))

    def without_bans(self, model: PreTrainedModel) -> "Decoding | None":
        """None if no words are banned."""
        others = {name: value for name, value in self.asked.items() if name not in BAN_SETTINGS}
        return type(self)(model, others) if any(map(self.asked.get, BAN_SETTINGS)) else None

    def until_end(self, tokens: list[int]) -> list[int]:
        """Up to and with the first end token."""
        ends = self.end_tokens
        return tokens[: next((i + 1 for i, token in enumerate(tokens) if token in ends), len(tokens))]

    def is_whole(self, tokens: list[int], most: int) -> bool:
        """Whether generated tokens stop where a search would: at an end token, or at the most that it may add."""
        return len(tokens) == most or (len(tokens) < most and tokens[-1] in self.end_tokens)

    def prompted(self, model: PreTrainedModel, batch: Batch) -> Batch:
        """The batch with the decoder's prompt made explicit, where there is one."""
        batch = self._with_prompt(model, batch)
        length_limit(self.settings, prompt_length(model, batch), self.positions)
        return batch

    def generate(self, model: Any, batch: Batch, processors_after: Sequence[Any] = (), **changes: Any) -> Tensor:
        """(rows × returned, length) tokens, prompt first. `processors_after` follow its own processors."""
        return model.generate(**batch, **self._arguments(processors_after, changes))

    def _arguments(self, processors: Sequence[Any], changes: dict[str, Any]) -> dict[str, Any]:
        return self.passed_on | changes | ({"logits_processor": LogitsProcessorList(processors)} if processors else {})

    def _with_prompt(self, model: PreTrainedModel, batch: Batch) -> Batch:
        if "decoder_input_ids" not in batch:
            return batch
        return {**batch, "decoder_input_ids": with_start(batch["decoder_input_ids"], self.start_token)}

    @staticmethod
    def _generation_config(model: PreTrainedModel) -> GenerationConfig:
        return model.generation_config

    def _default_limit(self) -> dict[str, Any]:
        return {"max_new_tokens": 20}  # as in generate()

    def _asks_for_sampling(self) -> bool:
        return bool(self.given.get("do_sample"))


def _language_token(code: Any, tokenizer: Any) -> int:
    if tokenizer is None:
        raise BadArgument(f"language needs a tokenizer, and there is none. {GIVE_A_TOKENIZER}")
    codes = getattr(tokenizer, "lang_code_to_id", None) or {
        token: number
        for token, number in tokenizer.get_added_vocab().items()
        if re.fullmatch(r"[a-z]+_[A-Z]\w+", token)
    }
    if str(code) not in codes:
        examples = f" Its codes look like {next(iter(codes))}." if codes else ""
        raise BadArgument(f"This checkpoint knows no language {code!r:.40}.{examples}")
    return codes[code]
