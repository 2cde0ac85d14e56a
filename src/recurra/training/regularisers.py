"""What an update does to weights besides descending: penalties, limits, stochastic rounding."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

Groups = Sequence[dict[str, Any]]
INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def _matrices(group: dict[str, Any]) -> Iterable[Tensor]:
    return (weight for weight in group["params"] if weight.ndim > 1)


@torch.no_grad()
def penalise(groups: Groups) -> Tensor | float:
    """Add the gradient of l1·Σ|w| + l2·Σw² to that of each matrix, and return the sum."""
    total: Tensor | float = 0.0
    for group in groups:
        l1, l2 = group.get("l1", 0.0), group.get("l2", 0.0)
        for weight in _matrices(group) if l1 or l2 else ():
            size = weight.abs()
            total = total + (size * (l1 + l2 * size)).sum()
            slope = l1 * weight.sgn() + 2 * l2 * weight
            if weight.grad is None:
                weight.grad = slope
            elif weight.grad.is_sparse:  # Only the rows that the batch has used.
                weight.grad = weight.grad + slope.sparse_mask(weight.grad.coalesce())
            else:
                weight.grad += slope
    return total


@torch.no_grad()
def limit_norms(groups: Groups) -> None:
    """Scale down the weights into each unit whose norm is above the group's `max_norm`."""
    for group in groups:
        for weight in _matrices(group) if group.get("max_norm") else ():
            weight.renorm_(2, 0, group["max_norm"])


def step_limits(objective: nn.Module, trained: Iterable[Tensor]) -> dict[Tensor, float]:
    """What the modules that have a method `step_limits` ask for the `trained` weights."""
    limits: dict[Tensor, float] = {}
    for module in objective.modules():
        if callable(method := getattr(type(module), "step_limits", None)):
            limits |= method(module)
    return {weight: limits[weight] for weight in trained if weight in limits}


@torch.no_grad()
def limit_steps(limits: dict[Tensor, float], before: Sequence[Tensor]) -> None:
    """Shorten the move of each weight from `before` to a Frobenius norm of at most its limit."""
    for (weight, limit), old in zip(limits.items(), before, strict=True):
        weight.lerp_(old, (1 - limit / (weight - old).norm()).clamp(min=0))


@torch.no_grad()
def round_stochastically(weight: Tensor, bits: int, generator: torch.Generator) -> None:
    """Keep `bits` bits of mantissa, rounding away from zero as often as leaves the mean unchanged."""
    if weight.is_complex():
        weight = torch.view_as_real(weight)
    dropped = round(-math.log2(torch.finfo(weight.dtype).eps)) - bits
    if dropped > 0:
        pattern = weight.view(INTEGERS[weight.element_size()])
        noise = torch.empty_like(pattern).random_(1 << dropped, generator=generator)
        rounded = ((pattern + noise) & -(1 << dropped)).view(weight.dtype)
        weight.copy_(rounded.where(weight.isfinite(), weight))  # A carry could turn NaN into a number.
