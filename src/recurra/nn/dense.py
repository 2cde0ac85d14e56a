"""Dense layers on oneDNN's float32 product, which on AMD's processors is twice as fast as torch's default."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from recurra.compiler import torch_private

LEAST_WORK = 3_000_000  # Multiplications. Below it, the call costs more than the product gains.
LEAST_SIDE = 8
_AVAILABLE = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith(
    "AVX"
)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`."""
    if not _gains(x, weight, bias):
        return functional.linear(x, weight, bias)
    if x.ndim == 2:
        return _Product.apply(x, weight, bias)
    return _Product.apply(x.flatten(0, -2), weight, bias).unflatten(0, x.shape[:-1])


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


def _gains(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Tracers, the scan's among them, and autocast must see torch's own operator."""
    if torch_private.is_traced(x, weight, bias) or not _AVAILABLE or torch_private.is_autocasting():
        return False
    if weight.ndim != 2 or x.shape[-1:] != weight.shape[1:] or x.numel() * len(weight) < LEAST_WORK:
        return False
    tensors = (x, weight) if bias is None else (x, weight, bias)
    return (
        bool(torch.backends.mkldnn.enabled)
        and min(x.numel() // x.shape[-1], *weight.shape) >= LEAST_SIDE
        and (bias is None or bias.shape == weight.shape[:1])
        and all(t.is_cpu and t.dtype == torch.float32 and torch_private.has_plain_memory(t) for t in tensors)
    )


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(x, weight)
        # oneDNN reads a weight by rows or by columns. For other strides it falls back on scalar code.
        dense = weight if weight.T.is_contiguous() else weight.contiguous()
        return torch_private.onednn_linear(x, dense, None if bias is None else bias.contiguous())

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (for_x, for_weight, for_bias) = context.saved_tensors, context.needs_input_grad
        return (
            linear(gradient, weight.T) if for_x else None,
            _summed_outer(gradient, x, by_columns=not weight.is_contiguous()) if for_weight else None,
            gradient.sum(dim=0) if for_bias else None,
        )


def _summed_outer(gradient: Tensor, x: Tensor, by_columns: bool) -> Tensor:
    """`gradient.T @ x`. The left factor is copied, and so is a result that is not laid out as the weight."""
    (rows, outputs), inputs = gradient.shape, x.shape[1]
    plain = rows * outputs + by_columns * inputs * outputs
    turned = rows * inputs + (not by_columns) * inputs * outputs
    return linear(gradient.T, x.T) if plain <= turned else linear(x.T, gradient.T).T
