"""Cells that were not written for `Recurrent` run as their authors meant, or are refused."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from recurra.nn import Recurrent

torchrecurrent = pytest.importorskip("torchrecurrent")
WIDTH = 7
LIBRARY = [name.removesuffix("Cell") for name in dir(torchrecurrent) if name.endswith("Cell")]


@pytest.mark.parametrize("name", [name for name in LIBRARY if name != "tauGRU"])
def test_a_torchrecurrent_cell_matches_its_own_layer(name):
    torch.manual_seed(0)
    layer = Recurrent(getattr(torchrecurrent, f"{name}Cell"), WIDTH, WIDTH, num_layers=2, backend="compiled")
    theirs = getattr(torchrecurrent, name)(WIDTH, WIDTH, num_layers=2)
    for weight in layer.parameters():
        weight.data += 0.1 * torch.randn_like(weight)  # many start at zero
    theirs.load_state_dict(dict(zip(theirs.state_dict(), layer.state_dict().values(), strict=True)))
    xs = torch.randn(6, 3, WIDTH, dtype=torch.float64, requires_grad=True)

    def outcome(module):
        ys = module.double().eval()(xs)[0]
        return ys, torch.autograd.grad(ys.sin().sum(), [xs, *module.parameters()], materialize_grads=True)

    assert_close(outcome(layer), outcome(theirs))


def test_torchrecurrents_cell_with_a_delay_is_refused():
    with pytest.raises(ValueError, match=r"tauGRUCell.*`delayed_state`"):
        Recurrent(torchrecurrent.tauGRUCell, 3, WIDTH)


class Weights(nn.Module):
    def __init__(self, input_size, hidden_size):
        super().__init__()
        self.read, self.keep = nn.Linear(input_size, hidden_size), nn.Linear(hidden_size, 2 * hidden_size)

    def plain(self, x, h):
        return (self.read(x) + self.keep(h).view(len(h), 2, -1).sum(1)).relu()

    def given(self, x, value):
        return x.new_zeros(len(x), self.read.out_features) if value is None else value


class HalfTheWeights(Weights):
    def forward(self, x, h, extra=None):
        return (
            self.read(x) + self.keep(h).chunk(2, 1)[0] + self.keep(self.given(x, extra)).chunk(2, 1)[1]
        ).tanh()


class SkippedBranch(Weights):
    def forward(self, x, h, *, extra=None):
        return self.read(x) + h + (0 if extra is None else self.keep(extra).chunk(2, 1)[0])


class TwoStates(Weights):
    def forward(self, x, h=None, extra=None):
        extra = self.given(x, extra) + self.plain(x, self.given(x, h))
        return extra.tanh(), extra


class Required(Weights):
    def forward(self, x, h, extra):
        return self.plain(x, h) + extra


class Momentum(Weights):
    def initial_state(self, batch_size):
        return torch.zeros(batch_size, self.read.out_features)

    def forward(self, x, h, h_prev=None):
        return self.plain(x, h) - 0.5 * self.given(x, h_prev)


@pytest.mark.parametrize("cell", [HalfTheWeights, SkippedBranch, TwoStates, Required, Momentum])
def test_a_recurrent_argument_that_would_not_be_fed_is_named(cell):
    with pytest.raises(ValueError, match=r"`(extra|h_prev)`, which Recurrent would never feed"):
        Recurrent(cell, 3, WIDTH)


class Harmless(Weights):
    def forward(
        self, x, h, mask=None, dt=None, noise=None, gain=1.0, return_state=None, state_hint=None, **_
    ):
        new = self.plain(x, h if mask is None else h * mask) * gain + self.given(x, noise)
        return (new, h) if return_state else h + (1 if dt is None else dt) * (new - h)


@pytest.mark.parametrize("width", [1, WIDTH, 300])
def test_other_optional_arguments_keep_their_defaults(width):
    torch.manual_seed(0)
    layer, xs = Recurrent(Harmless, 3, width, backend="eager"), torch.randn(1, 2, 3)
    assert all(weight.grad is None for weight in layer.parameters())
    assert_close(layer(xs)[0][0], layer.cells[0].plain(xs[0], torch.zeros(2, width)))
