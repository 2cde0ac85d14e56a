"""Where a convolution on a CPU must keep off bfloat16."""

from torch import Tensor, nn


def outstrides(conv: nn.Conv2d, maps: Tensor) -> bool:
    """Whether the maps are narrower than the stride, where oneDNN's bfloat16 filter gradient is wrong."""
    return maps.shape[-1] < conv.stride[1]
