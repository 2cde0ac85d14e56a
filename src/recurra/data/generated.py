"""Examples that are drawn, not read: fresh batches for training, and fixed sets for scoring."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.random import RandomState
from torch import Tensor

from recurra.data.batches import ALL, Drawn

# The first word of a seed, so that no run trains on the stream of a set that scores it.
TRAIN, VALID, TEST = range(3)


class Problems(NamedTuple):
    inputs: Tensor  # [N, steps, ...]
    answers: Tensor  # [N, ...]

    def select(self, rows: slice) -> "Problems":
        return Problems(self.inputs[rows].contiguous(), self.answers[rows].contiguous())


class Generator(Protocol):
    @property
    def shape(self) -> tuple[int, ...]:
        """Of one input."""

    def draw(self, random: RandomState, count: int) -> Problems:
        """RandomState's stream is frozen across NumPy releases, so a stored run keeps its data."""

    def solve(self, inputs: np.ndarray, origin: str) -> Problems:
        """Check a user's inputs, one or many, and work out their answers."""


@dataclass(frozen=True)
class GeneratedBatches(Drawn):
    """Each batch is a function of the seed, the epoch and its place in the epoch."""

    generator: Generator
    count: int
    batch_size: int
    seed: int

    def epoch(self, index: int, start: int = 0, part: slice = ALL) -> Iterator[Problems]:
        random = RandomState(0)  # Seeding one anew is far quicker than making one.
        for batch in range(start, self.count):
            random.seed([TRAIN, self.seed, index, batch])
            yield self.generator.draw(random, self.batch_size).select(part)


def fixed_set(generator: Generator, split: int, count: int) -> Problems:
    return generator.draw(RandomState([split]), count)
