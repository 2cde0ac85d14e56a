"""The training loop of a plain, competent PyTorch script."""

from collections.abc import Callable
from contextlib import nullcontext
from itertools import chain, repeat
from typing import NamedTuple

import torch
from torch import nn
from torch.utils.data import DataLoader

from recurra.training import devices, precision
from recurra.training.config import OPTIMISERS


class Script(NamedTuple):
    model: nn.Module  # Of `torch.nn` layers.
    loader: DataLoader
    loss: Callable  # (batch) -> the loss


def steps(script, config):
    """Takes a step at each `next`, with the recipe's precision, clipping and kind of optimiser."""
    weights = [weight for weight in script.model.parameters() if weight.requires_grad]
    optimisers, dtype = _optimisers(weights, config), precision.autocast_type(config, devices.CPU)
    script.model.train()
    for batch in chain.from_iterable(repeat(script.loader)):
        script.model.zero_grad()
        with nullcontext() if dtype is None else torch.autocast("cpu", dtype):
            loss = script.loss(batch)
        loss.backward()
        if config.clip_value is not None:
            nn.utils.clip_grad_value_(weights, config.clip_value)
        if config.clip_norm is not None:
            nn.utils.clip_grad_norm_(weights, config.clip_norm)
        for optimiser in optimisers:
            optimiser.step()
        yield loss


def _optimisers(weights, config):
    """With torch's defaults, at a rate too low to blow up without the recipe's warm-up."""
    if config.optimiser != "muon":
        return [OPTIMISERS[config.optimiser.removeprefix("neon").strip("-")](weights, lr=1e-5)]
    matrices, others = ([each for each in weights if (each.ndim == 2) == wanted] for wanted in (True, False))
    return [torch.optim.Muon(matrices, lr=1e-5), torch.optim.AdamW(others, lr=1e-5)]
