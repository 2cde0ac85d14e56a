"""Trades a second forward pass for memory: only √T steps keep their activations at a time."""

import contextlib
import dataclasses
import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from recurra.compiler.problem import Problem, Result
from recurra.compiler.torch_private import in_backward
from recurra.compiler.tracing.surroundings import Surroundings
from recurra.compiler.tree import Structure


def in_segments(problem: Problem, run: Callable[[Problem], Result]) -> Result:
    length = math.isqrt(problem.steps)
    surroundings = Surroundings(problem.step)
    structures: list[Structure] = []

    def segment(start: int, *tensors: Tensor) -> list[Tensor]:
        init, xs = list(tensors[: len(problem.init)]), list(tensors[len(problem.init) :])
        lengths = None if problem.lengths is None else (problem.lengths - start).clamp(0, len(xs[0]))
        with surroundings.as_they_were() if in_backward() else contextlib.nullcontext():
            result = run(dataclasses.replace(problem, init=init, xs=xs, lengths=lengths))
        structures[:] = [result.y_structure]
        return result.state + result.ys

    pieces = list(zip(range(0, problem.steps, length), *(x.split(length) for x in problem.xs), strict=True))
    state, ys = problem.init, []
    for start, *xs in reversed(pieces) if problem.reverse else pieces:
        outputs = checkpoint(segment, start, *state, *xs, use_reentrant=False)
        state = outputs[: len(state)]
        ys.append(outputs[len(state) :])
    columns = zip(*(ys[::-1] if problem.reverse else ys), strict=True)
    return Result(state, [torch.cat(column) for column in columns], structures[0])
