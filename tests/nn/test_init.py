import pytest
import torch

from recurra.nn.init import sparse_, topographic_pools


@pytest.mark.parametrize(("inputs", "wanted"), [(100, 15), (6, 6)])
def test_each_unit_gets_its_number_of_distinct_weights(inputs, wanted):
    torch.manual_seed(0)
    weight = sparse_(torch.nn.Linear(inputs, 400).weight)
    assert (weight != 0).sum(1).unique().tolist() == [wanted]
    assert weight.any(dim=0).all()
    assert weight[weight != 0].std().item() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(("side", "size", "stride"), [(6, 3, 1), (6, 4, 2), (6, 1, 3), (2, 5, 1)])
def test_pools_sum_to_one(side, size, stride):
    weights, support = topographic_pools(side, size, stride)
    torch.testing.assert_close(weights.sum(0), torch.ones((side // stride) ** 2))
    assert torch.equal(support, (weights > 0).float())
    assert support.sum(0).unique().tolist() == [min(size, side) ** 2]


def test_pools_are_binomial_and_wrap_around():
    pools = topographic_pools(4, size=3, stride=2)[0].T.reshape(4, 4, 4) * 16
    assert pools[0].tolist() == [[4, 2, 0, 2], [2, 1, 0, 1], [0, 0, 0, 0], [2, 1, 0, 1]]
    assert torch.equal(pools[1], pools[0].roll(2, dims=1))


def test_a_stride_must_divide_the_torus():
    with pytest.raises(ValueError, match="does not divide"):
        topographic_pools(5, size=3, stride=2)
