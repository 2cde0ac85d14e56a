"""Where a cell's state starts, whoever wrote the cell."""

import inspect

import torch
from torch import Tensor, nn

from recurra.compiler import tree
from recurra.nn.cells.base import State

_PROBE_ROWS = 2
_REMEDY = "Give it a method `initial_state(batch_size)` that returns its first state."


class InitialState(nn.Module):
    """The cell's own `initial_state`, or else zeros shaped like the state that the cell returns.

    If `learned`, each floating-point member is a parameter that all rows share.
    """

    def __init__(self, cell: nn.Module, input_size: int, hidden_size: int, learned: bool) -> None:
        super().__init__()
        own = getattr(cell, "initial_state", None)
        example = own(_PROBE_ROWS) if callable(own) else _probe(cell, input_size, hidden_size)
        members, _ = tree.flatten(example, f"The state of {type(cell).__name__}")
        if not members or any(member.shape[:1] != (_PROBE_ROWS,) for member in members):
            raise ValueError(f"The state of {type(cell).__name__} must be one or more [B, ...] tensors.")
        # Shapes alone: a buffer would be rewritten by DDP and left undefined by `to_empty`.
        self.template = None if callable(own) else tree.map_leaves(lambda member: member.to("meta"), example)
        floats = [member for member in members if learned and member.is_floating_point()]
        self.learned = nn.ParameterList(member[0].detach().clone() for member in floats)

    def forward(self, cell: nn.Module, batch_size: int, like: Tensor | None = None) -> State:
        """`like` gives the type and device for a cell that has no weights to take them from."""
        if self.template is None:
            state = cell.initial_state(batch_size)  # type: ignore[operator]
        else:
            weight = next(cell.parameters(), torch.empty(0) if like is None else like)
            state = tree.map_leaves(lambda member: _zeros(member, batch_size, weight), self.template)
        if not self.learned:
            return state
        learned = iter(self.learned)
        return tree.map_leaves(lambda m: next(learned).expand_as(m) if m.is_floating_point() else m, state)


def _zeros(member: Tensor, batch_size: int, weight: Tensor) -> Tensor:
    dtype = weight.dtype if member.is_floating_point() else member.dtype
    return weight.new_zeros((batch_size, *member.shape[1:]), dtype=dtype)


@torch.no_grad()
def _probe(cell: nn.Module, input_size: int, hidden_size: int) -> State:
    """Run one step in evaluation mode, leaving no trace in the cell or the random generator."""
    x = next(cell.parameters(), torch.empty(0)).new_ones(_PROBE_ROWS, input_size)
    modes = {module: module.training for module in cell.modules()}
    cell.eval()
    try:
        if _needs_state(cell):
            return _probe_with_one_tensor(cell, x, x.new_zeros(_PROBE_ROWS, hidden_size))
        first = _step(cell, x)
        zeros = tree.map_leaves(torch.zeros_like, first)
        if not x.is_meta and not _same(first, _step(cell, x, zeros)):
            raise ValueError(f"{type(cell).__name__} does not start from a state of zeros. {_REMEDY}")
        return zeros
    finally:
        for module, training in modes.items():
            module.training = training


def _probe_with_one_tensor(cell: nn.Module, x: Tensor, zeros: Tensor) -> Tensor:
    problem = f"{type(cell).__name__} does not map a [B, hidden_size] state to another. {_REMEDY}"
    try:
        state = _step(cell, x, zeros)
    except (RuntimeError, ValueError, TypeError, IndexError) as error:
        raise ValueError(problem) from error
    if not isinstance(state, Tensor) or state.shape != zeros.shape:
        raise ValueError(problem)
    return zeros


def _needs_state(cell: nn.Module) -> bool:
    try:
        inspect.signature(cell.forward).bind("x")
    except TypeError:
        return True
    return False


def _step(cell: nn.Module, x: Tensor, *state: State) -> State:
    with torch.random.fork_rng(devices=[x.device] if x.is_cuda else []):
        return cell(x, *state)


def _same(one: State, other: State) -> bool:
    pairs = zip(tree.flatten(one)[0], tree.flatten(other)[0], strict=True)
    return all(torch.allclose(a, b, atol=1e-5, equal_nan=True) for a, b in pairs)
