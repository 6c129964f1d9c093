"""The runner of an exported generator: from transformers' arguments to the file's inputs, and back."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig
from transformers.utils import ModelOutput

from workbench.errors import BadArgument
from workbench.models.bans import BAN_SETTINGS, Bans, bans_for
from workbench.models.generation import WHISPER_SETTINGS, check_search, length_limit, plain_settings, with_start
from workbench.models.whisper import HOP, WhisperTokens
from workbench.optimizations.onnx.logits_processors import right_aligned
from workbench.optimizations.onnx.runners import Runner
from workbench.optimizations.onnx.search import UNSET

SEARCH_INPUTS = ("num_beams", "num_return_sequences", "length_penalty", "repetition_penalty")
SEARCH_SETTINGS = (*SEARCH_INPUTS, "max_length", "max_new_tokens", "min_length", "min_new_tokens")
_MASKS = ("vocab_mask", "prefix_vocab_mask")
_BANS = ("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", *BAN_SETTINGS)


class Generator(Runner):
    _last_bans: tuple[object, Bans] = None, Bans([], [], [])

    def generate(self, inputs: Any = None, **arguments: Any) -> Any:
        """(batch × returned, length) tokens, prompt first, as `GenerationMixin.generate` gives them.

        It takes transformers' arguments for inputs, lengths, beams and penalties, and Whisper's `language`, `task` and
        `return_timestamps`. These add to the bans in the file: `vocab_mask`, `prefix_vocab_mask`, `suppress_tokens`,
        `begin_suppress_tokens`, `bad_words_ids`, `ban_words`, `ban_first_words` and `ban_pattern`.
        With `return_dict_in_generate=True`, the result has `sequences` and `sequences_scores`.
        """
        as_dict = arguments.pop("return_dict_in_generate", False)
        feeds, prompt_length = self._feeds(self._named(inputs, arguments))
        tokens, scores = (value.flatten(0, 1) for value in self._run(feeds).values())
        if not (scores > UNSET).all():
            raise BadArgument("The search found too few sequences: the bans leave no tokens, or the scores overflowed.")
        sequences = self._trimmed(tokens.long(), prompt_length, int(feeds["num_beams"]))
        return ModelOutput(sequences=sequences, sequences_scores=scores) if as_dict else sequences

    def exchange(self, **arguments: Any) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The file's own inputs and outputs for a call of `generate`, for those who call it from another language."""
        feeds, _ = self._feeds(self._named(None, arguments))
        return self.session.typed(feeds), self._run(feeds)

    def _run(self, feeds: dict[str, Any]) -> dict[str, Tensor]:
        sizes = {"returned": int(feeds["num_return_sequences"]), "max_length": int(feeds["max_length"])}
        return self.session.run(feeds, {"batch": len(next(iter(feeds.values()))), **sizes})

    def _feeds(self, given: dict[str, Any]) -> tuple[dict[str, Any], int]:
        source, mask = given.pop(next(iter(given))), given.pop("attention_mask", None)
        prompt = given.pop("decoder_input_ids", None)
        masks = {name: self._tensor(name, given.pop(name)) for name in _MASKS if name in given}
        given = plain_settings(given)
        bans = {name: given.pop(name) for name in _BANS if name in given}
        check_search(bans)
        settings, is_whisper = self._settings(given), "whisper" in self._about
        feeds = self._audio_feeds(source) if is_whisper else self._text_feeds(source, mask)
        batch = len(next(iter(feeds.values())))

        if "decoder_input_ids" not in self.inputs:
            if prompt is not None:
                raise BadArgument("This model has no encoder, so its prompt is input_ids, not decoder_input_ids.")
            if not feeds["attention_mask"][:, -1].all():
                raise BadArgument("A prompt ends in padding. Pad on the left: tokenizer.padding_side = 'left'.")
            prompt_length = feeds["input_ids"].shape[1]
        else:
            default = WhisperTokens(**self._about["whisper"]).prompt(settings) if is_whisper else [self._about["start"]]
            if prompt is not None:
                prompt = self._checked_ids("decoder_input_ids", prompt)
                if len(prompt) != batch:
                    raise BadArgument(f"decoder_input_ids needs one row for each of {batch} inputs, not {len(prompt)}.")
                feeds["decoder_input_ids"] = prompt if is_whisper else with_start(prompt, self._about["start"])
            elif None not in default:
                feeds["decoder_input_ids"] = torch.tensor([default] * batch)
            prompt_length = feeds["decoder_input_ids"].shape[1] if "decoder_input_ids" in feeds else len(default)

        least = prompt_length + settings["min_new_tokens"] if "min_new_tokens" in settings else settings["min_length"]
        numbers = {"max_length": length_limit(settings, prompt_length, self._about["positions"]), "min_length": least}
        numbers |= {name: settings[name] for name in SEARCH_INPUTS}
        numbers |= {"logits_processor": bool(settings.get("return_timestamps"))} if is_whisper else {}
        feeds |= {name: torch.tensor([value]) for name, value in numbers.items()}
        return feeds | self._ban_feeds(bans | masks, batch), prompt_length

    def _settings(self, changes: dict[str, Any]) -> dict[str, Any]:
        settings = {**self._about["settings"], "do_sample": False, "use_cache": True}
        free = (*SEARCH_SETTINGS, *(WHISPER_SETTINGS if "whisper" in self._about else ()))
        for name, value in changes.items():
            if name not in free and not hasattr(GenerationConfig(), name):
                raise BadArgument(f"generate has no setting {name!r} for {self._about['model_type']}.")
            if name not in free and value != settings.get(name):
                advice = "It never samples." if name == "do_sample" else f"Export with generate={{{name!r}: ...}}."
                raise BadArgument(f"{name} is not an input of this file. {advice}")
        for name in {"max_length", "min_length"} & changes.keys():
            settings.pop(name.replace("length", "new_tokens"), None)
        check_search(settings := settings | changes)
        return settings

    def _audio_feeds(self, source: Any) -> dict[str, Tensor]:
        values, (mels, frames) = self._tensor("The audio", source), self._about["features"]
        if "waveform" in self.inputs:
            fits, wanted = values.ndim == 2 and values.shape[1] <= frames * HOP, f"samples up to {frames * HOP:,}"
        else:
            fits, wanted = values.shape[1:] == (mels, frames), f"{mels}, {frames}"
        name = next(iter(self.inputs))
        if not fits or not values.numel():
            raise BadArgument(
                f"{name} must be (batch, {wanted}), not {tuple(values.shape)}. Split longer audio into windows."
            )
        return {name: values}

    def _ban_feeds(self, given: dict[str, Any], batch: int) -> dict[str, Any]:
        vocabulary, feeds = self._about["vocabulary"], dict[str, Any]()
        worded = self._bans_for({name: given[name] for name in BAN_SETTINGS if name in given})
        masks = {
            "vocab_mask": ((vocabulary,), "suppress_tokens"),
            "prefix_vocab_mask": ((batch, vocabulary), "begin_suppress_tokens"),
        }
        for name, (shape, by_id) in masks.items():
            banned = [*given.get(by_id, ()), *getattr(worded, by_id)]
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
            raise BadArgument(f"This file was exported without {missing.pop()}. Export it again with its masks.")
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
            raise BadArgument("This file holds no tokenizer. Ban ids, or bake words in with export(generate=...).")
        return PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(stored), unk_token=self._about["unknown"])

    def _trimmed(self, tokens: Tensor, prompt_length: int, beams: int) -> Tensor:
        """Cut to the longest sequence, and fill the shorter ones as `generate()` does."""
        ends = self._about["end_tokens"]
        is_end = torch.isin(tokens, tokens.new_tensor(ends))
        is_end[:, :prompt_length] = False
        after = is_end.cumsum(dim=1) - is_end.long() > 0
        if beams > 1 and ends and not self._about["pad_token"]:  # its beam search takes a pad id of 0 for none
            tokens = tokens.masked_fill(after, ends[0])
        return tokens[:, : int((~after).sum(dim=1).max())]
