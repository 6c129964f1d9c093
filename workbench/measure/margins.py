"""How close the original model came to generating another sequence: what tells a near-tie from a fault."""

import itertools
import math

import torch
from torch import Tensor
from transformers import PreTrainedModel

from workbench.measure.differences import finite
from workbench.measure.findings import Divergence
from workbench.models.generation import Decoding, prompt_length
from workbench.models.workload import Batch

TIE = 1e-4  # in log-probability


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
