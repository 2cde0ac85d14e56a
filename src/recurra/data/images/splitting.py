"""Splits that are fair to sorted files and the same for every seed."""

import numpy as np
import torch
from torch import Tensor

from recurra.data.images.sets import ImageSet
from recurra.data.splits import hold_out
from recurra.errors import InputError


def set_aside(found: ImageSet, share: float, purpose: str) -> tuple[ImageSet, ImageSet]:
    """The rest, which keeps every class, and about `share` of the images: one at least."""
    if len(found) < 2:
        raise InputError(f"{found.origin} has too few images to keep one for {purpose}. Add images.")
    held = torch.zeros(len(found), dtype=torch.bool)
    count = min(max(1, round(share * len(found))), len(found) - 1)
    if found.labels is None:
        held[_shuffled(len(found))[:count]] = True
    elif not (held := hold_out(found.labels, share)).any():  # Every class is too small to give one up.
        held[_by_turns(found.labels)[len(found) - count :]] = True
    return found.select(~held), found.select(held)


def at_most(found: ImageSet, limit: int | None) -> ImageSet:
    """The classes keep their shares."""
    if limit is None or limit >= len(found):
        return found
    order = _shuffled(len(found)) if found.labels is None else _by_turns(found.labels)
    return found.select(order[:limit].sort().values)


def _shuffled(count: int) -> Tensor:
    return torch.from_numpy(np.random.RandomState(0).permutation(count))


def _by_turns(labels: Tensor) -> Tensor:
    """An order in which each class comes once, and then as often as its share."""
    counts, order = labels.bincount(), labels.argsort(stable=True)
    ranks = order.argsort() - (counts.cumsum(0) - counts)[labels]
    return (ranks.double() / counts[labels]).argsort(stable=True)
