"""The plain loop: the definition of what a scan computes."""

import torch
from torch import Tensor

from recurra.compiler.problem import Problem, Result, select_rows


def run(problem: Problem) -> Result:
    if problem.steps == 0:
        sample = problem.advance(problem.init, [x.new_zeros(x.shape[1:]) for x in problem.xs])
        return Result(problem.init, [y.new_zeros(0, *y.shape) for y in sample.ys], sample.y_structure)
    if problem.lengths is not None:
        return _run_ragged(problem, problem.lengths.to(problem.device))
    inputs = list(zip(*(x.unbind() for x in problem.xs), strict=True))
    state, results = problem.init, []
    for x in reversed(inputs) if problem.reverse else inputs:
        results.append(problem.advance(state, x))
        state = results[-1].state
    return _stacked(state, results[::-1] if problem.reverse else results)


def _run_ragged(problem: Problem, lengths: Tensor) -> Result:
    """A finished row repeats its last real step, unseen, so padding never enters the arithmetic."""
    clock = torch.arange(problem.steps, device=lengths.device)[:, None]
    active = clock < lengths
    rows = torch.arange(problem.rows, device=lengths.device)
    position = torch.minimum(clock, lengths - 1)
    times = (lengths - 1 - position if problem.reverse else position).clamp(min=0)
    sources = torch.where(lengths > 0, rows, lengths.argmax())  # an empty row borrows real input
    xs = [x[times, sources] for x in problem.xs]
    xs = [select_rows(active, x, select_rows(lengths.any(), x, torch.zeros_like(x)).detach()) for x in xs]

    state, fed, results = problem.init, problem.init, []
    for running, *x in zip(active, *(x.unbind() for x in xs), strict=True):
        fed = [select_rows(running, now, before.detach()) for now, before in zip(state, fed, strict=True)]
        results.append(problem.advance(fed, x))
        state = [select_rows(running, *pair) for pair in zip(results[-1].state, state, strict=True)]
    result = _stacked(state, results)
    for y in result.ys:
        if y.shape[:2] != active.shape:
            raise ValueError(f"With lengths, every y must be [B, ...], but got {list(y.shape[1:])}.")
    ys = [y[times, rows] for y in result.ys] if problem.reverse else result.ys
    result.ys = [select_rows(active, y, y.new_zeros(())) for y in ys]
    return result


def _stacked(state: list[Tensor], results: list[Result]) -> Result:
    if any(result.y_structure != results[0].y_structure for result in results):
        raise ValueError("The step must return the same nesting of y at every step.")
    ys = [torch.stack(column) for column in zip(*(result.ys for result in results), strict=True)]
    return Result(state, ys, results[0].y_structure)
