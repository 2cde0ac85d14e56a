import pytest
import torch

ops = pytest.importorskip("torchvision.ops")

from recurra.models.detection import pooling  # noqa: E402


@pytest.mark.parametrize(("bins", "stride", "at_once"), [(5, 8, 2**21), (7, 4, 5000), (1, 16, 2**21)])
def test_pooling_is_torchvisions(bins, stride, at_once, monkeypatch):
    """With regions that leave the maps, are empty, or have edges halfway between two cells."""
    monkeypatch.setattr(pooling, "CELLS_AT_ONCE", at_once)
    torch.manual_seed(0)
    maps, corners = torch.randn(2, 19, 23, 31), (torch.rand(2, 200, 2) * 50 - 12) * stride
    regions = torch.cat([corners, corners + torch.rand(2, 200, 2) * 30 * stride], 2)
    regions[:, :80] = (regions[:, :80] / stride * 2).round() * stride / 2
    regions[:, -1] = 0
    theirs = ops.roi_pool(maps, list(regions), bins, 1 / stride).flatten(1)
    assert torch.equal(pooling.roi_pool(maps, regions, bins, stride), theirs)
