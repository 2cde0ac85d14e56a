"""Batches in an order fixed by the seed and the epoch, so that any position can be resumed."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recurra.data.ragged import Ragged
from recurra.errors import InputError

ALL = slice(None)


class Shuffled(ABC):
    """Each of `count` examples comes once an epoch.

    Batches differ in size by one at most: a short last batch would give a noisy update the weight of a
    full one.
    """

    def __init__(self, count: int, batch_size: int, seed: int) -> None:
        self.count, self.batch_size, self.seed = count, batch_size, seed

    def __len__(self) -> int:
        return math.ceil(self.count / self.batch_size)

    def size(self, batch: int) -> int:
        rows, larger = divmod(self.count, len(self))
        return rows + (batch < larger)

    def order(self, epoch: int) -> np.ndarray:
        # RandomState's stream is frozen across NumPy releases; Generator's is not.
        return np.random.RandomState([self.seed, epoch]).permutation(self.count)

    def rows(self, epoch: int, start: int, part: slice) -> Sequence[Tensor]:
        batches = torch.from_numpy(self.order(epoch)).tensor_split(len(self))[start:]
        return batches if part in (ALL, slice(0, None, 1)) else [rows[part] for rows in batches]

    @abstractmethod
    def epoch(self, index: int, start: int = 0, part: slice = ALL) -> Iterator[Any]: ...


class ShuffledBatches(Shuffled):
    """Rows of `tensors`, which are held in memory. A `Ragged` member arrives as a `Padded`."""

    def __init__(self, tensors: Sequence[Tensor | Ragged], batch_size: int, seed: int) -> None:
        super().__init__(len(tensors[0]), batch_size, seed)
        self.tensors = tensors

    def epoch(self, index: int, start: int = 0, part: slice = ALL) -> Iterator[tuple[Any, ...]]:
        for rows in self.rows(index, start, part):
            yield take(self.tensors, rows)


class CycledBatches(ShuffledBatches):
    """An epoch is `steps` full batches, however much data there is. All rows come before any comes again."""

    def __init__(self, tensors: Sequence[Tensor | Ragged], batch_size: int, seed: int, steps: int) -> None:
        super().__init__(tensors, batch_size, seed)
        self.count = steps * batch_size

    def rows(self, epoch: int, start: int, part: slice) -> Sequence[Tensor]:
        total = len(self.tensors[0])
        first, skipped = divmod(epoch * self.count, total)
        passes = range(first, first + math.ceil((skipped + self.count) / total))
        order = np.concatenate(
            [np.random.RandomState([self.seed, each]).permutation(total) for each in passes]
        )
        batches = torch.from_numpy(order[skipped : skipped + self.count]).split(self.batch_size)
        return [rows[part] for rows in batches[start:]]


class Drawn:
    """An epoch is `count` full batches that are drawn afresh, so its cost does not grow with the data."""

    count: int
    batch_size: int
    seed: int

    def __len__(self) -> int:
        return self.count

    def size(self, batch: int) -> int:
        return self.batch_size

    def draws(self, among: int, epoch: int, start: int, part: slice) -> np.ndarray:
        """Numbers below `among`, with a row for each batch from `start` on."""
        shape = (self.count, self.batch_size)
        return np.random.RandomState([self.seed, epoch]).randint(among, size=shape)[start:, part]


def take(tensors: Sequence[Tensor | Ragged], rows: Tensor) -> tuple[Any, ...]:
    return tuple([_rows_of(tensor, rows) for tensor in tensors])


def _rows_of(tensor: Tensor | Ragged, rows: Tensor) -> Any:
    if isinstance(tensor, Ragged):
        return tensor.padded(rows)
    return tensor.index_select(0, rows) if tensor.is_cpu else tensor[rows]


def in_order(tensors: Sequence[Tensor | Ragged], batch_size: int) -> Iterator[tuple[Any, ...]]:
    """Every row once, for scoring and predicting."""
    return (take(tensors, rows) for rows in torch.arange(len(tensors[0])).split(batch_size))


class Truncated:
    """Cuts batches of sequences [B, `length`, ...] into chunks of `steps`, for truncated backpropagation.

    A batch becomes `(tensors, first)` for each chunk in turn. At a first one, drop the carried state.
    """

    def __init__(self, batches: Shuffled, length: int, steps: int) -> None:
        self.batches, self.length, self.steps = batches, length, steps
        self.chunks = math.ceil(length / steps)

    def __len__(self) -> int:
        return len(self.batches) * self.chunks

    def size(self, batch: int) -> int:
        return self.batches.size(batch // self.chunks)

    def epoch(self, index: int, start: int = 0, part: slice = ALL) -> Iterator[tuple[list[Tensor], bool]]:
        whole, skipped = divmod(start, self.chunks)
        batches = self.batches.epoch(index, whole, part)
        return islice((chunk for batch in batches for chunk in self._cut(batch)), skipped, None)

    def _cut(self, batch: Sequence[Tensor]) -> Iterator[tuple[list[Tensor], bool]]:
        if any(tensor.shape[1:2] != (self.length,) for tensor in batch):
            raise InputError(
                f"to be truncated, inputs and targets must all be [batch, {self.length}, ...], "
                f"but a batch has {[list(tensor.shape) for tensor in batch]}. Give all one length."
            )
        for begin in range(0, self.length, self.steps):
            yield [tensor[:, begin : begin + self.steps].contiguous() for tensor in batch], begin == 0
