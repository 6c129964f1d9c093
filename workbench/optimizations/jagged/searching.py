"""From what transformers has prepared for one of its loops to the runtime's search, where that does the same."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig, generation

from workbench.runtime.search import Hypothesis, Search
from workbench.runtime.search import processors as ours


class NeedsOwnLoop(Exception):
    """Only transformers' own loop does this, which is named."""


def search_for(config: GenerationConfig, processors: Any, criteria: Any, prompt_length: int, vocabulary: int) -> Search:
    if config.do_sample:  # torch's own generator then draws, so that a seed gives the original's tokens
        raise NeedsOwnLoop("sampling")
    limits, ends = [], list[int]()
    for criterion in criteria:
        if type(criterion) is generation.MaxLengthCriteria:
            limits.append(criterion.max_length)
        elif type(criterion) is generation.EosTokenCriteria:
            ends += criterion.eos_token_id.flatten().tolist()
        else:
            raise NeedsOwnLoop("a stopping criterion")
    if limits != [config.max_length] or ends != ours.as_list(config.eos_token_id) or config.max_length <= prompt_length:
        raise NeedsOwnLoop("a stopping criterion")
    beams = config.num_beams or 1
    rules = [_processor(each, prompt_length, vocabulary, beams) for each in processors]
    ranking = config.num_return_sequences or 1, config.length_penalty, config.early_stopping
    return Search(config.max_length - prompt_length, ends, rules, beams, *ranking)


def _processor(given: Any, prompt_length: int, vocabulary: int, beams: int) -> ours.Processor:
    """A subclass may do anything, so only the classes themselves are known."""
    match type(given):
        case generation.RepetitionPenaltyLogitsProcessor if not isinstance(given.prompt_ignore_length, int):
            padding = given.prompt_ignore_length
            return ours.RepetitionPenalty(given.penalty, None if padding is None else padding[::beams].numpy())
        case generation.NoRepeatNGramLogitsProcessor:
            return ours.NoRepeatNGram(given.ngram_size)
        case generation.NoBadWordsLogitsProcessor if max(map(max, given.sequence_bias), default=0) < vocabulary:
            return ours.BadWords(list(given.sequence_bias))
        case generation.MinLengthLogitsProcessor:
            return ours.Suppress(given.eos_token_id.tolist(), vocabulary, range(given.min_length - prompt_length))
        case generation.MinNewTokensLengthLogitsProcessor:
            steps = range(given.min_new_tokens + given.prompt_length_to_skip - prompt_length)
            return ours.Suppress(given.eos_token_id.tolist(), vocabulary, steps)
        case generation.ForcedBOSTokenLogitsProcessor:
            return ours.Force([given.bos_token_id], 1 - prompt_length)
        case generation.ForcedEOSTokenLogitsProcessor:
            return ours.Force(given.eos_token_id.tolist(), given.max_length - 1 - prompt_length)
        case generation.SuppressTokensLogitsProcessor:
            return ours.Suppress(given.suppress_tokens.tolist(), vocabulary)
        case generation.SuppressTokensAtBeginLogitsProcessor:
            step = given.begin_index - prompt_length
            return ours.Suppress(given.begin_suppress_tokens.tolist(), vocabulary, range(step, step + 1))
        case generation.WhisperTimeStampLogitsProcessor if _has_usual_rules(given, prompt_length):
            return ours.Timestamps(given.timestamp_begin, given.eos_token_id, given.max_initial_timestamp_index)
        case generation.LogitNormalization:
            return ours.normalize
    raise NeedsOwnLoop(getattr(given, "__name__", type(given).__name__))


def _has_usual_rules(timestamps: Any, prompt_length: int) -> bool:
    is_plain = timestamps._detect_timestamp_from_logprob and isinstance(timestamps.eos_token_id, int)
    return is_plain and timestamps.begin_index == prompt_length


def as_sequences(found: list[list[Hypothesis]], prompts: np.ndarray, config: GenerationConfig) -> Tensor:
    """(inputs × returned, length) tokens, prompt first, with the shorter ones filled as `generate()` fills them."""
    rows = [(prompt, each.tokens) for prompt, own in zip(prompts, found, strict=True) for each in own]
    ends, pads = ours.as_list(config.eos_token_id), ours.as_list(config.pad_token_id)
    pads = [pad for pad in pads if pad or config.num_beams in (None, 1)]  # its beam search takes a pad id of 0 for none
    start, longest = prompts.shape[1], max(len(tokens) for _, tokens in rows)
    sequences = np.full((len(rows), start + longest), [*pads, *ends, 0][0])
    for sequence, (prompt, tokens) in zip(sequences, rows, strict=True):
        sequence[:start], sequence[start : start + len(tokens)] = prompt, tokens
    return torch.tensor(sequences, dtype=torch.long)
