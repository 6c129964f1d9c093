"""What tells a near-tie from a fault, where a variant's tokens are not the original's.

`TokenChecker` lets a tie explain a sequence only if all of these hold:

- The original is made to follow the variant's tokens, and each is its best, or among its beams' best, up to a tie.
- With beams, the original's search returns the variant's sequence once its ties are tipped that way. Scores alone
  cannot show this: in bfloat16, greedy search comes as near to the best beam's score as an honest variant does.
- The variant's own scores along the sequence are about as exact as the original's. If it shows no scores, and the
  original's rounding could flip more than the widest tie, no tie is trusted.
"""

import itertools
import math

import torch
from torch import Tensor
from transformers import PreTrainedModel

from workbench.measure.parity.differences import finite
from workbench.measure.parity.teacher_forcing import Steps, stop_when
from workbench.measure.thresholds import HALF_FACTOR, MOST_TIES, TIE, TIE_SIGMAS
from workbench.models.generation import Decoding
from workbench.models.generation.settings import prompt_length
from workbench.records import Divergence
from workbench.tasks import Batch


def score_error(exact: Steps, other: Steps) -> float:
    """The standard deviation of a model's error in the scores of each step's best tokens, against one another."""
    errors = (other.best - exact.best).where(exact.best > -1e8, math.nan).nan_to_num(math.nan, math.nan, math.nan)
    return float((errors - errors.nanmean(dim=1, keepdim=True)).square().nanmean().nan_to_num().sqrt())


def rounding_margin(exact: Steps, half: Steps, beams: int) -> float:
    """The widest margin that half precision can flip along a sequence, from the original's own errors there."""
    summed = (half.chosen - exact.chosen).nan_to_num(0, 0, 0).cumsum(0).abs().max() if beams > 1 else 0.0
    return max(TIE, TIE_SIGMAS * score_error(exact, half), HALF_FACTOR * float(summed))


def search_can_give(
    model: PreTrainedModel, decoding: Decoding, row: Batch, actual: list[int], place: int, tie: float
) -> bool:
    """Whether the original's beam search returns `actual` at that place, once its near-ties go the variant's way.

    Teacher forcing alone cannot tell: a tie over which beam to drop can change the final score by any amount.
    So wherever the result leaves `actual`, the two tokens there are nudged by `tie`, and the search runs again.
    """
    prompt, nudges = prompt_length(model, row), dict[tuple[tuple[int, ...], int], float]()

    def nudge(ids: Tensor, offered: Tensor) -> Tensor:
        offered = offered.clone()
        for beam, prefix in enumerate(map(tuple, ids[:, prompt:].tolist())):
            for (before, token), amount in nudges.items():
                offered[beam, token] += amount * (before == prefix)
        return offered

    for _ in range(MOST_TIES + 1):
        found = decoding.until_end(decoding.generate(model, row, [nudge])[place, prompt:].tolist())
        step = next((i for i, (a, b) in enumerate(zip(found, actual, strict=False)) if a != b), None)
        if step is None or (tuple(actual[:step]), found[step]) in nudges:
            return found == actual
        nudges |= {(tuple(actual[:step]), actual[step]): tie, (tuple(actual[:step]), found[step]): -tie}
    return False


def token_scores(model: PreTrainedModel, decoding: Decoding, row: Batch, tokens: list[int], beams: int) -> list[float]:
    """What the search adds to a hypothesis for each of these generated tokens, all its rules applied."""
    scores: list[float] = []

    def force(ids: Tensor, offered: Tensor) -> Tensor:
        token = tokens[min(len(scores), len(tokens) - 1)]
        # Greedy search hands processors raw logits, and renormalizing comes after the last of them.
        is_raw = beams == 1 or decoding.settings.get("renormalize_logits")
        scores.append(float((offered.log_softmax(1) if is_raw else offered)[0, token]))
        return torch.full_like(offered, -math.inf).index_fill_(1, ids.new_tensor([token]), 0.0)

    done = stop_when(lambda: len(scores) >= len(tokens))
    decoding.generate(model, row, [force], num_beams=min(beams, 2), num_return_sequences=1, stopping_criteria=[done])
    return (scores + [-math.inf] * len(tokens))[: len(tokens)]  # past its last step, the search offers nothing


def diverge(
    model: PreTrainedModel, decoding: Decoding, row: Batch, expected: list[int], actual: list[int]
) -> Divergence:
    """Where two different sequences for one input part, and by what margins. `expected` is the original's."""
    step, (want, got) = next((i, p) for i, p in enumerate(itertools.zip_longest(expected, actual)) if p[0] != p[1])
    if want is None or got is None or not all(0 <= token < model.config.vocab_size for token in actual):
        return Divergence(step, want, got, None, None, False)  # no score explains a missing or impossible token
    beams = decoding.settings["num_beams"]
    scores = [token_scores(model, decoding, row, tokens, beams) for tokens in (expected, actual)]
    token_margin = search_margin = abs(scores[0][step] - scores[1][step])
    if beams > 1:
        ours, theirs = (sum(side) / len(side) ** decoding.settings["length_penalty"] for side in scores)
        search_margin = abs(ours - theirs)
    return Divergence(step, want, got, finite(token_margin), finite(search_margin), False)
