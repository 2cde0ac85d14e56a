"""The update rules of Nervana's neon, where they differ from torch's."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, ParamsT

Settings = dict[str, Any]


class _NeonOptimiser(Optimizer, ABC):
    """Clips within each group. The norm is that of the gradients before their values are clipped."""

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            scale, limit = None, abs(group["gradient_clip_value"] or 0)
            if norm := group["gradient_clip_norm"]:
                scale = norm / nn.utils.get_total_norm([weight.grad for weight in weights]).clamp(min=norm)
            for weight in weights:
                state = self.state[weight]
                if not state:
                    state["memory"] = torch.zeros_like(weight)
                gradient = weight.grad.clamp(-limit, limit) if limit else weight.grad
                self.move(weight, gradient, scale, state["memory"], group)
        return loss

    @staticmethod
    @abstractmethod
    def move(weight: Tensor, gradient: Tensor, scale: Tensor | None, memory: Tensor, group: Settings) -> None:
        """`scale` is the factor that clips the norm."""


class NeonSGD(_NeonOptimiser):
    """v ← μv − η(g + λw), w ← w + v. With η inside v, a new rate leaves the velocity so far as it is."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.01,
        momentum: float = 0.9,
        wdecay: float = 0.0,  # λ. Unlike `train.weight_decay`, it reaches biases too.
        nesterov: bool = False,
        gradient_clip_norm: float | None = None,
        gradient_clip_value: float | None = None,
    ) -> None:
        clipping = {"gradient_clip_norm": gradient_clip_norm, "gradient_clip_value": gradient_clip_value}
        super().__init__(params, dict(clipping, lr=lr, momentum=momentum, wdecay=wdecay, nesterov=nesterov))

    @staticmethod
    def move(weight: Tensor, gradient: Tensor, scale: Tensor | None, memory: Tensor, group: Settings) -> None:
        slope = gradient if scale is None else gradient * scale
        if group["wdecay"]:
            slope = slope.add(weight, alpha=group["wdecay"])
        velocity = memory.mul_(group["momentum"]).sub_(slope, alpha=group["lr"])
        if group["nesterov"]:
            weight.add_(velocity, alpha=group["momentum"]).sub_(slope, alpha=group["lr"])
        else:
            weight.add_(velocity)


class NeonRMSProp(_NeonOptimiser):
    """s ← ρs + (1 − ρ)g², w ← w − ηg / (√(s + ε) + ε). Torch has no ε under the root."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 2e-3,
        decay_rate: float = 0.95,
        epsilon: float = 1e-6,
        gradient_clip_norm: float | None = None,
        gradient_clip_value: float | None = None,
    ) -> None:
        clipping = {"gradient_clip_norm": gradient_clip_norm, "gradient_clip_value": gradient_clip_value}
        super().__init__(params, dict(clipping, lr=lr, decay_rate=decay_rate, epsilon=epsilon))

    @staticmethod
    def move(weight: Tensor, gradient: Tensor, scale: Tensor | None, memory: Tensor, group: Settings) -> None:
        decay, epsilon = group["decay_rate"], group["epsilon"]
        squares = memory.mul_(decay).addcmul_(gradient, gradient, value=1 - decay)
        size = (squares + epsilon).sqrt_().add_(epsilon)
        weight.addcdiv_(gradient if scale is None else gradient * scale, size, value=-group["lr"])
