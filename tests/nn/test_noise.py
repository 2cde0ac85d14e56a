import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from recurra.nn import Cell, Recurrent

T, B, WIDTH = 6, 3, 7


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def make(cell, **options):
    return Recurrent(cell, WIDTH, WIDTH, backend="compiled", **options)


class Echo(Cell):
    def forward(self, x, h):
        return x + 0 * h


class Minimal(Cell):
    """Carries `h` past its products, and gates it before one of them."""

    def __init__(self, input_size, hidden_size):
        super().__init__(input_size, hidden_size)
        self.gate = nn.Linear(input_size + hidden_size, hidden_size)
        self.weight = nn.Parameter(torch.randn(hidden_size, hidden_size) / 3)

    def forward(self, x, h, mask=1):
        gate = self.gate(torch.cat([x, h if isinstance(mask, int) else h * mask], 1)).sigmoid()
        gated = gate * h
        return h - gated + gate * torch.tanh(x + (gated * mask) @ self.weight)


def masked_gru(cell, x, h, mask):
    w_ih, w_hh, b_ih, b_hh = cell.weight_ih, cell.weight_hh, cell.bias_ih, cell.bias_hh
    (xr, xz, xn), (hr, hz, hn) = (
        F.linear(x, w_ih, b_ih).chunk(3, 1),
        F.linear(h * mask, w_hh, b_hh).chunk(3, 1),
    )
    return torch.lerp(torch.tanh(xn + (xr + hr).sigmoid() * hn), h, (xz + hz).sigmoid())


@pytest.mark.parametrize(
    ("cell_type", "masked_step"),
    [
        ("elman", lambda cell, x, h, mask: cell(x, h * mask)),
        (nn.RNNCell, lambda cell, x, h, mask: cell(x, h * mask)),
        (nn.GRUCell, masked_gru),
        (Minimal, lambda cell, x, h, mask: cell(x, h, mask)),
    ],
)
def test_variational_dropout_holds_one_mask_forward_and_backward(cell_type, masked_step):
    layer, xs = make(cell_type, variational_dropout=0.5), torch.randn(T, B, WIDTH)
    torch.manual_seed(1)
    found = layer(xs)[1][0]
    torch.manual_seed(1)
    mask, h = F.dropout(torch.ones(B, WIDTH), 0.5), torch.zeros(B, WIDTH)
    for x in xs:
        h = masked_step(layer.cells[0], x, h, mask)
    assert_close(found, h)
    gradients = [torch.autograd.grad(last.sum(), list(layer.parameters())) for last in (found, h)]
    assert_close(*gradients, atol=5e-5, rtol=2e-4)


@pytest.mark.parametrize("cell", ["gru", "lstm", "ln_lstm", nn.GRUCell, nn.LSTMCell])
def test_variational_dropout_acts_and_leaves_long_sequences_bounded(cell):
    layer, xs = make(cell, variational_dropout=0.7), torch.randn(200, B, WIDTH)
    with torch.no_grad():
        ys = layer(xs)[0]
        assert ys.abs().max() <= 1 + 1e-6
        assert (ys - layer.eval()(xs)[0]).abs().max() > 0.01


def test_variational_dropout_is_refused_where_it_would_do_nothing():
    with pytest.raises(ValueError, match="Use zoneout"):
        make(Echo, variational_dropout=0.5)(torch.ones(T, B, WIDTH))


def test_input_dropout_holds_one_mask_for_a_sequence():
    ys, _ = make(Echo, input_dropout=0.5)(torch.ones(T, B, WIDTH))
    assert ys.unique().tolist() == [0, 2]
    assert (ys == ys[0]).all()
    assert not (ys[0] == ys[0, 0]).all()


def test_dropout_falls_between_layers_anew_at_each_step():
    xs = torch.ones(T, B, WIDTH)
    assert_close(make(Echo, dropout=0.5)(xs)[0], xs)
    ys, _ = make(Echo, dropout=0.5, num_layers=2)(xs)
    assert ys.unique().tolist() == [0, 2]
    assert not (ys == ys[0]).all()


def test_dropout_is_off_in_evaluation():
    noisy = make("gru", num_layers=2, dropout=0.5, input_dropout=0.5, variational_dropout=0.5).eval()
    plain, xs = make("gru", num_layers=2), torch.randn(T, B, WIDTH)
    plain.load_state_dict(noisy.state_dict())
    assert_close(noisy(xs), plain(xs))


def test_zoneout_keeps_a_share_of_units_and_their_gradients_follow():
    xs = torch.randn(200, B, WIDTH, requires_grad=True)
    ys, _ = make(Echo, zoneout=0.3)(xs)
    kept = ys != xs
    assert torch.equal(ys[1:][kept[1:]], ys[:-1][kept[1:]])
    assert kept.float().mean().item() == pytest.approx(0.3, abs=0.03)
    assert torch.equal(torch.autograd.grad(ys.sum(), xs)[0] == 0, kept)


def test_zoneout_takes_its_expectation_in_evaluation():
    ys, _ = make(Echo, zoneout=0.25).eval()(torch.ones(T, B, WIDTH))
    assert_close(ys[:, 0, 0], 1 - 0.25 ** torch.arange(1, T + 1))
