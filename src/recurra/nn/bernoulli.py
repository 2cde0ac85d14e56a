"""Binary cross-entropy. On a CPU, torch's own takes five times as long, and most of that in `log1p`."""

from typing import Any

import torch
from torch import Tensor

from recurra.compiler import torch_private


def softplus(x: Tensor) -> Tensor:
    """Written with `relu`, this would have no slope at 0."""
    size = x.abs()
    return 0.5 * (x + size) - size.sigmoid().log()


def bernoulli_nll(logits: Tensor, targets: Tensor) -> Tensor:
    """[...]: -log p(targets) in nats, summed over the last axis. Leading axes broadcast."""
    if torch_private.is_traced(logits, targets) or targets.requires_grad or not _covers(logits, targets):
        return (softplus(logits) - targets * logits).sum(-1)
    return _CrossEntropy.apply(logits, targets)


def _covers(logits: Tensor, targets: Tensor) -> bool:
    return logits.dtype == targets.dtype and logits.shape[-targets.ndim :] == targets.shape


class _CrossEntropy(torch.autograd.Function):
    """Its gradient takes three passes over the values, where autograd's takes twelve."""

    @staticmethod
    def forward(context: Any, logits: Tensor, targets: Tensor) -> Tensor:
        context.save_for_backward(logits, targets)
        each = logits.relu().addcmul_(targets, logits, value=-1)
        return each.sub_(logits.abs().sigmoid_().log_()).sum(-1)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        logits, targets = context.saved_tensors
        return (logits.sigmoid() - targets) * gradient[..., None], None
