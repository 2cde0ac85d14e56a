"""Initial weights, beyond those of `torch.nn.init`."""

import math
from typing import Literal

import torch
from torch import Tensor, nn

Initialiser = Literal["xavier_uniform", "xavier_normal", "kaiming_uniform", "kaiming_normal", "orthogonal"]


@torch.no_grad()
def initialise(module: nn.Module, initialiser: Initialiser) -> None:
    """Draw the weights of every dense and convolutional layer afresh, and set their biases to zero."""
    for part in module.modules():
        if isinstance(part, nn.Linear | nn.Conv2d | nn.ConvTranspose2d):
            # `orthogonal_` cannot fill channels-last filters.
            part.weight.copy_(getattr(nn.init, f"{initialiser}_")(part.weight.contiguous()))
            if part.bias is not None:
                part.bias.zero_()


@torch.no_grad()
def sparse_(weight: Tensor, connections: int = 15, std: float = 1.0) -> Tensor:
    """Each row of [units, inputs] gets that many normal weights at distinct places (Martens, 2010).

    `torch.nn.init.sparse_` fixes the count in each column instead, so a unit may get none.
    """
    places = torch.rand(weight.shape, device=weight.device).topk(min(connections, weight.shape[1])).indices
    return weight.zero_().scatter_(1, places, weight.new_empty(places.shape).normal_(0, std))


def topographic_pools(side: int, size: int, stride: int) -> tuple[Tensor, Tensor]:
    """Weights [side², (side / stride)²] that pool windows of a torus of units, and their 0/1 support.

    A pool is a binomial kernel of `size` × `size`, so each column sums to 1.
    """
    if side % stride:
        raise ValueError(f"a stride of {stride} does not divide a torus of side {side}.")
    kernel = torch.tensor([math.comb(size - 1, k) / 2 ** (size - 1) for k in range(size)])
    centres = torch.arange(0, side, stride)
    places = (torch.arange(size)[:, None] - size // 2 + centres) % side
    axis = torch.zeros(side, len(centres)).scatter_add_(0, places, kernel[:, None].expand(places.shape))
    reach = torch.zeros_like(axis).scatter_(0, places, 1.0)
    return torch.kron(axis, axis), torch.kron(reach, reach)
