"""Training, validation and test data."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

import torch
from torch import Tensor

from recurra.errors import InputError

Examples = TypeVar("Examples")


@dataclass(frozen=True)
class Splits(Generic[Examples]):
    train: Examples
    valid: Examples
    test: Examples


def refuse_shared_files(splits: Mapping[str, Iterable[Path]]) -> None:
    seen: dict[Path, str] = {}
    for split, files in splits.items():
        for file in files:
            if (first := seen.setdefault(file, split)) != split:
                raise InputError(f"{file} is in both the {first} and the {split} split. Keep it in one.")


def hold_out(labels: Tensor, share: float) -> Tensor:
    """A mask of the last `share` of each class, which is fair even to a file sorted by class.

    No seed is involved, so runs with different seeds are scored on the same examples.
    """
    order = labels.argsort(stable=True)
    held = torch.zeros(len(labels), dtype=torch.bool)
    for members in order.split(labels.unique(return_counts=True)[1].tolist()):
        kept = max(1, len(members) - round(share * len(members)))
        held[members[kept:]] = True
    return held


def spread_out(total: int, count: int) -> Tensor:
    """Up to `count` evenly spaced rows of `total`: the first few may all be of one class or source."""
    return torch.linspace(0, total - 1, min(count, total), dtype=torch.float64).long()
