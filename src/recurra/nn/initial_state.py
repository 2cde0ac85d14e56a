"""Where a cell's state starts."""

import torch
from torch import Tensor, nn

from recurra.compiler import tree
from recurra.nn.cells.base import State


class InitialState(nn.Module):
    """The cell's own `initial_state`, or else zeros shaped like `example`.

    If `learned`, each floating-point member is a parameter that all rows share.
    """

    def __init__(self, cell: nn.Module, example: State, learned: bool) -> None:
        super().__init__()
        # Shapes alone: a buffer would be rewritten by DDP and left undefined by `to_empty`.
        shapes = tree.map_leaves(lambda member: member.detach().to("meta"), example)
        self.template = None if has_initial_state(cell) else shapes
        floats = [member for member in tree.flatten(example)[0] if learned and member.is_floating_point()]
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


def has_initial_state(cell: nn.Module) -> bool:
    return callable(getattr(cell, "initial_state", None))


def _zeros(member: Tensor, batch_size: int, weight: Tensor) -> Tensor:
    dtype = weight.dtype if member.is_floating_point() else member.dtype
    return weight.new_zeros((batch_size, *member.shape[1:]), dtype=dtype)
