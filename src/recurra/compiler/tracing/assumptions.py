"""What a kernel assumes of every step. It checks that, and if a check fails the plain loop runs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

MESSAGE = "a step went another way than the one that was recorded"
Origin = Callable[[Tensor], tuple[str, tuple[Any, ...]]]


def assume(holds: Tensor) -> None:
    torch._assert_async(holds, MESSAGE)


def is_so(condition: Tensor, is_true: bool, origin: Origin) -> Tensor:
    """Implies `condition == is_true`. Where it can be, it is an `all`, which each row checks alone."""
    name, args = origin(condition)
    if name in ("clone", "logical_not", "bitwise_not") and args[0].dtype == torch.bool:
        return is_so(args[0], is_true == (name == "clone"), origin)
    if name == ("all" if is_true else "any"):
        return (args[0] if is_true else args[0].logical_not()).all()
    if name in ("lt", "le", "gt", "ge") and not isinstance(args[1], Tensor):
        extreme, operands = origin(args[0])
        if len(operands) == 1 and extreme == ("max" if (name in ("lt", "le")) == is_true else "min"):
            each = getattr(torch, name)(operands[0], args[1])
            return (each if is_true else ~each).all()
    return condition if is_true else ~condition


def _without_ties(x: Tensor, dim: int, descending: bool, count: int | None = None) -> None:
    """The order in which torch leaves equal values is its own, and it shows in the indices and gradients."""
    if x.ndim and descending and count == 2:  # only the largest is taken, which needs no sort
        torch._assert_async(((x == x.amax(dim, True)).sum(dim) < 2).all(), "equal values were sorted")
    elif x.ndim and x.shape[dim] > 1:
        ordered = x.sort(dim, descending)[0].movedim(dim, -1)[..., :count]
        torch._assert_async((ordered[..., 1:] != ordered[..., :-1]).all(), "equal values were sorted")


ORDERS: dict[str, Callable[..., None]] = {
    "sort": lambda x, dim=-1, descending=False, **_: _without_ties(x, dim, descending),
    "topk": lambda x, k, dim=-1, largest=True, *_, **out: _without_ties(x, dim, largest, k + 1),
    "kthvalue": lambda x, k, dim=-1, *_, **out: _without_ties(x, dim, False, k + 1),
    "median": lambda x, dim=-1, *_, **out: _without_ties(x, dim, False),
}
