"""Pooling across channels as well as space. Shapes: N examples, C channels, D depth, H height, W width."""

import math
from collections.abc import Sequence
from typing import Literal, get_args

import torch
from torch import Tensor, nn
from torch.nn import functional

Op = Literal["max", "avg", "l2"]
Sizes = tuple[int, ...]

_MAX = (functional.max_pool1d, functional.max_pool2d, functional.max_pool3d)
_AVERAGE = (functional.avg_pool1d, functional.avg_pool2d, functional.avg_pool3d)


class Pool(nn.Module):
    """The maximum, average or L2 norm of each window of [N, C, W], [N, C, H, W] or [N, C, D, H, W].

    `window`, `stride` and `padding` have a number for each axis after N. The stride is the window's by
    default. Padding takes no part in any result, nor in the average's divisor. The gradient of a maximum
    goes to the first of equal values, and that of a norm of 0 is 0.
    """

    def __init__(
        self,
        op: Op,
        window: Sequence[int],
        stride: Sequence[int] | None = None,
        padding: Sequence[int] | None = None,
    ) -> None:
        super().__init__()
        self.op, self.window = op, tuple(window)
        self.stride, self.padding = tuple(stride or window), tuple(padding or [0] * len(window))
        if op not in get_args(Op):
            raise ValueError(f"there is no pooling {op!r}. Choose from: {', '.join(get_args(Op))}.")
        if not 2 <= len(self.window) == len(self.stride) == len(self.padding) <= 4:
            raise ValueError("window, stride and padding each need a number for channels, then 1 to 3 more.")
        if min(self.stride) < 1 or not all(0 <= p < f for p, f in zip(self.padding, window, strict=True)):
            raise ValueError(f"strides must be positive, and padding less than the window: {self}.")

    def output_shape(self, shape: Sequence[int]) -> Sizes:
        """Of one example."""
        return window_counts(shape, self.window, self.stride, self.padding)

    def forward(self, x: Tensor) -> Tensor:
        self.output_shape(x.shape[1:])
        if self.op != "l2":
            return self._separably(x)
        squares = self._separably(x.to(torch.promote_types(x.dtype, torch.float32)).square())
        empty = squares == 0  # The root has no slope there.
        return squares.masked_fill(empty, 1).sqrt().masked_fill(empty, 0).to(x.dtype)

    def _separably(self, x: Tensor) -> Tensor:
        """Space and then channels, which keeps the first maximum first. Torch has no kernel of four axes."""
        x = _reduce(self.op, x, self.window[1:], self.stride[1:], self.padding[1:])
        channels = (self.window[0], 1), (self.stride[0], 1), (self.padding[0], 0)
        if channels == ((1, 1), (1, 1), (0, 0)):
            return x
        return _reduce(self.op, x.flatten(2)[:, None], *channels)[:, 0].unflatten(2, x.shape[2:])

    def extra_repr(self) -> str:
        return f"{self.op}, window={self.window}, stride={self.stride}, padding={self.padding}"


def window_counts(shape: Sequence[int], window: Sizes, stride: Sizes, padding: Sizes) -> Sizes:
    """How many windows fit along each axis."""
    if len(shape) != len(window):
        raise ValueError(f"a window of {len(window)} axes cannot cover examples of shape {list(shape)}.")
    counts = tuple(
        (x + 2 * p - f) // s + 1 for x, f, s, p in zip(shape, window, stride, padding, strict=True)
    )
    if any(count < 1 for count in counts):
        raise ValueError(
            f"a window of {list(window)} with padding {list(padding)} does not fit in {list(shape)}. "
            "Make it smaller, or pad more."
        )
    return counts


def _reduce(op: Op, x: Tensor, window: Sizes, stride: Sizes, padding: Sizes) -> Tensor:
    """Over the last axes. For "l2" this is the sum."""
    maximum, average = _MAX[len(window) - 1], _AVERAGE[len(window) - 1]
    if all(2 * p <= f <= size for p, f, size in zip(padding, window, x.shape[2:], strict=True)):
        if op == "max":
            return maximum(x, window, stride, padding)
        means = average(x, window, stride, padding, count_include_pad=op == "l2")
        return means if op == "avg" else means * math.prod(window)

    # Torch's kernels pad by half a window at most.
    sides = [side for p in reversed(padding) for side in (p, p)]
    if op == "max":  # A window that reaches the padding holds the edge too, so copies of it change nothing.
        return maximum(functional.pad(x, sides, mode="replicate"), window, stride)
    means = average(functional.pad(x, sides), window, stride)
    if op == "l2":
        return means * math.prod(window)
    return means / average(functional.pad(x.new_ones(1, 1, *x.shape[2:]), sides), window, stride)
