"""Exported files, called the way their transformers models are."""

from typing import Any

import torch
from torch import Tensor
from transformers.utils import ModelOutput

from workbench.errors import BadArgument
from workbench.models.generation import WHISPER_SETTINGS, check_search, length_limit
from workbench.models.whisper import WhisperTokens
from workbench.optimizations.onnx.rules import right_aligned
from workbench.optimizations.onnx.search import UNSET
from workbench.optimizations.onnx.session import Session

SEARCH_INPUTS = ("num_beams", "num_return_sequences", "length_penalty", "repetition_penalty")
SEARCH_SETTINGS = (*SEARCH_INPUTS, "max_length", "max_new_tokens", "min_length", "min_new_tokens")


class Runner:
    def __init__(self, session: Session) -> None:
        self._session, self._about = session, session.about

    @property
    def provider(self) -> str:
        """The execution provider that really runs the file."""
        return self._session.provider

    @property
    def precision(self) -> str:
        return self._about["precision"]

    @property
    def fused(self) -> dict[str, int]:
        """How many of each of ONNX Runtime's fused operators the file holds."""
        return self._about["fused"]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._about['model_type']}, {self.precision}, {self.provider})"

    def _checked_ids(self, name: str, values: Any, limit: int) -> Tensor:
        ids = torch.as_tensor(values)
        if ids.ndim != 2 or not ids.numel() or ids.is_floating_point():
            raise BadArgument(f"{name} must be whole numbers of shape (batch, length), not {tuple(ids.shape)}.")
        least, most = torch.stack(ids.aminmax()).tolist()
        if least < 0 or most >= limit:  # on CUDA, a lookup out of range gives zeros and no error
            raise BadArgument(f"{name} must be from 0 to {limit - 1}.")
        return ids

    def _text_feeds(self, input_ids: Any, attention_mask: Any) -> dict[str, Any]:
        ids = self._checked_ids("input_ids", input_ids, self._about["vocabulary"])
        mask = torch.ones_like(ids) if attention_mask is None else torch.as_tensor(attention_mask) != 0
        if mask.shape != ids.shape:
            raise BadArgument(f"attention_mask is {tuple(mask.shape)}, and input_ids are {tuple(ids.shape)}.")
        if (longest := self._about["longest_input"]) and ids.shape[1] > longest:
            raise BadArgument(f"input_ids are {ids.shape[1]} wide, and the model takes {longest} tokens at most.")
        return {"input_ids": ids, "attention_mask": mask}


class Encoder(Runner):
    def __call__(self, input_ids: Any, attention_mask: Any = None, token_type_ids: Any = None) -> ModelOutput:
        """The model's outputs under their usual names, in float32, zero at padded positions."""
        feeds = self._text_feeds(input_ids, attention_mask)
        if token_type_ids is not None and "token_type_ids" in self._session.inputs:
            feeds["token_type_ids"] = token_type_ids
        batch, length = feeds["input_ids"].shape
        return ModelOutput(self._session.run(feeds, {"batch": batch, "length": length}))


class Generator(Runner):
    def generate(
        self,
        input_features: Any = None,
        *,
        decoder_input_ids: Any = None,
        vocab_mask: Any = None,
        prefix_vocab_mask: Any = None,
        bad_words_ids: Any = None,
        return_dict_in_generate: Any = False,
        **changes: Any,
    ) -> Any:
        """(batch × returned, length) tokens, prompt first, as `GenerationMixin.generate` gives them.

        `changes` are transformers' settings for lengths, beams and penalties, and Whisper's `language`, `task` and
        `return_timestamps`. With `return_dict_in_generate`, the result has `sequences` and `sequences_scores`.
        """
        settings = self._settings(changes)
        features = torch.as_tensor(input_features)
        if features.ndim != 3 or list(features.shape[1:]) != self._about["features"]:
            raise BadArgument(
                f"input_features must be (batch, {self._about['features'][0]}, {self._about['features'][1]}), one "
                f"window a row, and are {tuple(features.shape)}. Split longer audio into windows."
            )
        batch, feeds = len(features), {"input_features": features}
        feeds["logits_processor"] = torch.tensor([bool(settings.get("return_timestamps"))])
        prompt = WhisperTokens(**self._about["whisper"]).prompt(settings)
        if decoder_input_ids is None and None not in prompt:
            decoder_input_ids = [prompt] * batch
        if decoder_input_ids is not None:
            ids = self._checked_ids("decoder_input_ids", decoder_input_ids, self._about["vocabulary"])
            if len(ids) != batch:
                raise BadArgument(f"decoder_input_ids needs one row for each of the {batch} inputs, not {len(ids)}.")
            feeds["decoder_input_ids"] = ids
        prompt_length = feeds["decoder_input_ids"].shape[1] if "decoder_input_ids" in feeds else len(prompt)

        limit = length_limit(settings, prompt_length, self._about["positions"])
        least = prompt_length + settings["min_new_tokens"] if "min_new_tokens" in settings else settings["min_length"]
        numbers = {"max_length": limit, "min_length": least, **{name: settings[name] for name in SEARCH_INPUTS}}
        feeds |= {name: torch.tensor([value]) for name, value in numbers.items()}
        feeds |= self._bans(batch, vocab_mask, prefix_vocab_mask, bad_words_ids)
        sizes = {"batch": batch, "returned": settings["num_return_sequences"], "max_length": limit}
        tokens, scores = (value.flatten(0, 1) for value in self._session.run(feeds, sizes).values())
        if not (scores > UNSET).all():
            raise BadArgument("The search found too few sequences: the bans leave no tokens, or the scores overflowed.")
        sequences = self._trimmed(tokens.long(), prompt_length, settings["num_beams"])
        return ModelOutput(sequences=sequences, sequences_scores=scores) if return_dict_in_generate else sequences

    def _settings(self, changes: dict[str, Any]) -> dict[str, Any]:
        changes = {name: value for name, value in changes.items() if value is not None}
        if changes.get("do_sample") is False:
            del changes["do_sample"]
        settings = dict(self._about["settings"])
        for name, value in changes.items():
            if name not in (*SEARCH_SETTINGS, *WHISPER_SETTINGS) and value != settings.get(name):
                raise BadArgument(f"{name} is not an input of this file. Export with generate={{{name!r}: ...}}.")
        for name in {"max_length", "min_length"} & changes.keys():
            settings.pop(name.replace("length", "new_tokens"), None)
        check_search(settings := settings | changes)
        return settings

    def _bans(self, batch: int, every_step: Any, first_step: Any, sequences: list[list[int]] | None) -> dict[str, Any]:
        vocabulary, feeds = self._about["vocabulary"], dict[str, Any]()
        masks = {"vocab_mask": (every_step, (vocabulary,)), "prefix_vocab_mask": (first_step, (batch, vocabulary))}
        for name, (mask, shape) in masks.items():
            if mask is not None:
                feeds[name] = torch.as_tensor(mask) != 0
                if feeds[name].shape != shape:
                    raise BadArgument(f"{name} must have the shape {shape}, not {tuple(feeds[name].shape)}.")
                if not feeds[name].any(dim=-1).all():
                    raise BadArgument(f"{name} is all zeros, which bans every token. 1 allows a token, and 0 bans it.")
        if sequences := [ids for ids in sequences or () if ids not in [[end] for end in self._about["end_tokens"]]]:
            self._checked_ids("bad_words_ids", [[token for ids in sequences for token in ids]], vocabulary)
            feeds["bad_words_ids"] = right_aligned(sequences)
        if missing := feeds.keys() - self._session.inputs.keys():
            raise BadArgument(f"This file was exported without {missing.pop()}. Export it again with its masks.")
        return feeds

    def _trimmed(self, tokens: Tensor, prompt_length: int, beams: int) -> Tensor:
        """Cut to the longest sequence, and fill the shorter ones as `generate()` does."""
        ends = self._about["end_tokens"]
        is_end = torch.isin(tokens, tokens.new_tensor(ends))
        is_end[:, :prompt_length] = False
        after = is_end.cumsum(dim=1) - is_end.long() > 0
        if beams > 1 and ends and not self._about["pad_token"]:  # its beam search takes a pad id of 0 for none
            tokens = tokens.masked_fill(after, ends[0])
        return tokens[:, : int((~after).sum(dim=1).max())]
