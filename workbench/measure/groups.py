"""Harm to a stretch of tokens, or to inputs of some lengths, which a mean or a median over the whole run would dilute.

Errors are in units of an output's spread, as in `damage.py`.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

OUTLIER = 4  # times the typical error, from which one stands out
IN_A_GROUP = 0.1  # the least error that stands out in a group of tokens or inputs
MOST_OF_IT, FEWEST_INPUTS, FEWEST_TOKENS = 0.6, 3, 8  # the share of a group that must stand out, and its least size
STRETCH, IN_A_STRETCH = 16, 0.8  # tokens in a row within one input, and the error that half of them must pass


def harmed_groups(
    errors: Tensor, rows: Tensor, lengths: Tensor, number: Callable[[int], int]
) -> Iterator[tuple[float, str]]:
    """For each group that stands out: the median error of its harmed members, and where it lies, in words.

    `errors` and `rows` have an entry for each vector of one output, in order. `lengths` has each row's tokens.
    """
    positions = torch.arange(len(rows)) - torch.searchsorted(rows, rows)
    if len(found := _harmed_end(errors, positions, FEWEST_TOKENS)):
        yield float(errors[found].median()), f"From token {int(positions[found].min()) + 1} on"
    present, places = rows.unique(return_inverse=True)
    by_input, lengths = places.bincount(errors) / places.bincount(), lengths[present]
    if len(found := _harmed_end(by_input, lengths, FEWEST_INPUTS)):
        yield float(by_input[found].median()), f"For inputs of {int(lengths[found].min())} tokens or more"
    if len(found := _harmed_end(by_input, -lengths, FEWEST_INPUTS)):
        yield float(by_input[found].median()), f"For inputs of {int(lengths[found].max())} tokens or fewer"
    if len(errors) >= STRETCH:
        is_over = errors > max(IN_A_STRETCH, OUTLIER * float(errors.median()))
        counts = is_over.unfold(0, STRETCH, 1).sum(dim=1) * (positions[STRETCH - 1 :] >= STRETCH - 1)
        if counts[first := int(counts.argmax())] >= STRETCH / 2:
            here = slice(first, first + STRETCH)
            where = f"Near token {int(positions[first]) + STRETCH // 2} of input {number(int(rows[first])) + 1}"
            yield float(errors[here][is_over[here]].median()), where


def _harmed_end(errors: Tensor, keys: Tensor, fewest: int) -> Tensor:
    """The places of the errors that stand out, if most of those at or above some key do. Else there are none."""
    keys, order = keys.sort(descending=True)
    stands_out = errors[order] > max(IN_A_GROUP, OUTLIER * float(errors.median()))
    harmed, size = stands_out.cumsum(0), torch.arange(1, len(keys) + 1)
    is_group = (keys != torch.cat([keys[1:], keys[-1:]])) & (size >= fewest) & (harmed >= MOST_OF_IT * size)
    leads = (2 * harmed - size) * is_group  # the group ends where its harmed members outnumber the others by most
    count = int(leads.argmax()) + 1 if leads.any() else 0
    return order[:count][stands_out[:count]]
