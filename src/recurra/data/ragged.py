"""Sequences of different lengths, held end to end. Shapes: N sequences, T time, B batch."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple, Self

import torch
from torch import Tensor


class Padded(NamedTuple):
    values: Tensor  # [T, B, ...], zero past a row's end.
    lengths: Tensor  # [B]


class Ragged:
    """Takes the memory of its frames alone, however unequal the lengths."""

    def __init__(self, frames: Tensor, lengths: Tensor) -> None:
        self.frames, self.lengths = frames, lengths  # [total, ...] and [N]

    @classmethod
    def of(cls, sequences: Sequence[Tensor]) -> Self:
        return cls(torch.cat(list(sequences)), torch.tensor([len(each) for each in sequences]))

    @cached_property
    def starts(self) -> Tensor:
        return self.lengths.cumsum(0) - self.lengths

    def __len__(self) -> int:
        return len(self.lengths)

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self.frames.split(self.lengths.tolist()))

    def __getitem__(self, row: int) -> Tensor:
        return self.frames.narrow(0, int(self.starts[row]), int(self.lengths[row]))

    def select(self, rows: Tensor) -> Self:
        """`rows` holds positions, or is a mask."""
        lengths = self.lengths[rows]
        shifts = self.starts[rows] - (lengths.cumsum(0) - lengths)
        places = shifts.repeat_interleave(lengths) + torch.arange(int(lengths.sum()))
        return type(self)(self.frames[places], lengths)

    def padded(self, rows: Tensor | slice = slice(None)) -> Padded:
        lengths = self.lengths[rows]
        steps = torch.arange(int(lengths.max()) if len(lengths) else 0)[:, None]
        inside = steps < lengths
        values = self.frames.index_select(0, ((self.starts[rows] + steps) * inside).flatten())
        values.index_fill_(0, (~inside).flatten().nonzero()[:, 0], 0)
        return Padded(values.unflatten(0, inside.shape), lengths)


def at_steps(values: Tensor, steps: Tensor) -> Tensor:
    """Each row of `values` [T, B, F] at its own `steps` [S, B]. Indexing takes several times as long."""
    count = values.shape[1]
    places = steps * count + torch.arange(count, device=values.device)
    return values.flatten(0, 1).index_select(0, places.flatten()).unflatten(0, places.shape)
