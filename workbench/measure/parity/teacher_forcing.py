"""Teacher forcing: what a generator would choose at each step of a sequence that it is made to follow."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from workbench.errors import Unsupported
from workbench.models.generation import Decoding
from workbench.tasks import Batch

CANDIDATES = 5  # at least so many of a step's best tokens are kept
MOST_RESTARTS = 8
GREEDY = {"num_beams": 1, "num_return_sequences": 1}


@dataclass(frozen=True)
class Steps:
    """Log-probabilities along one sequence, with all of the search's rules applied."""

    chosen: Tensor  # (steps,), of the sequence's own tokens
    best: Tensor  # (steps, candidates), best first
    best_tokens: Tensor
    average: Tensor  # (steps,), over the tokens that are allowed

    def shortfall(self, rank: int = 1) -> Tensor:
        """How far each token is from being among the best `rank`."""
        last = self.best[:, :rank].nan_to_num(neginf=math.inf).amin(dim=1)
        return (last - self.chosen).clamp(min=0)


def follow(
    model: PreTrainedModel,
    decoding: Decoding,
    batch: Batch,
    sequences: Sequence[list[int]],
    like: Sequence[Steps] | None = None,
    generate: Callable[..., Any] | None = None,
) -> list[Steps]:
    """For each row of the batch. With `like`, its best tokens are scored in place of this model's own.

    `generate` is a variant's, to run in the model's place.
    """
    tokens = pad_sequence([torch.tensor(row) for row in sequences], batch_first=True).to(model.device)
    candidates = like and pad_sequence([steps.best_tokens for steps in like], batch_first=True).to(model.device)
    count, seen = max(CANDIDATES, decoding.kept_at_each_step), list[tuple[Tensor, ...]]()

    def force(ids: Tensor, offered: Tensor) -> Tensor:
        scores, step = offered.float().log_softmax(1), min(len(seen), tokens.shape[1] - 1)
        best = candidates[:, step] if isinstance(candidates, Tensor) else scores.topk(min(count, scores.shape[1]))[1]
        average = scores.where(scores > -1e8, math.nan).nanmean(dim=1)
        seen.append((scores.gather(1, tokens[:, step, None])[:, 0], scores.gather(1, best), best, average))
        return torch.full_like(offered, -math.inf).scatter_(1, tokens[:, step, None], 0.0)

    finished = stop_when(lambda: len(seen) >= tokens.shape[1])
    (generate or partial(decoding.generate, model))(batch, [force], **GREEDY, stopping_criteria=[finished])
    if not seen:
        raise Unsupported("its generate() ignores logits_processor")
    parts = [torch.stack(part, dim=1).cpu() for part in zip(*seen, strict=True)]
    return [Steps(*(part[row, : len(sequence)] for part in parts)) for row, sequence in enumerate(sequences)]


def stop_when(is_done: Callable[[], bool]) -> Callable[..., Tensor]:
    """A stopping criterion for `generate()`, which ends all rows at once."""
    return lambda ids, *_, **__: ids.new_full((len(ids),), is_done(), dtype=torch.bool)


@dataclass
class TopTokenCount:
    """At how many steps of one of the original's sequences a variant has the original's best token."""

    prompt: list[int]
    sequence: list[int]
    top: list[int]  # the original's best token at each step, which beam search need not have taken
    done: int = 0
    agreed: int = 0

    def advance(self, tokens: Sequence[int]) -> None:
        """Take what the variant generated from here, up to and with the first token that leaves the sequence."""
        for token in tokens[: len(self.sequence) - self.done]:
            self.agreed, self.done = self.agreed + (token == self.top[self.done]), self.done + 1
            if token != self.sequence[self.done - 1]:
                return


def count_top_tokens(
    generate: Callable[..., Any], decoding: Decoding, counts: list[TopTokenCount], device: torch.device
) -> None:
    """A variant gives only tokens. So each time that it leaves a sequence, it starts again from the next step.

    One that leaves it all the time is counted on the steps that were seen.
    """
    for _ in range(MOST_RESTARTS):
        if not (counts := [w for w in counts if w.done < len(w.top)]):
            return
        prompts = [torch.tensor(w.prompt + w.sequence[: w.done], device=device) for w in counts]
        ids = pad_sequence(prompts, True, decoding.pad_token, "left")
        mask = pad_sequence(list(map(torch.ones_like, prompts)), True, 0, "left")
        most = min(max(len(w.top) - w.done for w in counts), (decoding.positions or 2**31) - ids.shape[1])
        least = min(most, max(0, decoding.settings.get("min_new_tokens", 0) - min(w.done for w in counts)))
        batch = {"input_ids": ids, "attention_mask": mask}
        output = sequences_in(generate(batch, **GREEDY, max_new_tokens=most, min_new_tokens=least))
        for count, tokens in zip(counts, output[:, ids.shape[1] :].tolist(), strict=True):
            count.advance(tokens)


def sequences_in(output: Any) -> Any:
    return output.get("sequences") if hasattr(output, "get") else output
