"""What the compiler asks of a back end."""

import os
from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from recurra.compiler.errors import CompileError
from recurra.compiler.graph import Name
from recurra.compiler.program import Program

TAPE = Name("tape", 0)


class Extent(NamedTuple):
    steps: int
    rows: int
    lengths: Tensor | None  # int64, on the CPU
    reverse: bool
    seed: int


class Kernel(Protocol):
    program: Program
    source: str

    def bind(self) -> Callable[[Extent, Mapping[Name, Tensor]], dict[Name, Tensor]]:
        """Like the kernel itself, for calls in one thread with unchanged weights, which it may keep."""

    def __call__(self, extent: Extent, arrays: Mapping[Name, Tensor]) -> dict[Name, Tensor]:
        """Runs the program on its inputs and first carries; returns its outputs, last carries and any TAPE.

        A sequence is `[T, B, ...]` and dense past its first two axes; every other array is dense. Results are
        `[T, B, size]`, `[B, size]` or `[size]`, unless `shapes` gave another shape of that size, and are no views.
        """


def variant(device: torch.device) -> object:
    """Whatever, beyond the program and the device, decides the code."""
    return os.environ.get("RECURRA_CPU")


def kernel_type(device: torch.device) -> Callable[..., Kernel]:
    """The class to call with a program and the `shapes` of its results."""
    if device.type == "cpu":
        from recurra.compiler.cpu.kernel import CpuKernel

        return CpuKernel
    raise CompileError(f"a step on the device {device}")
