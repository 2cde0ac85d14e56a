"""Features to standard scores, by moments that a run stores among its facts. Shapes: N rows, F features."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

STILL = 1e-4  # A feature that varies less holds only rounding errors, and is not scaled up.


def moments(train: Tensor) -> dict[str, Any]:
    """Of each column of [N, F]."""
    deviation, mean = torch.std_mean(train, dim=0, correction=0)
    return {"mean": mean.tolist(), "deviation": deviation.where(deviation > STILL, 1).tolist()}


class Standardise(nn.Module):
    """By the `moments` in the facts, which are stored apart from the weights."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, facts: Mapping[str, Any]) -> None:
        super().__init__()
        for name in ("mean", "deviation"):
            self.register_buffer(name, torch.tensor(facts[name]), persistent=False)

    def forward(self, features: Tensor) -> Tensor:
        return (features - self.mean) / self.deviation
