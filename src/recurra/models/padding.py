"""Rows of unequal lengths in one tensor. Shapes: T time, B batch."""

import torch
from torch import Tensor


def real_steps(xs: Tensor, lengths: Tensor) -> Tensor:
    """[T, B]: the steps of `xs` [T, B, ...] that are not padding."""
    return torch.arange(xs.shape[0], device=xs.device)[:, None] < lengths.to(xs.device)
