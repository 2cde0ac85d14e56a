"""recurra, through the interface that a user of each cell would call."""

import torch

import recurra
from benchmarks.cells import TorchOps


def contender(case):
    return case.timed(*forward_and_weights(case), padded=False)


def forward_and_weights(case):
    cell, xs, lengths, sizes = case.cell, case.xs, case.lengths, case.shape[2:4]
    if cell.native and lengths is None and xs.is_cpu:  # on a GPU the drop-ins may hand over to cuDNN
        layer = case.loaded(getattr(recurra.nn, cell.native)(*sizes))
        return lambda: layer(xs)[0], layer.parameters()
    if cell.native or cell.shipped:
        cell_type = cell.shipped or getattr(torch.nn, f"{cell.native}Cell")
        layer = case.loaded(recurra.nn.Recurrent(cell_type, *sizes))
        return lambda: layer(xs, lengths=lengths)[0], layer.parameters()
    w = cell.named(case.weights)

    def step(state, x):
        state = cell.update(TorchOps, w, state, cell.project(TorchOps, w, x))
        return state, state[0]

    return lambda: recurra.scan(step, case.init, xs, lengths=lengths)[1], case.weights
