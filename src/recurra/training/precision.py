"""Narrow products, and keeping off them on hardware where they are many times slower than float32."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from recurra.training.config import TrainConfig


def has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def autocast_type(config: TrainConfig, device: torch.device) -> torch.dtype | None:
    if config.precision == "auto":
        return torch.bfloat16 if has_bfloat16(device) else None
    return None if config.precision == "float32" else getattr(torch, config.precision)


def around_steps(config: TrainConfig, device: torch.device) -> AbstractContextManager[Any]:
    """torch's Muon always orthogonalises in bfloat16, and has no setting for it."""
    uses_muon = "muon" in (config.optimiser, *(group.optimiser for group in config.groups))
    return _Float32Instead() if uses_muon and not has_bfloat16(device) else nullcontext()


class _Float32Instead(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.bfloat16:
            return args[0].to(torch.float32, copy=True)  # Muon then changes it in place.
        return func(*args, **(kwargs or {}))
