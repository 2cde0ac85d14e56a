"""One row of the benchmark, and the tensors that every contender gets for it."""

from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import NamedTuple

import torch

from benchmarks.cells import CELLS


class Shape(NamedTuple):
    steps: int
    rows: int
    inputs: int
    hidden: int
    ragged: bool = False

    def __str__(self):
        return ", ".join(map(str, self[:4])) + " ragged" * self.ragged


SHAPES = {
    "small": Shape(100, 64, 100, 100),
    "long": Shape(784, 64, 1, 128),
    "wide": Shape(128, 32, 256, 512),
    "single": Shape(300, 1, 8, 64),
    "ragged": Shape(200, 64, 64, 128, ragged=True),
    "batch512": Shape(50, 512, 64, 128),
}


class UnsupportedError(Exception):
    """A contender has no entry for this case; the message goes into the table."""


@dataclass(frozen=True)
class Case:
    """A contender maps a case to a function that returns `[ys]`, plus the weights' gradients in training."""

    name: str
    shape: Shape
    training: bool
    device: str = "cpu"
    bfloat16: bool = False

    @property
    def cell(self):
        return CELLS[self.name]

    @cached_property
    def weights(self):
        # torch's own range. It keeps every cell contractive, so rounding does not grow along the sequence.
        shapes = self.cell.shapes(self.shape.inputs, self.shape.hidden).values()
        drawn = [self._draw(torch.rand, seed, *shape) for seed, shape in enumerate(shapes)]
        return [
            ((2 * weight - 1) * self.shape.hidden**-0.5).requires_grad_(self.training) for weight in drawn
        ]

    @cached_property
    def xs(self):
        return self._draw(torch.randn, 100, *self.shape[:3])

    @cached_property
    def incoming(self):
        """The gradient that reaches `ys`."""
        return self._draw(torch.randn, 101, *self.shape[:2], self.shape.hidden)

    @cached_property
    def init(self):
        return [self.xs.new_zeros(self.shape.rows, self.shape.hidden) for _ in range(self.cell.states)]

    @cached_property
    def lengths(self):
        """Spread evenly from a tenth of T to T, in no order."""
        if not self.shape.ragged:
            return None
        steps, rows = self.shape[:2]
        order = torch.randperm(rows, generator=torch.Generator().manual_seed(102))
        return torch.linspace(steps, max(1, steps // 10), rows).long()[order]

    @cached_property
    def mask(self):
        """Peers run a ragged batch padded and zero the outputs, which on a CPU is faster than packing."""
        if self.lengths is None:
            return None
        return (torch.arange(self.shape.steps)[:, None] < self.lengths)[..., None].to(self.xs)

    @property
    def flops(self):
        """Of the matrix products on real steps. Training triples them, less the gradient of x."""
        shapes = self.cell.shapes(self.shape.inputs, self.shape.hidden)
        entries = sum(prod(shape) for shape in shapes.values() if len(shape) > 1)
        if self.training:
            entries = 3 * entries - prod(shapes["input"])
        return 2 * entries * (prod(self.shape[:2]) if self.lengths is None else int(self.lengths.sum()))

    def loaded(self, layer):
        """`layer`, holding this case's weights."""
        with torch.no_grad():
            for parameter, weight in zip(layer.to(self.device).parameters(), self.weights, strict=True):
                parameter.copy_(weight)
        return layer.train(self.training)

    def timed(self, forward, weights=None, padded=True, waits=True):
        """The function to time for a torch contender whose `forward()` returns `ys`."""
        weights = self.weights if weights is None else list(weights)
        mask, incoming = self.mask if padded else None, self.incoming
        if self.bfloat16:
            forward = torch.autocast(torch.device(self.device).type, torch.bfloat16)(forward)

        def run():
            with torch.set_grad_enabled(self.training):
                ys = forward() if mask is None else forward() * mask
            gradients = torch.autograd.grad(ys, weights, incoming) if self.training else ()
            if ys.is_cuda and waits:
                torch.cuda.synchronize(ys.device)
            return [ys, *gradients]

        return run

    def _draw(self, distribution, seed, *shape):
        return distribution(shape, generator=torch.Generator().manual_seed(seed)).to(self.device)
