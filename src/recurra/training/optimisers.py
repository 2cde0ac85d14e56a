"""Optimisers and their schedules."""

import math
from typing import Any

from torch import nn, optim

from recurra.training.config import TrainConfig


def make_optimiser(objective: nn.Module, config: TrainConfig) -> optim.Optimizer:
    """Weight decay spares biases and gains: it would pull a gate's long memory back to a short one."""
    trained = [(name, weight) for name, weight in objective.named_parameters() if weight.requires_grad]
    groups: list[dict[str, Any]] = [
        {"params": [item for item in trained if item[1].ndim > 1], "weight_decay": config.weight_decay},
        {"params": [item for item in trained if item[1].ndim <= 1], "weight_decay": 0.0},
    ]
    groups = [group for group in groups if group["params"]]
    fused = all(weight.is_floating_point() for _, weight in trained)  # There is no fused complex update.
    if config.optimiser == "sgd":
        return optim.SGD(groups, config.lr, momentum=config.momentum, fused=fused)
    adam = optim.AdamW if config.optimiser == "adamw" else optim.Adam
    return adam(groups, config.lr, betas=(config.momentum, 0.999), fused=fused)


def learning_rate(config: TrainConfig, step: int, steps: int) -> float:
    """The rate of update `step`, from 0, of `steps`. It has no state, so the step alone resumes it."""
    warmup = int(config.warmup * steps)
    if step < warmup:
        return config.lr * (step + 1) / warmup
    if config.schedule == "constant":
        return config.lr
    return config.lr * (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2
