"""How a model generates: one set of settings that the baseline and every variant follow."""

import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin, LogitsProcessorList, PreTrainedModel

from workbench.errors import BadArgument, Unsupported, named
from workbench.models.bans import BAN_SETTINGS, bans_for
from workbench.models.loading import GIVE_A_TOKENIZER, Subject
from workbench.models.whisper import WhisperTokens, with_token_tables
from workbench.tasks import Batch

WHISPER_SETTINGS = ("language", "task", "return_timestamps", "prompt_ids")
# What Whisper's own generate() does between windows, or after one, and no search here does.
WHISPER_EXTRAS = ["compression_ratio_threshold", "logprob_threshold", "no_speech_threshold", "condition_on_prev_tokens"]
WHISPER_EXTRAS += ["return_token_timestamps", "return_segments", "prompt_condition_type"]
# Entries of a generation config that describe the checkpoint, and choose nothing.
DESCRIPTIONS = {"transformers_version", "_from_model_config", "_commit_hash", "_original_object_hash", "_from_pipeline"}
DESCRIPTIONS |= {"lang_to_id", "task_to_id", "is_multilingual", "no_timestamps_token_id", "prev_sot_token_id"}
DESCRIPTIONS |= {"max_initial_timestamp_index", "alignment_heads"}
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
    """The checkpoint's generation config under a user's `generate` settings, with sampling off."""

    def __init__(
        self, model: PreTrainedModel, generate: Mapping[str, Any] | None = None, tokenizer: Any = None
    ) -> None:
        self.asked = plain_settings(generate or {})
        self.whisper = WhisperTokens.of(model) if model.config.model_type == "whisper" else None
        self._checkpoint = with_token_tables(model) if self.whisper else model.generation_config
        own = (*WHISPER_SETTINGS, "forced_decoder_ids") if self.whisper else ()
        known, translates = {*vars(GenerationConfig()), *own}, model.config.model_type in _MULTILINGUAL
        for name in filter(self.asked.get, WHISPER_EXTRAS if self.whisper else ()):
            raise BadArgument(f"Whisper's {name} is not followed here. Leave it out.")
        ours = {*BAN_SETTINGS, *(WHISPER_EXTRAS if self.whisper else ["language"] * translates)}
        if unknown := sorted(self.asked.keys() - known - ours):
            raise BadArgument(f"generate has no setting {unknown[0]!r} for {model.config.model_type}.")

        stored = {name: value for name, value in self._checkpoint.to_dict().items() if name in known}
        self.given = given = {name: value for name, value in self.asked.items() if name in known}  # words become ids
        if translates and self.asked.get("language"):
            given["forced_bos_token_id"] = _language_token(self.asked["language"], tokenizer)
        for name, banned in vars(bans_for(self.asked, tokenizer, model.config.get_text_config().vocab_size)).items():
            if banned:
                given[name] = [*((stored | given).get(name) or ()), *banned]
        for total, new in (("max_length", "max_new_tokens"), ("min_length", "min_new_tokens")):
            if given.get(total) is not None and stored.get(new) is not None:
                given.setdefault(new, None)  # the checkpoint's limit would overrule the one that was asked for
        self.settings: dict[str, Any] = _DEFAULTS | {k: v for k, v in (stored | given).items() if v is not None}
        self.notes = []
        if model.config.model_type == "m2m_100" and "forced_bos_token_id" not in self.settings:
            self.notes.append(
                "No language to translate into is set, so the model picks one. Set language, or --language."
            )
        self.samples = bool(self.settings.pop("do_sample", False))  # whether the original would, if left to itself
        is_warm = self.whisper and any(as_list(given.get("temperature")))  # that alone makes Whisper sample
        if self.samples or is_warm:
            asker = "generate" if given.get("do_sample") or is_warm else "The checkpoint"
            self.notes.append(f"{asker} asks for sampling, which is out of scope. Every search here runs without it.")
        in_use = {
            name for name, value in self._checkpoint.to_dict().items() if value is not None and value is not False
        }
        if unfollowed := sorted(in_use - known - DESCRIPTIONS - self.asked.keys()):
            self.notes.append(f"These settings of the generation config are not followed: {', '.join(unfollowed)}.")
        limit = {}
        if not self.settings.keys() & {"max_length", "max_new_tokens"}:
            # generate() stops after 20 tokens, which would lose most of a window's speech.
            limit = {"max_length": model.config.max_target_positions} if self.whisper else {}
            self.settings |= limit or {"max_new_tokens": 20}
        check_search(self.settings)
        if self.settings.get("stop_strings"):
            raise Unsupported(
                "The searches here cannot follow stop_strings. Turn it off with generate={'stop_strings': None}."
            )
        self._arguments = {name: value for name, value in given.items() if name not in own}
        self._arguments |= limit | {"do_sample": False, "return_dict_in_generate": False}
        self.positions: int | None = getattr(
            model.config, "max_target_positions", getattr(model.config, "max_position_embeddings", None)
        )
        if self.whisper:
            if given.get("forced_decoder_ids"):
                self.whisper = self.whisper.forcing(given["forced_decoder_ids"])
            self.whisper.prompt(self.settings)  # refuse an unknown language now
            is_own_limit = "max_length" not in given and "max_new_tokens" not in self.settings
            if is_own_limit and self.settings["max_length"] < (self.positions or 0):
                self.notes.append(
                    f"The checkpoint's max_length of {self.settings['max_length']} counts the prompt here, and not in "
                    f"Whisper's own generate(). Set {named('max_new_tokens')} for the same limit in both."
                )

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
        return Decoding(model, others) if any(map(self.asked.get, BAN_SETTINGS)) else None

    def until_end(self, tokens: list[int]) -> list[int]:
        """Up to and with the first end token."""
        ends = self.end_tokens
        return tokens[: next((i + 1 for i, token in enumerate(tokens) if token in ends), len(tokens))]

    def is_whole(self, tokens: list[int], most: int) -> bool:
        """Whether generated tokens stop where a search would: at an end token, or at the most that it may add."""
        return len(tokens) == most or (len(tokens) < most and tokens[-1] in self.end_tokens)

    def prompted(self, model: PreTrainedModel, batch: Batch) -> Batch:
        """The batch with Whisper's prompt made explicit. Detecting the language is done here, off the clock."""
        if self.whisper and "decoder_input_ids" not in batch:
            prompt = self.whisper.prompt(self.settings)
            ids = torch.tensor([token or 0 for token in prompt], device=model.device).repeat(
                len(batch["input_features"]), 1
            )
            if None in prompt:
                ids[:, prompt.index(None)] = model.detect_language(batch["input_features"], None, self._checkpoint)
            batch = {**batch, "decoder_input_ids": ids}
        elif not self.whisper and "decoder_input_ids" in batch:
            batch = {**batch, "decoder_input_ids": with_start(batch["decoder_input_ids"], self.start_token)}
        length_limit(self.settings, prompt_length(model, batch), self.positions)
        return batch

    def generate(self, model: Any, batch: Batch, processors_after: Sequence[Any] = (), **changes: Any) -> Tensor:
        """(rows × returned, length) tokens, prompt first. `processors_after` follow its own processors."""
        arguments = self._arguments | changes
        processors = list(processors_after)
        if self.timestamps:
            from transformers.generation import WhisperTimeStampLogitsProcessor

            processors.insert(0, WhisperTimeStampLogitsProcessor(self._checkpoint, batch["decoder_input_ids"].shape[1]))
        if processors:
            arguments["logits_processor"] = LogitsProcessorList(processors)
        # Whisper's own generate() counts lengths differently, strips the prompt, and repeats the best beam when asked
        # for several. A generate() that a user put in its place is theirs to be judged on.
        if self.whisper and getattr(model.generate, "__qualname__", "") == "WhisperGenerationMixin.generate":
            return GenerationMixin.generate(model.generate.__self__, **batch, **arguments)
        return model.generate(**batch, **arguments)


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


def decoding_for(subject: Subject, generate: Mapping[str, Any] | None) -> Decoding | None:
    """None for a model that does not generate."""
    if generate and not subject.task.generates:
        raise BadArgument(f"{subject.name} does not generate, so it takes no beams or generate settings.")
    if not subject.task.generates:
        return None
    decoding, name = Decoding(subject.model, generate, subject.tokenizer), "condition_on_prev_tokens"
    if decoding.whisper and getattr(subject.model.generation_config, name, None) and name not in decoding.asked:
        raise Unsupported(
            f"The checkpoint sets {name}, and no search here prompts a window with the text before it. Turn it off "
            f"with generate={{{name!r}: False}}."
        )
    return decoding


def with_start(prompt: Tensor, start: int) -> Tensor:
    """`generate()` puts the start token before a text decoder's prompts, if none has it."""
    return torch.nn.functional.pad(prompt, (1, 0), value=start) if (prompt[:, 0] != start).all() else prompt


def prompt_length(model: PreTrainedModel, batch: Batch) -> int:
    if not model.config.is_encoder_decoder:
        return batch["input_ids"].shape[1]
    return batch["decoder_input_ids"].shape[1] if "decoder_input_ids" in batch else 1


def length_limit(settings: Mapping[str, Any], prompt: int, positions: int | None) -> int:
    """The longest sequence, prompt included. Raises if it leaves no room, or if the model cannot reach it."""
    limit = prompt + settings["max_new_tokens"] if "max_new_tokens" in settings else settings["max_length"]
    if limit <= prompt:
        instead = named("max_new_tokens")
        raise BadArgument(f"max_length is {limit}, and counts a prompt of {prompt} tokens. Set {instead} instead.")
    if positions and limit > positions:
        raise BadArgument(
            f"A prompt of {prompt} tokens and {limit - prompt} new ones pass the limit of {positions} positions. "
            "Ask for fewer, or shorten the prompt."
        )
    return limit


def plain_settings(settings: Any) -> dict[str, Any]:
    """As JSON's own types, in which they are checked and saved: arrays and sets become lists.

    A `GenerationConfig` gives the settings that it has, alone or as `generation_config`, under the others.
    """

    def plain(value: Any) -> Any:
        if isinstance(value, re.Pattern):
            flags = "".join(letter for letter in "aimsx" if value.flags & re.RegexFlag[letter.upper()])
            return f"(?{flags}){value.pattern}" if flags else value.pattern
        return sorted(value) if isinstance(value, set | range) else value.tolist()

    try:
        given = {"generation_config": settings} if isinstance(settings, GenerationConfig) else {**settings}
        if (config := given.pop("generation_config", None)) is not None:
            chosen = {name: value for name, value in config.to_dict().items() if value is not None}
            given = {name: chosen[name] for name in chosen if name not in DESCRIPTIONS} | given
        if isinstance(biases := given.get("sequence_bias"), Mapping):  # its keys are tuples
            given["sequence_bias"] = list(biases.items())
        found = json.loads(json.dumps(given, default=plain))
    except (TypeError, AttributeError):
        raise BadArgument(
            f"Generation settings must be a dict of numbers, texts and lists: {settings!r:.200}."
        ) from None
    if isinstance(found.get("repetition_penalty"), int):  # transformers insists on a float
        found["repetition_penalty"] = float(found["repetition_penalty"])
    return found


def check_search(settings: Mapping[str, Any]) -> None:
    def ids(value: Any) -> bool:
        return isinstance(value, list) and all(isinstance(token, int) and token >= 0 for token in value)

    def is_forced(pair: Any) -> bool:
        return isinstance(pair, list) and len(pair) == 2 and ids([pair[0], pair[1] or 0])

    rules: list[tuple[tuple[str, ...], str, Callable[[Any], object]]] = [
        (
            ("num_beams", "num_return_sequences", "max_length", "max_new_tokens"),
            "a whole number from 1 up",
            lambda value: ids([value]) and value,
        ),
        (
            ("min_length", "min_new_tokens", "no_repeat_ngram_size"),
            "a whole number from 0 up",
            lambda value: ids([value]),
        ),
        (("length_penalty",), "a number", lambda value: isinstance(value, int | float) and math.isfinite(value)),
        (("repetition_penalty",), "a number above 0", lambda value: isinstance(value, float) and 0 < value < math.inf),
        (("suppress_tokens", "begin_suppress_tokens", "prompt_ids"), "a list of ids", ids),
        (("forced_bos_token_id",), "an id", lambda value: ids([value])),
        (("pad_token_id",), "an id", lambda value: all(isinstance(token, int) for token in as_list(value))),
        (("eos_token_id", "forced_eos_token_id"), "an id or a list of ids", lambda value: ids(as_list(value))),
        (
            ("forced_decoder_ids",),
            "a list of pairs of a position and an id",
            lambda value: isinstance(value, list) and all(map(is_forced, value)),
        ),
        (("bad_words_ids",), "a list of lists of ids", lambda value: isinstance(value, list) and all(map(ids, value))),
        (("return_timestamps",), "True or False", lambda value: value in (True, False)),
    ]
    for names, wanted, holds in rules:
        for name in names:
            if settings.get(name) is not None and not holds(settings[name]):
                raise BadArgument(f"{name} must be {wanted}, not {settings[name]!r:.100}.")
    if (settings.get("num_return_sequences") or 1) > (settings.get("num_beams") or math.inf):
        raise BadArgument("num_return_sequences cannot be more than num_beams. Ask for more beams.")


def as_list(values: Any) -> list[Any]:
    """Of a setting that takes one value or several."""
    return [] if values is None else list(values) if isinstance(values, list | tuple) else [values]
