"""torch.nn's layers, the Python loop, and the loop under TorchScript."""

import torch
from torch import Tensor

from benchmarks.case import UnsupportedError
from benchmarks.cells import TorchOps


def native_layer(case):
    if case.cell.native is None:
        raise UnsupportedError("-")
    return case.loaded(getattr(torch.nn, case.cell.native)(*case.shape[2:4]))


def native(case):
    layer, xs = native_layer(case), case.xs
    return case.timed(lambda: layer(xs)[0], layer.parameters())


def loop(cell, w, state, xs):
    ys = []
    for p in cell.project(TorchOps, w, xs).unbind():
        state = cell.update(TorchOps, w, state, p)
        ys.append(state[0])
    return torch.stack(ys)


def eager(case):
    w = case.cell.named(case.weights)
    return case.timed(lambda: loop(case.cell, w, case.init, case.xs))


def scripted(case):
    """The step is traced, since TorchScript cannot read `ops`; the loop around it is scripted."""
    cell, w = case.cell, case.cell.named(case.weights)
    step = torch.jit.trace(
        lambda weights, state, p: cell.update(TorchOps, cell.named(weights), state, p),
        (case.weights, case.init, cell.project(TorchOps, w, case.xs[0])),
        strict=False,
        check_trace=False,
    )

    @torch.jit.script
    def run(weights: list[Tensor], state: list[Tensor], ps: Tensor) -> Tensor:
        ys = []
        for p in ps.unbind():
            state = step(weights, state, p)
            ys.append(state[0])
        return torch.stack(ys)

    timed = case.timed(lambda: run(case.weights, case.init, cell.project(TorchOps, w, case.xs)))
    for _ in range(3):  # TorchScript profiles and optimises the forward, and then the backward
        timed()
    return timed
