"""Compares a compiled scan with the float64 eager loop."""

import os

import torch

import recurra
from recurra.compiler import tree

DEVICE = os.environ.get("RECURRA_TEST_DEVICE", "cpu")


class Maker:
    """Draws the same numbers in any precision, and remembers the tensors that get gradients."""

    def __init__(self, dtype, steps, rows, width, seed=0, device="cpu"):
        self.dtype, self.device, self.T, self.B, self.H = dtype, device, steps, rows, width
        self.generator = torch.Generator().manual_seed(seed)
        self.leaves = []

    def fixed(self, *shape, scale=1.0):
        return (torch.randn(shape, generator=self.generator) * scale).to(self.device, self.dtype)

    def __call__(self, *shape, scale=1.0):
        self.leaves.append(self.fixed(*shape, scale=scale).requires_grad_())
        return self.leaves[-1]

    def weight(self, *shape):
        return self(*shape, scale=max(shape[-2:]) ** -0.5)

    def integers(self, bound, *shape):
        return torch.randint(bound, shape, generator=self.generator).to(self.device)

    def module(self, module):
        for parameter in module.to(self.device, self.dtype).parameters():
            parameter.data = self.fixed(*parameter.shape, scale=max(parameter.shape) ** -0.5)
            self.leaves.append(parameter)
        return module

    def state(self):
        return self(self.B, self.H)

    def xs(self, width=None):
        return self(self.T, self.B, width or self.H)


def results(case, make, backend, **options):
    """Every output, and the gradient of a random linear function of them."""
    outputs = tree.flatten(recurra.scan(*case(make), backend=backend, **options))[0]
    loss = sum((out * make.fixed(*out.shape)).sum() for out in outputs if out.is_floating_point())
    if not getattr(loss, "requires_grad", False):
        return outputs
    return [*outputs, *torch.autograd.grad(loss, make.leaves, materialize_grads=True)]


def assert_close(found, expected, tolerance=2e-5):
    """The tolerance is relative to each tensor's largest value, however small that is.

    A value under 1 may be what is left of a sum that cancels, so it gets up to one more digit.
    """
    for at, (ours, right) in enumerate(zip(found, expected, strict=True)):
        right = right.detach().cpu().double()
        largest = right.nan_to_num(0, 0, 0).abs().max().item() if right.numel() else 0
        scale = max(largest, min(1.0, 10 * largest))
        torch.testing.assert_close(
            ours.detach().cpu().double(), right, rtol=0, atol=tolerance * scale, equal_nan=True,
            msg=lambda text, at=at: f"result {at}: {text}",
        )  # fmt: skip


def check(case, steps=5, rows=3, width=7, dtype=torch.float32, seed=0, **options):
    """Twice, on other numbers: the first call records the step, and the second only checks its guards."""
    for numbers in (seed, seed + 1):
        found = results(case, Maker(dtype, steps, rows, width, numbers, DEVICE), "compiled", **options)
        expected = results(case, Maker(torch.float64, steps, rows, width, numbers), "eager", **options)
        assert_close(found, expected, 2e-5 if dtype == torch.float32 else 1e-12)
