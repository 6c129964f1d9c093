"""How Whisper generates: its own settings, its prompt, and its rules for timestamps."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin, PreTrainedModel

from workbench.errors import BadArgument, named
from workbench.models.generation.decoding import Decoding
from workbench.models.generation.whisper_tokens import WhisperTokens, with_token_tables
from workbench.runtime.search.processors import as_list
from workbench.tasks import Batch

WHISPER_SETTINGS = ("language", "task", "return_timestamps", "prompt_ids")
# What Whisper's own generate() does between windows, or after one, and no search here does.
WHISPER_EXTRAS = ["compression_ratio_threshold", "logprob_threshold", "no_speech_threshold", "condition_on_prev_tokens"]
WHISPER_EXTRAS += ["return_token_timestamps", "return_segments", "prompt_condition_type"]


class WhisperDecoding(Decoding):
    whisper: WhisperTokens
    _prompt_settings = (*WHISPER_SETTINGS, "forced_decoder_ids")
    _other_settings = tuple(WHISPER_EXTRAS)
    _generation_config = staticmethod(with_token_tables)

    def __init__(
        self, model: PreTrainedModel, generate: Mapping[str, Any] | None = None, tokenizer: Any = None
    ) -> None:
        super().__init__(model, generate, tokenizer)
        for name in filter(self.asked.get, WHISPER_EXTRAS):
            raise BadArgument(f"Whisper's {name} is not followed here. Leave it out.")
        self.whisper = WhisperTokens.of(model)
        if forced := self.given.get("forced_decoder_ids"):
            self.whisper = self.whisper.forcing(forced)
        self.whisper.prompt(self.settings)  # refuse an unknown language now
        is_own_limit = "max_length" not in self.given and "max_new_tokens" not in self.settings
        if is_own_limit and self.settings["max_length"] < (self.positions or 0):
            self.notes.append(
                f"The checkpoint's max_length of {self.settings['max_length']} counts the prompt here, and not in "
                f"Whisper's own generate(). Set {named('max_new_tokens')} for the same limit in both."
            )

    def generate(self, model: Any, batch: Batch, processors_after: Sequence[Any] = (), **changes: Any) -> Tensor:
        if self.timestamps:
            from transformers.generation import WhisperTimeStampLogitsProcessor

            rules = WhisperTimeStampLogitsProcessor(self._checkpoint, batch["decoder_input_ids"].shape[1])
            processors_after = [rules, *processors_after]
        if not has_whispers_generate(model):  # one that a user put in its place is theirs to be judged on
            return super().generate(model, batch, processors_after, **changes)
        # Whisper's own counts lengths differently, strips the prompt, and repeats the best beam when asked for several.
        return GenerationMixin.generate(model.generate.__self__, **batch, **self._arguments(processors_after, changes))

    def _with_prompt(self, model: PreTrainedModel, batch: Batch) -> Batch:
        """Detecting the language is done here, off the clock."""
        if "decoder_input_ids" in batch:
            return batch
        prompt, features = self.whisper.prompt(self.settings), batch["input_features"]
        ids = torch.tensor([token or 0 for token in prompt], device=model.device).repeat(len(features), 1)
        if None in prompt:
            ids[:, prompt.index(None)] = model.detect_language(features, None, self._checkpoint)
        return {**batch, "decoder_input_ids": ids}

    def _default_limit(self) -> dict[str, Any]:
        """generate() would stop after 20 tokens, and lose most of a window's speech."""
        return {"max_length": self.positions}

    def _asks_for_sampling(self) -> bool:
        return super()._asks_for_sampling() or any(as_list(self.given.get("temperature")))


def has_whispers_generate(model: Any) -> bool:
    """A converted model's is that too, on our kernels."""
    generate = getattr(model, "generate", None)
    return getattr(getattr(generate, "__wrapped__", generate), "__qualname__", "") == "WhisperGenerationMixin.generate"
