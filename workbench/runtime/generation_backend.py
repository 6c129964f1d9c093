"""A generator on our own kernels and our own search, as a back end."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from .backends import TOKENS_A_THREAD, Backend, Rows, padded
from .native.generator import NativeGenerator, NativeSteps
from .search import Search
from .search.processors import BANNED, Processor, Timestamps, as_list, normalize, processors_for
from .search.sampling import Sampling

if TYPE_CHECKING:
    from . import long_form

_BEAM_SETTINGS = ("num_beams", "num_return_sequences", "length_penalty", "early_stopping")
_SAMPLING_SETTINGS = ("temperature", "top_k", "top_p", "min_p")


class GeneratorKernels(Backend):
    """`generator` gives the one to run, and `settings` are a generation config's, under transformers' names.

    The processors see the rows of a batch with padding before them. Where a setting counts the prompt's tokens or looks
    back over them, give prompts one at a time.
    """

    samples = True

    def __init__(self, generator: Callable[[], NativeGenerator], settings: Mapping[str, Any]) -> None:
        self._generator, self._settings = generator, settings
        self.batch_tokens = TOKENS_A_THREAD * generator().threads.count

    def describe(self) -> str:
        count = (generator := self._generator()).threads.count
        return f"It runs on {generator.decoder}, on {count} thread{'s' * (count > 1)}, with our own search."

    def generate(self, ids: Rows, max_new_tokens: int, **sampling: Any) -> list[list[list[int]]]:
        search, start = self._started(ids, max_new_tokens, sampling)
        return [[hypothesis.tokens for hypothesis in found] for found in search.run(*start)]

    def stream(self, ids: Sequence[int], max_new_tokens: int, **sampling: Any) -> Iterator[int]:
        """Beam search knows no token until it ends."""
        search, start = self._started([ids], max_new_tokens, sampling)
        if search.num_beams > 1:
            return iter(search.run(*start)[0][0].tokens)
        return (token for _, token, _ in search.one_by_one(*start))

    def decoder(
        self, audio: Any, config: "long_form.Config", text: Callable[[list[int]], str]
    ) -> tuple["long_form.Decoder", set[str]]:
        decoder = _Windows(self._generator(), self._settings, audio, config, text)
        return decoder, decoder.notes

    def _started(
        self, ids: Rows, max_new_tokens: int, sampling: Mapping[str, Any]
    ) -> tuple[Search, tuple[NativeSteps, Rows, np.ndarray]]:
        generator, settings = self._generator(), self._settings
        prompts = [[settings["decoder_start_token_id"]]] * len(ids) if generator.decoder.stack.memory else ids
        seen = padded(prompts, None, 0, on_left=True)["input_ids"]
        search = _search(settings, generator.decoder.vocabulary, seen.shape[1], max_new_tokens)
        if sampling:
            drawn = Sampling(**{name: settings[name] for name in _SAMPLING_SETTINGS if name in settings} | {**sampling})
            search = replace(search, num_beams=1, sampling=drawn) if drawn.temperature else search
        return search, (generator.start(len(ids) if prompts is ids else generator.encode(ids)), prompts, seen)


def _search(settings: Mapping[str, Any], vocabulary: int, prompt_length: int, new: int, *more: Processor) -> Search:
    processors = [*processors_for(settings, vocabulary, prompt_length, new), *more]
    processors += [normalize] * bool(settings.get("renormalize_logits"))
    ranking = {name: settings[name] for name in _BEAM_SETTINGS}
    return Search(new, as_list(settings.get("eos_token_id")), processors, **ranking)


class _Windows:
    """Whisper on one recording, as a `long_form.Decoder`. A window goes through the encoder once."""

    def __init__(
        self,
        generator: NativeGenerator,
        settings: Mapping[str, Any],
        audio: Any,
        config: "long_form.Config",
        text: Callable[[list[int]], str],
    ) -> None:
        from .long_form import Source

        self._generator, self._settings, self._config, self.text = generator, settings, config, text
        self._source = Source(audio, config)
        self.frames, self.seconds, self.notes = self._source.frames, self._source.seconds, self._source.notes
        self._timestamps = Timestamps(config.first_timestamp, config.end, settings.get("max_initial_timestamp_index"))
        self._heard: dict[tuple[int, int], NativeSteps] = {}  # the latest window

    def generate(self, seek: int, size: int, start: Sequence[int | None], max_length: int) -> tuple[list[int], float]:
        prompt = [*self._config.prompt_ids, *(self._language(seek, size) if each is None else each for each in start)]
        vocabulary, new_tokens = self._generator.decoder.vocabulary, max_length - len(prompt)
        search = _search(self._settings, vocabulary, len(prompt), new_tokens, self._timestamps)
        search = replace(search, num_return_sequences=1)
        [[best]] = search.run(self._steps(seek, size), [prompt], np.array([prompt]))
        return prompt + best.tokens, best.logprob / len(best.tokens)

    def after_start(self, seek: int, size: int) -> Mapping[int, float]:
        logprobs = self._first_logprobs(seek, size)
        banned = [*self._settings.get("suppress_tokens", ()), *self._settings.get("begin_suppress_tokens", ())]
        logprobs[[token for token in banned if token < len(logprobs)]] = BANNED
        tokens = np.argsort(-logprobs)[: self._config.candidates]
        return dict(zip(tokens.tolist(), logprobs[tokens].tolist(), strict=True))

    def _language(self, seek: int, size: int) -> int:
        return max(self._config.languages.values(), key=self._first_logprobs(seek, size).__getitem__)

    def _first_logprobs(self, seek: int, size: int) -> np.ndarray:
        """For what follows the start token, with no prompt in view."""
        start: Any = self._config.start[:1]
        (steps := self._steps(seek, size)).feed([start])
        logits = self._generator.output_layer.exact(steps.hidden)
        return logits.values[0] - logits.normalizers

    def _steps(self, seek: int, size: int) -> NativeSteps:
        if (seek, size) not in self._heard:
            self._heard.clear()
            encoded = self._generator.encode(self._source.window(seek, size)["input_features"])
            self._heard[seek, size] = self._generator.start(encoded)
        return self._heard[seek, size].anew()
