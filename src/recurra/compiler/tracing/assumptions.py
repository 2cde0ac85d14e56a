"""What a compiled loop assumes of every iteration. The kernel checks it, and if it fails the loop runs."""

from collections.abc import Callable

import torch
from torch import Tensor


def same_branch(condition: Tensor, is_true: bool) -> bool:
    """For an `if` or `assert` on a tensor."""
    torch._assert_async(condition if is_true else ~condition, "a branch on a tensor went the other way")
    return is_true


def _without_ties(x: Tensor, dim: int, descending: bool, count: int | None = None) -> None:
    """The order in which torch leaves equal values is its own, and it shows in the indices and gradients."""
    if x.ndim and x.shape[dim] > 1:
        ordered = x.sort(dim, descending)[0].movedim(dim, -1)[..., :count]
        torch._assert_async((ordered[..., 1:] != ordered[..., :-1]).all(), "equal values were sorted")


ORDERS: dict[str, Callable[..., None]] = {
    "sort": lambda x, dim=-1, descending=False, **_: _without_ties(x, dim, descending),
    "topk": lambda x, k, dim=-1, largest=True, *_, **out: _without_ties(x, dim, largest, k + 1),
    "kthvalue": lambda x, k, dim=-1, *_, **out: _without_ties(x, dim, False, k + 1),
    "median": lambda x, dim=-1, *_, **out: _without_ties(x, dim, False),
}
