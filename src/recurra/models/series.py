"""One vector for a whole series. Shapes: T time, B batch, C channels, K outputs."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from recurra.models.backbone import BackboneConfig


class SeriesNetwork(nn.Module):
    """Values and their changes, a strided convolution, the backbone, and its mean and maximum over time."""

    mean: Tensor
    deviation: Tensor

    def __init__(
        self,
        backbone: BackboneConfig,
        outputs: int,
        *,
        mean: Sequence[float],
        deviation: Sequence[float],
        filters: int,
        stride: int,
        longest: int,
        readout_dropout: float = 0.0,
    ) -> None:
        """`mean` and `deviation` are [2C]: of the values, and then of their changes."""
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean), persistent=False)
        self.register_buffer("deviation", torch.tensor(deviation), persistent=False)
        self.stride = stride
        self.front = nn.Conv1d(len(mean), filters, 2 * stride + 1, stride, padding=stride)
        self.backbone = backbone.build(filters, steps=math.ceil(longest / stride))
        self.drop = nn.Dropout(readout_dropout)
        self.readout = nn.Linear(2 * self.backbone.output_size, outputs)

    def forward(self, values: Tensor, lengths: Tensor) -> Tensor:
        """[T, B, C] to [B, K]."""
        return self.from_features(self.features(values), lengths)

    def features(self, values: Tensor) -> Tensor:
        """[T, B, 2C], standardised. What is missing gets the mean."""
        features = (with_changes(values) - self.mean) / self.deviation
        return features.masked_fill(features.isnan(), 0)

    def from_features(self, features: Tensor, lengths: Tensor) -> Tensor:
        features = features.masked_fill(_past_the_end(features, lengths), 0)
        xs = functional.gelu(self.front(features.permute(1, 2, 0))).permute(2, 0, 1)
        lengths = (lengths - 1) // self.stride + 1
        ys, _ = self.backbone(xs, lengths=lengths)
        past = _past_the_end(ys, lengths)
        mean = ys.masked_fill(past, 0).sum(dim=0) / lengths[:, None]
        peak = ys.masked_fill(past, -torch.inf).amax(dim=0)
        return self.readout(self.drop(torch.cat([mean, peak], dim=1)))


def with_changes(values: Tensor) -> Tensor:
    """[T, ..., C] to [T, ..., 2C]. The first step's change is 0."""
    return torch.cat([values, values - torch.cat([values[:1], values[:-1]])], dim=-1)


def _past_the_end(xs: Tensor, lengths: Tensor) -> Tensor:
    return (torch.arange(xs.shape[0], device=xs.device)[:, None] >= lengths)[:, :, None]
