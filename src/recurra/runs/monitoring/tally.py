"""The size and spread of some tensors' values."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

BINS = 32
MAX_SAMPLE = 2**14  # Values of one tensor that enter a histogram.
_PRIME = 2**31 - 1  # As a stride it visits no value twice, and favours no row or column.


class Tally:
    """The mean and the largest absolute value are exact. The histogram is of an even sample."""

    def __init__(self, tensor: Tensor | None = None) -> None:
        self._sums: list[Tensor] = []
        self._largest: list[Tensor] = []
        self._samples: list[Tensor] = []
        self._count = 0
        self.add(tensor)

    def __bool__(self) -> bool:
        return self._count > 0

    @torch.no_grad()
    def add(self, tensor: Tensor | None) -> None:
        """Keeps no reference to `tensor`, and does not wait for its device."""
        if tensor is None or not tensor.numel():
            return
        values = (tensor.coalesce().values() if tensor.is_sparse else tensor).detach().reshape(-1)
        values = values.abs() if values.is_complex() else values
        if count := len(values):
            sizes = values.abs().float()
            self._sums.append(sizes.sum())
            self._largest.append(sizes.max())
            picked = torch.arange(min(count, MAX_SAMPLE), device=values.device) * _PRIME % count
            self._samples.append(values[picked].float())
            self._count += count

    def result(self, scale: float = 1.0) -> dict[str, Any]:
        """`scale` is a factor that the values carry, as gradients do under loss scaling."""
        sample = torch.cat(self._samples).cpu().double().numpy() / scale
        sample = sample[np.isfinite(sample)]
        low, high = (sample.min(), sample.max()) if len(sample) else (0.0, 0.0)
        if low == high:
            low, high = low - (margin := abs(low) / 2 or 0.5), high + margin
        return {
            "mean": torch.stack(self._sums).sum().item() / self._count / scale,
            "max": torch.stack(self._largest).max().item() / scale,
            "range": [float(low), float(high)],
            "counts": np.histogram(sample, BINS, (low, high))[0].tolist(),
        }


def edges(tensor: dict[str, Any]) -> np.ndarray:
    """The limits of the bins in a `Tally.result`."""
    low, high = tensor["range"]
    return np.linspace(low, high, len(tensor["counts"]) + 1)


def centres(tensor: dict[str, Any]) -> np.ndarray:
    limits = edges(tensor)
    return (limits[1:] + limits[:-1]) / 2
