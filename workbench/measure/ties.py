"""What tells a near-tie from a fault, where a variant's tokens are not the original's."""

import itertools
import math

import torch
from torch import Tensor
from transformers import PreTrainedModel

from workbench.measure.differences import HALF_FACTOR, finite
from workbench.measure.forcing import Steps
from workbench.models.generation import Decoding, prompt_length
from workbench.report.data import Divergence
from workbench.tasks import Batch

# Margins are in log-probability.
TIE = 1e-4
WIDEST_TIE = 0.5  # odds of 5 to 3. Where the original's own rounding asks for more, it is too unstable to judge by.
SIGMAS = 6  # a margin between two tokens, seen by two models, has twice the error of one score; and three times that
MOST_SCORE_ERROR = 2.5  # times the original's own, in half precision
MOST_TIES = 8  # in one beam search


def score_error(exact: Steps, other: Steps) -> float:
    """The standard deviation of a model's error in the scores of each step's best tokens, against one another."""
    errors = (other.best - exact.best).where(exact.best > -1e8, math.nan).nan_to_num(math.nan, math.nan, math.nan)
    return float((errors - errors.nanmean(dim=1, keepdim=True)).square().nanmean().nan_to_num().sqrt())


def rounding_margin(exact: Steps, half: Steps, beams: int) -> float:
    """The widest margin that half precision can flip along a sequence, from the original's own errors there."""
    summed = (half.chosen - exact.chosen).nan_to_num(0, 0, 0).cumsum(0).abs().max() if beams > 1 else 0.0
    return max(TIE, SIGMAS * score_error(exact, half), HALF_FACTOR * float(summed))


def search_can_give(
    model: PreTrainedModel, decoding: Decoding, row: Batch, actual: list[int], place: int, tie: float
) -> bool:
    """Whether the original's beam search returns `actual` at that place, once its near-ties go the variant's way.

    Wherever the result leaves `actual`, the two tokens there are nudged by `tie`, and the search runs again.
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
        scores.append(float(_as_ranked(offered, decoding, beams)[0, token]))
        return torch.full_like(offered, -math.inf).index_fill_(1, ids.new_tensor([token]), 0.0)

    def finished(ids: Tensor, *_: object, **__: object) -> Tensor:
        return ids.new_full((len(ids),), len(scores) >= len(tokens), dtype=torch.bool)

    decoding.generate(
        model, row, [force], num_beams=min(beams, 2), num_return_sequences=1, stopping_criteria=[finished]
    )
    return (scores + [-math.inf] * len(tokens))[: len(tokens)]  # past its last step, the search offers nothing


def _as_ranked(offered: Tensor, decoding: Decoding, beams: int) -> Tensor:
    """Greedy search hands processors raw logits, and renormalizing comes after the last of them."""
    return offered.log_softmax(1) if beams == 1 or decoding.settings.get("renormalize_logits") else offered


def diverge(
    model: PreTrainedModel, decoding: Decoding, row: Batch, expected: list[int], actual: list[int], tie: float
) -> Divergence:
    """Compare two different sequences of generated tokens for one input. `expected` is the original's."""
    step, (want, got) = next((i, p) for i, p in enumerate(itertools.zip_longest(expected, actual)) if p[0] != p[1])
    if want is None or got is None or not all(0 <= token < model.config.vocab_size for token in actual):
        return Divergence(step, want, got, None, None, False)  # no score explains a missing or impossible token
    token_margin, search_margin = _margins(model, decoding, row, expected, actual, step)
    return Divergence(step, want, got, finite(token_margin), finite(search_margin), search_margin <= tie)


def _margins(
    model: PreTrainedModel, decoding: Decoding, row: Batch, expected: list[int], actual: list[int], step: int
) -> tuple[float, float]:
    beams = decoding.settings["num_beams"]
    ours, theirs = (token_scores(model, decoding, row, tokens, beams) for tokens in (expected, actual))
    token_margin = abs(ours[step] - theirs[step])
    if beams == 1:
        return token_margin, token_margin

    cuts = _cuts(model, decoding, row)
    for total, token, (kept, _, finishing) in zip(itertools.accumulate(theirs), actual, cuts, strict=False):
        shortfall = (finishing if token in decoding.end_tokens else kept) - total
        if shortfall > TIE / 2:  # the original's search dropped it here; scoring it twice leaves less than this
            return token_margin, shortfall
    # It was never dropped. So the final ranking flipped, or the variant dropped the original's result on the way.
    penalty = decoding.settings["length_penalty"]
    final = abs(sum(ours) / len(ours) ** penalty - sum(theirs) / len(theirs) ** penalty)
    slack = [
        abs(total - dropped)
        for totals in (ours, theirs)
        for total, (_, dropped, _) in list(zip(itertools.accumulate(totals[:-1]), cuts, strict=False))[step:]
    ]
    return token_margin, min([final, *slack])


def _cuts(model: PreTrainedModel, decoding: Decoding, row: Batch) -> list[tuple[float, float, float]]:
    """For each step of the original's search: the scores of the last beam kept, the first dropped, and the last that
    was allowed to finish."""
    beams, prompt = decoding.settings["num_beams"], prompt_length(model, row)
    totals: dict[tuple[int, ...], float] = {(): 0.0}
    cuts = []

    def watch(ids: Tensor, offered: Tensor) -> Tensor:
        best = _as_ranked(offered, decoding, beams).topk(min(offered.shape[1], beams + 1 + len(decoding.end_tokens)))
        candidates = {
            (*prefix, token): totals.get(tuple(prefix), -math.inf) + score
            for prefix, tokens, scores in zip(
                ids[:, prompt:].tolist(), best.indices.tolist(), best.values.tolist(), strict=True
            )
            for token, score in zip(tokens, scores, strict=True)
        }
        totals.update(candidates)
        ranked = sorted(candidates.items(), key=lambda item: -item[1])
        running = [score for tokens, score in ranked if tokens[-1] not in decoding.end_tokens] + [-math.inf] * beams
        cuts.append((running[beams - 1], running[beams], ranked[beams - 1][1]))
        return offered

    decoding.generate(model, row, [watch])
    return cuts
