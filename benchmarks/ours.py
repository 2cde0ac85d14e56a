"""recurra, through the interface that a user of each cell would call."""

import torch

import recurra
from benchmarks.cells import TorchOps


def contender(case):
    cell, xs, lengths, sizes = case.cell, case.xs, case.lengths, case.shape[2:4]
    if cell.native and lengths is None:
        layer = case.loaded(getattr(recurra.nn, cell.native)(*sizes))
        return case.timed(lambda: layer(xs)[0], layer.parameters())
    if cell.native or cell.shipped:
        layer = case.loaded(
            recurra.nn.Recurrent(cell.shipped or getattr(torch.nn, f"{cell.native}Cell"), *sizes)
        )
        return case.timed(lambda: layer(xs, lengths=lengths)[0], layer.parameters(), padded=False)
    w = cell.named(case.weights)

    def step(state, x):
        state = cell.update(TorchOps, w, state, cell.project(TorchOps, w, x))
        return state, state[0]

    return case.timed(lambda: recurra.scan(step, case.init, xs, lengths=lengths)[1], padded=False)
