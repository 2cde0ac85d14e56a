"""RoI pooling. Shapes: B images, R regions of each, C channels, H height, W width, S bins a side."""

import warnings

import torch
from torch import Tensor
from torchvision import ops

CELLS_AT_ONCE = 2**21  # Each takes an index and a weight.


def roi_pool(maps: Tensor, regions: Tensor, bins: int, stride: int) -> Tensor:
    """Maps [B, C, H, W] and regions [B, R, 4] to [BR, C × S × S], as torchvision's `roi_pool` gives them.

    On a CPU that one reads a channel at a time. A sparse product that keeps maxima reads all at once.
    """
    if not maps.is_cpu or maps.requires_grad or not regions.numel():
        return ops.roi_pool(maps, list(regions), bins, 1 / stride).flatten(1)
    images, channels, height, width = maps.shape
    cells = maps.permute(0, 2, 3, 1).reshape(-1, channels)
    scaled = regions.flatten(0, 1) * (1 / stride)
    left, top, right, bottom = (scaled + 0.5 * scaled.sign()).int().unbind(1)  # Halves round outwards.
    rows, heights = _bins(top, bottom, bins, height)
    columns, widths = _bins(left, right, bins, width)
    owners = torch.arange(images, dtype=torch.int32).repeat_interleave(regions.shape[1])
    rows = rows + height * owners[:, None]

    sides = rows[:, :, None] * width + columns[:, None], heights[:, :, None], widths[:, None]
    corners, heights, widths = (each.flatten() for each in torch.broadcast_tensors(*sides))
    pieces = 1 + int((heights * widths).sum()) // CELLS_AT_ONCE
    each = zip(*(part.chunk(pieces) for part in (corners, heights, widths)), strict=True)
    pooled = [_maxima(cells, width, *piece) for piece in each]
    joined = pooled[0] if len(pooled) == 1 else torch.cat(pooled)
    return joined.view(-1, bins**2, channels).transpose(1, 2).flatten(1)


def _bins(first: Tensor, last: Tensor, bins: int, size: int) -> tuple[Tensor, Tensor]:
    """Along one axis: the start and the length [BR, S] of the part of each bin that lies in the map."""
    edges = ((last - first + 1).clamp(min=1) / bins)[:, None] * torch.arange(bins + 1)
    starts = (edges[:, :-1].floor().int() + first[:, None]).clamp(0, size)
    return starts, (edges[:, 1:].ceil().int() + first[:, None]).clamp(0, size) - starts


def _maxima(cells: Tensor, width: int, corners: Tensor, heights: Tensor, widths: Tensor) -> Tensor:
    """Of rectangles in `cells` [BHW, C], each given by its first cell. An empty one has zeros."""
    places = _runs(_runs(corners, heights, width), widths.repeat_interleave(heights), 1)
    ends = torch.cat([corners.new_zeros(1), (heights * widths).cumsum(0, dtype=torch.int32)])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
        ones, size = cells.new_ones(len(places)), (len(corners), len(cells))
        members = torch.sparse_csr_tensor(ends, places, ones, size, check_invariants=False)
    with torch.autocast("cpu", enabled=False):
        return torch.sparse.mm(members, cells, "amax")


def _runs(starts: Tensor, lengths: Tensor, step: int) -> Tensor:
    """Progressions from each of `starts`, end to end."""
    before = lengths.cumsum(0, dtype=torch.int32) - lengths
    shifts = (starts - step * before).repeat_interleave(lengths)
    return shifts.add_(torch.arange(len(shifts), dtype=torch.int32), alpha=step)
