"""Finds the state of a cell that does not declare one, by trying a step."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from recurra.compiler import tree
from recurra.nn.cells.base import State
from recurra.nn.initial_state import has_initial_state

_ROWS = 3  # not 2, or `h, c = state` would accept the rows of one tensor
_WRONG_STATE = (RuntimeError, ValueError, TypeError, IndexError, AttributeError)


class OutputFirst(nn.Module):
    """Fits a cell that returns `(output, state)` to the convention: that pair becomes the state."""

    def __init__(self, cell: nn.Module) -> None:
        super().__init__()
        self.cell = cell

    def forward(self, x: Tensor, state: State = None) -> State:
        return self.cell(x) if state is None else self.cell(x, state[1])


def examine(cell: nn.Module, input_size: int, hidden_size: int) -> tuple[nn.Module, State]:
    """The cell, fitted to the convention `cell(x, state) -> state`, and an example of its initial state."""
    name = type(cell).__name__
    if has_initial_state(cell):
        example = cell.initial_state(_ROWS)  # type: ignore[operator]
        members, _ = tree.flatten(example, f"The state of {name}")
        if not members or any(member.shape[:1] != (_ROWS,) for member in members):
            raise ValueError(f"{name}.initial_state must return one or more [B, ...] tensors.")
        return cell, example

    x = next(cell.parameters(), torch.empty(0)).new_ones(_ROWS, input_size)
    cause = None
    with torch.no_grad(), evaluating(cell):
        first = None if _needs_state(cell) else _step(cell, x)
        zeros = x.new_zeros(_ROWS, hidden_size) if first is None else tree.map_leaves(torch.zeros_like, first)
        for candidate in (cell, OutputFirst(cell)) if isinstance(first, tuple) else (cell,):
            try:
                if _agrees(_step(candidate, x, zeros), zeros, first):
                    return candidate, zeros
            except _WRONG_STATE as error:
                cause = cause or error
    raise ValueError(
        f"Cannot tell the first state of {name}: it does not start from zeros "
        f"{'of [B, hidden_size]' if first is None else 'shaped like its result'}. "
        "Give it a method `initial_state(batch_size)` that returns that state."
    ) from cause


@contextmanager
def evaluating(cell: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in cell.modules()}
    cell.eval()
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training


def _needs_state(cell: nn.Module) -> bool:
    try:
        inspect.signature(cell.forward).bind("x")
    except TypeError:
        return True
    return False


def _step(cell: nn.Module, x: Tensor, *state: State) -> State:
    with torch.random.fork_rng(devices=[x.device] if x.is_cuda else []):
        return cell(x, *state)


def _agrees(result: State, zeros: State, unprompted: State) -> bool:
    """Whether a step from `zeros` keeps their shapes, and gives what the cell gives with no state at all."""
    before, structure = tree.flatten(zeros)
    after = tree.flatten_like(structure, result)
    if [member.shape for member in after] != [member.shape for member in before]:
        return False
    if unprompted is None or after[0].is_meta:
        return True
    pairs = zip(after, tree.flatten(unprompted)[0], strict=True)
    return all(torch.allclose(one, other, atol=1e-5, equal_nan=True) for one, other in pairs)
