"""Batches of tensors held in memory."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor


class ShuffledBatches:
    """Rows of `tensors` in an order fixed by the seed and the epoch, so that any position can be resumed.

    Each row comes once an epoch. Batches differ in size by one row at most: a short last batch would
    give a noisy update the weight of a full one.
    """

    def __init__(self, tensors: Sequence[Tensor], batch_size: int, seed: int) -> None:
        self.tensors, self.batch_size, self.seed = tensors, batch_size, seed

    def __len__(self) -> int:
        return math.ceil(len(self.tensors[0]) / self.batch_size)

    def epoch(self, index: int, start: int = 0) -> Iterator[tuple[Tensor, ...]]:
        # RandomState's stream is frozen across NumPy releases; Generator's is not.
        order = torch.from_numpy(np.random.RandomState([self.seed, index]).permutation(len(self.tensors[0])))
        for rows in order.tensor_split(len(self))[start:]:
            yield tuple(tensor.index_select(0, rows) for tensor in self.tensors)
