"""The runner of an exported generator: from transformers' arguments to the file's inputs, and back."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers.utils import ModelOutput

from workbench.errors import BadArgument
from workbench.models.generation.bans import BAN_SETTINGS, Bans, bans_for
from workbench.models.generation.followed import BANS, SEARCH_INPUTS
from workbench.models.generation.settings import check_search, length_limit, with_start
from workbench.models.loading import GIVE_A_TOKENIZER
from workbench.optimizations.onnx.logits_processors import right_aligned
from workbench.optimizations.onnx.runners import Runner
from workbench.optimizations.onnx.search import UNSET
from workbench.optimizations.onnx.settings import call_settings
from workbench.runtime.search.processors import as_list

_MASKS = ("vocab_mask", "prefix_vocab_mask")


class Generator(Runner):
    _last_bans: tuple[object, Bans] = None, Bans([], [], [])

    def generate(self, inputs: Any = None, **arguments: Any) -> Any:
        """(batch × returned, length) tokens, prompt first, as `GenerationMixin.generate` gives them.

        It takes transformers' arguments, or a `generation_config`, wherever the file's inputs can express them or they
        change nothing. These add to the bans in the file: `vocab_mask`, `prefix_vocab_mask`, `suppress_tokens`,
        `begin_suppress_tokens`, `bad_words_ids`, `ban_words`, `ban_first_words` and `ban_pattern`.
        With `return_dict_in_generate=True`, the result has `sequences` and `sequences_scores`.
        """
        in_config = getattr(arguments.get("generation_config"), "return_dict_in_generate", False)
        as_dict = arguments.get("return_dict_in_generate", in_config)
        sequences, scores = self._search(self._with_unset(inputs, arguments))
        return ModelOutput(sequences=sequences, sequences_scores=scores) if as_dict else sequences

    def exchange(self, **arguments: Any) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The file's own inputs and outputs for a call of `generate`, for those who call it from another language."""
        feeds, *_ = self._feeds(self._with_unset(None, arguments))
        return self.session.typed(feeds), self._run(feeds)

    def _with_unset(self, inputs: Any, arguments: dict[str, Any]) -> dict[str, Any]:
        """The arguments by name, with those that are None: as in transformers, that turns a setting off."""
        named = self._named(inputs, arguments)
        return named | {name: None for name in arguments if name not in named}

    def _search(self, given: dict[str, Any]) -> tuple[Tensor, Tensor]:
        feeds, prompt_length, settings = self._feeds(given)
        tokens, scores = (value.flatten(0, 1) for value in self._run(feeds).values())
        if not (scores > UNSET).all():
            raise BadArgument("The search found too few sequences: the bans leave no tokens, or the scores overflowed.")
        return self._trimmed(tokens.long(), prompt_length, settings), scores

    def _run(self, feeds: dict[str, Any]) -> dict[str, Tensor]:
        sizes = {"returned": int(feeds["num_return_sequences"]), "max_length": int(feeds["max_length"])}
        return self.session.run(feeds, {"batch": len(next(iter(feeds.values()))), **sizes})

    def _feeds(self, given: dict[str, Any]) -> tuple[dict[str, Any], int, dict[str, Any]]:
        """With the length of the prompt, and the settings of this call."""
        source, mask = given.pop(next(iter(given))), given.pop("attention_mask", None)
        prompt, prompt_mask = given.pop("decoder_input_ids", None), given.pop("decoder_attention_mask", None)
        if prompt_mask is not None and not self._tensor("decoder_attention_mask", prompt_mask).all():
            raise BadArgument("The file takes no padding in decoder_input_ids. Give each length a call of its own.")
        masks = {name: self._tensor(name, value) for name in _MASKS if (value := given.pop(name, None)) is not None}
        changes = call_settings(given, self._about, self.inputs)
        bans = {name: changes.pop(name) for name in BANS if name in changes}
        settings, feeds = self._settings(changes), self._source_feeds(source, mask)
        source = next(iter(feeds.values()))

        if "decoder_input_ids" not in self.inputs:
            if prompt is not None:
                raise BadArgument("This model has no encoder, so its prompt is input_ids, not decoder_input_ids.")
            if not feeds["attention_mask"][:, -1].all():
                raise BadArgument("A prompt ends in padding. Pad on the left: tokenizer.padding_side = 'left'.")
            prompt_length = source.shape[1]
        else:
            prompt_feeds, prompt_length = self._prompt_feeds(prompt, source, settings, changes)
            feeds |= prompt_feeds

        least = prompt_length + settings["min_new_tokens"] if "min_new_tokens" in settings else settings["min_length"]
        numbers = {"max_length": length_limit(settings, prompt_length, self._about["positions"]), "min_length": least}
        self.session.check_cache(prompt_length + settings["num_beams"] * (numbers["max_length"] - prompt_length))
        numbers |= {name: settings[name] for name in SEARCH_INPUTS}
        if "forced_bos_token_id" in changes:
            forced = changes["forced_bos_token_id"]
            numbers["forced_bos_token_id"] = (
                -1 if forced is None else int(self._checked_ids("forced_bos_token_id", [[forced]]))
            )
        feeds |= {name: torch.tensor([value]) for name, value in numbers.items()}
        starts_forced = prompt_length == 1 and settings.get("forced_bos_token_id") is not None
        feeds |= self._ban_feeds(bans | masks, len(source), starts_forced, bool(settings.get("return_timestamps")))
        return feeds, prompt_length, settings

    def _settings(self, changes: dict[str, Any]) -> dict[str, Any]:
        settings = {**self._about["settings"]}
        needed = (*SEARCH_INPUTS, "min_length", "max_length" if "max_length" in settings else "max_new_tokens")
        if lacking := [name for name in needed if name not in settings]:
            raise self._about.damaged(lacking[0])
        for name in {"max_length", "min_length"} & changes.keys():
            settings.pop(name.replace("length", "new_tokens"), None)
        check_search(settings := settings | changes)
        return settings

    def _source_feeds(self, source: Any, mask: Any) -> dict[str, Tensor]:
        return self._text_feeds(source, mask)

    def _prompt_feeds(
        self, given: Any, source: Tensor, settings: dict[str, Any], changes: dict[str, Any]
    ) -> tuple[dict[str, Tensor], int]:
        """For a file with an encoder: the inputs that set the decoder's prompt, and the prompt's length."""
        start = settings.get("decoder_start_token_id", self._about["start"])
        if given is None:
            prompt = self._prompt_rows("decoder_start_token_id", [[token] for token in as_list(start)], len(source))
        else:
            prompt = with_start(self._prompt_rows("decoder_input_ids", given, len(source)), start)
        return {"decoder_input_ids": prompt}, prompt.shape[1]

    def _prompt_rows(self, name: str, given: Any, batch: int) -> Tensor:
        """One row serves every input, unless it was given as decoder_input_ids."""
        prompt = self._checked_ids(name, given)
        if name != "decoder_input_ids" and len(prompt) == 1:
            prompt = prompt.expand(batch, -1)
        if len(prompt) != batch:
            raise BadArgument(f"{name} needs one row for each of {batch} inputs, not {len(prompt)}.")
        return prompt

    def _ban_feeds(self, given: dict[str, Any], batch: int, starts_forced: bool, timestamps: bool) -> dict[str, Any]:
        vocabulary, feeds = self._about["vocabulary"], dict[str, Any]()
        words = {name: given[name] for name in BAN_SETTINGS if name in given}
        worded = self._bans_for(words and words | {"return_timestamps": timestamps})
        masks = {
            "vocab_mask": ((vocabulary,), "suppress_tokens"),
            "prefix_vocab_mask": ((batch, vocabulary), "begin_suppress_tokens"),
        }
        for name, (shape, by_id) in masks.items():
            baked = self._about["settings"].get(by_id, ())
            banned = sorted({*given.get(by_id, ()), *getattr(worded, by_id)}.difference(baked))
            if banned and starts_forced and by_id == "begin_suppress_tokens":
                asked = {key: given[key] for key in (by_id, "ban_first_words") if key in given}
                raise BadArgument(
                    "The first token is forced, and only a ban that is baked in acts on the second. "
                    f"Export with generate={asked!r}."
                )
            if name not in given and not banned:
                continue
            feeds[name] = mask = torch.as_tensor(given.get(name, torch.ones(shape))) != 0
            if mask.shape != shape:
                raise BadArgument(f"{name} must have the shape {shape}, not {tuple(mask.shape)}.")
            if banned:
                mask[..., self._checked_ids(by_id, [banned])[0]] = False
            if not mask.any(dim=-1).all():
                raise BadArgument(f"{name} is all zeros, which bans every token. 1 allows a token, and 0 bans it.")
        ends = [[end] for end in self._about["end_tokens"]]  # generate() never bans these
        if sequences := [ids for ids in (*given.get("bad_words_ids", ()), *worded.bad_words_ids) if ids not in ends]:
            self._checked_ids("bad_words_ids", [[token for ids in sequences for token in ids]])
            feeds["bad_words_ids"] = right_aligned(sequences)
        if missing := feeds.keys() - self.inputs.keys():
            flag = "prefix_vocab_mask" if "prefix_vocab_mask" in missing else "vocab_mask"
            raise BadArgument(f"This file was exported without {min(missing)}. Export it again with {flag}=True.")
        return feeds

    def _bans_for(self, words: dict[str, Any]) -> Bans:
        """Finding them reads the whole vocabulary, and a server asks for the same ones on every call."""
        asked, bans = self._last_bans
        if words != asked:
            bans = bans_for(words, self._tokenizer if words else None, self._about["vocabulary"])
            self._last_bans = words, bans
        return bans

    @cached_property
    def _tokenizer(self) -> Any:
        from tokenizers import Tokenizer
        from transformers import PreTrainedTokenizerFast

        if not (stored := self._about.get("tokenizer")):
            raise BadArgument(
                "This file holds no tokenizer. Ban ids, with suppress_tokens; or export again, with the words in "
                f"generate and from a model that has its tokenizer. {GIVE_A_TOKENIZER}"
            )
        return PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(stored), unk_token=self._about["unknown"])

    def _trimmed(self, tokens: Tensor, prompt_length: int, settings: dict[str, Any]) -> Tensor:
        """Cut to the longest sequence, and fill the shorter ones as `generate()` does."""
        ends = self._about["end_tokens"]
        is_end = torch.isin(tokens, tokens.new_tensor(ends))
        is_end[:, :prompt_length] = False
        after = is_end.cumsum(dim=1) - is_end.long() > 0
        pad = [*as_list(settings.get("pad_token_id")), self._about["pad_token"]][0]
        if settings["num_beams"] > 1 and ends and not pad:  # its beam search takes a pad id of 0 for none
            pad = ends[0]
        return tokens.masked_fill(after, pad)[:, : int((~after).sum(dim=1).max())]
