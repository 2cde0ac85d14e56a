"""A model with its inputs, and one training step of it."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn


@dataclass
class Workload:
    model: Callable  # the module or function that `accelerate` is given
    steps: int
    inputs: Callable[[int], tuple]  # the arguments for a given T
    call: Callable = lambda model, *inputs: model(*inputs)
    by_hand: Callable | None = None  # takes the same as `call`, and uses `recurra.scan`
    only_float32: bool = False  # the library casts to it
    draws_noise: bool = False


def learned(*shape):
    """An input that stands for an earlier layer's output, and so needs a gradient."""
    return torch.randn(shape, requires_grad=True)


def training_step(workload, steps):
    """A function that runs forward and backward on seeded inputs, and returns outputs and gradients."""
    torch.manual_seed(1)
    inputs = workload.inputs(steps)
    sources = [leaf for leaf in _tensors([workload.model, inputs]) if leaf.requires_grad]

    @functools.cache
    def cotangent(index, shape, dtype):
        return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(index))

    def step(model=workload.model, call=workload.call):
        outputs = list(_tensors(call(model, *inputs)))
        ends = [y for y in outputs if y.requires_grad]
        cotangents = [cotangent(index, y.shape, y.dtype) for index, y in enumerate(ends)]
        return [*outputs, *torch.autograd.grad(ends, sources, cotangents, materialize_grads=True)]

    return step


def _tensors(value):
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, nn.Module):
        yield from value.parameters()
    elif isinstance(value, Mapping):
        yield from _tensors([value[key] for key in sorted(value.keys())])
    elif isinstance(value, tuple | list):
        for member in value:
            yield from _tensors(member)
